"""The local files of a chat: what each branch has seen of them, and what has changed since."""

from collections.abc import Callable, Sequence
from functools import cached_property
from typing import TYPE_CHECKING

from kvchat.sessions.chat.file_versions import FileVersions, attached_on, whole_version
from kvchat.sessions.chat.records import Attachment, Message
from kvchat.sessions.conversation.histories import context_path

# The code that reads files is imported where it is used, so that other chats open without it.
if TYPE_CHECKING:
    from kvchat.sessions.attachments.changes import ChangeFinder, FileChanges
    from kvchat.sessions.attachments.sources import File, Folder

# A fresh start is offered once old versions and diffs take more than this share of the context.
MAX_OUTDATED_SHARE = 0.25


class AttachedFiles:
    """In each method, `end` is the id of the message that the next message would follow.

    `kept` are attachments that the next message already has, as an edit does.
    """

    def __init__(self, path_to: Callable[[str | None], list[Message]]) -> None:
        self._path_to = path_to
        # The app looks for changes every second or so, nearly always on the same branch.
        self._last_versions: tuple[list[Message], FileVersions] = ([], FileVersions(()))

    def last_update(self, end: str | None) -> str | None:
        """The id of the last message that changed which files the model has. It touches no file.

        None if the branch has never had a local file.
        """
        last = None
        for each in self._path_to(end):
            if (last and each.role == "summary") or any(file.origin for file in each.attachments):
                last = each.id
        return last

    def changes(self, end: str | None, but: Sequence[Attachment] = ()) -> "FileChanges":
        """What has changed on disk, apart from the files that the attachments `but` stand for."""
        skipped = {each.origin.key for each in but if each.origin}
        versions = self._versions(end)

        def watched(files: list[Attachment]) -> list[Attachment]:
            return [each for each in files if each.origin and each.origin.key not in skipped]

        return self._finder.find(watched(versions.latest), watched(versions.deleted))

    def only_changes(
        self, read: Sequence[Attachment], end: str | None, kept: Sequence[Attachment] = ()
    ) -> tuple[Attachment, ...]:
        """What to send of sources that were just read: of known files, only their changes."""
        if not any(each.origin for each in read):
            return tuple(read)
        from kvchat.sessions.attachments.changes import only_changes

        changes = [each for each in read if each.change]
        return only_changes(self._versions(end, [*kept, *changes]).latest, read)

    def fitted_to_branch(
        self, files: Sequence[Attachment], end: str | None
    ) -> tuple[Attachment, ...]:
        """The attachments, with each diff made against the version that this branch has.

        A diff may have been made for another branch, or before the chat was shortened.
        """
        if not any(each.change == "diff" for each in files):
            return tuple(files)
        from kvchat.sessions.attachments.diffs import diff_against

        by_name = {each.name: each for each in self._versions(end).latest}
        fitted = []
        for each in files:
            old = by_name.pop(each.name, None)
            fitted.append(diff_against(old, each) if each.change == "diff" else each)
            if each.change != "deletion":
                by_name[each.name] = whole_version(each)
        return tuple(filter(None, fitted))

    def outdated(self, end: str | None) -> list[Attachment]:
        """The diffs and old versions in the context, which a new chat would not need."""
        return self._versions(end).outdated

    def sources(self, end: str | None) -> list["File | Folder"]:
        """What to attach to a new chat, so that it starts from the current files."""
        from kvchat.sessions.attachments.changes import current_sources

        return current_sources(self._versions(end).latest)

    def _versions(self, end: str | None, kept: Sequence[Attachment] = ()) -> FileVersions:
        # Only the context counts: the model no longer has a file that a summary left out.
        messages = [each for each in context_path(self._path_to(end)) if each.attachments]
        if kept:
            return FileVersions([*attached_on(messages), *kept])
        last_messages, versions = self._last_versions
        if messages != last_messages:
            versions = FileVersions(attached_on(messages))
            self._last_versions = (messages, versions)
        return versions

    @cached_property
    def _finder(self) -> "ChangeFinder":
        from kvchat.sessions.attachments.changes import ChangeFinder

        return ChangeFinder()
