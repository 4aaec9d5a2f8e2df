"""A reply from an engine whose slot kvchat controls: its goal, and the counts that it reports."""

from dataclasses import replace

from kvchat.backend.cache_policy import Keep
from kvchat.backend.checkpoints.records import BoundaryKind
from kvchat.backend.errors import Cancelled, ContextOverflow
from kvchat.backend.events import Reading, Restored, SaveState, Status
from kvchat.backend.http.chunks import Chunk
from kvchat.backend.prompt.rendering import PromptRenderer
from kvchat.backend.prompt.save_points import Prompt, SavePoint
from kvchat.backend.replies.counting import Span, count_prompt
from kvchat.backend.replies.miss_reasons import why_missed
from kvchat.backend.replies.prompt_changes import describe_change
from kvchat.backend.replies.request import Request
from kvchat.backend.replies.stream import request_body, stream_reply
from kvchat.backend.slots.checkpoints import SlotCheckpoints
from kvchat.backend.slots.plan import FRAMING_TOKENS, Action
from kvchat.backend.slots.queue import Queue
from kvchat.backend.slots.slot import Slot
from kvchat.backend.tokens import NEGLIGIBLE
from kvchat.backend.turns.execute import Chunks, Executor
from kvchat.backend.turns.plan import Begin, Generate, Goal, Prefill, Purpose, Step

_MIN_ALLOWANCE = 256
_SLOW_RESTORE_BYTES = 256 * 2**20


