"""Files that are dropped on the terminal, which pastes their paths."""

import os
import re
import shlex
from pathlib import Path
from urllib.parse import urlsplit
from urllib.request import url2pathname

from kvchat.sessions.attachments.documents import kind_of
from kvchat.sessions.attachments.images import is_image
from kvchat.sessions.attachments.secrets import holds_secret, is_secret_name
from kvchat.sessions.attachments.sources import File
from kvchat.sessions.decoding import SAMPLE_BYTES, is_binary
from kvchat.tui.chat.mentions import find_mentions, mention
from kvchat.tui.printable import printable

_MAX_PASTE_CHARACTERS = 20_000
# This much of a file is searched for secrets while the user waits.
_SEARCHED_BYTES = 200_000
# In a command, in code and within a word, a path is only a path.
_NO_PLACE_FOR_A_FILE = re.compile(r"\A!|\A/(?!/)[\w-]+\s|[^\s(]\Z")


def as_mentions(pasted: str, before: str) -> str | None:
    """An @mention of each file, if the paste is nothing but the absolute paths of files.

    `before` is the text before the cursor. A drop looks just like a path that was pasted as text,
    so a folder, a binary file or a likely secret is attached only if the user has typed its @.
    """
    has_at = before.endswith("@")
    before = before.removesuffix("@")
    is_in_code = before.count("`") % 2
    if len(pasted) > _MAX_PASTE_CHARACTERS or is_in_code or _NO_PLACE_FOR_A_FILE.search(before):
        return None
    paths = _paths_in(pasted.strip())
    unasked = paths[1:] if has_at else paths
    if not paths or not all(map(_is_plain_material, unasked)):
        return None
    text = " ".join(mention(path) for path in paths)
    if printable(text) != text:
        return None
    return f"{text.removeprefix('@') if has_at else text} "


def _paths_in(pasted: str) -> list[str]:
    """Terminals give a path as it is, as a shell would need it, or as a `file:` address."""
    spellings = [pasted.splitlines()]
    try:
        words = shlex.split(pasted, posix=os.sep == "/")
        spellings.append([word.strip('"') if os.sep == "\\" else word for word in words])
    except ValueError:
        pass  # A quote is left open, as an apostrophe in a name does.
    for spelling in spellings:
        paths = list(map(_without_scheme, spelling))
        # Unlike Path's methods, `os.path.exists` never raises, whatever the text.
        if all(Path(path).is_absolute() and os.path.exists(path) for path in paths):  # noqa: PTH110
            return paths
    return []


def _without_scheme(word: str) -> str:
    is_address = word.startswith(("file:///", "file://localhost/"))
    return url2pathname(urlsplit(word).path) if is_address else word


def _is_plain_material(name: str) -> bool:
    path = Path(name)
    if find_mentions(mention(name)).sources != [File(path)] or not path.is_file():
        return False
    if any(map(is_secret_name, (*path.parts, *path.resolve().parts))):
        return False
    try:
        with path.open("rb") as file:
            start = file.read(_SEARCHED_BYTES)
    except OSError:
        return False
    head = start[:SAMPLE_BYTES]
    if is_image(head) or kind_of(path.name, head):
        return True
    return not is_binary(head) and not holds_secret(start.decode(errors="replace"))
