"""Each field that changes the answer is obeyed, or refused by name."""

import base64
import json

from kvchat.backend.events import Notice
from kvchat.sessions.attachments import images
from kvchat.sessions.settings.chat_settings import ChatSettings
from tests.support.chats import tiny
from tests.support.puppet import OPENING, call, puppet_model, tool_template
from tests.support.scripted import calls
from tests.support.serving import CHAT, TEXT, Served, events_of, message
from tests.support.vision import picture

HELLO = {"messages": [message("user", "Hello")]}
BEGUN = {"messages": [message("user", "Hello"), message("assistant", "Good")]}
LOOK = {"name": "look", "parameters": {"properties": {"city": {"type": "string"}}}}
TOOLS = [{"type": "function", "function": LOOK}]
LARGE = {"type": "number", "minimum": 5000.5}


def following(schema, **more):
    return {"type": "json_schema", "json_schema": {"name": "reply", "schema": schema, **more}}


def text_of(answer):
    return answer["choices"][0]["message"]["content"]


def test_what_cannot_be_obeyed_is_refused_by_name(served, model):
    values = {
        "functions": [LOOK],
        "function_call": {"name": "look"},
        "max_tokens": 0,
        "n_predict": 0,
        "n": 0,
        "think": "huge",
        "grammar": 'root ::= "a"',
        "guided_choice": ["a", "b"],
        "guided_regex": "a+",
        "continue_final_message": True,
        "add_generation_prompt": False,
        "tool_choice": "required",
        "reasoning_effort": "extreme",
        "reasoning_format": "none",
        "thinking_token_budget": 0,
        "modalities": ["text", "audio"],
        "web_search_options": {},
        "verbosity": "low",
        "chat_template": "{{ messages }}",
        "lora": [{"id": 0, "scale": 1}],
        "min_tokens": 5,
        "stop_token_ids": [7],
        "top_a": 0.2,
        "best_of": 3,
        "skip_special_tokens": False,
        "truncate_prompt_tokens": 100,
        "transforms": ["middle-out"],
        "cache_salt": "mine",
        "json_schema": {"type": "colour"},
    }
    old_call = message("assistant", None, function_call={"name": "look", "arguments": "{}"})
    cases = [(name, {name: value}) for name, value in values.items()] + [
        ("guided_json", {"guided_json": {"$schema": []}}),
        ("reasoning.max_tokens", {"reasoning": {"max_tokens": 100}}),
        ("thinking.budget_tokens", {"thinking": {"type": "enabled", "budget_tokens": 100}}),
        ("structured_outputs.regex", {"structured_outputs": {"regex": "a+"}}),
        ("chat_template_kwargs.messages", {"chat_template_kwargs": {"messages": []}}),
        ("messages.0.function_call", {"messages": [old_call, *HELLO["messages"]]}),
        ("continue_final_message", BEGUN | {"continue_final_message": False}),
        ("add_generation_prompt", BEGUN | {"add_generation_prompt": True}),
        ("json_schema", {"json_schema": LARGE, "response_format": {"type": "json_object"}}),
    ]
    for name, fields in cases:
        response = served.http.post(CHAT, json=HELLO | fields)
        assert response.status_code == 400, name
        error = response.json()["error"]
        assert error["param"] == name and name in error["message"]
    for name, value in {"suffix": "end", "echo": True, "best_of": 2, "max_tokens": 0}.items():
        assert (
            served.http.post(TEXT, json={"prompt": "a", name: value}).json()["error"]["param"]
            == name
        )
    assert not model.requests


def test_what_changes_nothing_is_ignored_and_the_log_names_it_once(served, model):
    harmless = {"user": "u", "store": True, "metadata": {"a": "b"}, "id_slot": 3, "trace": "t"}
    neutral = {"n": 1, "best_of": 1, "top_a": 0, "logprobs": False, "functions": [], "grammar": ""}
    neutral |= {"modalities": ["text"], "lora": None, "continue_final_message": False}
    part = {"type": "text", "text": "Hello", "cache_control": {"type": "ephemeral"}}
    resent = message("assistant", "Yes?", annotations=[], refusal=None, audio=None, parsed=None)
    messages = [message("user", [part]), resent, message("user", "Go")]
    heard = []
    served.listener = heard.append
    served.post(messages=messages, seed=1)
    for _ in range(2):
        served.post(messages=messages, seed=1, model="any", **harmless, **neutral)
    assert model.requests[0] == model.requests[1]
    (notice,) = (event.text for event in heard if isinstance(event, Notice))
    assert notice == "These fields are ignored: user, store, metadata, id_slot, trace."


