#!/usr/bin/env bash
# Checks kvchat on a real GPU: install the engine, then chat, save, restart and resume, then the
# benchmark. It uses a home of its own. Arguments go to `kvchat engine install`.
set -euo pipefail
cd "$(dirname "$0")/.."
make --silent .venv/.installed-dev
PATH="$PWD/.venv/bin:$PATH"
export KVCHAT_HOME="$PWD/.cache/gpu-check"
trap 'kvchat engine stop >/dev/null' EXIT

kvchat engine install "$@"
hybrid=$(python -c 'from tests.support.models import timed_hybrid; print(timed_hybrid())')
for model in smollm2-135m "$hybrid"; do
    kvchat doctor --model "$model"
    kvchat engine status --json | python -c '
import json, sys
sys.exit(not json.load(sys.stdin)["gpu_layers"] and "The engine put no layer on a GPU.")'
done
kvchat engine stop
BENCH_ENGINE_HOME="$KVCHAT_HOME" make --silent bench ARGS="${PARTS:-resuming storage engine}"
