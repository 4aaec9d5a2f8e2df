"""Which version of each attached file a branch has seen. Nothing here reads a file."""

from collections.abc import Hashable, Iterable
from dataclasses import replace

from kvchat.sessions.chat.records import Attachment, Message


def latest_versions(path: Iterable[Message]) -> list[Attachment]:
    """Each attachment on the path, whole and in its latest version, in the order first attached.

    Deleted files are left out, as is a file of which the path holds only diffs. The images that
    tools returned are no attachments of the user's, and are left out too.
    """
    return FileVersions(attached_on(path)).latest


def attached_on(path: Iterable[Message]) -> list[Attachment]:
    return [file for message in path if message.role != "tool" for file in message.attachments]


class FileVersions:
    """Follows attachments in the order in which the model got them."""

    def __init__(self, attachments: Iterable[Attachment]) -> None:
        # Diffs, and whole versions that were since replaced or deleted: a new chat needs none.
        self.outdated: list[Attachment] = []
        self._latest: dict[Hashable, Attachment] = {}
        self._last_whole: dict[Hashable, Attachment] = {}
        self._deleted: dict[Hashable, Attachment] = {}
        self._keys_by_name: dict[str, Hashable] = {}
        for file in attachments:
            self._add(file)

    @property
    def latest(self) -> list[Attachment]:
        return list(self._latest.values())

    @property
    def deleted(self) -> list[Attachment]:
        """The deletions of files that have not been attached again since."""
        return [file for key, file in self._deleted.items() if key not in self._latest]

    def _add(self, file: Attachment) -> None:
        namesake = self._keys_by_name.get(file.name)
        key = self._keys_by_name[file.name] = self._key(file)
        if file.origin and isinstance(namesake, Attachment):
            # Imports and older releases stored no origin, so the local file takes that one's place.
            self._remove(namesake)
        if file.change == "diff":
            self.outdated.append(file)
            if key in self._latest:
                self._latest[key] = whole_version(file)
            return
        if file.origin and not file.origin.tile:
            # The image's new version may have fewer tiles.
            tile = 1
            while self._remove((file.origin.key, tile)):
                tile += 1
        if file.change == "deletion":
            self._remove(key)
            self._deleted[key] = file
            return
        if replaced := self._last_whole.get(key):
            self.outdated.append(replaced)
        self._latest[key] = whole_version(file)
        self._last_whole[key] = file

    def _remove(self, key: Hashable) -> bool:
        """Returns whether there was such a file."""
        if was_there := key in self._latest:
            del self._latest[key]
            self.outdated.append(self._last_whole.pop(key))
        return was_there

    def _key(self, file: Attachment) -> Hashable:
        if file.origin:
            return file.origin.key, file.origin.tile
        # An imported chat has no origins, so there a change belongs to the last file of its name.
        # Without a change, a name says nothing: two outputs of one command are both kept.
        return self._keys_by_name.get(file.name, file) if file.change else file


def whole_version(file: Attachment) -> Attachment:
    """The file after this change, as a first attachment of it would be."""
    if file.change is None:
        return file
    text = file.text if file.whole_text is None else file.whole_text
    return replace(file, text=text, change=None, whole_text=None)
