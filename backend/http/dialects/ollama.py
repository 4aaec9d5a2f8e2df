"""Ollama's native API. Its /v1 routes cannot set the context, and cut a long prompt silently."""

import json
import re
from collections.abc import Generator, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass

from kvchat.backend.cancel import Cancel
from kvchat.backend.errors import ConfigError, ProtocolError, RequestRefused
from kvchat.backend.http.chunks import Chunk, parse_ollama_chunk
from kvchat.backend.http.connection import Connection, Json
from kvchat.backend.http.dialects.base import Dialect, ReplySpec
from kvchat.backend.http.dialects.ollama_context import ContextChooser
from kvchat.backend.http.sse import read_json_lines
from kvchat.backend.images import with_results_images_apart

_SAMPLERS = {
    *("temperature", "top_k", "top_p", "min_p", "typical_p", "repeat_last_n", "repeat_penalty"),
    *("presence_penalty", "frequency_penalty", "seed", "stop"),
}
_IMAGE_MARK = "[img]"
# Ollama takes `[img-0]` in any text for the place of an image, and in a message that has images
# also `[img]` and `[img-`. An invisible character after the bracket keeps such text as text.
_NUMBERED_MARK, _ANY_MARK = re.compile(r"\[(?=img-\d+\])"), re.compile(r"\[(?=img[\]-])")
# Ollama's words, in versions that take a level of thinking only for gpt-oss.
_LEVEL_REFUSED = re.compile("think value|string thinking")


@dataclass(frozen=True)
class OllamaModel:
    """What /api/show says of a model."""

    architecture: str
    # The longest context that it was trained for.
    context_limit: int | None
    # None from old versions, which do not list them.
    capabilities: Sequence[str] | None
    # The `num_ctx` and the `stop` parameters of its Modelfile.
    own_context: int | None
    stops: Sequence[str]

    def can(self, capability: str) -> bool:
        return self.capabilities is None or capability in self.capabilities


def has_ollama_version(connection: Connection, cancel: Cancel) -> bool:
    """A first sign of Ollama, which some front ends give too. May raise RequestRefused."""
    with suppress(ProtocolError):
        answer = connection.transport.call("/api/version", cancel=cancel)
        return isinstance(answer, dict) and isinstance(answer.get("version"), str)
    return False


def show_model(connection: Connection) -> OllamaModel | None:
    """None if the answer is not Ollama's. May raise RequestRefused."""
    shown = None
    with suppress(ProtocolError):
        shown = connection.post("/api/show", {})
    if not isinstance(shown, dict) or not shown.keys() & {"model_info", "capabilities", "details"}:
        return None
    info = info if isinstance(info := shown.get("model_info"), dict) else {}
    architecture = str(info.get("general.architecture", ""))
    limit, capabilities = info.get(f"{architecture}.context_length"), shown.get("capabilities")
    parameters = str(shown.get("parameters") or "")
    own_context = re.search(r"^num_ctx +(\d+)$", parameters, re.MULTILINE)
    stops = []
    for quoted in re.findall(r'^stop +(".*")$', parameters, re.MULTILINE):
        with suppress(ValueError):
            stops.append(json.loads(quoted))
    return OllamaModel(
        architecture,
        context_limit=limit if isinstance(limit, int) and limit > 0 else None,
        capabilities=capabilities if isinstance(capabilities, list) else None,
        own_context=int(own_context[1]) if own_context else None,
        stops=stops,
    )


