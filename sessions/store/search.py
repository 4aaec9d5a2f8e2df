"""Full-text search. Whatever is typed is looked for as text, never read as FTS5's syntax."""

import json
import re
import unicodedata
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any

from sqlalchemy import ColumnElement, Connection, case, func, insert, or_, select

from kvchat.sessions.chat.records import Message, SearchHit
from kvchat.sessions.store.rows import message_from
from kvchat.sessions.store.tables import (
    chats,
    is_unused_summary,
    messages,
    search_index,
    select_messages,
)

SNIPPET_LENGTH = 160
_SNIPPET_LEAD = 30
_MOST_TERMS = 32
_LONGEST_TERM = 200
# The index holds no punctuation, so it is checked in the text of this many of the latest matches.
_MOST_CHECKED = 15_000

# Symbols, emoji and scripts written without spaces are indexed one character at a time, and
# found as phrases. Rows leave the index by repeating their words, so changing this range or
# `_searchable` needs a migration that rebuilds the index.
_UNSPACED = (
    "\u00a6\u00a9\u00ae\u00b0\u0e00-\u0eff\u1000-\u109f\u1780-\u17ff\u2100-\u2bff\u2e80-\u9fff"
    "\uac00-\ud7af\uf900-\ufaff\uff66-\uff9f\ufffd\U0001f000-\U0003ffff"
)


@cache
def _pattern(source: str) -> re.Pattern[str]:
    """Compiled on first use: wide character classes would slow start-up."""
    return re.compile(source)


def _searchable(message: Message) -> list[str]:
    files = (f"{file.name}\n{file.text}" for file in message.attachments)
    calls = (f"{call.name} {call.arguments}" for call in message.tool_calls)
    return [message.text, *files, message.reasoning, *calls]


def _spaced(text: str) -> str:
    text = text.replace("\0", " ")
    if text.isascii():
        return text
    # SQLite cannot take lone surrogates, and an emoji's variation selectors are not words.
    text = text.encode(errors="replace").decode().replace("\ufe0e", " ").replace("\ufe0f", " ")
    return _pattern(f"[{_UNSPACED}]+").sub(lambda run: f" {' '.join(run[0])} ", text)


def index(
    connection: Connection, entries: Iterable[tuple[int, Message]], remove: bool = False
) -> None:
    """Add messages by key, or remove them. A reply is left out while it streams."""
    command = {"search_index": "delete"} if remove else {}
    values = [
        {"rowid": key, "words": _spaced("\n".join(_searchable(message))), **command}
        for key, message in entries
        if message.status != "streaming"
    ]
    if values:
        connection.execute(insert(search_index), values)


@dataclass(frozen=True)
class _Term:
    """A word, which also matches as a prefix, or a quoted phrase."""

    text: str
    quoted: bool

    @property
    def tokens(self) -> list[str]:
        return "".join(c if _in_token(c) else " " for c in _spaced(self.text)).split()

    @property
    def punctuated(self) -> bool:
        return not all(_in_token(c) or c.isspace() for c in self.text)

    @property
    def phrase(self) -> str:
        prefix = not self.quoted and _in_token(self.text[-1])
        return f'"{" ".join(self.tokens)}"{"*" if prefix else ""}'


def _in_token(character: str) -> bool:
    category = unicodedata.category(character)
    return category[0] in "LN" or category in ("Co", "Mc", "Mn", "So")


def _terms(words: str) -> list[_Term]:
    words = _pattern("[\0\ud800-\udfff]").sub(" ", words)
    found = re.findall(r'"([^"]*[^"\s][^"]*)"|(\S+)', words[: _MOST_TERMS * _LONGEST_TERM])
    terms = (_Term((phrase or word)[:_LONGEST_TERM], bool(phrase)) for phrase, word in found)
    return list(dict.fromkeys(terms))[:_MOST_TERMS]


def find(
    connection: Connection, words: str, limit: int, in_chats: ColumnElement[bool] | None = None
) -> list[SearchHit]:
    """Messages that hold every term: with its punctuation, or failing that without.

    Those that say the words come before those whose attachment or tool result holds them. Within
    each kind the latest come first.
    """
    terms = _terms(words)
    if not terms or limit < 1:
        return []
    literal = [term.text for term in terms if term.punctuated]
    query = " ".join(term.phrase for term in terms if term.tokens)
    rows = _matching(connection, terms, query, literal, limit, in_chats)
    if query and literal and not rows:
        rows = _matching(connection, terms, query, [], limit, in_chats)
    marker = _marker(terms)
    return [_hit(row, marker) for row in rows]


