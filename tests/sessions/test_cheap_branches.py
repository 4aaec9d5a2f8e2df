"""Side questions and alternative replies start from a state that is there, and leave it be."""

import pytest

from kvchat.backend.engine.state import running_engine
from kvchat.sessions.errors import InputError
from kvchat.sessions.settings.chat_settings import ChatSettings
from kvchat.sessions.workspace import Workspace
from tests.support.chats import FEW, Session, assert_instant, evaluated, stop_after, tiny
from tests.support.engines import evaluated_tokens
from tests.support.scripted import ScriptedServer, calls


def ranks(session):
    """What decides the order of eviction."""
    index = session.workspace.backend._cache.store.index
    queries = ("SELECT tag, kind FROM marks WHERE latest", "SELECT tag FROM pins")
    return [index.rows(query) for query in queries]


def test_they_read_nothing_twice_and_leave_the_active_branch_as_it_was(home):
    with Session(home, tiny()) as session:
        chat, last = session.chat, session.talk(2)[-1]
        before = ranks(session)
        aside = chat.ask_aside("and the dog")
        assert_instant(aside)
        chat.prepare()
        assert ranks(session) == before and before[0] == [(last.id, "MESSAGE")]
        assert chat.leaf == last == chat.tree.leaf_under(last.id)
        assert [each.text for each in chat.tree.path(aside.id)[-2:]] == ["and the dog", aside.text]

        chat.ask_aside("and the cat")
        reply = chat.send("go on")
        assert_instant(reply)
        assert len(chat.path()) == 6 and len(chat.tree.branches(reply.parent_id)) == 1

        chat.save()
        engine = running_engine(home)
        read_before = evaluated_tokens(engine.url, engine.key)
        others = chat.alternatives(3)
        read = evaluated_tokens(engine.url, engine.key) - read_before
        assert read <= reply.run.counts.new_tokens + 3 * FEW
        assert all(evaluated(each) <= FEW for each in others[1:])
        others += chat.alternatives(1)
        assert len({each.text for each in (reply, *others)}) == 5
        assert chat.leaf == reply and chat.tree.siblings(reply.id) == [reply, *others]


def test_alternatives_run_no_tool_again_and_keep_what_a_stop_leaves(home):
    def look() -> str:
        """Look."""
        looks.append(1)
        return "a dog"

    looks = []
    with ScriptedServer() as server, Workspace(home) as workspace:
        chat = workspace.new_chat(ChatSettings(url=server.url))
        chat.tools.use(look)
        chat.tools.allow("look")
        server.say(*calls(("look", {})))
        answer = chat.send("What is there?")
        server.say("One")
        server.say_slowly("Two", " more")
        replies = chat.alternatives(5, listener=stop_after(chat, 2))
        assert [(each.text, each.status) for each in replies] == [
            ("One", "done"),
            ("Two", "interrupted"),
        ]
        assert looks == [1] and server.last_prompt[-1] == ("tool", "a dog") and chat.leaf == answer
        chat.ask_aside("Why?")
        assert server.requests[-1]["tool_choice"] == "none"
        chat.configure(temperature=0)
        with pytest.raises(InputError, match="would be the same"):
            chat.alternatives(2)
