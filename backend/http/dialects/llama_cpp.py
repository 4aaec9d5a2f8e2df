"""llama.cpp's server: OpenAI's calls with more fields, and a chat template that can be probed."""

from collections.abc import Generator, Mapping, Sequence
from functools import cached_property

from kvchat.backend.cancel import Cancel
from kvchat.backend.errors import RequestRefused
from kvchat.backend.http.chunks import Chunk
from kvchat.backend.http.connection import Connection, Json
from kvchat.backend.http.dialects.base import Dialect, ReplySpec
from kvchat.backend.http.dialects.openai import STREAMING, common_fields


class LlamaCpp(Dialect):
    """Owns what has been found out about the template. Each probe is made at most once."""

    renders_prompts = True
    # It left the tags in the text, so its template may have no place for reasoning.
    keeps_reasoning_tags = True
    refuses_long_prompts = True
    may_take_images = False
    calls_tools_under_schema = False
    gives_logprobs_with_tools = False
    takes_grammars = True
    ends_reasoning = True

    def __init__(self, connection: Connection) -> None:
        self._connection = connection

    @property
    def calls_tools(self) -> bool:
        return self._template_caps.get("supports_tools") is not False

    @property
    def calls_tools_in_parallel(self) -> bool:
        return self._template_caps.get("supports_parallel_tool_calls") is not False

    @cached_property
    def takes_roles_in_any_order(self) -> bool:
        roles = ("system", "system", "assistant", "user", "user", "system", "assistant", "user")
        messages: list[Json] = [{"role": role} for role in roles]
        if self.calls_tools:
            function = {"name": "a", "arguments": "{}"}
            calls = [{"id": "call00001", "type": "function", "function": function}]
            messages += [{"role": "assistant", "tool_calls": calls}]
            messages += [{"role": "tool", "tool_call_id": "call00001"}, {"role": "user"}]
        texts = [f"§{at}§" for at in range(len(messages))]
        messages = [each | {"content": text} for each, text in zip(messages, texts, strict=True)]
        try:
            prompt = apply_template(self._connection, {"messages": messages})
        except RequestRefused:
            return False
        # Some templates gather all system messages at the start.
        places = [prompt.find(text) for text in texts]
        return -1 not in places and places == sorted(places)

    def tool_fields(self, tools: Sequence[Json], options: Mapping[str, object]) -> Json:
        if not tools:
            return {}
        parallel = {"parallel_tool_calls": self.calls_tools_in_parallel}
        return super().tool_fields(tools, {**parallel, **options})

    def request_body(self, spec: ReplySpec) -> Json:
        body = common_fields(spec) | self.tool_fields(spec.tools, spec.tool_options)
        if spec.text is None:
            # Without this, the engine ignores a later `Api.end_reasoning`.
            body["reasoning_control"] = True
        if spec.thinking_budget is not None:
            body["thinking_budget_tokens"] = spec.thinking_budget
        if spec.schema is not None and spec.text is not None:
            # Its text completions ignore `response_format`.
            body["json_schema"] = body.pop("response_format")["json_schema"]["schema"]
        if body.get("stop"):
            # Only its verbose answer says which of the stop texts ended the reply.
            body["verbose"] = True
        return body | {"return_progress": True, "timings_per_token": True}

    def chat(self, body: Json, cancel: Cancel) -> Generator[Chunk, None, None]:
        connection = self._connection
        body = connection.with_profile(body) | STREAMING
        return connection.retrying(lambda: connection.completion(body, cancel), cancel)

    @cached_property
    def _template_caps(self) -> Json:
        """Empty on builds that do not report them. An ability that is not named is assumed."""
        props = self._connection.get("/props")
        caps = props.get("chat_template_caps") if isinstance(props, dict) else None
        return caps if isinstance(caps, dict) else {}


def apply_template(connection: Connection, body: Json) -> str:
    """The text of the prompt that a chat request with this body would have."""
    # A profile's fields can change the prompt, which must be rendered as it will be sent.
    answer = connection.post("/apply-template", connection.with_profile(body))
    if not isinstance(answer, dict) or not isinstance(prompt := answer.get("prompt"), str):
        raise connection.transport.protocol_error(answer)
    return prompt
