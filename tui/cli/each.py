"""`kvchat ask --each`: one question about each file of a pile."""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

import click

from kvchat.backend.checkpoints.records import NO_ROOM_FOR_PILE, PILE_AT_LIMIT
from kvchat.backend.errors import Cancelled, ContextOverflow, KvchatError
from kvchat.backend.events import SaveState
from kvchat.sessions.attachments.folders import LeftOut, describe_left_out
from kvchat.sessions.attachments.material import Material
from kvchat.sessions.attachments.piles import PileFile
from kvchat.sessions.chat.records import Attachment, Message
from kvchat.sessions.conversation.pile_chat import PileChat
from kvchat.sessions.errors import InputError
from kvchat.sessions.settings.chat_settings import ChatSettings
from kvchat.sessions.workspace import Workspace
from kvchat.tui.cli import inputs
from kvchat.tui.cli.output import QuietProgress, note, styled, write
from kvchat.tui.cli.reply_printer import INCOMPLETE, ReplyPrinter, result_fields
from kvchat.tui.printable import one_line
from kvchat.tui.wording import counted

_NAMES_SHOWN = 10


@dataclass(frozen=True)
class PileQuestion:
    text: str
    # What `--attach` gave. It comes before each file.
    materials: Sequence[Material]
    attachments: tuple[Attachment, ...]
    settings: ChatSettings
    schema: dict[str, object] | None
    logprobs: bool
    tool_sets: tuple[str, ...] | None
    allow: tuple[str, ...]


def ask_each(
    files: Sequence[PileFile], question: PileQuestion, saves: bool, as_json: bool, extracts: bool
) -> int:
    """Ask about each file in turn, and return the exit status. `saves` allows checkpoints."""
    left_out = [LeftOut(each.source, each.left_out) for each in files if each.left_out]
    wanted = [each for each in files if not each.left_out]
    with Workspace() as workspace:
        run = _Run(workspace, question, saves, as_json, extracts)
        for number, file in enumerate(wanted, 1):
            if reason := run.ask_about(file, f"[{number:,}/{len(wanted):,}]"):
                left_out.append(LeftOut(file.source, reason))
    count = len(files) - len(left_out)
    if not count:
        problem = f"Every file is left out: {describe_left_out(left_out)}."
        raise InputError(problem, "Name a file by itself to ask about it all the same.")
    if left_out:
        note(f"Left out: {describe_left_out(left_out)}.")
    for names, what in ((run.incomplete, "had no whole answer"), (run.failed, "failed")):
        if names:
            listed = ", ".join(names[:_NAMES_SHOWN]) + ", …" * (len(names) > _NAMES_SHOWN)
            note(f"{len(names):,} of {counted(count, 'file')} {what}: {listed}")
    return 1 if run.failed else INCOMPLETE if run.incomplete else 0


class _Run:
    def __init__(
        self,
        workspace: Workspace,
        question: PileQuestion,
        saves: bool,
        as_json: bool,
        extracts: bool,
    ) -> None:
        self.failed: list[str] = []
        self.incomplete: list[str] = []
        self._workspace = workspace
        self._question = question
        self._saves = saves
        self._as_json = as_json
        self._extracts = extracts
        self._has_started = False
        # Why no more checkpoints are saved. The user is told after the current reply.
        self._limit_reached: str | None = None

    def ask_about(self, file: PileFile, progress: str) -> str | None:
        """Print the reply, or the failure. Returns why the file is left out, if it is."""
        note(f"{progress} {one_line(file.source)}", dim=True)
        try:
            material = file.read()
        except InputError as error:
            self._fail(file, error)
            return None
        if isinstance(material, str):
            return material
        if material.left_out_summary:
            note(f"  left out: {material.left_out_summary}")
        if encoding := material.attachments[0].encoding:
            note(f"  read as {encoding}")
        # A file of the pile may also have been given with --attach, and is then sent only once.
        shared = self._question.attachments
        known = set(map(_content, shared))
        own = [each for each in material.attachments if _content(each) not in known]
        attachments = (*shared, *own)
        chat = self._new_chat(attachments)
        try:
            self._answer(file, chat, attachments)
        except Cancelled:
            raise
        except ContextOverflow as error:
            first = "Choose another model" if error.is_model_limit else "Raise --ctx-size"
            hint = f"{first}, or attach a part of it as FILE:1-500."
            self._fail(file, KvchatError(error.problem.replace("The chat", "It"), hint))
        except KvchatError as error:
            self._fail(file, error, chat.leaf)
        if self._limit_reached:
            note(f"No checkpoint is saved from this file on: {self._limit_reached}.")
            note("Raise cache.budget, or erase older ones with: kvchat cache clear --each")
            self._limit_reached = None
        return None

    def _new_chat(self, attachments: Sequence[Attachment]) -> PileChat:
        """An error from here would happen for every file, so it is left to end the run."""
        question = self._question
        chat = PileChat(self._workspace, question.settings, attachments, self._saves)
        chat.needs_logprobs = question.logprobs
        with QuietProgress() as progress:
            inputs.apply_tool_flags(chat, question.tool_sets, question.allow, progress)
            if not self._has_started:
                chat.start_engine(progress)
                progress.clear()
                inputs.print_costs(chat, question.materials)
        self._has_started = True
        return chat

    def _answer(self, file: PileFile, chat: PileChat, attachments: Sequence[Attachment]) -> None:
        question = self._question
        if not self._as_json:
            write(styled(f"==> {one_line(file.source)} <==", bold=True))
        with ReplyPrinter(self._as_json, self._extracts) as printer:
            has_tools = bool(chat.chat.tools.tools)
            printer.prints_last_reply_only = question.schema is not None and has_tools
            chat.post(question.text, attachments)
            reply = chat.reply(partial(self._listen, printer), question.logprobs, question.schema)
            printer.end(chat, reply, partial(_print_line, file, None))
        if not printer.is_whole_answer(chat, reply):
            self.incomplete.append(file.source)

    def _listen(self, printer: ReplyPrinter, event: object) -> None:
        if isinstance(event, SaveState) and event.reason in (PILE_AT_LIMIT, NO_ROOM_FOR_PILE):
            self._saves, self._limit_reached = False, event.reason
        else:
            printer(event)

    def _fail(self, file: PileFile, error: KvchatError, leaf: Message | None = None) -> None:
        """`leaf` may be a reply that failed, such as one that breaks the schema."""
        self.failed.append(file.source)
        note(f"{one_line(file.source)} failed: {error.problem} {error.next_step}".strip())
        if not self._as_json:
            return
        if leaf and leaf.role == "assistant":
            fields = result_fields(None, leaf)
        else:
            fields = dict.fromkeys(result_fields(None, Message("", None, "assistant", "")))
        # Every line has the same fields, whether or not its file failed.
        if self._question.logprobs:
            fields.setdefault("logprobs", None)
        if self._extracts:
            fields["code"] = None
        _print_line(file, error.problem, fields | {"steps": []})


def _content(attachment: Attachment) -> object:
    return attachment.name, attachment.text, attachment.image


def _print_line(file: PileFile, error: str | None, fields: dict[str, object]) -> None:
    click.echo(json.dumps({"source": file.source, "error": error} | fields))
