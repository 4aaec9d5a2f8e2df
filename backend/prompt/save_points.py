"""A prompt's tokens, and the points along them at which a state may be saved.

Finding a point costs calls to the engine's template, so each is worked out only when it is needed.
"""

from bisect import bisect_right
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import pairwise

from kvchat.backend.cache_policy import CachePolicy, Keep
from kvchat.backend.checkpoints.records import BoundaryId, BoundaryKind, BoundaryRecord
from kvchat.backend.prompt.history import History
from kvchat.backend.prompt.parts import File
from kvchat.backend.prompt.rendering import PromptRenderer
from kvchat.backend.prompt.text_positions import TextPositions
from kvchat.backend.tokens import NEGLIGIBLE, Tokens, common_length, ends_of, token_digest

# Up to this many boundaries are quicker to render one by one.
_FEW = 3
# Attachments of fewer tokens are not worth a state of their own.
MIN_ATTACHMENT_TOKENS = 32
# Two prompts must share this much of a message before the place where they differ gets a state.
MIN_SHARED_TOKENS = 64
# Progress is saved at the end of a file, unless this many tokens pass without one.
MIN_PROGRESS_TOKENS = 2048
# Without files, the save policy chooses among points that are this far apart.
_PROGRESS_CHOICES_EVERY = 256


@dataclass(frozen=True)
class SavePoint:
    # How many tokens come before it.
    position: int
    id: BoundaryId

    @property
    def kind(self) -> BoundaryKind:
        return self.id.kind


def boundary_id(
    policy: CachePolicy, history: History, count: int, kind: BoundaryKind = BoundaryKind.MESSAGE
) -> BoundaryId:
    """The id of a state that follows the first `count` messages."""
    tag = history.tag_after(count)
    return BoundaryId(policy.owner, history.prompt_digest, tag, kind, group=policy.group)


