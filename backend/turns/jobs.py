"""The kinds of work that are done ahead of the user, and the goals that each one sets."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

from kvchat.backend.cache_policy import CachePolicy
from kvchat.backend.checkpoints.records import BoundaryKind
from kvchat.backend.images import ends_in_image
from kvchat.backend.prompt.history import History, HistoryMessage
from kvchat.backend.prompt.rendering import PromptRenderer
from kvchat.backend.prompt.save_points import MIN_ATTACHMENT_TOKENS, Prompt, SavePoint, boundary_id
from kvchat.backend.slots.checkpoints import SlotCheckpoints
from kvchat.backend.slots.plan import LONG_MESSAGE, retry_points
from kvchat.backend.tokens import NEGLIGIBLE, Tokens, common_length, starts_with
from kvchat.backend.turns.plan import Goal, Purpose

# A line that is still being typed is read ahead only once it has this many characters.
_LONG_LINE = 500


@dataclass(frozen=True)
class Job:
    history: History
    policy: CachePolicy
    # False when the user is about to branch off an older message.
    at_leaf: bool = True

    @property
    def has_images(self) -> bool:
        return bool(self.history.images)


class CheckSaved(Job):
    """Start the engine and tell whether the history's state is saved. Reads nothing."""


class Resume(Job):
    """Have a slot hold the history, by restoring and reading, and save what was read."""


class EnsureSaved(Job):
    """Read and save the history's state if it has no checkpoint. Otherwise leave the slot alone."""


class Warm(Job):
    """Make every missing checkpoint of the history."""


@dataclass(frozen=True)
class ReadAhead(Resume):
    """Resume, then read the start of a message that is still being typed."""

    draft: HistoryMessage = HistoryMessage("user", ())  # noqa: RUF009

    @property
    def has_images(self) -> bool:
        return bool(self.draft.images or self.history.images)


@dataclass(frozen=True)
class SaveTurn(Job):
    """Read on from the reply that was just generated to the next boundary, and save there."""

    # Once the pause has passed, the save is made whatever it costs.
    may_wait_for_pause: bool = True


