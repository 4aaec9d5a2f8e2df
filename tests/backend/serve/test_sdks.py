"""Anthropic's messages and OpenAI's responses, with the real SDKs and the real engine."""

import json
import threading
from concurrent.futures import ThreadPoolExecutor

import anthropic
import openai
import pytest

from kvchat.backend.engine.state import stop_engine
from kvchat.backend.events import Delta, Waiting
from kvchat.backend.serve import app
from tests.support.chats import FEW, tiny, words
from tests.support.puppet import ANSWER, OPENING, call, pondering_model, puppet_model, tool_template
from tests.support.serving import Served, message

THOUGHT = "('<think>' + m.reasoning_content + '</think>' if m.reasoning_content else '')"
# Like Qwen3.5's, it refuses a late system message, and a chat in which the user says nothing.
TEMPLATE = """
{%- for m in messages[1:] if m.role == 'system' %}{{ raise_exception('Late system') }}{% endfor %}
{%- if messages[-1].role == 'system' %}{{ raise_exception('No user') }}{% endif %}
""" + tool_template().replace("(m.content or '')", f"{THOUGHT} + (m.content or '')")
REPLIES = {
    f"weather?{OPENING}": f"<think>Better check.</think>{call('look', city='Oslo')}",
    f"sleet{OPENING}": "Take a warm coat.",
    f"begins.]{OPENING}": "Welcome, friend.",
}
CITY = {"type": "object", "properties": {"city": {"type": "string"}}}
LOOK = {"name": "look", "description": "Looks at the sky.", "input_schema": CITY}
FIND = {"name": "find", "description": "Finds more tools.", "input_schema": CITY}
SYSTEM = words(300)


def billed(suffix):
    texts = (f"x-anthropic-billing-header: cc_version=1.{suffix};", SYSTEM)
    return [{"type": "text", "text": text} for text in texts]


def test_both_sdks_on_one_engine(home, subtests):
    settings = tiny(model=str(puppet_model(REPLIES, TEMPLATE)), max_tokens=100, temperature=0)
    with Served(home, settings) as served:
        for check in CHECKS:
            with subtests.test(check.__name__):
                check(served)


def test_budgets_for_reasoning_and_an_overflow_after_the_engine_has_stopped(home, monkeypatch):
    settings = tiny(model=str(pondering_model()), max_tokens=99, thinking_budget=7, temperature=0)
    with Served(home, settings) as served:
        thinking = {"type": "enabled", "budget_tokens": 3}
        asked = {"model": "any", "max_tokens": 99, "messages": [message("user", "Why?")]}
        thought, text = served.anthropic().messages.create(thinking=thinking, **asked).content
        assert (thought.thinking.count("Hmm"), text.text) == (3, ANSWER)
        reply = served.openai().responses.create(model="any", input="Why?")
        assert (reply.output[0].content[0].text.count("Hmm"), reply.output_text) == (7, ANSWER)
        assert 7 <= reply.usage.output_tokens_details.reasoning_tokens < reply.usage.output_tokens

        served.backend.finish_saves()
        stop_engine(home)
        # Loading a model takes longer than a stream's status is otherwise held back.
        monkeypatch.setattr(app, "KEEP_ALIVE_SECONDS", 0.01)
        with pytest.raises(openai.BadRequestError, match="exceeds the available context"):
            served.openai().responses.create(model="any", input=words(9000), stream=True)


def messages_stream_a_call_and_go_on_from_its_result(served):
    messages = [message("user", f"{words(100)} weather?")]
    asked = {"model": "any", "messages": messages, "tools": [LOOK]}
    count = served.anthropic().messages.count_tokens(system=billed("a"), **asked).input_tokens
    with served.anthropic().messages.stream(system=billed("a"), max_tokens=99, **asked) as stream:
        pieces = [event.type for event in stream]
        reply = stream.get_final_message()
    thought, made = reply.content
    assert (thought.thinking, made.name, made.input) == ("Better check.", "look", {"city": "Oslo"})
    assert reply.stop_reason == "tool_use" and pieces.count("input_json") > 1
    assert reply.usage.input_tokens + reply.usage.cache_read_input_tokens == count > 400

    result = {"type": "tool_result", "tool_use_id": made.id, "content": "rain"}
    messages += [message("assistant", reply.content), message("user", [result])]
    messages.append(message("system", "Expect sleet"))
    answer = served.anthropic().messages.create(system=billed("b"), max_tokens=99, **asked)
    assert (answer.content[0].text, answer.stop_reason) == ("Take a warm coat.", "end_turn")
    assert answer.usage.cache_read_input_tokens >= count - FEW


def a_tool_that_is_found_later_can_be_called_and_moves_nothing(served):
    def ask(tools):
        return served.anthropic().messages.create(
            model="any", max_tokens=99, system=SYSTEM, messages=messages, tools=tools
        )

    messages = [message("user", f"{words(80)} sleet")]
    first = ask([FIND])
    search = {"type": "tool_use", "id": "a", "name": "find", "input": {}}
    found = [{"type": "tool_reference", "tool_name": "look"}, {"type": "text", "text": "weather?"}]
    messages += [message("assistant", [search])]
    messages += [message("user", [{"type": "tool_result", "tool_use_id": "a", "content": found}])]
    second = ask([LOOK | {"defer_loading": True}, FIND])
    assert second.content[-1].name == "look"
    assert second.usage.cache_read_input_tokens > 300 < first.model_extra["kvchat"]["prompt_tokens"]


