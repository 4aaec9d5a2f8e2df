"""What going on from each message would have the engine read again, and what shortening takes."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import NamedTuple

from kvchat.backend.prompt.history import ROOT_TAG
from kvchat.backend.tokens import NEGLIGIBLE
from kvchat.backend.turns.coverage import Coverage
from kvchat.backend.units import format_seconds
from kvchat.sessions.chat.records import BranchCost
from kvchat.sessions.chat.tools import ChatTools
from kvchat.sessions.chat.tree import Tree
from kvchat.sessions.conversation.compaction import forecast
from kvchat.sessions.conversation.histories import (
    branch_tag,
    context_path,
    estimate_message,
    estimate_tokens,
    with_results_as_seen,
)

# A way of shortening that takes longer is never the one suggested.
_LONG_SECONDS = 300
# The same, where the engine's speed is not known: a CPU may read only 30 tokens a second.
_LONG_TOKENS = 9000


class ShorteningCost(NamedTuple):
    """An estimate of the work before the next reply can begin. No `seconds` without a speed."""

    tokens: int
    seconds: float | None

    @property
    def is_long(self) -> bool:
        return self.tokens > _LONG_TOKENS if self.seconds is None else self.seconds > _LONG_SECONDS


def suggested_way(costs: Mapping[str, ShorteningCost]) -> str | None:
    """A summary keeps more, so it comes first unless it is slow. None if both ways are."""
    return next((way for way, cost in costs.items() if not cost.is_long), None)


def describe_cost(cost: BranchCost) -> str:
    tokens = f"{'about ' if cost.estimated else ''}{cost.tokens:,} tokens"
    return tokens + (f", which takes about {format_seconds(cost.seconds)}" if cost.seconds else "")


class Costs:
    """Estimates for one chat with one choice of settings and tools. They need no engine.

    `preamble_tokens` is the size of all that comes before the messages.
    """

    def __init__(
        self, tree: Tree, tools: ChatTools, preamble_tokens: int, coverage: Coverage | None
    ) -> None:
        self._tree = Tree(with_results_as_seen(list(tree), tools)) if tools.result_limit else tree
        self._preamble_tokens = preamble_tokens
        self._is_known = coverage is not None
        self._coverage = coverage or Coverage({})

    def after(self, message_id: str) -> BranchCost:
        return self._of_boundaries()[message_id]

    def of_branches(self) -> dict[str, BranchCost]:
        """For each message, the cost of branching at it. Empty if no engine has saved here."""
        costs = self._of_boundaries() if self._is_known else {}
        branches = {m.id: costs[tag] for m in self._tree if (tag := branch_tag(m)) in costs}
        return branches | dict(self._with_attachments(branches))

    def _with_attachments(self, costs: dict[str, BranchCost]) -> Iterator[tuple[str, BranchCost]]:
        """An edit keeps its attachments, which are read again unless a state holds them."""
        coverage = self._coverage
        covered = _covered(self._tree, coverage) if coverage.can_cut_back else set()
        for message in self._tree:
            if not (message.role == "user" and message.attachments and message.id in costs):
                continue
            state, before = coverage.attachments.get(message.id), costs[message.id]
            if message.id in covered or (state and state.saved):
                yield message.id, BranchCost(0, 0.0)
            else:
                attached = estimate_message(replace(message, text=""))
                yield message.id, _cost(before.tokens + attached, coverage, estimated=True)

    def of_shortening(
        self, end: str | None, context_size: int | None, prompt_tokens: int | None, steered: bool
    ) -> dict[str, ShorteningCost]:
        """Raises InputError if the branch that ends at message `end` cannot be shortened."""
        path, boundaries = self._tree.path(end), self._of_boundaries()
        estimate = self._preamble_tokens + sum(map(estimate_message, context_path(path)))
        scale = prompt_tokens / estimate if prompt_tokens and estimate else 1
        work = forecast(
            path,
            None if steered else self._tree.prepared_summary(end),
            round(self._preamble_tokens * scale),
            context_size,
            lambda text: (round(estimate_tokens(text) * scale), False),
            lambda message: boundaries[message.id].tokens,
        )
        speeds = (each.run.tokens_per_second for each in reversed(path) if each.run)
        writing = next(filter(None, speeds), None)
        costs = {}
        for way, (read, written) in work.items():
            seconds = self._coverage.speed.read_seconds(read)
            if seconds is not None and written:
                seconds = seconds + written / writing if writing else None
            costs[way] = ShorteningCost(read + written, seconds)
        return costs

    def _of_boundaries(self) -> dict[str, BranchCost]:
        """The cost of the boundary after each message, and of the root's."""
        tree, coverage = self._tree, self._coverage
        known, covered = coverage.boundaries, _covered(tree, coverage)
        root = known[ROOT_TAG].length if ROOT_TAG in known else self._preamble_tokens
        # For each boundary: its length, and that of the nearest one before it that can be restored.
        spans = {ROOT_TAG: (root, root if ROOT_TAG in covered else 0)}
        for message in tree:
            if message.role == "summary":
                before, restorable = spans[ROOT_TAG]
                length = before + sum(map(estimate_message, context_path(tree.path(message.id))))
            else:
                before, restorable = spans[message.parent_id or ROOT_TAG]
                length = before + estimate_message(message)
            if boundary := known.get(message.id):
                length = boundary.length
            spans[message.id] = (length, length if message.id in covered else restorable)
        return {
            tag: _cost(length - restorable, coverage, estimated=tag not in known)
            for tag, (length, restorable) in spans.items()
        }


def _covered(tree: Tree, coverage: Coverage) -> set[str]:
    """The boundaries that can be restored: those saved, and earlier ones if states can be cut."""
    covered = {tag for tag, boundary in coverage.boundaries.items() if boundary.saved}
    if coverage.can_cut_back:
        for message in reversed(list(tree)):
            if message.id in covered or coverage.has_retry_state(message.id):
                is_fresh_start = message.role == "summary"
                covered.add(ROOT_TAG if is_fresh_start else message.parent_id or ROOT_TAG)
    return covered


def _cost(tokens: int, coverage: Coverage, estimated: bool) -> BranchCost:
    if tokens <= NEGLIGIBLE:
        return BranchCost(0, 0.0)
    return BranchCost(tokens, coverage.speed.read_seconds(tokens), estimated)