class JobGoals:
    """What one job wants of one engine."""

    def __init__(self, checkpoints: SlotCheckpoints, job: Job) -> None:
        self._checkpoints, self._job = checkpoints, job
        self._renderer = PromptRenderer(checkpoints.engine, checkpoints.image_prompts)
        self._context = checkpoints.engine.about.context_size or 2**31
        # The furthest state that the next request is sure to begin with.
        self.tokens, self.end = self._destination()
        self._prompt = Prompt(
            self._renderer, job.history, job.policy, self.tokens, checkpoints.find_boundary
        )
        self.draft = self._draft(job.draft) if isinstance(job, ReadAhead) else None

    @property
    def fits(self) -> bool:
        return self._fits(len(self.tokens))

    @property
    def last_question_start(self) -> int:
        return self._prompt.question_start(self._job.history.last_question)

    def each(self, back_to_back: bool, is_hurried: bool, is_saved: bool) -> Iterator[Goal]:
        """In order. `is_saved` says whether the destination has a checkpoint already."""
        job, length = self._job, len(self.tokens)
        if isinstance(job, Warm):
            for point in self._prompt.boundaries_after(0):
                if self._fits(point.position):
                    yield self._to(Purpose.SAVE, self.tokens[: point.position], point, True)
        if self.fits and length > NEGLIGIBLE:
            # A hurried job leaves these states out, except in a tool turn: a quick tool hurries
            # every step's job, and the save at the end of the turn starts from these states.
            if not is_saved and (job.history.last_step or not is_hurried):
                yield from self._for_last_reply()
            may_wait = isinstance(job, SaveTurn) and job.may_wait_for_pause
            is_optional = may_wait or (is_saved and not isinstance(job, Resume))
            purpose = Purpose.SAVE if is_optional else Purpose.HOLD
            goal = self._to(purpose, self.tokens, self.end, back_to_back)
            yield replace(goal, may_wait_for_pause=may_wait)
        if self.draft:
            yield Goal(Purpose.READ_AHEAD, self.draft, old=length)

    def _to(self, purpose: Purpose, tokens: Tokens, end: SavePoint, back_to_back: bool) -> Goal:
        shared = common_length(tokens, self.tokens)
        is_unanswered = end is self.end and end.kind is BoundaryKind.RETRY

        def points(position: int, agreed: int) -> list[SavePoint]:
            if position >= shared:
                return []
            return [
                at for at in self._prompt.points_after(position, agreed) if at.position < shared
            ]

        return Goal(
            purpose,
            tokens,
            old=len(tokens),
            points=points,
            end=end,
            progress=self._prompt.within_text(0, BoundaryKind.PROGRESS),
            back_to_back_until=len(tokens) + back_to_back,
            # The slot may hold these very tokens, followed by a reply.
            ends_in_reply=end.kind is BoundaryKind.CONTINUE or is_unanswered,
        )

    def _destination(self) -> tuple[Tokens, SavePoint]:
        job, renderer = self._job, self._renderer
        history, count = job.history, len(job.history.messages)
        awaits_results = awaits_reply = False
        if isinstance(job, SaveTurn):
            awaits_results = bool(history.last_step) and not history.messages[-1].interrupted
        elif count and job.at_leaf and not isinstance(job, ReadAhead):
            awaits_reply = history.messages[-1].role == "user"
        if job.policy.exact and (awaits_results or awaits_reply):
            # An exact chat has states only where user messages begin.
            count = history.last_question
            tokens, kind = renderer.boundary(history.first(count)), BoundaryKind.MESSAGE
        elif awaits_results:
            tokens, kind = renderer.step_boundary(history), BoundaryKind.STEP
        elif awaits_reply:
            tokens = self._checkpoints.image_prompts.at_most(renderer.tokens(history)[:-1])
            kind = BoundaryKind.RETRY
        else:
            tokens, kind = renderer.boundary(history), BoundaryKind.MESSAGE
        end_id = replace(boundary_id(job.policy, history, count, kind), latest=job.at_leaf)
        return tokens, SavePoint(len(tokens), end_id)

    def _for_last_reply(self) -> Iterator[Goal]:
        """The states for retrying the last reply, and for continuing it if it was stopped."""
        history, renderer, checkpoints = self._job.history, self._renderer, self._checkpoints
        count, roles = len(history.messages), [each.role for each in history.messages[-2:]]
        if checkpoints.exact or roles != ["user", "assistant"]:
            return
        wanted: list[tuple[Tokens, int, BoundaryKind]] = []
        can_cut_back = checkpoints.namespace.can_cut_back
        prompt = None if can_cut_back else renderer.tokens(history.first(count - 1))
        if prompt and len(prompt) - self.last_question_start > LONG_MESSAGE:
            slides = checkpoints.engine.about.family not in ("hybrid", "recurrent")
            # The template may rewrite a whole tool turn at its end, but not the user's message.
            later = renderer.boundary(history) if history.last_step else self.tokens
            *earlier, last = retry_points(prompt, later, slides)
            if earlier and earlier[0] > self.last_question_start + NEGLIGIBLE:
                wanted.append((prompt[: earlier[0]], count - 1, BoundaryKind.RETRY_BASE))
            wanted.append((prompt[:last], count - 1, BoundaryKind.RETRY))
        if history.messages[-1].interrupted and not history.last_step:
            tokens = renderer.tokens(history)[:-1]
            if not (can_cut_back and starts_with(self.tokens, tokens)):
                wanted.append((tokens, count, BoundaryKind.CONTINUE))
        for tokens, after, kind in wanted:
            if self._fits(len(tokens)) and not ends_in_image(tokens):
                end = SavePoint(len(tokens), self._prompt.id(after, kind))
                yield self._to(Purpose.SAVE, tokens, end, back_to_back=False)

    def _draft(self, draft: HistoryMessage) -> Tokens | None:
        """What is worth reading of the message that is being typed, if anything is."""
        checkpoints, history, length = self._checkpoints, self._job.history, len(self.tokens)
        if checkpoints.exact or (draft.images and not checkpoints.engine.vision):
            return None
        # Only a dense state can take back a change, so others leave the line being typed alone.
        finished, _, unfinished = draft.text.rpartition("\n")
        is_settled = len(unfinished) >= _LONG_LINE or checkpoints.namespace.can_cut_back
        text = draft.text if is_settled or not finished else finished
        tokens = self._renderer.opening(history, draft, len(text.rstrip()))
        if not self._fits(len(tokens)):
            return None
        if draft.attachments_length:
            # Sending saves the state after the attachments, so reading must not pass that point.
            attached = self._renderer.opening(history, draft, draft.attachments_length)
            if len(attached) >= length + MIN_ATTACHMENT_TOKENS:
                tokens = attached
        is_worthwhile = len(tokens) > length + LONG_MESSAGE and self._fits(len(tokens))
        return tokens if is_worthwhile and starts_with(tokens, self.tokens) else None

    def _fits(self, length: int) -> bool:
        return length + 1 < self._context
