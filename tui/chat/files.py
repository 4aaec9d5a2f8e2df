"""The material about to be attached, and what it will cost."""

from collections.abc import Callable, Hashable, Iterable, Sequence
from functools import partial
from typing import TYPE_CHECKING, NamedTuple, TypeAlias

from kvchat.backend.errors import KvchatError
from kvchat.sessions.attachments.sources import Address, File, Source, source_name
from kvchat.sessions.chat.records import Attachment
from kvchat.tui.jobs import JobRunner
from kvchat.tui.printable import one_line
from kvchat.tui.render.rows import Span
from kvchat.tui.wording import material_facts

if TYPE_CHECKING:
    from kvchat.sessions.attachments.material import Material

# Something to read, or what has been read and cannot be again: a command's output, a fetched page.
Pending: TypeAlias = "Source | Material"
# Gives a number of tokens, and whether it is an estimate.
TokenCounter = Callable[[Sequence[Attachment]], tuple[int, bool]]
# Gives what would be sent of some attachments: of files that the model has, only their changes.
OnlyChanges = Callable[[Sequence[Attachment]], tuple[Attachment, ...]]


class _Cost(NamedTuple):
    tokens: int
    is_estimate: bool
    material: "Material"
    sent: tuple[Attachment, ...]


class PendingMaterial:
    """Owns what has been read for the draft, and its token counts, found in the background."""

    def __init__(self, jobs: JobRunner, on_measured: Callable[[], None]) -> None:
        self._jobs = jobs
        self._on_measured = on_measured
        self._costs: dict[Pending, _Cost | KvchatError | None] = {}
        self._read: dict[Pending, tuple[Hashable, Material]] = {}
        self._counted_by: object = None

    def read(self, item: Pending) -> "Material":
        """From any thread. Raises KvchatError. Files are read again only if they have changed."""
        from kvchat.sessions.attachments.material import Material, read_source

        if isinstance(item, Material):
            return item
        version, known = _version(item), self._read.get(item)
        if not known or known[0] != version:
            self._read[item] = known = version, read_source(item)
        return known[1]

    def track(
        self,
        items: Iterable[Pending],
        count: TokenCounter,
        only_changes: OnlyChanges,
        engine: object,
    ) -> None:
        """Measure what is new, or all for another `engine`, and forget what is no longer named."""
        known, self._costs = self._costs, {}
        is_stale, self._counted_by = engine != self._counted_by, engine
        for item in items:
            self._costs[item] = known.get(item)
            # An address that is still being typed, or came in a paste, must not be fetched.
            if (is_stale or item not in known) and not isinstance(item, Address):
                record = partial(self._record, item)
                measure = partial(self._measure, item, count, only_changes)
                self._jobs.run(measure, record, record, group=item)
        if self._costs:
            self._read = {
                item: read for item, read in list(self._read.items()) if item in self._costs
            }

    @property
    def attachments(self) -> list[Attachment]:
        """All that has been measured, with the deletions that it brings along."""
        costs = [cost for cost in self._costs.values() if isinstance(cost, _Cost)]
        return [each for cost in costs for each in (*cost.material.attachments, *cost.sent)]

    def count_again(self) -> None:
        """Have the next `track` measure everything anew."""
        self._counted_by = object()

    def needs_recount(self, engine: object) -> bool:
        """Whether the counts are from before this engine, and so estimates or another model's."""
        return bool(self._costs) and engine != self._counted_by

    def fit(self, room: int | None) -> bool:
        """Whether all is measured, and the context has room for it."""
        costs = [cost for cost in self._costs.values() if isinstance(cost, _Cost)]
        is_measured = len(costs) == len(self._costs)
        return is_measured and (room is None or sum(cost.tokens for cost in costs) <= room)

    def lines(self, room: int | None) -> list[list[Span]]:
        """What to show above the editor. `room` is how many tokens the context has left."""
        lines: list[list[Span]] = []
        for item, cost in self._costs.items():
            lines.append([(f"+ {one_line(pending_name(item))}", "primary"), _described(item, cost)])
            if isinstance(cost, _Cost) and cost.material.left_out_summary:
                lines.append([(f"  left out: {one_line(cost.material.left_out_summary)}", "muted")])
        total = sum(cost.tokens for cost in self._costs.values() if isinstance(cost, _Cost))
        if room is not None and total > max(room, 0):
            problem = f"{total:,} tokens, and the context has room for {max(room, 0):,}"
            lines.insert(0, [(f"Too long: {problem}", "warning"), (" · send to choose", "muted")])
        return lines

    def _measure(self, item: Pending, count: TokenCounter, only_changes: OnlyChanges) -> _Cost:
        material = self.read(item)
        sent = only_changes(material.attachments)
        return _Cost(*count(sent), material, sent)

    def _record(self, item: Pending, cost: _Cost | KvchatError) -> None:
        if item in self._costs:
            self._costs[item] = cost
            self._on_measured()


def pending_name(item: Pending) -> str:
    return source_name(item) if isinstance(item, Source) else item.name


def _version(source: Source) -> Hashable:
    """Changes whenever the source's files do. An address is always fetched anew."""
    from kvchat.sessions.attachments.material import list_folder
    from kvchat.sessions.attachments.origins import stamp_before_reading

    if isinstance(source, Address):
        return object()
    paths = [source.path] if isinstance(source, File) else [e.path for e in list_folder(source)]
    return tuple((path, stamp_before_reading(path) or object()) for path in paths)


def _described(item: Pending, cost: _Cost | KvchatError | None) -> Span:
    if isinstance(item, Address):
        return " · fetched when you send; /attach counts it first", "muted"
    if cost is None:
        return " · counting tokens…", "muted"
    if isinstance(cost, KvchatError):
        return f" · {one_line(cost.problem)}", "error"
    facts = material_facts(cost.material, cost.sent, cost.tokens, cost.is_estimate)
    return "".join(f" · {one_line(fact)}" for fact in facts), "muted"
