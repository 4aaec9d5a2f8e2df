"""`kvchat ask`: one turn, for scripts and pipes."""

import json
import sys
from contextlib import suppress
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import TYPE_CHECKING, cast

import click

from kvchat.backend.engine.target import ServerTarget
from kvchat.backend.errors import ContextOverflow, KvchatError
from kvchat.backend.events import Delta, Restored, SaveState
from kvchat.sessions.chat.events import MessageAdded, MessageFinished, TurnIncomplete
from kvchat.sessions.chat.records import Message, Run
from kvchat.sessions.errors import NotFound, SchemaViolation
from kvchat.sessions.settings.chat_settings import ChatSettings
from kvchat.tui.cli import inputs
from kvchat.tui.cli.options import allow_option, chat_options, json_option, tools_option
from kvchat.tui.cli.output import QuietProgress, counts_line, note, print_json, say
from kvchat.tui.cli.steps import describe_progress, turn_fields
from kvchat.tui.printable import printable
from kvchat.tui.render.progress import describe_restore
from kvchat.tui.wording import counted, describe_shortening

if TYPE_CHECKING:
    from kvchat.sessions.conversation.conversation import Conversation
    from kvchat.sessions.conversation.model_chat import Shortening

# The exit status when the reply is not a whole answer.
INCOMPLETE = 3
_OVERFLOW = {"compact": "summarise the older turns", "latest": "keep only the latest turns"}


@click.command(cls=inputs.AttachingCommand)
@click.argument("words", nargs=-1, metavar="[TEXT]")
@click.option("--chat", metavar="CHAT", help="Go on in this chat.")
@click.option("-c", "latest", is_flag=True, help="Go on in the latest chat, as `--chat last` does.")
@click.option("--at", metavar="MESSAGE", help="The message that the new one follows, or `root`.")
@click.option("--retry", is_flag=True, help="Ask for another reply to the last user message.")
@click.option("--continue", "extend", is_flag=True, help="Continue a reply that was cut off.")
@click.option(
    "--attach",
    multiple=True,
    type=click.Path(),
    help="Add a file, a folder, a glob, `FILE:10-40` or an address. May be repeated.",
)
@click.option(
    "--schema",
    "schema_file",
    type=click.Path(path_type=Path),
    metavar="FILE",
    help="Answer in this JSON schema.",
)
@click.option(
    "--prompt",
    metavar="NAME",
    help="Send `prompts/NAME.md`, from beside config.toml. TEXT gives its arguments.",
)
@click.option("--extract", is_flag=True, help="Print only the reply's first code block.")
@click.option("--no-save", is_flag=True, help="Store nothing: no message and no checkpoint.")
@click.option("--no-stdin", is_flag=True, help="Leave piped input unread.")
@click.option(
    "--overflow",
    type=click.Choice(list(_OVERFLOW)),
    help="If the chat outgrows the context: summarise its older turns, or leave them out.",
)
@click.option("--logprobs", is_flag=True, help="Add each token's log-probability to the JSON.")
@tools_option
@allow_option
@json_option
@chat_options
def ask(
    words: tuple[str, ...],
    chat: str | None,
    latest: bool,
    at: str | None,
    retry: bool,
    extend: bool,
    attach: tuple[str, ...],
    schema_file: Path | None,
    prompt: str | None,
    extract: bool,
    no_save: bool,
    no_stdin: bool,
    overflow: "Shortening | None",
    logprobs: bool,
    tool_sets: tuple[str, ...] | None,
    allow: tuple[str, ...],
    as_json: bool,
    settings: ChatSettings,
) -> None:
    """Send one message and print the reply. Piped input is added to TEXT."""
    chat = _chosen_chat(chat, latest)
    again = "--retry" if retry else "--continue" if extend else None
    if chat is None and (again or at not in (None, "root")):
        hint = "To send a new message to the latest chat, use -c." if extend and words else ""
        raise click.UsageError(f"{again or '--at'} needs -c or --chat CHAT. {hint}".strip())
    if again and (words or prompt or attach or (retry and extend) or at == "root"):
        raise click.UsageError(f"{again} takes no new message, and --at must name an old one.")
    if prompt is not None:
        words = (inputs.expand_prompt(prompt, words),)
    schema = inputs.read_schema(schema_file)
    materials, attachments = inputs.read_materials(attach)
    from kvchat.sessions.conversation.editing import ACTIVE
    from kvchat.sessions.workspace import Workspace

    with Workspace() as workspace, _Printer(as_json, extract) as printer:
        if no_save:
            conversation = workspace.temporary_chat(settings, chat)
        elif chat:
            conversation = workspace.open_chat(chat, settings)
        else:
            conversation = workspace.new_chat(settings)
        if extend and schema_file and not conversation.is_mid_turn(at or ACTIVE):
            raise click.UsageError("A schema holds from a reply's start, so use --retry with it.")
        conversation.needs_logprobs = logprobs
        conversation.on_overflow = _OverflowChoice(conversation, overflow, printer)
        if tool_sets is not None:
            conversation.tools.use(*tool_sets, listener=printer)
        if allow:
            conversation.tools.allow(*allow)
        # Text cannot be taken back from a pipe, so a reply that may be replaced is held until it
        # is final: one that must follow a schema after tools, or whose prompt a server may cut.
        has_late_schema = schema is not None and bool(conversation.chat.tools.tools)
        may_be_cut = bool(overflow) and isinstance(conversation.target(), ServerTarget)
        printer.prints_last_reply_only = has_late_schema or (may_be_cut and not sys.stdout.isatty())
        if not again:
            after = None if at == "root" else at or conversation.chat.active_message_id
            # A wrong id must be found before the pipe is drained, or its text would be lost.
            after = conversation.resolve(after)
            piped = "" if no_stdin else inputs.read_piped(optional=bool(words or attach))
            text = "\n\n".join(filter(None, [" ".join(words), piped]))
            if not (text.strip() or attach):
                raise click.UsageError("Give the message as TEXT, or pipe it in.")
            at = conversation.post(text, attachments, after).id
            conversation.mark_piped(at, len(piped))
        try:
            if materials:
                conversation.start_engine(printer)
                printer.clear()
                inputs.print_costs(conversation, materials)
            if extend:
                reply = conversation.extend(at, printer, logprobs, schema)
            else:
                reply = conversation.retry(at, printer, logprobs, schema=schema)
        except KvchatError as error:
            raise _with_resume_command(error, conversation, posted=not again) from error
        printer.end(conversation, reply)
        # The reply is already printed, and a failed save only makes the next turn slower.
        with suppress(KvchatError):
            conversation.save(printer)
            if reply.tool_calls and not no_save:
                # The turn was cut short, so only its last step has been saved.
                conversation.prepare(printer)
        is_whole = reply.warning is None or _ends_at_users_limit(conversation, reply)
    if printer.turn_warnings or not is_whole:
        click.get_current_context().exit(INCOMPLETE)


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


