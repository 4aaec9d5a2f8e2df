"""Served conversations on the real engine: found with no id, read once, and told why if not."""

import base64
import re
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from kvchat.backend.cancel import Cancel
from kvchat.backend.engine.state import running_engine
from kvchat.backend.events import Notice, Reading, ignore
from kvchat.backend.serve import conversations
from kvchat.sessions.workspace import Workspace
from tests.support.chats import FEW, tiny, words
from tests.support.engines import wait_until
from tests.support.serving import CHAT, TEXT, Served, events_of, message
from tests.support.vision import picture, tiny_projector


def opening(day="2031-05-06", seed=0):
    return [message("system", f"{words(60, seed)} Today is {day}. {words(200, seed + 1)}")]


def only(text):
    return {"type": "json_schema", "json_schema": {"schema": {"const": text}}}


@pytest.mark.parametrize("family", ["hybrid", "dense"])
def test_a_conversation_resumes_and_branches_after_a_restart(home, family):
    with Served(home, tiny(family)) as served:
        messages = opening()
        turns = [served.say(messages, words(80, number)) for number in range(3)]
        assert turns[0]["new_tokens"] == turns[0]["prompt_tokens"]
        # This template rewrites a reply, and these requests come before it has been read back.
        assert all(turn["reprocessed_tokens"] < 64 for turn in turns)

        count = served.checkpoints()
        served.say([message("system", "Give a title.")], words(100, 7))
        # The monitor hears of a request's end only after its client.
        wait_until(lambda: len(served.finished) == 4)
        assert sum(each.is_side for each in served.finished) == 1 and served.checkpoints() == count
        assert served.say(messages, words(80, 3))["reprocessed_tokens"] <= FEW

        served.restart()
        with Workspace(home) as workspace:
            assert not workspace.store.chat_ids()
        served.backend.forget_all_but(set)
        for keep in (len(messages), 3, 1):
            counts = served.say(messages[:keep], words(20, 50 + keep))
            assert counts["reprocessed_tokens"] <= FEW and counts["reused_tokens"] > 260
            assert counts["cache_source"] == "disk" or family == "dense"

        served.restart()
        counts = served.say([*opening("2031-05-07"), *messages[1:]], words(20, 60))
        reason = 'the system prompt changed: it now has "2031-05-07."'
        assert counts["miss_reason"] == reason
        # A dense state is cut back to the date, which needs the owner to have been found.
        assert (counts["reused_tokens"] > 60) == (family == "dense")

        edited = [*opening("2031-05-07"), *messages[1:]]
        edited[1] = message("user", f"Please {messages[1]['content']}")
        reason = 'message 2, a user message, changed: "Please" was added'
        assert served.say(edited, words(20, 61))["miss_reason"] == reason

        served.checkpoints()
        heard = []
        served.listener = heard.append
        new_session = served.say(opening("2031-05-08"), words(20, 62))
        # The other session's date reaches only the terminal.
        assert new_session["miss_reason"] == 'the system prompt changed: it now has "2031-05-08."'
        (notice,) = (event.text for event in heard if isinstance(event, Notice))
        assert re.search('"2031-05-0[67]." became "2031-05-08."', notice)
        assert served.say(opening(seed=70), words(20, 63))["miss_reason"] is None

        kept = words(100, 64)
        served.say(chat := opening(seed=70), f"{kept}\n\n{words(150, 65)}")
        served.say(chat, words(80, 66))
        served.checkpoints()
        chat[1] = message("user", kept)
        reason = "message 2, a user message, changed: text was removed"
        assert served.say(chat, words(20, 67))["miss_reason"] == reason