def responses_stream_a_call_in_its_namespace_and_go_on_from_its_output(served):
    look = {"type": "function", "name": "look", "parameters": CITY}
    sky = {"type": "namespace", "name": "sky", "description": "Outdoors.", "tools": [look]}
    items = [message("developer", SYSTEM), message("developer", words(60))]
    items.append(message("user", "weather?"))
    asked = {"model": "any", "input": items, "tools": [sky, {"type": "web_search"}]}
    with served.openai().responses.stream(**asked) as stream:
        pieces = [event.type for event in stream]
        reply = stream.get_final_response()
    thought, made = reply.output
    assert thought.content[0].text == "Better check."
    assert (made.namespace, made.name, json.loads(made.arguments)) == (
        "sky",
        "look",
        {"city": "Oslo"},
    )
    assert pieces.count("response.function_call_arguments.delta") > 1

    items += [
        *reply.output,
        {"type": "function_call_output", "call_id": made.call_id, "output": "sleet"},
    ]
    answer = served.openai().responses.create(**asked)
    assert (answer.output_text, answer.status) == ("Take a warm coat.", "completed")
    assert answer.usage.input_tokens_details.cached_tokens >= reply.usage.input_tokens - FEW

    # After compaction, Codex sends its second developer message later.
    asked["input"] = [
        items[0],
        message("user", "So far: rain."),
        items[1],
        message("user", "sleet"),
    ]
    assert served.openai().responses.create(**asked).usage.input_tokens_details.cached_tokens > 300


def a_choice_of_tools_leaves_the_prompt_as_it_is(served):
    def ask(**choice):
        return served.post(messages=messages, tools=tools, max_tokens=60, **choice)

    look, find = ({"type": "function", "function": {"name": name}} for name in ("look", "find"))
    messages, tools = [message("system", SYSTEM), message("user", "sleet")], [look, find]
    allowed = {"type": "allowed_tools", "allowed_tools": {"mode": "auto", "tools": [find]}}
    free, held = ask()["kvchat"], ask(tool_choice=allowed)["kvchat"]
    assert held["prompt_tokens"] == free["prompt_tokens"] < held["reused_tokens"] + 20

    messages[-1] = message("user", "weather?")
    calls = ask(tool_choice=allowed)["choices"][0]["message"].get("tool_calls", [])
    assert "look" not in [each["function"]["name"] for each in calls]


def a_message_says_why_it_ended(served):
    asked = {"model": "any", "messages": [message("user", "sleet")]}
    stopped = served.anthropic().messages.create(
        max_tokens=99, stop_sequences=["!", "warm"], **asked
    )
    assert (stopped.stop_reason, stopped.stop_sequence) == ("stop_sequence", "warm")
    assert stopped.content[0].text == "Take a "
    assert served.anthropic().messages.create(max_tokens=1, **asked).stop_reason == "max_tokens"
    cut = served.openai().responses.create(model="any", input="sleet", max_output_tokens=1)
    assert (cut.status, cut.incomplete_details.reason) == ("incomplete", "max_output_tokens")


def a_system_message_alone_gets_a_reply(served):
    answer = served.post(messages=[message("system", "Greet me.")])
    assert answer["choices"][0]["message"]["content"] == "Welcome, friend."


def an_overflow_is_a_400_while_the_engine_is_busy(served):
    is_busy, is_done, waits = threading.Event(), threading.Event(), []

    def hold_the_engine(event):
        if isinstance(event, Delta):
            is_busy.set()
            is_done.wait(60)
        elif is_busy.is_set() and isinstance(event, Waiting):
            waits.append(event)

    served.listener = hold_the_engine
    asked = {"model": "any", "stream": True}
    too_long = [message("user", words(9000))]
    with ThreadPoolExecutor() as pool:
        pool.submit(served.say, [], "sleet")
        try:
            assert is_busy.wait(60)
            with pytest.raises(anthropic.BadRequestError, match=r"too long: \d+ tokens > 8192"):
                served.anthropic().messages.create(messages=too_long, max_tokens=9, **asked)
            with pytest.raises(openai.BadRequestError, match="exceeds the available context"):
                served.openai().responses.create(input=too_long, **asked)
            with pytest.raises(openai.BadRequestError, match="exceeds the available context"):
                served.openai().chat.completions.create(messages=too_long, **asked)
            assert not waits
        finally:
            is_done.set()


CHECKS = (
    messages_stream_a_call_and_go_on_from_its_result,
    a_tool_that_is_found_later_can_be_called_and_moves_nothing,
    responses_stream_a_call_in_its_namespace_and_go_on_from_its_output,
    a_choice_of_tools_leaves_the_prompt_as_it_is,
    a_message_says_why_it_ended,
    a_system_message_alone_gets_a_reply,
    an_overflow_is_a_400_while_the_engine_is_busy,
)
