"""The least that a streaming client does: takes a job on stdin, and prints the engine's speed."""

import json
import sys

import httpx

url, key, body = json.load(sys.stdin)
options = {"headers": {"Authorization": f"Bearer {key}"}, "trust_env": False, "verify": False}
with httpx.stream("POST", url, json=body, timeout=120, **options) as response:
    timed = [line for line in response.iter_lines() if '"timings"' in line]
print(json.loads(timed[-1].removeprefix("data: "))["timings"]["predicted_per_second"])
