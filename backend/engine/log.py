"""What an engine's log tells that its API does not."""

import re
import time
from pathlib import Path

from kvchat.backend.waiting import POLL_SECONDS

_LOADED = re.compile("model loaded|new slot")
_LOG_LAG_SECONDS = 3
_CAUSES = {
    r"DLL load failed": (
        "a system library is missing",
        "Install Microsoft's Visual C++ Redistributable: https://aka.ms/vc14/vc_redist.x64.exe",
    ),
    r"failed to load multimodal model|wrong mmproj": (
        "it cannot use the image projector",
        "Name the model's own projector with --mmproj, or give a newer build with --llama-server.",
    ),
    r"out of (device )?memory|OutOf\w*Memory|failed to allocate|unable to allocate|bad_alloc": (
        "it ran out of memory",
        "Lower --ctx-size or engine.gpu_layers, or choose a smaller model.",
    ),
    r"unknown (model architecture|pre-tokenizer)": (
        "it does not know this model's architecture",
        "Choose another model, or give a newer build with --llama-server.",
    ),
    r"cannot take|invalid argument|error while handling argument": (
        "it refused an argument",
        "Check engine.extra_args, and that the build is a recent one.",
    ),
    r"corrupted or incomplete|error loading model|failed to load model": (
        "it cannot load the model",
        "The file may be damaged or incomplete: download it again.",
    ),
}


def read_log(path: Path) -> str:
    try:
        return path.read_text(encoding="utf-8", errors="replace")
    except OSError:
        return ""


def read_start_log(path: Path) -> str:
    """The log of an engine that has just loaded. It logs on a thread, which can lag its answers."""
    deadline = time.monotonic() + _LOG_LAG_SECONDS
    while not _LOADED.search(log := read_log(path)) and time.monotonic() < deadline:
        time.sleep(POLL_SECONDS)
    return log


def device_in(log: str) -> tuple[str, int]:
    """The devices in use, and the number of layers on them."""
    layers = int(_last(r"offloaded (\d+)/\d+ layers", log) or 0)
    devices = dict.fromkeys(re.findall(r"using device (\S+)", log))
    return ("+".join(devices), layers) if layers and devices else ("CPU", 0)


def layers_in(log: str) -> tuple[int, int]:
    """How many layers are wholly on the GPU, and how many there are."""
    offloaded, _, total = (_last(r"offloaded (\d+/\d+) layers", log) or "0/0").partition("/")
    # A layer whose experts were left in RAM counts as offloaded. Each device's last line stands.
    overflowing = dict(re.findall(r" - (\S+) .* layers \( *(\d+) overflowing\)", log))
    return int(offloaded) - sum(map(int, overflowing.values())), int(total)


def unreached_servers_in(log: str) -> list[str]:
    """The addresses of the RPC servers that did not answer. The engine starts without them."""
    return list(dict.fromkeys(re.findall(r"Failed to connect to (\S+)", log)))


def config_files_in(log: str) -> list[Path]:
    """The `config.ini` files from which a recent llama-server has taken arguments of its own."""
    return [Path(name.strip()) for name in re.findall(r"using config file: (.+)", log)]


def state_settings_in(log: str) -> dict[str, str]:
    """The settings in force, which a wrapper script may have changed from what was asked."""
    found = {
        "kv_type": [_last(r"\bK \((\w+)\):", log), _last(r"\bV \((\w+)\):", log)],
        "flash_attention": [_last(r"flash_attn\s+= (\w+)", log)],
        "rope": [_last(r"freq_base\s+= (\S+)", log), _last(r"freq_scale\s+= (\S+)", log)],
    }
    return {name: "/".join(values) for name, values in found.items() if all(values)}


def failure_in(log: str) -> tuple[str, str]:
    """Why the engine stopped, and what to do about it."""
    lines = [re.sub(r"^[\d.]+ [A-Z] ", "", line).strip() for line in log.splitlines()]
    for pattern, (cause, next_step) in _CAUSES.items():
        for line in lines:
            if re.search(pattern, line, re.IGNORECASE):
                return f"{cause} ({line[:200]})", next_step
    return "; ".join(line[:200] for line in lines[-2:] if line) or "it exited at once", ""


def _last(pattern: str, log: str) -> str:
    # Fitting to memory loads the model on trial first, so only the last mention counts.
    found = re.findall(pattern, log)
    return str(found[-1]) if found else ""
