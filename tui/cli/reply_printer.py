"""How `kvchat ask` prints one reply, as text or as JSON."""

import json
import sys
from collections.abc import Callable
from contextlib import suppress
from dataclasses import asdict
from typing import TYPE_CHECKING

import click

from kvchat.backend.engine.target import ServerTarget
from kvchat.backend.events import Delta, EngineReady, Restored, SaveState
from kvchat.sessions.chat.events import MessageAdded, MessageFinished, TurnIncomplete
from kvchat.sessions.chat.records import Message, Run
from kvchat.tui.cli.output import QuietProgress, counts_line, note, print_json, say
from kvchat.tui.cli.steps import describe_progress, turn_fields
from kvchat.tui.printable import printable
from kvchat.tui.render.progress import describe_restore
from kvchat.tui.wording import counted

if TYPE_CHECKING:
    from kvchat.sessions.conversation.conversation import Conversation

# The exit status when the reply is not a whole answer.
INCOMPLETE = 3


def result_fields(chat_id: str | None, reply: Message) -> dict[str, object]:
    """Without a `chat_id` nothing was stored, so no id is given."""
    run = reply.run or Run()
    fields: dict[str, object] = {
        "chat_id": chat_id,
        "user_message_id": chat_id and reply.parent_id,
        "message_id": chat_id and reply.id,
        "text": reply.text,
        "reasoning": reply.reasoning,
        "finish_reason": run.finish_reason,
        "warning": reply.warning,
        **asdict(run.counts),
        "completion_tokens": run.completion_tokens,
        "ttft_ms": run.ttft_ms and round(run.ttft_ms, 1),
        "tokens_per_second": run.tokens_per_second and round(run.tokens_per_second, 2),
        "model": run.model,
        "seed": run.seed,
        "drafted_tokens": run.drafted_tokens,
        "accepted_tokens": run.accepted_tokens,
    }
    return fields if run.logprobs is None else fields | {"logprobs": _whole_logprobs(run)}


def _whole_logprobs(run: Run) -> tuple[float, ...] | None:
    """None if the server gave no values, or left out those of the tokens that it drafted."""
    is_useless = _missing_logprobs(run) and (run.accepted_tokens or not run.logprobs)
    return None if is_useless else run.logprobs


def _missing_logprobs(run: Run) -> int:
    if run.logprobs is None or run.completion_tokens is None:
        return 0
    # The token that ends a reply is counted, but has no value.
    expected = run.completion_tokens - (run.finish_reason != "length")
    return max(expected - len(run.logprobs), 0)


