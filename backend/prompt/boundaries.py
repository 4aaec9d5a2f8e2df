"""The boundaries along one prompt, worked out only as they are needed."""

from bisect import bisect_right
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace

from kvchat.backend.checkpoints.records import BoundaryId, BoundaryKind, BoundaryRecord
from kvchat.backend.prompt.history import History
from kvchat.backend.prompt.rendering import PromptRenderer
from kvchat.backend.tokens import NEGLIGIBLE, Tokens, common_length, ends_of, token_digest

# Up to this many boundaries are quicker to render one by one.
_FEW = 3
# Attachments of fewer tokens are not worth a state of their own.
LEAST_MATERIAL = 32


@dataclass(frozen=True)
class Boundary:
    """A point at which a state may be saved."""

    id: BoundaryId
    tokens: Tokens


class Boundaries:
    """Finds in `tokens` where each user message of `history` begins, and its attachments end."""

    def __init__(
        self,
        renderer: PromptRenderer,
        history: History,
        tokens: Tokens,
        recall: Callable[[BoundaryId], BoundaryRecord | None],
    ) -> None:
        self._renderer = renderer
        self._history = history
        self._tokens = tokens
        self._recall = recall
        self._lengths: dict[int, int] = {}
        self._materials: dict[int, Boundary | None] = {}

    def length(self, count: int) -> int:
        """How many of the tokens lie before the user message that follows `count` messages."""
        if count not in self._lengths:
            known = self._recall(self._history.boundary_id(count))
            if known and known.fits(self._tokens):
                self._lengths[count] = known.length
            else:
                boundary = self._renderer.boundary(self._history.first(count))
                self._lengths[count] = common_length(boundary, self._tokens)
        return self._lengths[count]

    def material(self, count: int) -> Boundary | None:
        """The end of the attachments of the user message that follows `count` messages."""
        if count not in self._materials:
            self._materials[count] = self._find_material(count)
        return self._materials[count]

    def last_step(self) -> Boundary | None:
        """Where the tool results that end the history begin."""
        if (count := self._history.last_step) is None:
            return None
        boundary_id = self._history.boundary_id(count, BoundaryKind.STEP)
        if (known := self._recall(boundary_id)) and known.fits(self._tokens):
            return Boundary(boundary_id, self._tokens[: known.length])
        tokens = self._renderer.step_boundary(self._history.first(count))
        return Boundary(boundary_id, self._tokens[: common_length(tokens, self._tokens)])

    def after(self, position: int) -> Iterator[Boundary]:
        """Each boundary that is beyond `position` and short of the end."""
        if not (counts := self._history.questions()):
            return
        begun = len(counts)
        if self.length(counts[-1]) > position:
            begun = bisect_right(counts, position, key=self.length)
        if len(counts) - begun > _FEW:
            self._guess_all()
        # `position` may be short of the end of the attachments of the last message begun.
        for count in counts[max(begun - 1, 0) :]:
            length = self.length(count)
            if max(position, NEGLIGIBLE) < length < len(self._tokens):
                position = length
                yield Boundary(self._history.boundary_id(count), self._tokens[:length])
            if (material := self.material(count)) and position < len(material.tokens):
                position = len(material.tokens)
                yield material

    def _find_material(self, count: int) -> Boundary | None:
        history = self._history
        # An exact chat's bits depend on where its reading is split, so that must never change.
        if history.policy.exact or not (message := history.messages[count]).attachments_length:
            return None
        boundary_id = history.boundary_id(count + 1, BoundaryKind.ATTACHMENTS)
        if (known := self._recall(boundary_id)) and known.fits(self._tokens):
            length = known.length
        else:
            opening = self._renderer.opening(
                history.first(count), message, message.attachments_length
            )
            length = common_length(opening, self._tokens)
        is_worthwhile = self.length(count) + LEAST_MATERIAL <= length < len(self._tokens)
        return Boundary(boundary_id, self._tokens[:length]) if is_worthwhile else None

    def _guess_all(self) -> None:
        """Find all in one pass, since rendering each would take time quadratic in the history."""
        guesses = self._renderer.boundary_guesses(self._history, self._tokens)
        counts = list(guesses)
        checked = counts[:1] + counts[len(counts) // 2 :][:1] + counts[-1:]
        if all(guesses[count] == self.length(count) for count in checked):
            self._lengths = guesses | self._lengths


class TextBoundaries:
    """The same for a text completion, whose user messages show only as the template's marker."""

    def __init__(self, renderer: PromptRenderer, history: History, tokens: Tokens) -> None:
        self._root = history.boundary_id(0)
        self._tokens = tokens
        marker = renderer.user_marker(history)
        self._ends = [end for end in ends_of(marker, tokens) if end < len(tokens)] if marker else []

    @property
    def has_older_turns(self) -> bool:
        return len(self._ends) > 1

    def length(self, count: int) -> int:
        """Up to the last user message: the history has the whole prompt as one message."""
        return self._ends[-1] if self._ends else 0

    def material(self, count: int) -> None:
        return None

    def last_step(self) -> None:
        return None

    def after(self, position: int) -> Iterator[Boundary]:
        for end in self._ends:
            if end > max(position, NEGLIGIBLE):
                tokens = self._tokens[:end]
                yield Boundary(replace(self._root, message_tag=token_digest(tokens)), tokens)


def boundaries_of(
    renderer: PromptRenderer,
    history: History,
    tokens: Tokens,
    recall: Callable[[BoundaryId], BoundaryRecord | None],
) -> Boundaries | TextBoundaries:
    if history.is_text:
        return TextBoundaries(renderer, history, tokens)
    return Boundaries(renderer, history, tokens, recall)
