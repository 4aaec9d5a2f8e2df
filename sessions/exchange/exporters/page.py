"""Chats as one HTML page that loads nothing else, with every branch and buttons to switch."""

from base64 import b64encode
from collections.abc import Iterable, Iterator
from hashlib import sha256
from html import escape
from importlib.resources import files
from itertools import chain, islice
from typing import TextIO

from kvchat.sessions.chat.records import ChatRecord, Message, title_from
from kvchat.sessions.chat.tree import Tree
from kvchat.sessions.exchange.exporters.reply_html import reply_html
from kvchat.sessions.exchange.exporters.text import (
    LONGEST_PARSED,
    active_path,
    attachment_title,
    encodable,
    local_time,
    remarks,
    speaker,
)

_HEAD = """<!doctype html>
<html>
<head>
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<meta name="referrer" content="no-referrer">
<meta http-equiv="Content-Security-Policy" content="{policy}">
<title>{title}</title>
<style>{style}</style>
</head>
<body>
"""


def write(records: Iterable[ChatRecord], out: TextIO) -> None:
    records = iter(records)
    first = list(islice(records, 2))
    title = first[0].chat.title if len(first) == 1 else "Chats"
    style, script = (
        files(__package__).joinpath(name).read_text("utf-8") for name in ("page.css", "page.js")
    )
    # Only this page's own script can run, even if some text were to escape its escaping.
    policy = (
        f"default-src 'none'; style-src 'unsafe-inline'; script-src "
        f"'sha256-{b64encode(sha256(script.encode()).digest()).decode()}'; img-src data:"
    )
    out.write(encodable(_HEAD.format(policy=policy, title=escape(title), style=style)))
    for record in chain(first, records):
        out.writelines(encodable(piece) + "\n" for piece in _chat(record))
    out.write(f"<script>{script}</script>\n</body>\n</html>\n")


def _chat(record: ChatRecord) -> Iterator[str]:
    chat, shown = record.chat, {message.id for message in active_path(record)}
    yield f'<section class="chat">\n<h1 dir="auto">{escape(chat.title or "Untitled")}</h1>'
    yield f'<p class="about">{local_time(chat.updated_at)} · {len(record.messages):,} messages</p>'
    if chat.settings.system:
        yield _folded("System prompt", _plain(chat.settings.system))
    tree = Tree(record.messages)
    asides = [
        each for each in tree if each.parent_id and tree.is_aside(each) and each.id not in shown
    ]
    in_asides = {below.id for aside in asides for below in tree.subtree(aside.id)}
    # Flat rather than nested: browsers cap the depth of a page at a few hundred.
    for message in (each for each in tree if each.id not in in_asides):
        yield (
            f'<article class="{message.role}" data-id="{escape(message.id)}" '
            f'data-parent="{escape(message.parent_id or "")}"'
            f"{'' if message.id in shown else ' hidden'}>"
        )
        yield from _message(message)
        # A side question is folded under its turn. A prepared summary is left out.
        for child in tree.children(message.id):
            if child.id in in_asides and child.role == "user":
                yield _side_question(tree.subtree(child.id))
        yield "</article>"
    yield "</section>"


def _side_question(messages: list[Message]) -> str:
    body = "".join(piece for each in messages for piece in _message(each))
    return _folded(f"Side question: {title_from(messages[0].text)}", body)


def _message(message: Message) -> Iterator[str]:
    when = [local_time(message.created_at)] if message.created_at else []
    about = escape(" · ".join(remarks(message) + when))
    yield f"<header><b>{speaker(message)}</b> <span>{about}</span></header>"
    if message.reasoning:
        yield _folded("Reasoning", _plain(message.reasoning))
    for file in message.attachments:
        if file.image:
            yield f'<img alt="{escape(file.name)}" src="{escape(file.image.data_url())}">'
        else:
            yield _folded(attachment_title(file), _code(file.text))
    if message.role == "tool":
        yield _folded(" ".join(message.text[:200].split())[:80], _code(message.text))
    elif message.role in ("assistant", "summary") and len(message.text) <= LONGEST_PARSED:
        yield f'<div dir="auto">{reply_html(message.text)}</div>'
    else:
        yield _plain(message.text)
    for call in message.tool_calls:
        yield _folded(f"Tool call: {call.name}", _code(call.arguments))


def _plain(text: str) -> str:
    return f'<div class="plain" dir="auto">{escape(text)}</div>'


def _code(text: str) -> str:
    return f"<pre><code>{escape(text)}</code></pre>"


def _folded(summary: str, body: str) -> str:
    return f"<details><summary>{escape(summary)}</summary>{body}</details>"
