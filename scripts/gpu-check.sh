#!/usr/bin/env bash
# Checks kvchat on a real GPU, in homes of its own. See --help, and docs/tried.md.
#
# With --llama-server it uses no network: $PYTHON, or else .venv, must have kvchat's dependencies
# and pytest. Without, it first installs them and the engine ($BACKEND: auto, cuda or vulkan), and
# ends with the benchmark ($PARTS).
set -euo pipefail
root=$(cd "$(dirname "$0")/.." && pwd)
export PYTHONPATH="$root${PYTHONPATH:+:$PYTHONPATH}"

for argument in "$@"; do
    case $argument in --llama-server | --llama-server=* | -h | --help)
        python=${PYTHON:-$root/.venv/bin/python}
        [ -n "${PYTHON:-}" ] || [ -x "$python" ] || python=python3
        # The checkout's folders are the parts of the kvchat package, so this spares installing it.
        package=$(mktemp -d)
        trap 'rm -r "$package"' EXIT
        ln -s "$root" "$package/kvchat"
        PYTHONPATH="$package:$PYTHONPATH" "$python" -m tests.bench.gpu_check "$@"
        exit
    esac
done

cd "$root"
make --silent .venv/.installed-dev
export KVCHAT_HOME="$root/.cache/gpu-check" BENCH_ENGINE_HOME="$root/.cache/gpu-check"
trap '.venv/bin/kvchat engine stop >/dev/null' EXIT
.venv/bin/kvchat engine install --backend "${BACKEND:-auto}"
.venv/bin/kvchat doctor --model smollm2-135m
.venv/bin/kvchat engine stop
status=0
.venv/bin/python -m tests.bench.gpu_check "$@" || status=$?
make --silent bench ARGS="${PARTS:-resuming storage engine}"
exit $status