class Prompt:
    """`tokens` are the history's own, or those that every prompt that goes on from it starts with.

    `find_boundary` gives a boundary as the cache remembers it, which spares rendering it again.
    """

    def __init__(
        self,
        renderer: PromptRenderer,
        history: History,
        policy: CachePolicy,
        tokens: Tokens,
        find_boundary: Callable[[BoundaryId], BoundaryRecord | None],
    ) -> None:
        self.tokens = tokens
        self._renderer = renderer
        self._history = history
        self._policy = policy
        self._find_boundary = find_boundary
        self._question_starts: dict[int, int] = {}
        # Warming asks for the points again for each of its goals, and one guess serves them all.
        self._has_guessed = False
        self._attachment_ends: dict[int, SavePoint | None] = {}

    def question_start(self, count: int) -> int:
        """How many of the tokens lie before the user message that follows `count` messages."""
        if self._history.is_text:
            # The history has the whole prompt as one message, so this is the last one within it.
            return self.user_markers[-1] if self.user_markers else 0
        if count not in self._question_starts:
            self._question_starts[count] = self._locate(
                self.id(count), lambda: self._renderer.boundary(self._history.first(count))
            )
        return self._question_starts[count]

    @cached_property
    def user_markers(self) -> list[int]:
        """In a text completion, user messages show only as the template's marker. Their ends."""
        marker = self._renderer.user_marker(self._history)
        ends = ends_of(marker, self.tokens) if marker else []
        return [end for end in ends if end < len(self.tokens)]

    def attachments_end(self, count: int) -> SavePoint | None:
        """The end of the attachments of the user message that follows `count` messages."""
        if count not in self._attachment_ends:
            self._attachment_ends[count] = self._find_attachments_end(count)
        return self._attachment_ends[count]

    @cached_property
    def last_step(self) -> SavePoint | None:
        """Where the tool results that end the history begin."""
        if (count := self._history.last_step) is None:
            return None
        step = replace(self.id(count, BoundaryKind.STEP), latest=True)
        calls = self._history.first(count)
        return SavePoint(self._locate(step, lambda: self._renderer.step_boundary(calls)), step)

    def points_after(self, position: int, agreed: int) -> list[SavePoint]:
        """All points beyond `position`, in order. A stored state shares `agreed` tokens."""
        points = self.boundaries_after(position)
        # An exact chat's bits depend on where its reading is split, so that must never change.
        if self._policy.exact:
            return points
        if divergence := self._divergence(position, agreed, points):
            points.append(divergence)
        points += self._progress_after(position, points)
        return sorted(points, key=lambda point: point.position)

    def boundaries_after(self, position: int) -> list[SavePoint]:
        """Where user messages begin and their attachments end, beyond `position`."""
        position = max(position, NEGLIGIBLE)
        if self._history.is_text:
            return [self._at_marker(end) for end in self.user_markers if end > position]
        counts = self._history.questions()
        if self._policy.is_served and not self._policy.exact and counts[:1] != [0]:
            # Another program may put a greeting or a note before the first user message, and
            # vary it. The end of the system prompt then needs a state of its own.
            counts.insert(0, 0)
        begun = len(counts)
        if counts and self.question_start(counts[-1]) > position:
            begun = bisect_right(counts, position, key=self.question_start)
        if len(counts) - begun > _FEW and not self._has_guessed:
            self._guess_question_starts()
        points = []
        # `position` may be short of the end of the attachments of the last message begun.
        for count in counts[max(begun - 1, 0) :]:
            start = SavePoint(self.question_start(count), self.id(count))
            for point in (start, self.attachments_end(count)):
                if point and position < point.position < len(self.tokens):
                    points.append(point)
                    position = point.position
        return points

    def id(self, count: int, kind: BoundaryKind = BoundaryKind.MESSAGE) -> BoundaryId:
        return boundary_id(self._policy, self._history, count, kind)

    def within_text(self, position: int, kind: BoundaryKind) -> SavePoint:
        """A point of which there may be many. Deleting any message before it erases its state."""
        last = self.id(len(self._history.messages), kind)
        return SavePoint(position, replace(last, position=position))

    def _divergence(
        self, position: int, agreed: int, boundaries: list[SavePoint]
    ) -> SavePoint | None:
        """The start of the file, piped input or line in which a stored prompt first differs."""
        if not position + NEGLIGIBLE < agreed < len(self.tokens) - NEGLIGIBLE:
            return None
        starts = [each.position for each in boundaries if each.kind is BoundaryKind.MESSAGE]
        starts.append(self.question_start(self._history.last_question))
        message_start = max((start for start in starts if start <= agreed), default=0)
        earliest = max(position + NEGLIGIBLE + 1, message_start + MIN_SHARED_TOKENS)
        for start in self._text.starts_around(agreed) if agreed >= earliest else ():
            if start >= earliest:
                return self.within_text(start, BoundaryKind.DIVERGENCE)
        return None

    def _progress_after(self, position: int, others: list[SavePoint]) -> list[SavePoint]:
        """The ends of files, and evenly spaced points where no file ends for a long stretch."""
        end, every = len(self.tokens), _PROGRESS_CHOICES_EVERY
        is_long = end - position > MIN_PROGRESS_TOKENS
        has_files = is_long and any(each.parts_of(File) for each in self._history.messages)
        file_ends = [at for at in self._text.file_ends() if at > position] if has_files else []
        choices = list(file_ends)
        for start, stop in pairwise([position, *file_ends, end]):
            if not file_ends or stop - start > 2 * MIN_PROGRESS_TOKENS:
                choices += range(start + every, stop, every)
        # Shortly before another point, progress would be a second save for almost nothing.
        taken = sorted([*(point.position for point in others), end])
        clear = (
            at for at in choices if at < end and taken[bisect_right(taken, at - 1)] > at + every
        )
        return [self.within_text(at, BoundaryKind.PROGRESS) for at in clear]

    @cached_property
    def _text(self) -> TextPositions:
        return TextPositions(self._renderer, self._history, self.tokens)

    def _find_attachments_end(self, count: int) -> SavePoint | None:
        history = self._history
        message = history.messages[count]
        if self._policy.exact or not (length := message.attachments_length):
            return None
        end_id = self.id(count + 1, BoundaryKind.ATTACHMENTS)
        end = self._locate(
            end_id, lambda: self._renderer.opening(history.first(count), message, length)
        )
        # A pile keeps no other state, so even its shortest file gets this one.
        fewest = 1 if self._policy.keep is Keep.ATTACHMENTS else MIN_ATTACHMENT_TOKENS
        is_worthwhile = self.question_start(count) + fewest <= end < len(self.tokens)
        return SavePoint(end, end_id) if is_worthwhile else None

    def _locate(self, point: BoundaryId, render: Callable[[], Tokens]) -> int:
        known = self._find_boundary(point)
        if known and known.fits(self.tokens):
            return known.length
        return common_length(render(), self.tokens)

    def _at_marker(self, end: int) -> SavePoint:
        return SavePoint(end, replace(self.id(0), message_tag=token_digest(self.tokens[:end])))

    def _guess_question_starts(self) -> None:
        """Find all in one pass, since rendering each would take time quadratic in the history."""
        guesses = self._renderer.boundary_guesses(self._history, self.tokens)
        self._has_guessed = True
        counts = list(guesses)
        checked = counts[:1] + counts[len(counts) // 2 :][:1] + counts[-1:]
        if all(guesses[count] == self.question_start(count) for count in checked):
            self._question_starts = guesses | self._question_starts
