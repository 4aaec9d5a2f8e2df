"""Ties the editor to the chat on screen: its draft, its files, editing and sending."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial

from kvchat.backend.errors import KvchatError
from kvchat.backend.events import Notice, ignore
from kvchat.sessions.attachments.sources import Address, Source, source_name
from kvchat.sessions.chat.events import Listener
from kvchat.sessions.chat.records import Attachment, Message
from kvchat.sessions.errors import NoMatch
from kvchat.tui.chat.attachment_names import detached_mentions, kept_by_edit, positions_named
from kvchat.tui.chat.changed_files import ChangedFiles
from kvchat.tui.chat.draft import Draft, Outgoing, joined
from kvchat.tui.chat.files import Pending, PendingMaterial, pending_name
from kvchat.tui.chat.mentions import (
    find_mentions,
    mention,
    with_public_addresses,
    without_mentions,
)
from kvchat.tui.chat.view_model import ChatViewModel
from kvchat.tui.jobs import JobRunner, run_abandonable
from kvchat.tui.printable import one_line
from kvchat.tui.render.rows import Span
from kvchat.tui.widgets.editor import Editor


class Composer:
    """Owns the exchange of text between the one editor and each chat's draft.

    `is_command` says whether Enter would run a text as a built-in slash command.
    """

    def __init__(
        self,
        editor: Editor,
        jobs: JobRunner,
        chat: ChatViewModel,
        is_command: Callable[[str], bool],
    ) -> None:
        self._jobs = jobs
        self._material = PendingMaterial(jobs, self.read_ahead)
        self.changed_files = ChangedFiles(jobs)
        # The @paths in the draft that match no file.
        self._missing: list[str] = []
        # The missing paths that the user was warned of, each with the draft's text at that time.
        self._warned_of: set[tuple[str, str]] = set()
        self._editor = editor
        self._is_command = is_command
        self._chat = chat
        # The editor's text when it was last exchanged with the draft: either side may change it.
        self._last_synced = ""
        self._read_ahead_of: object = None
        # The draft that the latest /attach or !command adds to, even if it is sent meanwhile.
        self._attaching_to: Draft | None = None

    @property
    def text(self) -> str:
        """What is in the editor, with its pastes unfolded."""
        return self._editor.whole_text

    @contextmanager
    def draft_set_aside(self) -> Iterator[None]:
        """Empty the editor for a block, so that what it sends takes nothing of the draft along."""
        self.sync()
        chat = self._chat
        waiting, chat.draft = chat.draft, Draft()
        self._show()
        try:
            yield
        finally:
            self.sync()
            chat.draft = joined([chat.draft, waiting])
            self._show()

    def switch(self, chat: ChatViewModel) -> None:
        self.sync()
        self._chat = chat
        # What a source costs depends on what this chat has seen of it.
        self._material.count_again()
        self._show()

    def sync(self) -> None:
        """Copy whichever of the draft and the editor changed to the other. If both did, join."""
        draft, typed = self._chat.draft, self._editor.text
        if self._material.needs_recount(self._chat.engine):
            self._track()
        if draft.shown == self._last_synced:
            draft.shown = self._last_synced = typed
            return
        if typed != self._last_synced:
            draft.shown = "\n".join(
                filter(None, [draft.shown.removesuffix(self._last_synced), typed])
            )
        self._show()

    def tray_lines(self) -> list[list[Span]]:
        """The draft's attachments, their size in tokens, and any @paths that match no file."""
        missing = [
            [(f"@{one_line(name)}", "warning"), (" · no such file", "muted")]
            for name in self._missing
        ]
        return [*missing, *self._material.lines(self._room())]

    def look_for_changes(self) -> None:
        """Find out in the background which attached files have changed on disk."""
        self.changed_files.look(self._chat, self._attached())

    def changed_files_lines(self, key: str) -> list[list[Span]]:
        self.changed_files.follow(self._chat, self._attached())
        return self.changed_files.lines(self._chat, key)

    def _attached(self) -> list[Attachment]:
        return [*self.kept_attachments, *self._material.attachments]

    def sources_named_in(self, argument: str) -> list[Source]:
        """What a command's argument names with @. As in a message, folded pastes do not count."""
        return find_mentions(self._editor.pastes.remove_from(argument)).sources

    def add_sources(self, sources: Iterable[Source]) -> None:
        """Add to the next message. Each one's line above the editor says if it cannot be read."""
        self._chat.draft.files = [*dict.fromkeys([*self._chat.draft.files, *sources])]
        self.read_ahead()

    def read_ahead(self) -> None:
        """Count the attachments' tokens, and have the engine prefill them and long pastes."""
        self.sync()
        # With the menu open, the folder at the cursor is only on the way to what will be named.
        if self._editor.menu:
            return
        chat, pastes, shown = self._chat, self._editor.pastes, self._editor.text
        files, editing = self._track(), chat.draft.editing
        markers = list(pastes.markers(shown))
        subject = (chat, chat.conversation.leaf, files, shown[: markers[-1][1]] if markers else "")
        is_command = shown.startswith("/") or self.shell_command is not None
        if chat.busy or is_command or (editing and editing.role != "user"):
            return
        # An edit has the room of an earlier point in the chat.
        fits = self._material.fit(chat.meter.context_size if editing else self._room())
        if (files or markers) and fits and subject != self._read_ahead_of:
            self._read_ahead_of, chat.needs_prepare = subject, False
            chat.in_background(partial(self._read_ahead, chat, replace(chat.draft), files))
        elif chat.needs_prepare and shown:
            chat.prepare()

    def attach(self, source: Source) -> None:
        """Add to the next message."""
        chat = self._chat
        if chat.busy:
            # Its line above the editor says if it cannot be read.
            self._add(chat.draft, source)
        else:

            def read() -> Pending:
                material = run_abandonable(
                    partial(self._material.read, source), chat.check_stopping
                )
                # A page is kept as it was fetched, and files are read again if they change.
                return material if isinstance(source, Address) else source

            self._start_attaching(read, f"reading {one_line(source_name(source))}")

    @property
    def kept_attachments(self) -> tuple[Attachment, ...]:
        """During an edit: the original message's attachments that still go with it."""
        return self._kept(self._chat.draft)

    @property
    def has_attachments(self) -> bool:
        return bool(self._chat.draft.files or self.kept_attachments)

    def attached_names(self) -> list[str]:
        """What `detach` can take off."""
        self.sync()
        kept = [each.name for each in self.kept_attachments]
        return list(dict.fromkeys([*kept, *map(pending_name, self._chat.draft.files)]))

    def detach(self, name: str | None) -> None:
        """Take off what has this name or lies in this folder, or with None everything."""
        self.sync()
        draft = self._chat.draft
        names = [pending_name(each) for each in draft.files]
        named = range(len(names)) if name is None else positions_named([name], names)
        draft.files = [each for at, each in enumerate(draft.files) if at not in named]
        if draft.editing:
            original = [each.name for each in draft.editing.attachments]
            named = range(len(original)) if name is None else positions_named([name], original)
            draft.detached |= frozenset(named)
            # A mention that stayed in the text would attach its file again.
            draft.shown = without_mentions(
                draft.shown, detached_mentions(draft.editing, draft.detached)
            )
            self._show(undoable=True)
        self.read_ahead()

    def paste(self) -> None:
        """Attach the clipboard's image. If it has none, type what was last copied in kvchat."""
        chat = self._chat

        def read() -> Pending:
            from kvchat.sessions.attachments.clipboard import read_clipboard

            return read_clipboard()

        def failed(error: KvchatError) -> None:
            if self._editor.app.clipboard:
                self._editor.action_paste()
            else:
                chat.show_error(error)

        self._jobs.run(read, lambda image: self._add(chat.draft, image), failed)

    @property
    def shell_command(self) -> str | None:
        """What Enter would run. Only a ! that the user typed makes a command of the text."""
        if not self._editor.opens_with_own_bang or self._chat.draft.editing:
            return None
        # Markdown's images, != and !! are text.
        return None if self._editor.text[1:2] in ("[", "=", "!") else self.text[1:].strip()

    def run_command(self, command: str) -> None:
        """Run it in the user's shell, and attach what it prints to the next message."""
        from kvchat.sessions.attachments.shell import run_command

        if not command:
            raise KvchatError("Which command?", "Type !git diff to attach what that prints.")
        chat = self._chat
        if chat.busy:
            raise KvchatError("The chat is still busy.", "Wait for it, or stop it.")

        self._editor.remember_command()
        self._editor.put("")
        self.sync()
        run = partial(run_command, command, chat.check_stopping)
        self._start_attaching(run, f"running {one_line(command)}")

    def edit(self, message: Message) -> None:
        self.sync()
        draft = self._chat.draft
        aside = draft.aside if draft.editing else draft
        self._chat.draft = Draft(self._editor.pastes.shorten(message.text), [], message, aside)
        self._show()
        self._chat.context_changed()

    def drop_edit(self) -> None:
        """Leave any edit, and bring back the draft from before it. Undo recovers the edit."""
        if self._chat.draft.editing:
            self._discard_draft(undoable=True)

    def send(self, expansion: str | None = None) -> None:
        """Raises KvchatError, leaving the text in the editor, if it cannot be sent.

        A prompt's `expansion` is sent in place of the typed text, which is what comes back to the
        editor if the message waits in the queue and is then not sent.
        """
        self.sync()
        chat = self._chat
        typed = draft = chat.draft
        if expansion is not None:
            # `_text` takes the first of two slashes for an escape.
            escape = "/" if expansion.startswith("//") and not typed.editing else ""
            draft = replace(typed, shown=escape + expansion)
        text, (files, missing) = self._text(draft), self._named(draft)
        self._warn_once(draft, missing)
        kept = self._kept(draft)
        if not (text or kept or files):
            return

        def read(listener: Listener) -> tuple[Attachment, ...]:
            named = list(dict.fromkeys([*typed.files, *files]))
            # While the message is queued, its changes can still be left out.
            current = replace(draft, leaves_changes_out=typed.leaves_changes_out)
            return self._attachments(chat, current, named, listener)

        if draft.editing and chat.busy:
            raise KvchatError("A reply is still running.", "Stop it, then send the edit.")
        if draft.editing and draft.editing.role != "user":
            chat.conversation.edit_reply(draft.editing.id, text)
            self._discard_draft()
            chat.context_changed()
        else:
            may_have_changes = chat.conversation.files.last_update(draft.follows(chat.conversation))
            has_files = files or may_have_changes or typed is self._attaching_to
            chat.send(Outgoing(text, kept, typed, read if has_files else None))
            self._discard_draft()

    def _text(self, draft: Draft) -> str:
        shown = draft.shown.rstrip().lstrip("\n")
        if not draft.editing or draft.editing.role == "user":
            shown = with_public_addresses(shown)
        text = self._editor.pastes.expand(shown)
        if draft.shown.startswith("//") and not draft.editing:
            text = text[1:]
        return text if text.strip() else ""

    def _named(self, draft: Draft) -> tuple[list[Pending], list[str]]:
        """The draft's files, and the @paths in its text that match no file."""
        if draft.editing and draft.editing.role != "user":
            return [], []
        # An edit keeps the text that was attached at the time, not what the file holds now.
        original = draft.editing.text if draft.editing else ""
        old = find_mentions(
            without_mentions(original, detached_mentions(draft.editing, draft.detached))
        )
        new = find_mentions(draft.shown)
        named = [each for each in new.sources if each not in old.sources]
        missing = [name for name in new.missing if name not in old.missing]
        return list(dict.fromkeys([*draft.files, *named])), missing

    def _kept(self, draft: Draft) -> tuple[Attachment, ...]:
        if not (draft.editing and draft.editing.attachments):
            return ()
        text = self._editor.pastes.expand(draft.shown)
        return kept_by_edit(draft.editing, text, draft.detached)

    def _track(self) -> list[Pending]:
        chat = self._chat
        files, self._missing = self._named(chat.draft)
        # An @path in a command attaches nothing.
        if self.shell_command is not None or self._is_command(chat.draft.shown):
            files, self._missing = list(chat.draft.files), []
        conversation = chat.conversation
        only_changes = partial(
            conversation.files.only_changes, end=chat.draft.follows(conversation)
        )
        self._material.track(files, conversation.count_attached, only_changes, chat.engine)
        return files

    def _room(self) -> int | None:
        size = self._chat.meter.context_size
        return size and size - self._chat.meter.filled

    def _attachments(
        self,
        chat: ChatViewModel,
        draft: Draft,
        files: list[Pending],
        listener: Listener,
        warn: bool = True,
    ) -> tuple[Attachment, ...]:
        """All that goes with the draft. From any thread. Raises KvchatError."""
        known, end = chat.conversation.files, draft.follows(chat.conversation)
        kept = self._kept(draft)
        read = self._read(draft, files, listener, warn) if files else ()
        attached = (*kept, *known.only_changes(read, end, kept))
        if draft.leaves_changes_out or not known.last_update(end):
            return attached
        return (*attached, *known.changes(end, but=[*attached, *read]).attachments)

    def _read(
        self, draft: Draft, files: list[Pending], listener: Listener, warn: bool
    ) -> tuple[Attachment, ...]:
        from kvchat.sessions.attachments.material import attachments_of

        materials = []
        for each in files:
            try:
                materials.append(self._material.read(each))
            except NoMatch:
                if not (warn and isinstance(each, Source)) or each in draft.files:
                    raise
                self._warn_once(draft, [source_name(each)])
        for material in materials:
            if material.left_out:
                listener(Notice(f"Left out of {material.name}: {material.left_out_summary}."))
        return attachments_of(materials)

    def _warn_once(self, draft: Draft, names: list[str]) -> None:
        """Raise KvchatError for paths that match no file, but only once for the same text."""
        if new := [name for name in names if (draft.shown, name) not in self._warned_of]:
            self._warned_of.update((draft.shown, name) for name in new)
            problem = f"No file matches {', '.join(map(mention, new))}, so nothing was sent."
            raise KvchatError(problem, "Correct it, or send again to leave it as text.")

    def _add(self, draft: Draft, item: Pending) -> None:
        draft.files = [*dict.fromkeys([*draft.files, item])]
        self.read_ahead()

    def _start_attaching(self, read: Callable[[], Pending], doing: str) -> None:
        """Keep the chat busy until `read` ends, so that a message sent meanwhile waits for it."""
        self._attaching_to = draft = self._chat.draft
        self._chat.start(lambda _: self._jobs.deliver(partial(self._add, draft, read())), doing)

    def _read_ahead(
        self, chat: ChatViewModel, draft: Draft, files: list[Pending], listener: Listener
    ) -> None:
        try:
            text = self._text(draft)
            attachments = self._attachments(chat, draft, files, ignore, False)
        except KvchatError:
            return  # The file's own line above the editor says what is wrong with it.
        if draft.editing:
            chat.conversation.read_ahead(text, attachments, listener, after=draft.editing.parent_id)
        else:
            chat.conversation.read_ahead(text, attachments, listener)
        if any(each.image for each in attachments):
            # Reading ahead has loaded the projector, without which an image's cost is a guess.
            self._jobs.deliver(self._count_again)

    def _count_again(self) -> None:
        self._material.count_again()
        self.read_ahead()

    def _discard_draft(self, undoable: bool = False) -> None:
        draft = self._chat.draft
        self._chat.draft, draft.aside = draft.aside or Draft(), None
        self._show(undoable)

    def _show(self, undoable: bool = False) -> None:
        draft = self._chat.draft
        self._last_synced = draft.shown
        self._editor.put(draft.shown, undoable=undoable)
        self._track()
