"""Writes out as plain text the superscripts, comments, headers and footers of an RTF file."""

import re
from collections import Counter
from dataclasses import dataclass

from kvchat.sessions.attachments.readers.piece import PICTURES
from kvchat.sessions.attachments.readers.symbol_fonts import as_drawn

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
_SYMBOL_FONT = re.compile(rb"\\f(\d+)(?:\{[^{}]*\}|[^;{}]){0,200}?\b(Symbol|Wingdings)(?:;|\{)")
# Word writes an inserted symbol as a field whose result is empty.
_SYMBOL_FIELD = re.compile(rb'SYMBOL (\d{1,3}) \\\\f "(\w+)".{0,99}?\\fldrslt(?=[\\\w\s]*\})', re.S)


@dataclass
class _Group:
    script: bytes = b""
    is_data: bool = False
    # Empty unless it is a font of symbols.
    font: str = ""
    # Where in the output its label is, and whether any text has followed that.
    label_at: int | None = None
    has_text: bool = False


def rewrite_rtf(data: bytes) -> tuple[bytes, Counter[str]]:
    """The new file, and what it leaves out."""
    left_out: Counter[str] = Counter()
    # A picture may be there twice, the second time for old programs.
    left_out[PICTURES] = data.count(rb"\pict") - data.count(rb"\nonshppict")
    fonts = {number: name.decode() for number, name in _SYMBOL_FONT.findall(data)}
    data = _SYMBOL_FIELD.sub(
        lambda field: field[0] + _signs(chr(int(field[1])), field[2].decode()), data
    )
    follows_code = False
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
        if is_text and group.font and not group.is_data:
            token = _in_symbol_font(found, group.font, follows_code)
        follows_code = word == b"u"
        if word in (b"f", b"plain"):
            group.font = fonts.get(found[2], "")
        if token == b"{":
            groups.append(_Group(group.script, group.is_data, group.font))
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
    left_out["ending that is cut off"] = int(len(groups) > 1)
    return b"".join(output), left_out


def _in_symbol_font(found: re.Match[bytes], font: str, follows_code: bool) -> bytes:
    """A character that is given by its code is followed by a stand-in for it, which is skipped."""
    token = found[0]
    if found[1]:
        sign = as_drawn(chr(int(found[2] or 0) % 0x10000), font)
        return rb"\u%d " % ord(sign) if len(sign) == 1 else token
    if token[:1] != b"\\":
        skipped = int(follows_code)
        return token[:skipped] + _signs(token[skipped:].decode("latin-1"), font)
    is_byte = re.fullmatch(rb"\\'[0-9a-fA-F]{2}", token)
    return _signs(chr(int(token[2:], 16)), font) if is_byte and not follows_code else token


def _signs(text: str, font: str) -> bytes:
    return rb"{\uc0%s}" % b"".join(rb"\u%d " % ord(sign) for sign in as_drawn(text, font))
