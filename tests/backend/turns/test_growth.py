"""The context grows. These tests shrink the first context, so that short chats outgrow it."""

import threading
from dataclasses import replace

import pytest

from kvchat.backend.engine import fit, launch
from kvchat.backend.engine.growth import context_sizes
from kvchat.backend.engine.state import running_engine
from kvchat.backend.errors import ContextOverflow
from kvchat.backend.events import Delta, Notice
from kvchat.backend.gpu.devices import Device
from kvchat.backend.models.shape import read_shape
from kvchat.backend.settings import EngineSettings
from tests.support.chats import FEW, Session, assert_instant, tiny, words
from tests.support.engines import evaluated_tokens
from tests.support.real_shapes import real_shape_model

FIRST = 1024
GIB = 2**30


@pytest.fixture
def small_first_context(monkeypatch):
    monkeypatch.setattr(fit, "LARGEST_DEFAULT_CONTEXT", FIRST)


def context(home):
    return running_engine(home).facts.context_size


@pytest.mark.usefixtures("small_first_context")
def test_a_chat_grows_in_the_background_for_a_message_and_at_its_next_start(home):
    with Session(home, tiny(ctx_size=None)) as session:
        session.say(words(500))
        assert context(home) == FIRST
        session.say(words(330, 1))
        assert context(home) == 2 * FIRST
        assert_instant(session.say())
        # Sent back to back, so that nothing has been prepared.
        session.chat.send(words(20, 2))
        reply = session.chat.send(words(1200, 3))
        assert_instant(reply, "disk")
        assert context(home) == 4 * FIRST

        instance = running_engine(home).instance
        session.workspace.new_chat(tiny(ctx_size=None)).send("Hello")
        session.workspace.new_chat(tiny(ctx_size=4 * FIRST)).send("Hello")
        assert running_engine(home).instance == instance

        session.restart()
        session.chat.start_engine()
        assert context(home) == 4 * FIRST
        assert_instant(session.say(), "disk")


@pytest.mark.usefixtures("small_first_context")
@pytest.mark.parametrize("family", ["hybrid", "sliding"])
def test_a_reply_that_fills_the_context_goes_on(home, family):
    settings = tiny(family, ctx_size=None, max_tokens=500, temperature=0)
    with Session(home, settings) as session:
        session.chat.start_engine()
        read = []

        def note_reading(event):
            if isinstance(event, Delta) and not read and context(home) > FIRST:
                state = running_engine(home)
                read.append(state)

        reply = session.chat.send(words(650), listener=note_reading)
        assert (reply.run.completion_tokens, len(reply.text.split())) == (500, 500)
        assert context(home) == 2 * FIRST
        # The start of an engine reads a few tokens, to learn the format of its states.
        assert evaluated_tokens(read[0].url, read[0].key) <= 3 * FEW


@pytest.mark.usefixtures("small_first_context")
def test_growth_waits_for_the_end_of_another_chats_reply(home, monkeypatch):
    monkeypatch.setenv("KVCHAT_ENGINE_SLOTS", "2")
    with Session(home, tiny(ctx_size=None, max_tokens=200)) as session:
        other = session.workspace.new_chat(tiny(ctx_size=None))
        sending = threading.Thread(target=other.send, args=(words(1100),))
        contexts = set()

        def start_the_other(event):
            if isinstance(event, Delta):
                if not contexts:
                    sending.start()
                    sending.join(1)
                contexts.add(context(home))

        reply = session.chat.send("Hello", listener=start_the_other)
        sending.join()
        assert (contexts, reply.run.completion_tokens) == ({FIRST}, 200)
        assert (other.leaf.status, context(home)) == ("done", 2 * FIRST)


@pytest.mark.usefixtures("small_first_context")
def test_a_model_whose_states_depend_on_the_context_does_not_grow(home, monkeypatch):
    monkeypatch.setattr("kvchat.backend.engine.fingerprint._ROPE_BY_CONTEXT", ("llama",))
    with Session(home, tiny("dense", ctx_size=None)) as session:
        with pytest.raises(ContextOverflow) as raised:
            session.say(words(1100))
        assert (raised.value.context_size, raised.value.larger) == (FIRST, None)


@pytest.mark.usefixtures("small_first_context")
def test_a_context_that_fails_to_start_shrinks_and_a_costly_one_is_only_offered(home, monkeypatch):
    command, sizes = launch.command, launch.context_sizes

    def out_of_memory(home, spec, way, context, *rest):
        return ["false"] if context > 2 * FIRST else command(home, spec, way, context, *rest)

    def on_a_small_gpu(*arguments):
        return replace(sizes(*arguments), limit=4 * FIRST, costly=[(8 * FIRST, 3)])

    monkeypatch.setattr("kvchat.backend.engine.local.command", out_of_memory)
    monkeypatch.setattr(launch, "context_sizes", on_a_small_gpu)
    with Session(home, tiny(ctx_size=None)) as session:
        session.chat.start_engine()
        with pytest.raises(ContextOverflow, match="--ctx-size 8192 holds it, but moves 3 layers"):
            session.say(words(5000))
        assert context(home) == FIRST
        events = []
        assert session.say(words(1700), after=None, listener=events.append).text
        notices = [event.text for event in events if isinstance(event, Notice)]
        assert notices == [
            "The engine could not start with a context of 4,096 tokens, so it has 2,048."
        ]


@pytest.mark.usefixtures("small_first_context")
def test_a_costly_context_that_is_chosen_is_remembered_and_costs_no_reading(home, monkeypatch):
    sizes = launch.context_sizes

    def on_a_small_gpu(*arguments):
        return replace(sizes(*arguments), chosen=FIRST, limit=FIRST, costly=[(2 * FIRST, 3)])

    monkeypatch.setattr(launch, "context_sizes", on_a_small_gpu)
    with Session(home, tiny(ctx_size=None)) as session:
        session.say(words(500))
        session.chat.on_overflow = lambda overflow: "grow"
        assert_instant(session.say(words(600, 1)), "disk")
        session.restart(engine=False)
        assert session.chat.settings.ctx_size == context(home) == 2 * FIRST


@pytest.mark.parametrize(("gibibytes", "ram"), [(8, 32), (12, 32), (16, 64), (80, 64), (0, 16)])
def test_growth_is_free_only_while_the_gpu_keeps_its_layers(gibibytes, ram):
    load = fit.Load(read_shape(real_shape_model("dense-8b")), EngineSettings())
    size = gibibytes * GIB
    devices = [Device("CUDA0", "Card", "cuda", size, size, software=False)] if size else []
    sizes = context_sizes(load, devices, ram * GIB, may_grow=True, at_least=0, tokens=10**6)

    def layers(context):
        return fit.fit(load, devices, ram * GIB, context).gpu_layers

    assert sizes.usual <= sizes.chosen == sizes.limit <= load.shape.trained_context
    assert layers(sizes.limit) == layers(sizes.usual)
    assert load.total_bytes(sizes.limit) < ram * GIB + size
    assert all(layers(sizes.usual) - layers(each) == moved > 0 for each, moved in sizes.costly)
    assert bool(sizes.costly) == (bool(devices) and sizes.limit < load.shape.trained_context)
