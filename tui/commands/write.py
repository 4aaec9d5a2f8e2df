"""/write, and taking a write back."""

import re
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from kvchat.backend.errors import KvchatError
from kvchat.tui.chat.controller import ChatController
from kvchat.tui.chat.mentions import expand_path
from kvchat.tui.commands.code_blocks import choose_block, numbered_blocks
from kvchat.tui.render.diffs import starts_as_diff
from kvchat.tui.undo import WrittenFiles

if TYPE_CHECKING:
    from kvchat.sessions.markup.code_blocks import CodeBlock

_NUMBER_AND_PATH = re.compile(r"(?:([0-9]+)(?:\s+|$))?@?(.*)", re.DOTALL)


def split_argument(argument: str) -> tuple[str, str]:
    """The block's number and the path, as typed. Either may be empty."""
    number, path = _NUMBER_AND_PATH.findall(argument)[0]
    return number, path


def write(controller: ChatController, argument: str) -> None:
    message = controller.shown_reply()
    if message.status == "streaming":
        controller.require_idle()
    blocks = numbered_blocks(message.text)
    number, path = split_argument(argument)

    def write_block(number: str) -> None:
        block = blocks[number]
        if path:
            _propose(controller, block, path)
        else:
            propose = partial(_propose, controller, block)
            controller.ask_text("Write to which file?", block.file_name, propose)

    choose_block(controller, blocks, number, "Write which code block?", write_block)


def undo_write(controller: ChatController) -> None:
    """Take back the latest write, unless that would destroy a later change to the file."""
    from kvchat.sessions.file_writes import FileChanged

    written = WrittenFiles(controller.workspace)
    change, name = written.latest, _short_name(written.latest.path)

    def give_up(answer: str) -> None:
        if answer == "save":
            copy = change.save_earlier_version()
            controller.show_note(f"The earlier version of {name} is in {_short_name(copy)}.")
        written.forget_latest()

    try:
        change.undo()
    except FileChanged:
        options = [("leave", "Leave it, and forget this write")]
        if change.before:
            options.append(("save", "Leave it, and save the version from before /write beside it"))
        body = f"{name} has changed since /write. Undoing the write would destroy that change."
        controller.choose("Not undone", body, options, give_up)
    else:
        written.forget_latest()
        outcome = "is removed again" if change.before is None else "is as it was before /write"
        controller.show_note(f"{name} {outcome}.")


def _propose(controller: ChatController, block: "CodeBlock", typed: str) -> None:
    from kvchat.sessions.file_writes import plan_write
    from kvchat.tui.screens.write import WriteScreen

    if not typed.strip() or typed.endswith("/"):
        raise KvchatError("Which file?", "Type /write PATH, with the file's name.")
    change = plan_write(expand_path(typed.strip()), block.code)
    name = _short_name(change.path)

    def apply(confirmed: bool) -> None:
        change.apply()
        WrittenFiles(controller.workspace).add(change)
        controller.show_note(f"Wrote {name}.", "/undo takes it back, until you quit.")

    if change.before == change.after:
        controller.flash(f"{name} holds this code already.")
    else:
        controller.ask(WriteScreen(change, name, _warning(block, change.path)), apply)


def _warning(block: "CodeBlock", path: Path) -> str:
    if not block.is_closed:
        return "The reply ends inside this block, so the code may be incomplete."
    is_diff = block.language in ("diff", "patch") or starts_as_diff(block.code)
    if is_diff and path.suffix not in (".diff", ".patch"):
        return "This block is a diff. It would be written as it is, not applied."
    return ""


def _short_name(path: Path) -> str:
    folder = Path.cwd()
    return str(path.relative_to(folder) if path.is_relative_to(folder) else path)
