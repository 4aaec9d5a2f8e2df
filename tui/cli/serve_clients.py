"""What `kvchat serve` prints at its start: its address, and configuration to paste."""

import json
import os

from kvchat.backend.events import EngineReady
from kvchat.backend.serve.access import KEY_VARIABLE


def client_configuration(url: str, key: str, about: EngineReady) -> str:
    """A key that the user chose may serve for more than this, so it is named and not shown."""
    is_chosen = bool(os.environ.get(KEY_VARIABLE, "").strip())
    shown = f"${KEY_VARIABLE}" if is_chosen else key
    in_python = f'os.environ["{KEY_VARIABLE}"]' if is_chosen else json.dumps(key)
    name, size = json.dumps(about.model), about.largest_context
    model = {"id": about.model, **({"contextWindow": size} if size else {})}
    context = f", with a context of {size:,} tokens" if size else ""
    return f"""\
Serving {about.model} at {url}{context}. Ctrl+C stops.
Key: {shown}

# pi: put this in ~/.pi/agent/models.json, then run: pi --provider kvchat --model {name}
{{"providers": {{"kvchat": {{
  "baseUrl": "{url}", "api": "openai-completions",
  "apiKey": {json.dumps(shown)},
  "models": [{json.dumps(model)}]}}}}}}

# llm: add this to extra-openai-models.yaml, in the folder of `llm keys path`, then run:
#   llm keys set kvchat --value "{shown}" && llm -m kvchat Hello
- model_id: kvchat
  model_name: {name}
  api_base: {url}
  api_key_name: kvchat
  supports_tools: true
  supports_schema: true
  vision: true

# The anthropic SDK
client = anthropic.Anthropic(base_url="{url.removesuffix("/v1")}", api_key={in_python})

# The openai SDK
client = openai.OpenAI(base_url="{url}", api_key={in_python})
"""