def _chosen_chat(chat: str | None, latest: bool) -> str | None:
    """-c and -r mean the same before `ask` as -c and --chat after it."""
    before = click.get_current_context().find_root().params
    chosen = {chat, before.get("resume"), "last" if latest or before.get("latest") else None}
    if len(chosen := chosen - {None}) > 1:
        raise click.UsageError("Name one chat: -c is the same as --chat last.")
    return next(iter(chosen), None)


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


class _Printer(QuietProgress):
    """Streams the reply to stdout, and all else to stderr."""

    def __init__(self, as_json: bool, extracts: bool = False) -> None:
        super().__init__()
        self.prints_last_reply_only = False
        self._held_text: list[str] = []
        # Why the turn is not a whole answer, where its last reply does not show that.
        self.turn_warnings: list[str] = []
        self._as_json = as_json
        self._extracts = extracts
        self._last = "\n"
        self._thinking = False
        self._restored: Restored | None = None

    def __call__(self, event: object) -> None:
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

    def end(self, conversation: "Conversation", reply: Message) -> None:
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
            print_json(result_fields(chat_id, reply) | turn | {"warning": warning} | extracted)
        elif reply.run and (sys.stderr.isatty() or reply.run.counts.miss_reason):
            if self._restored and reply.run.counts.cache_source == "disk":
                note(describe_restore(self._restored), dim=True)
            where = f"chat {chat_id}" if chat_id else "not stored"
            note(f"{where} · {counts_line(reply.run)}", dim=True)

    def _first_code_block(self, reply: Message) -> str | None:
        """Without a whole block, the reply is not the answer that was asked for."""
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
        self._last = text[-1]

    def _end_line(self) -> None:
        if self._last != "\n":
            self._last = "\n"
            click.echo()


def _describe_warning(chat_id: str | None, reply: Message) -> str:
    problem = f"The reply was {reply.warning}."
    if chat_id is None:
        return problem
    if reply.can_continue:
        return f"{problem} To go on: kvchat ask --chat {chat_id} --continue"
    return f"{problem} To ask again: kvchat ask --chat {chat_id} --retry"


@dataclass
class _OverflowChoice:
    """How to make room: as --overflow says, or as the user chooses the first time."""

    conversation: "Conversation"
    way: "Shortening | None"
    printer: _Printer

    def __call__(self, error: ContextOverflow) -> "Shortening | None":
        self.printer.clear()
        self.way = self.way or _offer(self.conversation, error)
        if self.way:
            note("The chat outgrew the context.")
        return self.way


def _offer(conversation: "Conversation", error: ContextOverflow) -> "Shortening | None":
    if not (sys.stdin.isatty() and sys.stderr.isatty()):
        return None
    from kvchat.sessions.conversation.costs import suggested_way

    costs = conversation.shortening_costs(error.context_size, error.prompt_tokens)
    note(error.problem)
    for way, what in _OVERFLOW.items():
        note(f"  {way}: {what}, {describe_shortening(*costs[way])}")
    choices = click.Choice([*_OVERFLOW, "cancel"])
    default = suggested_way(costs) or "cancel"
    choice = click.prompt("Make room", default=default, type=choices, err=True)
    return None if choice == "cancel" else cast("Shortening", choice)


def _with_resume_command(
    error: KvchatError, conversation: "Conversation", posted: bool
) -> KvchatError:
    if conversation.is_temporary or isinstance(error, SchemaViolation):
        return KvchatError(error.problem, error.next_step)
    command, leaf = f"kvchat ask --chat {conversation.chat.id}", conversation.leaf
    if conversation.is_mid_turn():
        kept = f"The steps so far are kept: {command} --continue"
        return KvchatError(error.problem, f"{error.next_step}\n{kept}")
    if leaf and leaf.status == "interrupted" and leaf.run and leaf.run.error:
        return KvchatError(error.problem, f"The text so far is kept: {command} --continue")
    posted = posted and not isinstance(error, NotFound)
    kept = f"\nYour message is kept: {command} --retry" if posted else ""
    return KvchatError(error.problem, error.next_step + kept)
