"""Asking a chat's messages again, against the history as it was recorded."""

from contextlib import suppress
from dataclasses import fields, replace
from itertools import pairwise

from kvchat.backend.errors import Cancelled, ConfigError
from kvchat.sessions.chat.events import Listener, Replayed
from kvchat.sessions.chat.records import Message, Run
from kvchat.sessions.conversation.editing import ACTIVE, new_message
from kvchat.sessions.conversation.generate import ReplyRequest, generate
from kvchat.sessions.conversation.model_chat import ModelChat
from kvchat.sessions.settings.chat_settings import LOCAL_SETTINGS, SAMPLERS, ChatSettings

_REPLAYED = {field.name for field in fields(ChatSettings)} - {*LOCAL_SETTINGS, "exact"}


def replay(
    chat: ModelChat, flags: ChatSettings, listener: Listener, logprobs: bool
) -> list[Replayed]:
    """Answer each user message of the active branch again. `flags` beat the recorded settings.

    In a chat with tools, the recorded results of each step are answered too. No tool is run.
    """
    # A summary stands between a result and its reply if the context filled in that turn.
    answered = ("user", "tool", "summary") if chat.chat.tools.tools else ("user",)
    pairs = [
        (question, original)
        for question, original in pairwise(chat.path())
        if question.role in answered and original.role == "assistant"
    ]
    if logprobs or any(original.run and original.run.logprobs for _, original in pairs):
        chat.needs_logprobs = True
    target = chat.target(flags.over(chat.settings))
    results: list[Replayed] = []
    with suppress(Cancelled), chat.replying(chat.resolve(ACTIVE), target, listener) as cancel:
        for question, original in pairs:
            request = _request_again(chat, question, original, flags, logprobs)
            reply = generate(chat.workspace.backend, request, listener, cancel)
            identical = _words(original) == _words(reply)
            reply = replace(reply, id=original.id if identical else _keep(chat, reply))
            results.append(Replayed(question, original, reply, identical))
            listener(results[-1])
    return results


def _request_again(
    chat: ModelChat, question: Message, original: Message, flags: ChatSettings, logprobs: bool
) -> ReplyRequest:
    run = original.run or Run()
    settings = flags.over(_as_recorded(chat.settings, original))
    if (schema := run.settings.get("schema")) is not None:
        from kvchat.sessions.conversation.schemas import checked_schema

        schema = checked_schema(schema)
    history = chat.history(question.id, settings)
    start = new_message(question.id, "assistant", "")
    logprobs = logprobs or bool(run.logprobs)
    policy = chat.cache_policy(question.id, settings)
    return ReplyRequest(
        chat.target(settings), history, policy, settings, start, logprobs, schema=schema
    )


def _keep(chat: ModelChat, reply: Message) -> str:
    """Store a reply that differs from the original, unless an earlier replay gave it too."""
    for sibling in chat.tree.children(reply.parent_id):
        if _words(sibling) == _words(reply):
            return sibling.id
    chat.add([reply], activate=False)
    return reply.id


def _words(reply: Message) -> object:
    return reply.text, reply.reasoning, [(call.name, call.arguments) for call in reply.tool_calls]


def _as_recorded(settings: ChatSettings, original: Message) -> ChatSettings:
    """The settings that `original` was generated with, as far as its run knows them."""
    run = original.run
    if run is None or run.seed is None:
        return settings
    recorded = {name: value for name, value in run.settings.items() if name in _REPLAYED}
    reasoning = ("thinking", "reasoning_effort", "thinking_budget")
    unset = dict.fromkeys((*SAMPLERS, *reasoning, "system", "max_tokens", "stop"))
    if original.status == "interrupted" and run.completion_tokens:
        recorded["max_tokens"] = run.completion_tokens
    try:
        return settings.with_values(unset | recorded | {"seed": run.seed})
    except ConfigError:
        return settings
