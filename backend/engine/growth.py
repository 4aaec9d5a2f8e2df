"""The context that an engine starts with, and how far it may grow. Pure functions.

A state restores bit for bit into a larger context. So an engine starts with a modest one, and is
started again with a larger one when a chat needs that.
"""

from collections.abc import Sequence
from dataclasses import replace

from kvchat.backend.engine.fit import Load, fit, longest_context, longest_context_at_no_cost
from kvchat.backend.engine.state import ContextSizes
from kvchat.backend.gpu.devices import Device

# A context that is fuller than this is due to grow.
NEARLY_FULL = 0.8


def context_sizes(
    load: Load, devices: Sequence[Device], ram: int, may_grow: bool, at_least: int, tokens: int
) -> ContextSizes:
    """For an engine with no `ctx_size`, whose first chat is about `tokens` long."""
    first = fit(load, devices, ram).context
    usual = fit(replace(load, largest_context=False), devices, ram)
    if not may_grow:
        return ContextSizes(first, usual.context, first)
    limit = max(longest_context_at_no_cost(load, devices, ram, usual.context), first)
    costly = []
    # A number of layers that the user has set stays on the GPU, whether it fits or not.
    if load.settings.gpu_layers is None:
        size, most = limit, longest_context(load, devices, ram)
        while size < most:
            size = min(2 * size, most)
            grown = fit(load, devices, ram, size)
            moved = max(
                usual.gpu_layers - grown.gpu_layers, usual.whole_layers - grown.whole_layers
            )
            costly.append((size, moved))
    chosen = max(grown_context(first, tokens, limit), min(at_least, limit))
    return ContextSizes(chosen, usual.context, limit, costly)


def grown_context(context: int, tokens: int, limit: int) -> int:
    """`context`, doubled until `tokens` leave it room. Doubling keeps restarts few."""
    while context < limit and tokens > context * NEARLY_FULL:
        context = min(2 * context, limit)
    return context
