"""Commands that read or write files."""

import re
from collections import Counter
from functools import partial
from pathlib import Path
from queue import SimpleQueue
from typing import TYPE_CHECKING, NamedTuple

from kvchat.backend.errors import KvchatError
from kvchat.backend.events import Notice
from kvchat.sessions.attachments.sources import require_source
from kvchat.sessions.chat.events import Event, Listener
from kvchat.tui.chat.controller import ChatController
from kvchat.tui.chat.mentions import expand_path, unquoted
from kvchat.tui.commands.chats import pick_chat
from kvchat.tui.wording import counted, is_file_name

if TYPE_CHECKING:
    from kvchat.sessions.exchange.importers.importer import ImportResult

_MOST_WARNINGS = 8


class Export(NamedTuple):
    suffix: str
    summary: str


EXPORTS = {
    "markdown": Export(".md", "This branch, to read"),
    "html": Export(".html", "One page, with every branch"),
    "json": Export(".json", "The whole tree, to import again"),
    "openai": Export(".json", "This branch, as OpenAI messages"),
    "bundle": Export(".kvchat", "The chat with its checkpoints, for another machine"),
}


def attach(controller: ChatController, typed: str) -> None:
    composer = controller.composer
    if typed:
        composer.attach(require_source(unquoted(typed.removeprefix("@"))))
    elif composer.has_attachments:
        composer.detach(None)
    else:
        raise KvchatError("Which file?", "Type /attach PATH, or @PATH in a message. Tab completes.")


def detach(controller: ChatController, typed: str) -> None:
    composer = controller.composer
    if not (names := composer.attached_names()):
        raise KvchatError("There is nothing to take off.", "To drop an @path, delete it as text.")
    if typed:
        composer.detach(unquoted(typed.removeprefix("@")))
        if composer.attached_names() == names:
            raise KvchatError(f"Nothing attached is called {typed}.", "/detach alone lists them.")
        return
    # An attached folder is one attachment for each file, so each top folder is offered too.
    paths = [name for name in names if "/" in name and is_file_name(name)]
    folders = Counter(path.partition("/")[0] for path in paths)
    options = [(f"{name}/", f"{name}/ ({n:,} files)") for name, n in folders.items() if n > 1]
    options += [(name, name) for name in names]
    if len(names) > 1:
        options.insert(0, ("", "Everything"))
    controller.choose("Take off which?", "", options, lambda name: composer.detach(name or None))


def paste(controller: ChatController, typed: str) -> None:
    controller.composer.paste()


def import_chats(controller: ChatController, typed: str) -> None:
    controller.require_idle()
    chat, path = controller.chat, expand_path(typed)
    path.stat()

    def job(listener: Listener) -> None:
        def stoppable(event: Event) -> None:
            chat.check_stopping()
            listener(event)

        model, confirm = chat.conversation.settings.model, partial(_confirm, controller)
        result = controller.workspace.import_files([path], stoppable, model, confirm)
        controller.call_soon(partial(_imported, controller, result))

    controller.start(job, "importing")


def _confirm(controller: ChatController, question: str) -> bool:
    """Put the importer's question to the user, and hold its thread until they answer."""
    answers: SimpleQueue[str] = SimpleQueue()

    def ask() -> None:
        options = [("yes", "Yes"), ("no", "No")]
        controller.choose("Import", question, options, answers.put, partial(answers.put, "no"))

    controller.call_soon(ask)
    return answers.get() == "yes"


def _imported(controller: ChatController, result: "ImportResult") -> None:
    with controller.guard():
        warnings = list(result.warnings[:_MOST_WARNINGS])
        if more := len(result.warnings) - len(warnings):
            warnings.append(f"And {more:,} more; `kvchat import` lists them all.")
        if len(result.chat_ids) == 1:
            controller.open(result.chat_ids[0])
        elif result.chat_ids and not controller.is_covered:
            pick_chat(controller, "")
        skipped = f", skipped {result.skipped:,}" if result.skipped else ""
        count = counted(result.imported, "chat")
        undo = " /undo import takes it back." if result.imported else ""
        controller.show_note(f"Imported {count}{skipped}.{undo}", "\n".join(warnings))


def export(controller: ChatController, argument: str) -> None:
    controller.require_stored()
    controller.require_idle()
    kind, path = export_target(argument, controller.conversation.chat.title)
    if not path.exists():
        _export(controller, kind, path)
        return
    options = [("keep", "Keep it"), ("replace", "Replace it")]
    controller.choose(
        "The file exists",
        str(path),
        options,
        lambda answer: _export(controller, kind, path) if answer == "replace" else None,
    )


def export_target(argument: str, title: str) -> tuple[str, Path]:
    """The format and the file. Each can be left out: the suffix names one, the title the other."""
    first, _, rest = argument.partition(" ")
    kind, typed = (first, rest.strip()) if first in EXPORTS else ("", argument)
    path = expand_path(typed)
    if path.is_dir():
        kind = kind or "markdown"
        stem = "-".join(re.findall(r"\w+", title.lower()))[:60] or "chat"
        return kind, path / (stem + EXPORTS[kind].suffix)
    by_suffix = (name for name, each in EXPORTS.items() if each.suffix == path.suffix.lower())
    if kind := kind or next(by_suffix, ""):
        return kind, path
    raise KvchatError(
        f"Cannot tell the format from {argument!r}.", f"Start with one of {', '.join(EXPORTS)}."
    )


def _export(controller: ChatController, kind: str, path: Path) -> None:
    chat_id = controller.conversation.chat.id

    def job(listener: Listener) -> None:
        if kind == "bundle":
            count = controller.workspace.export_bundle(chat_id, path, listener)
            listener(Notice(f"Wrote {path}, with {counted(count, 'checkpoint')}."))
        else:
            controller.workspace.export_file([chat_id], kind, path)
            listener(Notice(f"Wrote {path}."))

    controller.start(job, "exporting")