class Ollama(Dialect):
    """Asks through /api/chat, with a context that holds the prompt and with cutting forbidden."""

    # Its grammar for a schema leaves no way to write a call.
    calls_tools_under_schema = False

    def __init__(self, connection: Connection, model: OllamaModel, ctx_size: int | None) -> None:
        self._connection = connection
        self._model = model
        self._profile = self._native_profile(connection.profile)
        chosen = ctx_size or self._profile["options"].get("num_ctx")
        self._context = ContextChooser(connection, model.context_limit, model.own_context, chosen)
        # The longest that a chat can grow.
        self.context_size = self._context.largest
        # A model that cannot see is sent no image: Ollama would answer as if there were none.
        self.may_take_images = model.can("vision")

    @property
    def calls_tools(self) -> bool:
        return self._model.can("tools")

    def request_body(self, spec: ReplySpec) -> Json:
        body: Json = {"options": self._options(spec)}
        if spec.text is None:
            body["messages"] = list(self._messages(spec.messages))
            body |= self._think_field(spec.thinking, spec.effort)
        else:
            body |= {"prompt": spec.text, "raw": True}
        choice = spec.tool_options.get("tool_choice", "auto")
        if spec.tools and choice not in ("auto", "none"):
            raise _cannot_obey("tool_choice")
        if spec.tools and choice == "auto":
            body["tools"] = list(spec.tools)
        if spec.schema is not None:
            body["format"] = spec.schema or "json"
        if spec.logprobs:
            body["logprobs"] = True
        return body

    def chat(self, body: Json, cancel: Cancel) -> Generator[Chunk, None, None]:
        options = self._profile["options"] | body["options"]
        if stops := options.get("stop"):
            # A request's stop strings replace the model's own, which may be what ends its turn.
            options["stop"] = [*([stops] if isinstance(stops, str) else stops), *self._model.stops]
        body = self._profile | body | {"stream": True, "truncate": False, "shift": False}
        path = "/api/generate" if "prompt" in body else "/api/chat"

        def think_without_level(error: RequestRefused) -> bool:
            if isinstance(body.get("think"), str) and _LEVEL_REFUSED.search(error.reason):
                body["think"] = True
                return True
            return False

        def ask_with_context(size: int) -> Generator[Chunk, None, None]:
            def ask() -> Generator[Chunk, None, None]:
                sent = body | {"options": options | {"num_ctx": size}}
                return self._connection.stream(
                    path, sent, cancel, parse_ollama_chunk, read_json_lines
                )

            return self._connection.retrying(ask, cancel, think_without_level)

        thinks = self._model.can("thinking") and body.get("think") is not False
        size = self._context.first_size(body, options.get("num_predict"), thinks, cancel)
        yield from self._context.growing_from(size, ask_with_context)

    def _options(self, spec: ReplySpec) -> Json:
        if unknown := sorted(spec.samplers.keys() - _SAMPLERS):
            raise _cannot_obey(", ".join(unknown))
        limit = {"num_predict": spec.max_tokens} if spec.max_tokens else {}
        return {"seed": spec.seed, **spec.samplers, **limit}

    def _think_field(self, thinking: bool | None, effort: str | None) -> Json:
        if not self._model.can("thinking"):
            # Ollama refuses to ask such a model to think.
            return {}
        if thinking is False:
            # gpt-oss cannot stop thinking, and ignores `false`.
            return {"think": "low" if self._model.architecture in ("gptoss", "gpt-oss") else False}
        return {"think": effort or True} if effort or thinking else {}

    def _messages(self, messages: Sequence[Json]) -> Iterator[Json]:
        tool_names: dict[str, str] = {}
        for message in with_results_images_apart(messages):
            native = {"role": message["role"], **self._content(message["content"])}
            if reasoning := message.get("reasoning_content"):
                native["thinking"] = reasoning
            for call in message.get("tool_calls", ()):
                name = tool_names[call["id"]] = call["function"]["name"]
                function = {"name": name, "arguments": json.loads(call["function"]["arguments"])}
                native.setdefault("tool_calls", []).append({"id": call["id"], "function": function})
            if call_id := message.get("tool_call_id"):
                native |= {"tool_call_id": call_id, "tool_name": tool_names.get(call_id, "")}
            yield native

    def _content(self, content: str | list[Json]) -> Json:
        if not self.may_take_images:
            return {"content": content}
        if isinstance(content, str):
            return {"content": _NUMBERED_MARK.sub("[\u200b", content)}
        text, images = "", []
        for part in content:
            if part["type"] == "text":
                text += _ANY_MARK.sub("[\u200b", part["text"])
            else:
                text += _IMAGE_MARK
                images.append(part["image_url"]["url"].partition(",")[2])
        return {"content": text, "images": images}

    def _native_profile(self, profile: Json) -> Json:
        """A profile's fields may have the names of Ollama's /v1 routes, or its native ones."""
        native = dict(profile)
        options = {name: native.pop(name) for name in _SAMPLERS if name in native}
        if limit := native.pop("max_tokens", None):
            options["num_predict"] = limit
        match native.pop("reasoning", None), native.pop("reasoning_effort", None):
            case ({"effort": str(effort)}, _) | (_, str(effort)):
                native = self._think_field(effort != "none", effort) | native
        match native.pop("response_format", None):
            case {"json_schema": {"schema": schema}}:
                native["format"] = schema
            case {"type": "json_object"}:
                native["format"] = "json"
        if isinstance(given := native.get("options"), dict):
            options |= given
        for name in ("num_ctx", "num_predict"):
            if not isinstance(options.get(name, 0), int):
                problem = f"The profile's `body` gives Ollama {options[name]!r} as {name}."
                raise ConfigError(problem, "Give a whole number of tokens.")
        return native | {"options": options}


def _cannot_obey(fields: str) -> RequestRefused:
    return RequestRefused(400, f"Ollama cannot obey {fields}.", "Leave that out of the request.")
