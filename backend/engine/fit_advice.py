"""What would let a GPU hold the whole of a model."""

from collections.abc import Sequence
from dataclasses import replace

from kvchat.backend.engine.fit import (
    MARGIN_BYTES,
    SMALLEST_CONTEXT,
    Load,
    context_for_all_layers,
    movable_experts,
)
from kvchat.backend.gpu.devices import Device
from kvchat.backend.units import format_bytes


def fit_advice(load: Load, devices: Sequence[Device], context: int) -> str:
    """For an engine that could not put every layer on `devices` with this context."""

    def would_fit(load: Load, devices: Sequence[Device]) -> bool:
        return context_for_all_layers(load, devices, context) == context

    ways = []
    if (shorter := context_for_all_layers(load, devices, context - 1)) >= SMALLEST_CONTEXT:
        ways.append(f"with --ctx-size {shorter // 1024 * 1024}")
    compact = replace(load, settings=replace(load.settings, kv_type="q8_0"))
    # The engine can quantise its state only with flash attention.
    if load.settings.flash_attention and would_fit(compact, devices) > would_fit(load, devices):
        ways.append('with engine.kv_type = "q8_0" (chats are then read once more)')
    taken = sum(device.total_bytes - device.free_bytes for device in devices)
    emptied = [replace(device, free_bytes=device.total_bytes) for device in devices]
    if taken > MARGIN_BYTES and would_fit(load, emptied):
        ways.append(f"if other programs gave up the {format_bytes(taken)} that they hold")
    if ways:
        return f"All should fit {', or '.join(ways)}."
    needed = sum(load.layer_bytes(context, movable_experts(load, devices)))
    needed += load.companion_bytes(context)
    needed += len(devices) * (load.compute_bytes(context) + MARGIN_BYTES)
    free = sum(device.free_bytes for device in devices)
    return (
        f"All would need about {format_bytes(needed)}, and {format_bytes(free)} is free: "
        "choose a smaller model or quantisation."
    )