class ReplyPrinter(QuietProgress):
    """Streams the reply to stdout, and all else to stderr."""

    def __init__(self, as_json: bool, extracts: bool = False) -> None:
        super().__init__()
        # Holds text back until the turn has ended, for a turn whose reply may be replaced.
        self.prints_last_reply_only = False
        self.context_size: int | None = None
        self._held_text: list[str] = []
        # Why the turn is not a whole answer, where its last reply does not show that.
        self.turn_warnings: list[str] = []
        self._as_json = as_json
        self._extracts = extracts
        self._last_character = "\n"
        self._thinking = False
        self._restored: Restored | None = None

    def __call__(self, event: object) -> None:
        if isinstance(event, EngineReady):
            self.context_size = event.context_size
        if isinstance(event, TurnIncomplete) and event.warning not in self.turn_warnings:
            self.turn_warnings.append(event.warning)
        if isinstance(event, Delta):
            self._write(event)
        elif isinstance(event, MessageAdded | MessageFinished):
            if isinstance(event, MessageAdded):
                self._held_text.clear()
            self._show_step(event.message)
        elif isinstance(event, Restored):
            self._restored = event
        elif isinstance(event, SaveState) and event.state == "unsaved":
            note(f"This turn's state was not saved: {event.reason}.")
        else:
            super().__call__(event)

    def __exit__(self, *error: object) -> None:
        self.clear()
        with suppress(OSError):
            self._end_line()

    def end(
        self,
        conversation: "Conversation",
        reply: Message,
        print_fields: Callable[[dict[str, object]], None] = print_json,
    ) -> None:
        self.clear()
        code = self._first_code_block(reply) if self._extracts else None
        if not self._as_json:
            self._write_text((code or "") if self._extracts else "".join(self._held_text))
        self._end_line()
        chat_id = None if conversation.is_temporary else conversation.chat.id
        if reply.warning:
            if self._thinking:
                note("")
            note(_describe_warning(chat_id, reply))
        if reply.run and (missing := _missing_logprobs(reply.run)):
            note(f"The engine gave no log-probability for {counted(missing, 'token')}.")
        if self._as_json:
            turn = turn_fields(conversation.tree, reply, is_stored=bool(chat_id))
            warning = "; ".join(filter(None, [reply.warning, *self.turn_warnings])) or None
            extracted = {"code": code} if self._extracts else {}
            print_fields(result_fields(chat_id, reply) | turn | {"warning": warning} | extracted)
        elif reply.run and (sys.stderr.isatty() or reply.run.counts.miss_reason):
            if self._restored and reply.run.counts.cache_source == "disk":
                note(describe_restore(self._restored), dim=True)
            where = f"chat {chat_id}" if chat_id else "not stored"
            note(f"{where} · {counts_line(reply.run)}", dim=True)

    def is_whole_answer(self, conversation: "Conversation", reply: Message) -> bool:
        """Whether the exit status should be 0. Call `end` first, which may add a warning."""
        is_whole = reply.warning is None or _ends_at_users_limit(conversation, reply)
        return is_whole and not self.turn_warnings

    def _first_code_block(self, reply: Message) -> str | None:
        """The code for --extract. A missing or unfinished block is added to `turn_warnings`."""
        from kvchat.sessions.markup.code_blocks import find_code_blocks

        block = next(iter(find_code_blocks(reply.text)), None)
        if block is None:
            self.turn_warnings.append("without a code block")
            # With --no-save this is the only place where the reply can be read.
            note(f"The reply has no code block{'.' if self._as_json else ':'}")
            if not self._as_json:
                note(reply.text)
            return None
        if not block.is_closed and reply.warning:
            self.turn_warnings.append("ended inside its code block")
        return block.code

    def _show_step(self, message: Message) -> None:
        if lines := describe_progress(message):
            self.clear()
            self._end_line()
        for line in lines if sys.stderr.isatty() else ():
            note("\n" * self._thinking + line, dim=True)
            self._thinking = False

    def _write(self, delta: Delta) -> None:
        self.clear()
        if self._as_json:
            return
        if delta.reasoning and sys.stderr.isatty():
            click.secho(printable(delta.reasoning), err=True, nl=False, dim=True)
            self._thinking = True
        if self.prints_last_reply_only or self._extracts:
            self._held_text.append(delta.text)
        else:
            self._write_text(delta.text)

    def _write_text(self, text: str) -> None:
        if not text:
            return
        if self._thinking:
            note("\n")
            self._thinking = False
        say(text, end="")
        self._last_character = text[-1]

    def _end_line(self) -> None:
        if self._last_character != "\n":
            self._last_character = "\n"
            click.echo()


def _describe_warning(chat_id: str | None, reply: Message) -> str:
    problem = f"The reply was {reply.warning}."
    if chat_id is None:
        return problem
    if reply.can_continue:
        return f"{problem} To go on: kvchat ask --chat {chat_id} --continue"
    return f"{problem} To ask again: kvchat ask --chat {chat_id} --retry"


def _ends_at_users_limit(conversation: "Conversation", reply: Message) -> bool:
    """Whether it is an answer that was cut only because it reached the length that the user set."""
    run, limit = reply.run or Run(), conversation.settings.max_tokens
    if limit is None and isinstance(target := conversation.target(), ServerTarget):
        profile = json.loads(target.body)
        limit = profile.get("max_tokens") or profile.get("max_completion_tokens")
    if run.finish_reason != "length" or not isinstance(limit, int) or not reply.text.strip():
        return False
    # A reply with fewer tokens was cut by the end of the context, or by the server's own limit.
    return run.completion_tokens is None or run.completion_tokens >= limit
