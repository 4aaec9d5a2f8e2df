"""`kvchat ask`: one turn, for scripts and pipes."""

import sys
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING

import click

from kvchat.backend.engine.target import ServerTarget
from kvchat.backend.errors import ContextOverflow, KvchatError
from kvchat.sessions.errors import NotFound, SchemaViolation
from kvchat.sessions.settings.chat_settings import ChatSettings
from kvchat.tui.cli import inputs
from kvchat.tui.cli.ask_overflow import SHORTENINGS, OverflowChoice, with_advice_on_files
from kvchat.tui.cli.changed_files import name_changed_files, offer_fresh_start
from kvchat.tui.cli.options import allow_option, chat_options, json_option, tools_option
from kvchat.tui.cli.reply_printer import INCOMPLETE, ReplyPrinter

if TYPE_CHECKING:
    from kvchat.sessions.conversation.conversation import Conversation
    from kvchat.sessions.conversation.model_chat import Shortening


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
    type=click.Path(allow_dash=True),
    help="Add a file, a folder, a glob, `FILE:10-40`, an address, or `-` for piped input. "
    "May be repeated.",
)
@click.option(
    "--each",
    multiple=True,
    type=click.Path(),
    metavar="SOURCE",
    help="Ask about each file of a folder or glob separately. No chat is stored.",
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
    type=click.Choice(list(SHORTENINGS)),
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
    each: tuple[str, ...],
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
    if each and (chat or again or at or overflow):
        raise click.UsageError(
            "--each stores no chat, so leave out -c, --chat, --at, --retry, --continue "
            "and --overflow."
        )
    if len(each) > 1:
        raise click.UsageError("Give --each once. Several paths may follow it.")
    if chat is None and (again or at not in (None, "root")):
        hint = "To send a new message to the latest chat, use -c." if extend and words else ""
        raise click.UsageError(f"{again or '--at'} needs -c or --chat CHAT. {hint}".strip())
    if again and (words or prompt or attach or (retry and extend) or at == "root"):
        raise click.UsageError(f"{again} takes no new message, and --at must name an old one.")
    if extract and schema_file:
        raise click.UsageError("--schema gives plain JSON and no code block. Leave out --extract.")
    if inputs.is_piped_attached(attach) and no_stdin:
        raise click.UsageError("--attach - reads piped input, which --no-stdin leaves unread.")
    reads_pipe = not (no_stdin or inputs.is_piped_attached(attach))
    if prompt is not None:
        words = (inputs.expand_prompt(prompt, words),)
    schema = inputs.read_schema(schema_file)
    if each:
        from kvchat.tui.cli.each import PileQuestion, ask_each

        files = inputs.list_each(each[0])
        piped = inputs.read_piped(optional=bool(words)) if reads_pipe else ""
        if not (text := "\n\n".join(filter(None, [" ".join(words), piped]))).strip():
            raise click.UsageError("Give the question as TEXT, or pipe it in.")
        shared = inputs.read_materials(attach)
        question = PileQuestion(text, *shared, settings, schema, logprobs, tool_sets, allow)
        status = ask_each(files, question, saves=not no_save, as_json=as_json, extracts=extract)
        click.get_current_context().exit(status)
    from kvchat.sessions.conversation.editing import ACTIVE
    from kvchat.sessions.workspace import Workspace

    with Workspace() as workspace, ReplyPrinter(as_json, extract) as printer:
        if no_save:
            conversation = workspace.temporary_chat(settings, chat)
        elif chat:
            conversation = workspace.open_chat(chat, settings)
        else:
            conversation = workspace.new_chat(settings)
        if extend and schema_file and not conversation.is_mid_turn(at or ACTIVE):
            raise click.UsageError("A schema holds from a reply's start, so use --retry with it.")
        if not again:
            after = None if at == "root" else at or conversation.chat.active_message_id
            # A wrong id must be found before the pipe is drained, or its text would be lost.
            after = conversation.resolve(after)
        materials, attachments = inputs.read_materials(
            attach, lambda: conversation.changed_files(after)
        )
        conversation.needs_logprobs = logprobs
        conversation.on_overflow = OverflowChoice(conversation, overflow, printer)
        inputs.apply_tool_flags(conversation, tool_sets, allow, printer)
        # Printed text cannot be taken back, so a reply that may be replaced is held until it is
        # final. After tool calls, the model may be asked again to follow the schema. And a server
        # may silently cut the prompt, in which case the chat is shortened and asked again.
        has_late_schema = schema is not None and bool(conversation.chat.tools.tools)
        may_be_cut = bool(overflow) and isinstance(conversation.target(), ServerTarget)
        printer.prints_last_reply_only = has_late_schema or (may_be_cut and not sys.stdout.isatty())
        if not again:
            piped = inputs.read_piped(optional=bool(words or attach)) if reads_pipe else ""
            text = "\n\n".join(filter(None, [" ".join(words), piped]))
            if not (text.strip() or attach):
                raise click.UsageError("Give the message as TEXT, or pipe it in.")
            attachments = conversation.files.only_changes(attachments, after)
            if not (text.strip() or attachments):
                raise KvchatError("Those files have not changed.", "Give a question as TEXT.")
            at = conversation.post(text, attachments, after).id
            conversation.mark_piped(at, len(piped))
        name_changed_files(conversation, conversation.resolve(at or ACTIVE))
        try:
            if materials:
                conversation.start_engine(printer)
                printer.clear()
                inputs.print_costs(conversation, materials, after)
                offer_fresh_start(conversation, printer.context_size)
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
        is_whole = printer.is_whole_answer(conversation, reply)
    if not is_whole:
        click.get_current_context().exit(INCOMPLETE)


def _chosen_chat(chat: str | None, latest: bool) -> str | None:
    """-c and -r mean the same before `ask` as -c and --chat after it."""
    before = click.get_current_context().find_root().params
    chosen = {chat, before.get("resume"), "last" if latest or before.get("latest") else None}
    if len(chosen := chosen - {None}) > 1:
        raise click.UsageError("Name one chat: -c is the same as --chat last.")
    return next(iter(chosen), None)


def _with_resume_command(
    error: KvchatError, conversation: "Conversation", posted: bool
) -> KvchatError:
    if isinstance(error, ContextOverflow):
        error = with_advice_on_files(error, conversation)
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
