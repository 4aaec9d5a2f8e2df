"""Sizing an engine to the machine."""

import math
import os
from contextlib import suppress
from pathlib import Path

from kvchat.backend.models.header import ModelHeader

LARGEST_DEFAULT_CONTEXT = 32_768
_SMALLEST_FITTED_CONTEXT = 4_096
_WORKING_BYTES = 2**30
_BITS = {"f32": 32, "q8_0": 8.5, "q5_1": 6, "q5_0": 5.5, "q4_1": 5, "q4_0": 4.5}


def state_bytes_per_token(header: ModelHeader, kv_type: str) -> int:
    return math.ceil(header.kv_values_per_token * _BITS.get(kv_type, 16) / 8)


def fit_context(trained: int, weights: int, token_bytes: int, ram: int, vram: int) -> int:
    """The default context: what the model knows, up to a limit, and what fits beside it."""
    wanted = min(trained or LARGEST_DEFAULT_CONTEXT, LARGEST_DEFAULT_CONTEXT)
    least = min(wanted, _SMALLEST_FITTED_CONTEXT)
    if not token_bytes:
        return wanted
    # A shorter context on the GPU beats a longer one that pushes layers off it.
    for memory in (vram, vram + ram * 3 // 4):
        fits = (memory - weights - _WORKING_BYTES) // token_bytes
        if fits >= least:
            return wanted if fits >= wanted else fits // 1024 * 1024
    return least


def thread_counts() -> tuple[int, int]:
    """Threads to generate with and to read with. Generation gains nothing from hyperthreads."""
    import psutil

    usable = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    usable = min(usable or 1, _container_cores())
    return min(usable, psutil.cpu_count(logical=False) or usable), usable


def _container_cores() -> int:
    # The engine's threads spin while they wait, so more than the quota is far slower.
    with suppress(OSError, ValueError):
        quota, period = Path("/sys/fs/cgroup/cpu.max").read_text().split()
        return max(1, int(quota) // int(period))
    return 2**16
