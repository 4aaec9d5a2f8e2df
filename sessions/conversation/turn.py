"""One turn: ask for a reply, run its tool calls and ask again, making room when the context fills.

The TUI, `kvchat ask` and the Python API all get their replies here.
"""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, replace
from itertools import count

from kvchat.backend.cancel import Cancel
from kvchat.backend.errors import Cancelled, ContextOverflow
from kvchat.backend.events import Notice
from kvchat.sessions.chat.events import (
    Listener,
    TurnIncomplete,
)
from kvchat.sessions.chat.records import Message
from kvchat.sessions.chat.steps import is_step
from kvchat.sessions.conversation.editing import new_message
from kvchat.sessions.conversation.generate import ReplyRequest, generate
from kvchat.sessions.conversation.model_chat import ModelChat, Recovery, Schema, Shortening
from kvchat.sessions.errors import SchemaViolation
from kvchat.sessions.settings.chat_settings import ChatSettings


@dataclass
class Turn:
    """Owns the requests of one turn, from its first to the reply that calls no tool."""

    chat: ModelChat
    listener: Listener
    logprobs: bool = False
    # The JSON schema that the turn's last reply must follow.
    schema: Schema = None
    # Another model than the chat's, which writes this turn only.
    model: str | None = None

    def __post_init__(self) -> None:
        self._schema = None
        if self.schema is not None:
            from kvchat.sessions.conversation.schemas import checked_schema

            self._schema = checked_schema(self.schema)
        self._settings = ChatSettings(model=self.model).over(self.chat.settings)
        self._target = self.chat.target(self._settings)
        self._backend = self.chat.workspace.backend
        self._cancel = Cancel()
        self._cleanup = ExitStack()

    def answer(self, end: str, start: Message | None = None) -> Message:
        """Answer the branch that ends at message `end`. With `start`, continue that reply.

        Returns the last reply, which still has calls if the turn was stopped or reached its limit.
        """
        with self._running(end):
            if self.model is not None:
                self.chat.check_model(self.model)
            return self._run_steps(end, start)

    def shorten(self, way: Shortening, end: str | None, instructions: str = "") -> Message:
        """Make room in the branch that ends at message `end`. Returns the summary."""
        with self._running(end):
            return self._shorten(way, end, instructions=instructions)[0]

    def recover(self, overflow: ContextOverflow, way: Recovery, end: str | None) -> None:
        """Make room, and go on with the turn if the branch ends before its answer."""
        with self._running(end):
            end = self._make_room(overflow, way, end)
            if end and self.chat.context_path()[-1].role in ("user", "tool"):
                self._run_steps(end, None)

    @contextmanager
    def _running(self, end: str | None) -> Iterator[None]:
        with self.chat.replying(end, self._target, self.listener) as self._cancel, self._cleanup:
            yield

    # The tool loop

    def _run_steps(self, end: str, start: Message | None) -> Message:
        chat = self.chat
        chat.apply_wanted_tools(self.listener)
        if not chat.chat.tools.tools:
            return self._step(end, start)
        if self.model is None:
            chat.tools.drop_refused(self.listener)
        if is_step(chat.tree[end]):
            end = chat.tools.close_step(chat.tree[end], self.listener).id
        reply = self._step(end, start)
        max_steps = chat.workspace.config.tools.max_steps
        with suppress(Cancelled):
            for step in count(1):
                if not (reply.tool_calls and reply.status == "done"):
                    break
                last_result = chat.tools.run_calls(reply, self.listener)
                if step == max_steps:
                    self.listener(_step_limit(max_steps))
                    break
                reply = self._step(last_result.id, None)
        return reply

    def _step(self, end: str, start: Message | None) -> Message:
        """One reply. If it does not fit the context, room is made once, as the chat chooses."""
        leaf_before = self.chat.leaf
        try:
            return self._reply(end, start)
        except ContextOverflow as overflow:
            leaf = self.chat.leaf
            if leaf and leaf != leaf_before and leaf.parent_id == end:
                # Some servers reveal only after a reply that they cut the prompt. That reply
                # stays in the tree, but the chat must not go on from it.
                self.chat.select(end)
            # A summary would take the place of the very reply that is being continued.
            choose = self.chat.on_overflow if start is None else None
            if choose is None or (way := choose(overflow)) is None:
                raise
            new_end = self._make_room(overflow, way, end)
        return self._reply(new_end or end, None)

    def _make_room(self, overflow: ContextOverflow, way: Recovery, end: str | None) -> str | None:
        """Returns the message at which the branch now ends."""
        if way != "grow":
            new_end = self._shorten(way, end, overflow.context_size)[-1]
            self._cleanup.enter_context(self.chat.answering(new_end.id))
            return new_end.id
        if overflow.larger is None:
            raise overflow
        # As a setting, the choice outlasts a restart, and the user can take it back.
        size = overflow.larger.tokens
        self.chat.change_settings({"ctx_size"}, lambda settings: replace(settings, ctx_size=size))
        self._settings = replace(self._settings, ctx_size=size)
        self._target = self.chat.target(self._settings)
        self.listener(Notice(f"This chat's ctx_size is now {size:,}."))
        return end

    def _reply(self, end: str, start: Message | None) -> Message:
        if self._schema is not None and self.chat.chat.tools.tools:
            # A schema's grammar leaves no room for a call, so the model first writes freely. An
            # answer that breaks the schema is then asked for again, and stays as a sibling.
            from kvchat.sessions.conversation.schemas import check_reply

            draft = self._generate(end, start, schema=None)
            with suppress(SchemaViolation):
                if draft.status == "done" and not draft.tool_calls:
                    check_reply(draft, self._schema)
                return draft
        return self._generate(end, start, self._schema)

    def _generate(
        self, end: str, start: Message | None, schema: dict[str, object] | None
    ) -> Message:
        request = ReplyRequest(
            self._target,
            self.chat.history(end, self._settings),
            self.chat.cache_policy(end, self._settings),
            self._settings,
            start or new_message(end, "assistant", ""),
            self.logprobs,
            save_state=self.model is None and not self.chat.is_temporary,
            schema=schema,
            borrows_model=self.model is not None,
            is_retry=self.chat.tree.has_reply(end),
        )
        return generate(self._backend, request, self.listener, self._cancel, store_in=self.chat)

    def _shorten(
        self,
        way: Shortening,
        end: str | None,
        context_size: int | None = None,
        instructions: str = "",
    ) -> list[Message]:
        from kvchat.sessions.conversation.shortening import Shortener

        shortener = Shortener(
            self.chat, end, self._settings, self._target, self.listener, self._cancel
        )
        return shortener.shorten(way, context_size, instructions)


def _step_limit(max_steps: int) -> TurnIncomplete:
    return TurnIncomplete(
        f"Stopped at the limit of {max_steps} steps (tools.max_steps). "
        "/continue, or ask --continue, goes on.",
        warning=f"stopped at the limit of {max_steps} steps",
    )
