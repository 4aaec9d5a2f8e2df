"""The context that an engine starts with, and how far it may grow. Pure functions.

A state restores bit for bit into a larger context. So an engine starts with a modest one, and is
started again with a larger one when a chat needs that.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from kvchat.backend.engine.fit import Load, fit, longest_context, longest_context_at_no_cost
from kvchat.backend.gpu.devices import Device

# A context that is fuller than this is due to grow.
NEARLY_FULL = 0.8


@dataclass(frozen=True)
class ContextSizes:
    """All in tokens. They are worked out before the engine starts, while its memory is free."""

    # What the engine is started with.
    chosen: int = 0
    # What it would be started with for a short chat that sets no `ctx_size`.
    usual: int = 0
    # The most that it may grow to without asking the user.
    limit: int = 0
    # Larger contexts that the memory holds, each with the number of layers that it moves off the
    # GPU, wholly or only their experts.
    costly: Sequence[tuple[int, int]] = ()

    def after_failure(self) -> "ContextSizes | None":
        """What to try if the engine could not start with a grown context. It then grows no more."""
        if not self.usual < self.chosen <= self.limit:
            return None
        smaller = max(self.chosen // 2, self.usual)
        return replace(self, chosen=smaller, limit=smaller, costly=())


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
