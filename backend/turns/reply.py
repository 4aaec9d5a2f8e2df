"""A reply from an engine whose slot kvchat controls."""

from dataclasses import replace

from kvchat.backend.checkpoints.records import THINNED, Checkpoint, is_served
from kvchat.backend.errors import ContextOverflow
from kvchat.backend.events import Reading, Restored, Status
from kvchat.backend.http.chunks import Chunk
from kvchat.backend.prompt.boundaries import Boundary, TextBoundaries, boundaries_of
from kvchat.backend.prompt.rendering import PromptRenderer
from kvchat.backend.slots.checkpoints import SlotCheckpoints
from kvchat.backend.slots.plan import FRAMING_TOKENS, LONG_MESSAGE
from kvchat.backend.slots.slot import Slot
from kvchat.backend.tokens import NEGLIGIBLE
from kvchat.backend.turns.counting import Span, count_prompt
from kvchat.backend.turns.miss_reasons import why_missed
from kvchat.backend.turns.prefill import Prefiller
from kvchat.backend.turns.prompt_changes import describe_change
from kvchat.backend.turns.request import Request
from kvchat.backend.turns.save_policy import Decision
from kvchat.backend.turns.stream import request_body, stream_reply

# A long prompt's last tokens go with the reply, so the engine keeps a way back to them.
_LAST_TOKENS = 32
_LEAST_ALLOWANCE = 256
_SLOW_RESTORE_BYTES = 256 * 2**20


