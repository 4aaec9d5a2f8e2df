"""What a message names with @: files, folders, globs, line ranges and addresses."""

import os
import re
from collections.abc import Collection
from pathlib import Path
from typing import NamedTuple

from kvchat.sessions.attachments.sources import Address, Folder, Source, find_source, source_name

# Where a backslash does not separate folders, it can keep a space within a name.
_BARE_NAME = r"(?:\\ |\S)+" if os.sep == "/" else r"\S+"
_MENTION = re.compile(rf"""(?<![^\s(\]])@(?:("[^"\n]+"|'[^'\n]+'(?!\w))|({_BARE_NAME}))""")
_CODE = re.compile(r"^```.*?(?:^```|\Z)|`[^`\n]+`", re.DOTALL | re.MULTILINE)
# A slash or a file's ending, but not a call such as @app.route("/").
_LIKE_A_PATH = re.compile(r"[^(]*(?:[/\\][^(]*|\.[A-Za-z*][\w*]{0,7}(?::[\d-]+)?)|\*+")
_PUNCTUATION = ".,;:!?)'\""


class Mentions(NamedTuple):
    sources: list[Source]
    # Words that look like paths and name nothing.
    missing: list[str]


def mention(path: str) -> str:
    if not re.search(r"\s", path):
        return f"@{path}"
    return f"@'{path}'" if '"' in path else f'@"{path}"'


def unquoted(typed: str) -> str:
    """A path as people type or drop it: in quotes, or with a backslash before spaces and signs."""
    if len(typed) > 1 and typed[0] == typed[-1] and typed[0] in "\"'":
        typed = typed[1:-1]
    return _unescaped(typed)


def expand_path(typed: str) -> Path:
    # Path.expanduser raises for a user who does not exist.
    return Path(os.path.expanduser(unquoted(typed))).absolute()  # noqa: PTH111


def find_mentions(text: str) -> Mentions:
    """`@property` and `@someone` are just text, and so is anything in backticks."""
    sources, missing = [], []
    for quoted, bare in _MENTION.findall(_CODE.sub("`", text)):
        name = _name(quoted, bare)
        source, is_path = find_source(name), bool(quoted or _LIKE_A_PATH.fullmatch(name))
        if source and (is_path or not (isinstance(source, Folder) and source.pattern)):
            sources.append(source)
        elif is_path:
            missing.append(name)
    return Mentions(list(dict.fromkeys(sources)), list(dict.fromkeys(missing)))


def mentioned_names(text: str) -> set[str]:
    """What follows each @, whether or not it names anything now."""
    return {_name(quoted, bare) for quoted, bare in _MENTION.findall(_CODE.sub("`", text))}


def without_mentions(text: str, names: Collection[str]) -> str:
    """The text with the @ taken from before these names, which leaves them as plain words."""

    def plain(found: re.Match[str]) -> str:
        return found[0][1:] if _name(*found.groups("")) in names else found[0]

    return _MENTION.sub(plain, text) if names else text


def with_public_addresses(text: str) -> str:
    """The text to send: each @address in it is written as its attachment is named."""
    addresses = [each for each in find_mentions(text).sources if isinstance(each, Address)]
    # The longest goes first, since one address can be the start of another.
    for address in sorted(addresses, key=lambda each: -len(each.url)):
        text = text.replace(address.url, source_name(address))
    return text


def absolute_name(source: Source) -> str:
    """Text that names the same source from any working folder."""
    if isinstance(source, Address):
        return source.url
    if isinstance(source, Folder):
        return str(source.path.absolute().joinpath(*source.pattern))
    return f"{source.path.absolute()}{f':{source.lines}' if source.lines else ''}"


def _name(quoted: str, bare: str) -> str:
    if quoted:
        return quoted[1:-1]
    name = _unescaped(bare)
    return name if os.path.lexists(name) else _without_punctuation(name)


def _unescaped(name: str) -> str:
    return re.sub(r"\\(\W)", r"\1", name) if os.sep == "/" and not os.path.lexists(name) else name


def _without_punctuation(word: str) -> str:
    name = word.rstrip(_PUNCTUATION)
    # An address can end in a bracket of its own.
    return name + ")" * (name.count("(") > name.count(")") and word[len(name) :][:1] == ")")