def test_each_spelling_of_a_field_reaches_the_model(served, model):
    cases = [
        ({"reasoning": {"effort": "high"}}, "reasoning_effort", "high"),
        ({"chat_template_kwargs": {"reasoning_effort": "low"}}, "reasoning_effort", "low"),
        ({"reasoning": {"enabled": False}}, "reasoning_effort", "none"),
        ({"thinking": {"type": "disabled"}}, "reasoning_effort", "none"),
        ({"think": False}, "reasoning_effort", "none"),
        ({"enable_thinking": True}, "chat_template_kwargs", {"enable_thinking": True}),
        ({"chat_template_kwargs": {"tone": "dry"}}, "chat_template_kwargs", {"tone": "dry"}),
        ({"max_new_tokens": 7}, "max_tokens", 7),
        ({"dynatemp_range": 0.5}, "dynatemp_range", 0.5),
        ({"dry_sequence_breakers": '[":"]'}, "dry_sequence_breakers", [":"]),
        (BEGUN | {"continue_final_message": True}, "continue_final_message", True),
    ]
    for fields, name, value in cases:
        served.post(**HELLO | fields)
        assert model.requests[-1].get(name) == value, fields
    served.post(**HELLO, logit_bias={"7": False})
    assert model.requests[-1]["logit_bias"]["7"] is False
    served.post(messages=[message("user", "Hello", name="Ada")])
    assert model.requests[-1]["messages"][0]["name"] == "Ada"

    model.say({"reasoning_content": "Hm."}, "Yes.")
    answer = served.post(**HELLO, reasoning={"exclude": True})
    assert answer["choices"][0]["message"] == message("assistant", "Yes.")


def test_a_reply_that_breaks_its_schema_is_an_error(served, model):
    strict_tools = [{"function": LOOK | {"strict": True}}]
    cases = [
        ("response_format", ["12"], {"response_format": following(LARGE, strict=True)}),
        ("response_format", ["No."], {"response_format": {"type": "json_object"}}),
        ("json_schema", ["12"], {"json_schema": LARGE}),
        ("guided_json", ["12"], {"guided_json": json.dumps(LARGE)}),
        ("tools.0.function.parameters", calls(("look", {"city": 1})), {"tools": strict_tools}),
    ]
    for name, reply, fields in cases:
        model.say(*reply)
        response = served.http.post(CHAT, json=HELLO | fields)
        assert response.status_code == 400 and response.json()["error"]["param"] == name

    model.say("12")
    response = served.http.post(CHAT, json=HELLO | {"json_schema": LARGE, "stream": True})
    assert "minimum of 5000.5" in list(events_of(response.iter_lines()))[-1]["error"]["message"]
    assert "[DONE]" not in response.text

    for reply, strict in (("5001", True), ("12", False)):
        model.say(reply)
        wanted = following(LARGE, strict=strict)
        assert text_of(served.post(**HELLO, response_format=wanted)) == reply


def test_the_engine_obeys_grammars_schemas_and_template_arguments(home):
    template = "{% if tone %}{{ tone }}{% endif %}" + tool_template()
    puppet = puppet_model({f"weather?{OPENING}": call("look", city="Oslo")}, template)
    with Served(home, tiny(model=str(puppet), max_tokens=100, temperature=0)) as served:
        choice = 'say "né"\\'
        assert text_of(served.post(**HELLO, guided_choice=[choice])) == choice
        assert text_of(served.post(**HELLO, grammar='root ::= "yes"')) == "yes"
        assert json.loads(text_of(served.post(**HELLO, json_schema={"const": 4}))) == 4
        answer = served.post(TEXT, prompt="Say", structured_outputs={"choice": ["no"]})
        assert answer["choices"][0]["text"] == "no"
        served.post(**HELLO, repeat_last_n=-1, dry_penalty_last_n=-1, max_tokens=2)
        for fields in ({"tools": TOOLS}, {"reasoning_effort": "high"}, {"grammar": "root ::= ("}):
            response = served.http.post(CHAT, json=HELLO | {"grammar": 'root ::= "a"'} | fields)
            assert response.status_code == 400 and "grammar" in response.text
        response = served.http.post(CHAT, json=BEGUN | {"json_schema": {"const": 4}})
        assert response.json()["error"]["param"] == "json_schema"

        def prompt_tokens(**arguments):
            answer = served.post(**HELLO, max_tokens=1, chat_template_kwargs=arguments)
            return answer["usage"]["prompt_tokens"]

        plain = prompt_tokens()
        assert prompt_tokens(unused="dry") == plain < prompt_tokens(tone="dry")
        # As a control token this would add one.
        assert prompt_tokens(tone="<|im_end|>") > plain + 1

        both = {"tools": TOOLS, "response_format": following({"const": "wet"}), "stream": True}
        for question, expected in (("weather?", "tool_calls"), ("Hello", "content")):
            body = {"messages": [message("user", question)], **both}
            chunks = events_of(served.http.post(CHAT, json=body).iter_lines())
            _, *deltas, _ = (chunk["choices"][0]["delta"] for chunk in chunks)
            assert {name for delta in deltas for name in delta} == {expected}
        assert json.loads("".join(delta["content"] for delta in deltas)) == "wet"


def test_the_images_of_a_long_history_are_converted_once(home, model, monkeypatch):
    converted, convert = [], images.image_attachment
    monkeypatch.setattr(images, "image_attachment", lambda *a: converted.append(a) or convert(*a))
    addresses = (
        f"data:image/png;base64,{base64.b64encode(picture(n)).decode()}" for n in range(33)
    )
    parts = [{"type": "image_url", "image_url": {"url": address}} for address in addresses]
    with Served(home, ChatSettings(url=model.url)) as served:
        served.say(messages := [message("user", parts)])
        served.say(messages, "And?")
    assert len(converted) == 33
