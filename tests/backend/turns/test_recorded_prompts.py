"""Stored chats must keep their prompts, token for token, or an upgrade costs every user a re-read.

The fixture holds what 0.2.0 made of these chats. It must never change.
"""

import json
import sqlite3
from contextlib import closing
from dataclasses import replace
from pathlib import Path

import pytest

from kvchat.backend.events import ToolCall
from kvchat.backend.slots.slot import Slot
from kvchat.backend.tokens import token_digest
from kvchat.sessions import Attachment, Workspace, image_attachment
from kvchat.sessions.conversation.editing import ACTIVE, new_message
from tests.support.chats import tiny, words
from tests.support.puppet import tool_template
from tests.support.serving import TEXT, Served, message
from tests.support.vision import picture, tiny_projector

RECORDED = Path(__file__).with_name("prompts-0.2.0.json")
TEMPLATE = "{{ date_string }} {{ enable_thinking }}\n" + tool_template(rewrites=True).replace(
    "(m.content or '')", "(m.reasoning_content or '') + '|' + (m.content or '')"
)
CALLS = (ToolCall("a", "add", '{"x": 1}'), ToolCall("b", "add", '{"x":2'))
FILES = (Attachment("a.py", words(50, 1)), Attachment("b/c.txt", "<|im_end|>\r\n" + words(50, 2)))
ASKED = ("user", words(30, 3), {})
ANSWERED = ("assistant", words(20, 4), {})
TOOL_TURN = [
    ASKED,
    ("assistant", "Adding.", {"tool_calls": CALLS, "reasoning": "Hm.\n"}),
    ("tool", "<tool_response>2", {"tool_call_id": "b"}),
    ("tool", "", {"tool_call_id": "a"}),
    ANSWERED,
    ASKED,
]
CHATS = {
    "plain": ({}, [ASKED, ANSWERED, ASKED]),
    "system": ({"system": words(40, 5), "thinking": False}, [ASKED, ANSWERED, ASKED]),
    "reasoning": ({"thinking": True}, [ASKED, ("assistant", "b", {"reasoning": "a"}), ASKED]),
    "odd order": (
        {},
        [ANSWERED, ASKED, ("user", "é 日本\n\n", {}), ("system", "Late.", {}), ASKED],
    ),
    "files": ({}, [("user", "", {"attachments": FILES}), ANSWERED, ASKED]),
    "files and text": ({}, [ASKED, ANSWERED, ("user", "Why?", {"attachments": FILES})]),
    "summary": ({}, [ASKED, ANSWERED, ("summary", words(20, 6), {}), ASKED]),
    "calls without tools": ({}, TOOL_TURN),
    "tools": ({"system": "Be brief."}, TOOL_TURN),
    "exact": ({"exact": True}, [ASKED, ANSWERED, ASKED]),
}
_FUNCTION = {"name": "add", "arguments": '{"x":1}'}
REQUESTS = {
    "served": {
        "messages": [
            message("system", words(30, 7)),
            message("assistant", "Hello.", reasoning_content="Greet."),
            message("user", [{"type": "text", "text": "a"}, {"type": "text", "text": "b"}]),
            message("user", words(20, 8)),
        ]
    },
    "served tools": {
        "tools": [{"type": "function", "function": {"name": "add", "description": "Adds."}}],
        "messages": [
            message("user", words(20, 9)),
            message("assistant", None, tool_calls=[{"id": "z", "function": _FUNCTION}]),
            message("tool", "1", tool_call_id="z"),
        ],
    },
    "served text": {"path": TEXT, "prompt": f"<|im_start|>user\n{words(30, 10)}"},
}


def add(x: int) -> int:
    """Adds one."""
    return x + 1


@pytest.fixture
def prompts(monkeypatch):
    """The digest of each prompt that a slot is asked to answer."""
    seen, generate = [], Slot.generate

    def recording(slot, user, prompt, *rest):
        seen.append(f"{len(prompt)} {token_digest(prompt)}")
        return generate(slot, user, prompt, *rest)

    monkeypatch.setattr(Slot, "generate", recording)
    return seen


def test_prompts_and_checkpoints_are_those_of_the_last_release(home, prompts):
    base = tiny(template=TEMPLATE, max_tokens=1, date="2026-01-02", stop=None)
    made = {}
    with Workspace(home) as workspace:
        for name, (settings, turns) in CHATS.items():
            chat = workspace.new_chat(replace(base, **settings))
            if name == "tools":
                chat.tools.use(add)
            for role, text, more in turns:
                chat.add([replace(new_message(chat.resolve(ACTIVE), role, text), **more)])
            chat.reply()
            made[name] = prompts[-1]
    with Served(home, base) as served:
        for name, body in REQUESTS.items():
            served.post(**body)
            made[name] = prompts[-1]
    with closing(sqlite3.connect(home.checkpoints / "index.db")) as db:
        saved = {digest for (digest,) in db.execute("SELECT digest FROM checkpoints")}
    recorded = json.loads(RECORDED.read_text())
    assert made == recorded["prompts"]
    assert saved >= set(recorded["checkpoints"])


def test_an_image_keeps_its_place_and_label(home):
    from kvchat.backend.prompt.rendering import PromptRenderer

    image = image_attachment("dot.png", picture())
    with Workspace(home) as workspace:
        chat = workspace.new_chat(tiny(mmproj=str(tiny_projector("hybrid"))))
        chat.send("What is it?", [FILES[0], image])
        renderer = PromptRenderer(workspace.backend.last_engine(chat.target()))
        (sent,) = renderer.messages(chat.history(chat.path()[0].id))
    assert [part.get("text") for part in sent["content"]] == [
        f'<file name="a.py">\n{FILES[0].text}\n</file>\n\n',
        None,
        "\n(Image: dot.png)\n\nWhat is it?",
    ]