def test_a_text_completion_is_saved_at_the_templates_user_marker(home):
    def turn(role, text):
        return f"<|im_start|>{role}\n{text}<|im_end|>\n"

    def complete(prompt, seed):
        prompt += turn("user", words(80, seed)) + "<|im_start|>assistant\n"
        answer = served.post(TEXT, prompt=prompt)
        return f"{prompt}{answer['choices'][0]['text']}<|im_end|>\n", answer["kvchat"]

    with Served(home, tiny()) as served:
        first, counts = complete(turn("system", words(200)), 1)
        assert counts["new_tokens"] == counts["prompt_tokens"] and counts["completion_tokens"]
        noted = first + turn("system", words(40, 2)) + turn("tool", words(40, 3))
        last, _ = complete(noted, 4)
        served.restart()
        for prompt in (last, noted, first, turn("system", words(200))):
            _, counts = complete(prompt, 5)
            assert counts["reprocessed_tokens"] <= FEW and counts["cache_source"] == "disk"
        tools = [{"type": "function", "function": {"name": "look"}}]
        refused = served.http.post(CHAT, json={"messages": [message("user", "a")], "tools": tools})
        assert (refused.status_code, refused.json()["error"]["param"]) == (400, "tools")
        served.say(chat := [message("system", words(200))], words(80, 1), temperature=0)
        prompt = (
            first[: first.index("<|im_start|>assistant\n")] + "<|im_start|>assistant\n(draft)\n"
        )
        response = served.http.post(TEXT, json={"prompt": prompt, "stream": True, "temperature": 0})
        chunks = list(events_of(response.iter_lines()))
        assert "".join(chunk["choices"][0]["text"] for chunk in chunks) == chat[-1]["content"]
        held = served.post(TEXT, prompt="Say", response_format=only("yes"), max_tokens=60)
        assert held["choices"][0]["text"].strip() == '"yes"'


def test_a_disconnect_cancels_and_what_was_read_outlives_the_server(home):
    with Served(home, tiny()) as served:
        has_read, has_left = threading.Event(), threading.Event()

        def listener(event):
            if isinstance(event, Reading) and event.position > 300 and not has_read.is_set():
                has_read.set()
                has_left.wait(30)

        served.listener = listener
        body = {"messages": [message("user", words(7000))], "max_tokens": 1000, "ignore_eos": True}
        with served.http.stream("POST", CHAT, json=body | {"stream": True}) as response:
            lines = response.iter_lines()
            assert next(lines).startswith(":")
            assert has_read.wait(30)
        has_left.set()
        assert wait_until(lambda: served.finished)[0].was_stopped
        served.restart()
        assert served.post(**body | {"max_tokens": 1})["kvchat"]["reused_tokens"] > 300


def test_clients_that_begin_alike_get_their_own_replies_and_old_ones_are_let_go(home, monkeypatch):
    monkeypatch.setattr(conversations, "KEPT_CONVERSATIONS", 2)

    def talk(number):
        messages = opening(seed=number // 2)
        served.say(messages, "Hello", seed=number)
        echo = only(f"client {number}")
        counts = served.say(messages, words(20, number), response_format=echo, max_tokens=60)
        return messages[-1]["content"].strip(), counts

    with Served(home, tiny()) as served, ThreadPoolExecutor(8) as pool:
        for number, (text, counts) in enumerate(pool.map(talk, range(8))):
            assert text == f'"client {number}"' and counts["reused_tokens"] > 260
        wait_until(lambda: len(served.backend._saving) <= 2)
        wait_until(lambda: len(served.backend._runners) <= 2)
        monkeypatch.setattr(conversations, "KEPT_CONVERSATIONS", 1)
        served.__exit__()
        served.__enter__()
        assert len(served.backend._cache.store.index.rows("SELECT 1 FROM marks WHERE latest")) == 1


def test_an_image_is_read_once(home):
    def question(seed):
        address = f"data:image/png;base64,{base64.b64encode(picture(seed)).decode()}"
        parts = [{"type": "image_url", "image_url": {"url": address}}]
        return message("user", [*parts, {"type": "text", "text": words(40)}])

    with Served(home, tiny(mmproj=str(tiny_projector("hybrid")))) as served:
        served.say(messages := [question(1)])
        served.restart()
        counts = served.say(messages, "And?")
        assert counts["reprocessed_tokens"] <= FEW and counts["cache_source"] == "disk"
        counts = served.say([question(2), *messages[1:]], "And?")
        assert counts["miss_reason"] == "an image changed"


def test_the_engine_gets_the_largest_context_and_is_shared_with_a_chat(home):
    settings = tiny(ctx_size=None, mmproj=str(tiny_projector("hybrid")))
    with Workspace(home) as workspace:
        chat = workspace.new_chat(settings)
        chat.send(words(100))
        chat.save()
        with Served(home, settings) as served:
            assert served.about.context_size > 32768
            instance = running_engine(home).instance
            assert chat.send("Go on").run.counts.reprocessed_tokens <= FEW
            assert running_engine(home).instance == instance
            # A chat with an image restarts it for the projector, and it then serves both.
            workspace.backend.engine(chat.target(), ignore, Cancel(), images=True)
            instance = running_engine(home).instance
            served.say([], "Hello")
            assert running_engine(home).instance == instance
