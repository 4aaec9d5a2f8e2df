"""A window on a long list of entries that lays out only those that it shows."""

from collections.abc import Iterator, Sequence
from itertools import islice

from textual.cache import LRUCache

from kvchat.tui.render.entries import Entry, EntryRenderer, MessageEntry, estimate_height
from kvchat.tui.render.rows import Row

# An entry's index and a row within it. A line number would shift as estimated heights are measured.
RowAddress = tuple[int, int]


class Viewport:
    """Owns the transcript's scroll position, its folds and its cache of laid-out rows."""

    def __init__(self) -> None:
        self.entries: list[Entry] = []
        self.height = 0
        # None follows the end.
        self.top: RowAddress | None = None
        self._width = 0
        self._renderer = EntryRenderer(0)
        self._indices: dict[str, int] = {}
        self._unfolded: set[str] = set()
        self._as_source: set[str] = set()
        self._cache: LRUCache[str, tuple[Entry, list[Row]]] = LRUCache(256)
        self._estimates: list[int] | None = None

    def resize(self, width: int, height: int) -> None:
        if height != self.height and self.entries:
            # Its live reasoning depends on the height.
            self._cache.discard(self.entries[-1].id)
        self.height = height
        if width != self._width:
            if self.top:
                self.top = (self.top[0], self.top[1] * self._width // max(width, 1))
            self._width, self._renderer, self._estimates = width, EntryRenderer(width), None
            self._cache.clear()

    def set_entries(self, entries: Sequence[Entry]) -> None:
        held = self.entries[self.top[0]].id if self.top else ""
        self.entries, self._estimates = list(entries), None
        self._indices = {entry.id: index for index, entry in enumerate(entries)}
        if self.top:
            index = self._indices.get(held, self.top[0])
            self.top = (index, self.top[1]) if index < len(entries) else None

    def replace(self, entry: Entry) -> None:
        if (index := self.index_of(entry.id)) is not None:
            self.entries[index] = entry

    def index_of(self, entry_id: str | None) -> int | None:
        return self._indices.get(entry_id or "")

    def toggle(self, index: int) -> None:
        """Fold or unfold an entry without moving what is above it."""
        self.top = self.first()
        self._unfolded ^= {self.entries[index].id}
        self._cache.discard(self.entries[index].id)

    def toggle_source(self, index: int) -> None:
        """Show an entry as it was written, or rendered again."""
        self.top = self.first()
        self._as_source ^= {self.entries[index].id}
        self._cache.discard(self.entries[index].id)

    def rows(self, index: int) -> list[Row]:
        entry = self.entries[index]
        cached = self._cache.get(entry.id)
        if cached is None or cached[0] != entry:
            unfolded, source = entry.id in self._unfolded, entry.id in self._as_source
            cached = (entry, self._renderer.rows(entry, unfolded, source, self._free_rows(index)))
            self._cache.discard(entry.id)
            self._cache[entry.id] = cached
        return cached[1]

    def walk(self, start: RowAddress) -> Iterator[tuple[RowAddress, Row]]:
        first, line = start
        for index in range(first, len(self.entries)):
            rows = self.rows(index)
            for number in range(line, len(rows)):
                yield (index, number), rows[number]
            line = 0

    def visible(self) -> list[tuple[RowAddress, Row]]:
        if self.top is not None:
            self.top = (self.top[0], min(self.top[1], len(self.rows(self.top[0])) - 1))
            if self.top >= self._last_page():
                self.top = None
        return list(islice(self.walk(self.first()), self.height))

    def first(self) -> RowAddress:
        return self.top or self._last_page()

    def scroll(self, lines: int) -> None:
        if self.entries:
            self.top = self._moved(self.first(), lines)

    def reveal(self, index: int) -> None:
        """Scroll as little as will show the entry, or its start if it is too tall."""
        lowest = self._moved((index, len(self.rows(index))), -self.height)
        self.top = min(max(self.first(), lowest), (index, 0))

    def progress(self) -> tuple[float, float]:
        """Where the view starts and how much it shows, as shares of the whole."""
        heights = self._heights()
        index, line = self.first()
        above = sum(heights[:index]) + heights[index] * line / len(self.rows(index))
        whole = max(sum(heights), 1)
        return above / whole, self.height / whole

    def seek(self, share: float) -> None:
        heights = self._heights()
        lines = share * sum(heights)
        self.top = None
        for index, height in enumerate(heights):
            if lines < height:
                self.top = (index, int(max(lines, 0) / height * len(self.rows(index))))
                return
            lines -= height

    def _free_rows(self, index: int) -> int:
        """The rows that a streaming reply can take while what it answers stays in view."""
        entry = self.entries[index]
        if not (isinstance(entry, MessageEntry) and entry.streaming):
            return 0
        above = len(self.rows(index - 1)) if index else 0
        return self.height - min(above, self.height // 3)

    def _heights(self) -> list[int]:
        if self._estimates is None:
            self._estimates = [estimate_height(each.text, self._width) + 2 for each in self.entries]
        if self._estimates:
            self._estimates[-1] = len(self.rows(len(self.entries) - 1))
        return self._estimates

    def _last_page(self) -> RowAddress:
        return self._moved((len(self.entries), 0), -self.height) if self.entries else (0, 0)

    def _moved(self, place: RowAddress, lines: int) -> RowAddress:
        index, line = place[0], place[1] + lines
        while line < 0 and index > 0:
            index -= 1
            line += len(self.rows(index))
        while index < len(self.entries) - 1 and line >= len(self.rows(index)):
            line -= len(self.rows(index))
            index += 1
        return min(index, len(self.entries) - 1), max(line, 0)