class Reply:
    """One attempt at a request, on one engine."""

    def __init__(self, checkpoints: SlotCheckpoints, request: Request, queue: Queue) -> None:
        """Tokenises the prompt, and raises ContextOverflow before any slot is taken."""
        self._checkpoints = checkpoints
        self._request = request
        self._queue = queue
        self._engine = engine = checkpoints.engine
        history, renderer = request.history, PromptRenderer(engine, checkpoints.image_prompts)
        self._tokens = tokens = renderer.tokens(history)
        self._context = engine.about.context_size or len(tokens) * 2
        if len(tokens) + 1 >= (largest := engine.about.grows_to or self._context):
            roomy = (each for each in engine.costly_contexts if each.tokens > len(tokens) + 1)
            is_model_limit = largest == engine.trained_context()
            raise ContextOverflow(len(tokens), largest, next(roomy, None), is_model_limit)
        self._prompt = Prompt(
            renderer, history, request.policy, tokens[:-1], checkpoints.find_boundary
        )
        self._question_start = self._prompt.question_start(history.last_question)
        # How many tokens count as reprocessed, and not as new, if they have to be read.
        self._old = self._tokens_of(request.old_message_count)
        self._miss_reason: str | None = None
        # A reply that takes several requests shows the counts of the first request.
        self._is_counted = request.outcome.has_output
        self._allowance = self._most_to_generate()
        self._generated_before = request.outcome.completion_tokens or 0

    @property
    def larger_context(self) -> int | None:
        """The context that the engine must grow to before it answers, if it must."""
        request, wanted = self._request, _MIN_ALLOWANCE
        if request.sampling.has_grammar or request.policy.exact:
            # Such a reply cannot be split into two requests and still come out the same.
            wanted = self._context // 2
        elif request.history.tools:
            wanted = max(wanted, self._context // 8)
        wanted = min(wanted, request.sampling.max_tokens or wanted)
        if wanted <= self._room and request.outcome.filled_context != self._context:
            return None
        return self._engine.larger_context(max(len(self._tokens) + wanted, self._context))

    def save_older_text(self, slot: Slot) -> None:
        """Save what only the slot holds, since growing restarts the engine.

        That is the text of any turns or tool steps that came too quickly to be saved.
        """
        request, checkpoints, prompt = self._request, self._checkpoints, self._prompt
        if request.continues:
            count = len(request.history.messages)
            end = SavePoint(len(prompt.tokens), prompt.id(count, BoundaryKind.CONTINUE))
        else:
            question = SavePoint(self._question_start, prompt.id(request.history.last_question))
            end = prompt.last_step or question
        if checkpoints.read_only or checkpoints.exact or end.position + 1 >= self._context:
            return
        tokens = self._tokens[: end.position]
        if slot.belongs_to(request.policy.owner) and checkpoints.unsaved_tokens(tokens):
            goal = Goal(Purpose.HOLD, tokens, len(tokens), end=end, ends_in_reply=request.continues)
            self._executor = Executor(checkpoints, slot, request.cancel, self)
            self._executor.reach(goal)

    @property
    def need(self) -> int:
        """Tokens of the shared context for the prompt, the reply, its drafts and its save."""
        if self._engine.slots == 1 or self.larger_context:
            return self._context
        reply = self._allowance or self._request.sampling.max_tokens or self._context
        need = len(self._tokens) + reply + self._engine.draft_tokens + FRAMING_TOKENS
        checkpoint = self._checkpoints.lookup(self._prompt.tokens).checkpoint
        return min(max(need, checkpoint.length if checkpoint else 0), self._context)

    def run(self, slot: Slot) -> bool:
        """False if the reply ended only for want of room, and the rest is to be asked for."""
        request, outcome, checkpoints = self._request, self._request.outcome, self._checkpoints
        body = request_body(self._engine, request)
        if self._allowance:
            body["max_tokens"] = self._allowance
        self._executor = Executor(checkpoints, slot, request.cancel, self)
        with checkpoints.cache.packer.paused() as self._resume_packing:
            self._executor.answer(self._goal(), body, self._stream)
        if request.policy.keep is Keep.ATTACHMENTS:
            self._report_refused_save()
        reused = outcome.counts.reused_tokens
        if outcome.counts.cache_source == "disk" and reused and not self._is_counted:
            seconds = checkpoints.speed.read_seconds(reused)
            checkpoints.cache.boundary_index.add_savings(reused, seconds or 0)
        if not self._has_used_allowance:
            return True
        outcome.filled_context = self._context if self._allowance == self._room else None
        return False

    @property
    def _has_used_allowance(self) -> bool:
        outcome, allowance = self._request.outcome, self._allowance
        used = (outcome.completion_tokens or 0) - self._generated_before
        return allowance is not None and used >= allowance and outcome.finish_reason == "length"

    def _report_refused_save(self) -> None:
        """No save follows this reply, so nothing else would tell that a checkpoint is missing."""
        self._checkpoints.cache.packer.finish()
        if (save := self._executor.last_save) and (problem := save.result()):
            self._request.report(SaveState("unsaved", len(self._tokens), problem))

    def _goal(self) -> Goal:
        request, length = self._request, len(self._tokens)
        step = self._prompt.last_step
        old = max(self._old, step.position if step else self._question_start)
        return Goal(
            Purpose.REPLY,
            self._tokens,
            old=self._question_start if request.policy.exact else old,
            points=self._points,
            progress=self._prompt.within_text(0, BoundaryKind.PROGRESS),
            back_to_back_until=length if request.back_to_back else self._question_start,
            ends_in_reply=request.continues,
        )

    def _points(self, position: int, agreed: int) -> list[SavePoint]:
        prompt, history, policy = self._prompt, self._request.history, self._request.policy
        if policy.is_served and agreed > position + NEGLIGIBLE:
            # Other programs send whole prompts, so whatever one has sent before is older history.
            self._old = max(self._old, agreed)
        # These may have been read already: for another chat, or while the question was typed.
        passed = [prompt.attachments_end(history.last_question)]
        if not history.last_question and self._question_start > NEGLIGIBLE and not history.is_text:
            passed.insert(0, SavePoint(self._question_start, prompt.id(0)))
        points = [point for point in passed if point and point.position <= position]
        points += prompt.points_after(position, agreed)
        # When a tool turn is read again, as after a kill, its latest step is kept.
        if prompt.last_step and prompt.last_step.position > position and not policy.exact:
            points.append(prompt.last_step)
        return sorted(points, key=lambda point: point.position)

    def _tokens_of(self, count: int) -> int:
        """How many tokens come before the text of the message that follows `count` messages."""
        history, prompt = self._request.history, self._prompt
        if history.is_text:
            return self._question_start if count and len(prompt.user_markers) > 1 else 0
        if count == len(history.messages):
            return len(prompt.tokens)
        if count == 0 and self._request.is_first:
            return 0
        question = next((each for each in history.questions() if each >= count), None)
        if question is None and prompt.last_step:
            return prompt.last_step.position
        return self._question_start if question is None else prompt.question_start(question)

    @property
    def _room(self) -> int:
        """How much can be generated, and the state after it still be saved."""
        return self._context - len(self._tokens) - self._engine.draft_tokens - FRAMING_TOKENS

    def _most_to_generate(self) -> int | None:
        """How much may be generated before asking for room again. None for the whole reply."""
        sampling, engine, room = self._request.sampling, self._engine, self._room
        if sampling.has_grammar:
            # In a second request the grammar would start again.
            return None
        share = max(self._context // (2 * engine.slots), _MIN_ALLOWANCE)
        # With several slots, a reply takes its room a share at a time. Not if it has tools: a
        # call that is cut at the end of a share would have to be written again.
        is_shared = engine.slots > 1 and not self._request.history.tools
        if is_shared and share < min(sampling.max_tokens or room, room):
            return share
        wants_more = sampling.max_tokens is None or sampling.max_tokens > room
        return room if engine.about.grows_to and wants_more else None

    # Following the engine's progress

    def _stream(self, chunks: Chunks) -> bool:
        stream_reply(self._engine, self._request, chunks, self._on_chunk)
        return bool(self._request.outcome.calls) or self._has_used_allowance

    def _on_chunk(self, chunk: Chunk) -> None:
        if chunk.generated:
            self._resume_packing()
        self._give_way()

    def _give_way(self) -> None:
        """End a background reply once a user waits, in this process or in another."""
        if self._request.is_background and (self._request.cancel.asked or self._queue.has_user()):
            raise Cancelled

    def before_step(self, step: Step) -> None:
        if isinstance(step, Begin | Prefill | Generate):
            self._request.cancel.check()
            self._give_way()
        if isinstance(step, Begin):
            checkpoint = step.start.checkpoint
            if checkpoint and checkpoint.size > _SLOW_RESTORE_BYTES:
                self._request.report(Status("restoring"))
            # The reason is found now, because the steps that follow change the cache's records.
            self._miss_reason = self._miss_reason or self._explain(step)

    def _explain(self, begin: Begin) -> str | None:
        request, checkpoints, position = self._request, self._checkpoints, begin.start.position
        expected = max(self._old, self._question_start)
        if request.policy.is_served and position < expected - NEGLIGIBLE:
            change = describe_change(checkpoints, request.history, self._tokens, expected)
            if change:
                # A system prompt that was read before, but for a few words, is not new.
                first_question = next(iter(request.history.questions()), 0)
                self._old = max(self._old, self._prompt.question_start(first_question))
                return change
        if position >= self._old - NEGLIGIBLE:
            return None
        goes_on = begin.start.action not in (Action.COLD, Action.RESTORE)
        was_live = goes_on and self._executor.holds_own_reply
        has_history = position >= self._question_start - NEGLIGIBLE
        return why_missed(checkpoints, request.history, was_live, has_history)

    def on_restored(self, restored: Restored) -> None:
        if not self._is_counted:
            self._request.report(restored)

    def on_progress(self, evaluated: Span) -> None:
        if self._is_counted:
            return
        request, executor, length = self._request, self._executor, len(self._tokens)
        request.evaluated.append(evaluated)
        # What was read in the background is no part of this prompt if a restore replaced it.
        delay = None if executor.from_disk else request.delay
        late = delay.spans_in(self._tokens) if delay else []
        spans = [*request.evaluated, *late, (executor.position, length)]
        counts = count_prompt(length, spans, self._old, "disk" if executor.from_disk else "memory")
        if (counts.reprocessed_tokens or 0) > NEGLIGIBLE:
            reason = executor.problem or (delay.reason if delay and late else None)
            reason = reason or self._miss_reason or "the engine no longer held the chat"
            counts = replace(counts, miss_reason=reason)
        request.outcome.counts = counts
        left = self._checkpoints.speed.read_seconds(length - executor.position)
        request.report(Reading(counts, executor.position, left))
