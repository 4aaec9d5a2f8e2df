"""Writes out as plain text the superscripts, comments, headers and footers of an RTF file."""

import re
from collections import Counter
from dataclasses import dataclass

from kvchat.sessions.attachments.readers.piece import PICTURES

_TOKEN = re.compile(rb"(?:\\\*)?\\([a-zA-Z]+)(-?\d+)? ?|\\'..|\\.|[{}]|[\r\n]+|[^\\{}\r\n]+", re.S)
# The control words that raise or lower text, or end that.
_SCRIPTS = {b"super": b"sup", b"sub": b"sub", b"nosupersub": b"", b"plain": b""}
_SHIFTS = {b"up": b"sup", b"dn": b"sub"}
# The control words that open a group which anydoc would skip.
_LABELS = {
    b"annotation": b" [Comment: ",
    **{b"header" + page: b"[Header: " for page in (b"", b"l", b"r", b"f")},
    **{b"footer" + page: b"[Footer: " for page in (b"", b"l", b"r", b"f")},
}
# The groups whose text is data, which a mark would spoil.
_DATA = (b"pict", b"objdata", b"fldinst", b"fonttbl", b"stylesheet", b"listtable")


@dataclass
class _Group:
    script: bytes = b""
    is_data: bool = False
    # Where in the output its label is, and whether any text has followed that.
    label_at: int | None = None
    has_text: bool = False


def rewrite_rtf(data: bytes) -> tuple[bytes, Counter[str]]:
    """The new file, and what it leaves out."""
    left_out: Counter[str] = Counter()
    # A picture may be there twice, the second time for old programs.
    left_out[PICTURES] = data.count(rb"\pict") - data.count(rb"\nonshppict")
    output: list[bytes] = []
    groups = [_Group()]
    open_script = b""
    for found in _TOKEN.finditer(data):
        token, word, group = found[0], found[1], groups[-1]
        is_text = word == b"u" or not (word or token[:1] in b"{}\r\n" or token == rb"\*")
        script = group.script if is_text and not group.is_data else b""
        if script != open_script and token[:1] not in b"\r\n":
            output += [b"</%s>" % open_script] if open_script else []
            output += [b"<%s>" % script] if script else []
            open_script = script
        group.has_text |= is_text and not group.is_data and not token.isspace()
        if token == b"{":
            groups.append(_Group(group.script, group.is_data))
        elif token == b"}" and len(groups) > 1:
            groups.pop()
            groups[-1].has_text |= group.has_text
            if group.label_at is not None and group.has_text:
                token = b"]}" if b"Comment" in output[group.label_at] else rb"]\par}"
            elif group.label_at is not None:
                output[group.label_at] = b""
        elif word in _SCRIPTS:
            group.script = _SCRIPTS[word]
        elif word in _SHIFTS:
            group.script = b"" if found[2] == b"0" else _SHIFTS[word]
        elif word in _DATA:
            group.is_data = True
        elif word in _LABELS:
            group.label_at, token = len(output), _LABELS[word]
        elif word == b"par" and any(each.label_at is not None for each in groups):
            token = b"{ }"
        output.append(token)
    return b"".join(output), left_out