class Reply:
    """Owns one request's prompt and counts: read the history, read the message, generate."""

    def __init__(self, checkpoints: SlotCheckpoints, request: Request) -> None:
        """Tokenises the prompt, and raises ContextOverflow before any slot is taken."""
        self._checkpoints = checkpoints
        self._request = request
        self._engine = engine = checkpoints.engine
        history, renderer = request.history, PromptRenderer(engine, checkpoints.image_prompts)
        self._prompt = renderer.tokens(history)
        self._context = engine.about.context_size or len(self._prompt) * 2
        if len(self._prompt) + 1 >= self._context:
            raise ContextOverflow(len(self._prompt), self._context)
        self._boundaries = boundaries_of(renderer, history, self._prompt[:-1], checkpoints.recall)
        self._boundary = self._boundaries.length(history.last_question)
        self._step = self._boundaries.last_step()
        self._old = len(self._step.tokens) if self._step else self._boundary
        if request.continues:
            self._old = len(self._prompt) - 1
        self._is_first = request.is_first
        if isinstance(self._boundaries, TextBoundaries):
            self._is_first = not self._boundaries.has_older_turns
        self._reason: str | None = None
        # A reply that comes in several requests keeps the counts of the first.
        self._is_counted = request.outcome.has_output
        self._allowance = self._share_of_context()

    @property
    def need(self) -> int:
        """Tokens of the shared context for the prompt, the reply and its drafts."""
        if self._engine.slots == 1:
            return self._context
        reply = self._allowance or self._request.sampling.max_tokens or self._context
        need = len(self._prompt) + reply + self._engine.draft_tokens + FRAMING_TOKENS
        checkpoint = self._checkpoints.best(self._prompt[:-1])
        return min(max(need, checkpoint.length if checkpoint else 0), self._context)

    def run(self, slot: Slot) -> bool:
        """False if the reply ended only because its share of the context was used up."""
        outcome, checkpoints = self._request.outcome, self._checkpoints
        before = outcome.completion_tokens or 0
        self._prefiller = Prefiller(checkpoints, slot, self._request.cancel, self)
        try:
            with checkpoints.cache.packer.paused() as self._resume_packing:
                self._prefiller.replanning(self._read_and_generate)
        finally:
            checkpoints.store_speed()
        reused = outcome.counts.reused_tokens
        if outcome.counts.cache_source == "disk" and reused and not self._is_counted:
            seconds = checkpoints.speed.read_seconds(reused)
            checkpoints.cache.boundary_index.add_savings(reused, seconds or 0)
        used = (outcome.completion_tokens or 0) - before
        ran_out = self._allowance is not None and used >= self._allowance
        return not (ran_out and outcome.finish_reason == "length")

    def _read_and_generate(self) -> None:
        self._read_history()
        self._read_message()
        self._generate()

    def _read_history(self) -> None:
        request, prefiller, checkpoints = self._request, self._prefiller, self._checkpoints
        history, contents = request.history, prefiller.slot.contents
        holds_reply = contents is not None and contents.reply_from is not None
        was_ours = holds_reply and prefiller.slot.belongs_to(history.policy.owner)
        end = self._boundary if history.policy.exact else len(self._prompt) - 1
        prefiller.begin(self._prompt[:end], min(self._old, end), request.continues)
        if prefiller.position < self._old - NEGLIGIBLE:
            was_live = was_ours and prefiller.slot.contents is not None and not prefiller.from_disk
            if is_served(history.policy.owner) and not self._reason:
                self._reason = describe_change(checkpoints, history, self._prompt, self._old)
                # A system prompt that was read before, but for a few words, is not new.
                self._is_first = self._is_first and not self._reason
            self._reason = self._reason or why_missed(checkpoints, history, was_live)
        elif prefiller.position >= self._boundary > NEGLIGIBLE and not history.last_question:
            # The system prompt's state came from another chat, and now this one keeps it too.
            checkpoints.note(history.boundary_id(0), self._prompt[: self._boundary])
        material = self._boundaries.material(history.last_question)
        if material and prefiller.position >= len(material.tokens):
            self._keep_material(material)
        for boundary in self._boundaries.after(prefiller.position):
            back_to_back = request.back_to_back or len(boundary.tokens) < self._boundary
            if prefiller.decide(boundary, back_to_back) is Decision.SAVE:
                prefiller.advance(boundary.tokens, boundary.id)
                checkpoints.note(boundary.id, boundary.tokens)
                checkpoints.save(prefiller.slot, boundary.id)
            else:
                checkpoints.note(boundary.id, boundary.tokens, THINNED)
        self._save_step()

    def _save_step(self) -> None:
        """After a turn has been read again, as following a kill, keep its latest step."""
        prefiller, step = self._prefiller, self._step
        if not step or self._request.history.policy.exact or prefiller.position >= len(step.tokens):
            return
        is_behind = len(step.tokens) - prefiller.position - prefiller.reply_ahead > LONG_MESSAGE
        if is_behind and prefiller.decide(step, back_to_back=True) is Decision.SAVE:
            prefiller.advance(step.tokens, step.id)
            self._checkpoints.save(prefiller.slot, replace(step.id, latest=True))

    def _keep_material(self, material: Boundary) -> None:
        """The attachments were read already: ahead of sending, or for another question."""
        prefiller, checkpoints, tokens = self._prefiller, self._checkpoints, material.tokens
        if not checkpoints.unsaved_tokens(tokens):
            # Whichever chat made the state, it now outlives that chat's deletion.
            checkpoints.note(material.id, tokens)
            return
        is_near = prefiller.position - len(tokens) <= LONG_MESSAGE and not self._request.continues
        is_at_hand = prefiller.slot.holds(tokens) or (is_near and self._engine.can_cut_back)
        if is_at_hand and prefiller.decide(material, back_to_back=False) is Decision.SAVE:
            prefiller.begin(tokens, len(tokens))
            prefiller.advance(tokens, None)
            checkpoints.note(material.id, tokens)
            checkpoints.save(prefiller.slot, material.id)

    def _read_message(self) -> None:
        """Read a long message in steps, so that stopping keeps what was read."""
        prefiller, history = self._prefiller, self._request.history
        left = len(self._prompt) - prefiller.position - prefiller.reply_ahead
        enough = max(prefiller.step, LONG_MESSAGE) if self._engine.can_cut_back else LONG_MESSAGE
        if left > enough and not history.policy.exact:
            message_end = history.boundary_id(len(history.messages))
            prefiller.advance(self._prompt[:-_LAST_TOKENS], message_end)

    def _generate(self) -> None:
        request, prefiller = self._request, self._prefiller
        request.cancel.check()
        body = request_body(self._engine, request)
        if self._allowance:
            body["max_tokens"] = self._allowance
        chunks = prefiller.slot.generate(
            self._checkpoints.user, self._prompt, prefiller.position, body, request.cancel
        )
        stream_reply(self._engine, request, prefiller.follow(self._prompt, chunks), self._on_chunk)

    def _share_of_context(self) -> int | None:
        """With several slots, the most that may be generated before asking for room again."""
        if self._request.sampling.schema is not None or self._request.history.tools:
            # In a second request a schema would start again, and half a call could not go on.
            return None
        share = max(self._context // (2 * self._engine.slots), _LEAST_ALLOWANCE)
        left = self._context - len(self._prompt) - self._engine.draft_tokens - FRAMING_TOKENS
        wanted = min(self._request.sampling.max_tokens or left, left)
        return share if self._engine.slots > 1 and share < wanted else None

    # Following the engine's progress

    def _on_chunk(self, chunk: Chunk) -> None:
        if chunk.generated:
            self._resume_packing()

    def between_steps(self) -> None:
        self._request.cancel.check()

    def on_restore(self, checkpoint: Checkpoint) -> None:
        if checkpoint.size > _SLOW_RESTORE_BYTES:
            self._request.report(Status("restoring"))

    def on_restored(self, restored: Restored) -> None:
        if not self._is_counted:
            self._request.report(restored)

    def on_progress(self, evaluated: Span) -> None:
        if self._is_counted:
            return
        request, prefiller, length = self._request, self._prefiller, len(self._prompt)
        request.evaluated.append(evaluated)
        # What was read in the background is no part of this prompt if a restore replaced it.
        delay = None if prefiller.from_disk else request.delay
        late = delay.spans_in(self._prompt) if delay else []
        spans = [*request.evaluated, *late, (prefiller.position, length)]
        old = 0 if self._is_first else self._old
        counts = count_prompt(length, spans, old, "disk" if prefiller.from_disk else "memory")
        if (counts.reprocessed_tokens or 0) > NEGLIGIBLE:
            reason = prefiller.problem or (delay.reason if delay and late else None)
            reason = reason or self._reason or "the engine no longer held the chat"
            counts = replace(counts, miss_reason=reason)
        request.outcome.counts = counts
        left = self._checkpoints.speed.read_seconds(length - prefiller.position)
        request.report(Reading(counts, prefiller.position, left))