def _matching(
    connection: Connection,
    terms: list[_Term],
    query: str,
    literal: list[str],
    limit: int,
    in_chats: ColumnElement[bool] | None,
) -> Sequence[Any]:
    # The index does not say which part of a message matched. Only a message with attachments
    # needs its text read to tell.
    text_beside_files = case((messages.c.attachments.is_not(None), messages.c.text))
    found = select(messages.c.key, messages.c.role, text_beside_files)
    # The user has never seen such a summary, and opening it would shorten the chat.
    found = found.where(~is_unused_summary())
    if in_chats is not None:
        # The concatenation keeps SQLite from going chat by chat instead of through the index.
        found = found.where(messages.c.chat_id.concat("").in_(select(chats.c.id).where(in_chats)))
    if query:
        found = found.join_from(search_index, messages, messages.c.key == search_index.c.rowid)
        found = found.where(search_index.c.search_index.match(query))
    if query and literal:
        latest = select(search_index.c.rowid).where(search_index.c.search_index.match(query))
        oldest = latest.order_by(search_index.c.rowid.desc()).offset(_MOST_CHECKED).limit(1)
        found = found.where(search_index.c.rowid > (connection.scalar(oldest) or 0))
    for text in literal:
        columns = (messages.c.text, messages.c.attachments, messages.c.reasoning)
        pattern = "%{}%".format(re.sub(r"[\\%_]", r"\\\g<0>", text))
        found = found.where(or_(*(func.like(pattern, column, "\\") for column in columns)))
    newest = (search_index.c.rowid if query else messages.c.key).desc()
    with connection.execute(found.order_by(newest)) as candidates:
        keys = _ranked(candidates, terms, limit)
    title = select(chats.c.title).where(chats.c.id == messages.c.chat_id)
    wanted = func.json_each(json.dumps(keys)).table_valued("key", "value")
    rows = select_messages().add_columns(messages.c.chat_id, title.scalar_subquery())
    rows = rows.join_from(wanted, messages, messages.c.key == wanted.c.value)
    return connection.execute(rows.order_by(wanted.c["key"])).all()


def _ranked(candidates: Iterable[Sequence[Any]], terms: list[_Term], limit: int) -> list[int]:
    """The keys of the best `limit` candidates, which come latest first."""
    markers = [_marker([term]) for term in terms]
    said: list[int] = []
    attached: list[int] = []
    for key, role, text in candidates:
        is_said = text is None or all(marker.search(_fold(text)) for marker in markers)
        (said if is_said and role != "tool" else attached).append(key)
        if len(said) >= limit or len(attached) >= max(limit, _MOST_CHECKED):
            break
    return [*said, *attached][:limit]


class _Folding(dict[int, str]):
    """Drops case and accents, keeping the text's length so that a match's position holds."""

    def __missing__(self, code: int) -> str:
        folded = unicodedata.normalize("NFD", chr(code).lower())
        self[code] = folded[0] if code < 0x2000 else chr(code)
        return self[code]


def _fold(text: str) -> str:
    return text.lower() if text.isascii() else text.translate(_Folding())


def _marker(terms: list[_Term]) -> re.Pattern[str]:
    choices = []
    for term in sorted(terms, key=lambda term: -len(term.text)):
        if term.punctuated:
            choices.append(re.escape(" ".join(_fold(term.text).split())))
        if tokens := term.tokens:
            start = "(?<![a-z0-9])" if tokens[0].isascii() else ""
            choices.append(start + r"[\W_]{0,8}".join(re.escape(_fold(each)) for each in tokens))
    return re.compile("|".join(filter(None, choices)) or "(?!)")


def _hit(row: Any, marker: re.Pattern[str]) -> SearchHit:
    message = message_from(row)
    snippet = _snippet(_searchable(message), marker)
    matches = tuple(match.span() for match in marker.finditer(_fold(snippet)))
    return SearchHit(row[-2], row[-1], message.id, message.role, snippet, matches)


def _snippet(texts: list[str], marker: re.Pattern[str]) -> str:
    """One line around the first match."""
    text, start = next((text for text in texts if text), ""), 0
    for candidate in texts:
        if match := marker.search(_fold(candidate)):
            text, start = candidate, max(0, match.start() - _SNIPPET_LEAD)
            if start and (gap := re.search(r"\s", text[start : match.start()])):
                start += gap.end()
            break
    end = start + SNIPPET_LENGTH
    return "…" * (start > 0) + " ".join(text[start:end].split()) + "…" * (end < len(text))
