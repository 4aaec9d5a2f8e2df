"""Which optional fields one model of one server takes, as learnt from its refusals."""

import json
import re
from contextlib import suppress
from pathlib import Path
from typing import Any

from kvchat.backend.errors import KvchatError, RequestRefused
from kvchat.backend.events import Notice
from kvchat.backend.home import write_private
from kvchat.backend.waiting import current_report

Body = dict[str, Any]

_REASONING, _EFFORT = "reasoning_content", "reasoning_effort"
# Kept among the refused fields: the server's own replies call their reasoning `reasoning`.
_SAYS_REASONING = "says reasoning"
# Any complaint that names one of these is a reason to do without it.
_UNCHOSEN = (
    *("seed", "stream_options", "chat_template_kwargs", _EFFORT, _REASONING, "reasoning"),
    *("continue_final_message", "add_generation_prompt", "top_logprobs"),
)
# The user chose these, so a complaint about the value is theirs to read.
_CHOSEN = (
    *("max_tokens", "max_completion_tokens", "temperature", "top_k", "top_p", "min_p", "stop"),
    *("repeat_penalty", "repetition_penalty", "presence_penalty", "frequency_penalty", "logprobs"),
)
_RENAMED = {"max_tokens": "max_completion_tokens"}
_OTHER_NAMES = {
    "stream_options": "include_usage",
    "chat_template_kwargs": "enable_thinking",
    _EFFORT: r"reasoning.effort|think value|support thinking|thinking.(?:level|budget)",
}
_ABOUT_THE_FIELD = re.compile(
    r"unsupported|not support|unknown|unrecogni[sz]ed|unexpected|extra|not (permitted|allowed)",
    re.IGNORECASE,
)
_ABOUT_THE_VALUE = re.compile(
    r"too (large|small|big|high|long|many)|(must|should) be|than|between|range|at (most|least)|"
    r"exceed|maximum|minimum|[<>]=? ?\d",
    re.IGNORECASE,
)


class RefusedFields:
    """Owns the file in which a server's refusals are remembered."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._learnt: frozenset[str] = frozenset()
        with suppress(OSError, ValueError, TypeError):
            self._learnt = frozenset(json.loads(path.read_bytes()))

    def adapted(self, body: Body, suspects: list[str]) -> Body:
        """`body` without the fields that have been refused, or are suspected of it."""
        refused, body = self._learnt.union(suspects), dict(body)
        for name, other in _RENAMED.items():
            if name in refused and name in body:
                body[other] = body.pop(name)
        # A model that cannot stop thinking can still think little.
        if body.get(_EFFORT) == "none" and _key(_EFFORT, body) in refused:
            body[_EFFORT] = "low"
        if refused and "messages" in body:
            body["messages"] = [_message_without(refused, each) for each in body["messages"]]
        if "logprobs" in refused:
            body.pop("top_logprobs", None)
        return {name: value for name, value in body.items() if _key(name, body) not in refused}

    def suspect(self, error: RequestRefused, sent: Body) -> str | None:
        """The optional field of `sent` that the error names first."""
        if error.status not in (400, 422, 500, 501):
            return None
        reason = error.reason
        is_field = _ABOUT_THE_FIELD.search(reason)
        if error.status >= 500 and not is_field:
            return None
        optional = _UNCHOSEN + (_CHOSEN if is_field or not _ABOUT_THE_VALUE.search(reason) else ())
        present = {*sent, *(key for message in sent.get("messages", ()) for key in message)}
        places = {}
        for name in (name for name in optional if name in present):
            pattern = rf"\b({name}|{_OTHER_NAMES.get(name, name)})\b"
            if found := re.search(pattern, reason, re.IGNORECASE):
                places[name] = found.start()
        return _key(min(places, key=places.__getitem__), sent) if places else None

    def confirm(self, suspects: list[str]) -> None:
        """A request worked without these, which proves them to be the cause."""
        for key in (key for key in suspects if key not in self._learnt):
            other = _RENAMED.get(key) or ("low" if key == f"{_EFFORT}=none" else None)
            is_replaced = other and not {other, f"{_EFFORT}={other}"}.intersection(suspects)
            remedy = f"sends {other} in its place" if is_replaced else "leaves it out"
            current_report()(Notice(f"This server refuses {key}, so kvchat {remedy} from now on."))
            self._learn(key)

    def note_reasoning_field(self, name: str | None) -> None:
        if name == "reasoning" and _SAYS_REASONING not in self._learnt:
            self._learn(_SAYS_REASONING)

    def _learn(self, key: str) -> None:
        self._learnt |= {key}
        # Forgetting costs only one more refusal.
        with suppress(OSError, KvchatError):
            write_private(self._path, json.dumps(sorted(self._learnt)).encode())


def _message_without(refused: frozenset[str], message: Body) -> Body:
    names = {_REASONING: "reasoning"} if _SAYS_REASONING in refused else {}
    renamed = {names.get(key, key): value for key, value in message.items()}
    return {key: value for key, value in renamed.items() if key not in refused}


def _key(name: str, body: Body) -> str:
    """Models take some efforts and refuse others, so each is remembered by itself."""
    return f"{name}={body[name]}" if name == _EFFORT else name
