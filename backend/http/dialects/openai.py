"""OpenAI's chat completions, as hosted services, vLLM, SGLang and LM Studio speak them."""

from collections.abc import Generator
from contextlib import closing
from pathlib import Path

from kvchat.backend.cancel import Cancel
from kvchat.backend.errors import RequestRefused
from kvchat.backend.http.chunks import Chunk
from kvchat.backend.http.connection import Connection, Json
from kvchat.backend.http.dialects.base import Dialect, ReplySpec
from kvchat.backend.http.echoes import collecting_echoes, with_echoes
from kvchat.backend.http.refused_fields import RefusedFields
from kvchat.backend.http.tool_names import ToolNames
from kvchat.backend.images import with_results_images_apart
from kvchat.backend.tokens import digest_of

STREAMING = {"stream": True, "stream_options": {"include_usage": True}}


def common_fields(spec: ReplySpec) -> Json:
    """The fields that llama.cpp and OpenAI-style servers share, but for those about tools."""
    body: Json = {"seed": spec.seed}
    if spec.text is None:
        body["messages"] = list(spec.messages)
    else:
        body["prompt"] = spec.text
    body |= spec.samplers
    if spec.max_tokens:
        body["max_tokens"] = spec.max_tokens
    if spec.logprobs:
        body |= {"logprobs": True, "top_logprobs": 1}
    if spec.schema is not None:
        # llama.cpp takes an empty schema for none.
        described = {"name": "reply", "schema": spec.schema or {"type": "object"}}
        body["response_format"] = {"type": "json_schema", "json_schema": described}
    if spec.template_arguments:
        body["chat_template_kwargs"] = spec.template_arguments
    return body


class OpenAiStyle(Dialect):
    """These servers do not say which fields they take, so that is learnt from their refusals."""

    def __init__(self, connection: Connection, refusals_file: Path, listed: Json) -> None:
        """`listed` is the model's entry in the server's list of models."""
        self._connection = connection
        self._refused = RefusedFields(refusals_file)
        # LM Studio, which lists its models so, runs on llama.cpp and has its names for samplers.
        self._says_repeat_penalty = listed.get("owned_by") == "organization_owner"
        self._origin = digest_of([connection.transport.url, connection.model])

    def request_body(self, spec: ReplySpec) -> Json:
        body = common_fields(spec) | self.tool_fields(spec.tools, spec.tool_options)
        if spec.text is None:
            messages = with_echoes(spec.messages, spec.calls, self._origin)
            body["messages"] = list(with_results_images_apart(messages))
        if "repeat_penalty" in body and not self._says_repeat_penalty:
            body["repetition_penalty"] = body.pop("repeat_penalty")
        if spec.continues:
            body |= {"continue_final_message": True, "add_generation_prompt": False}
        if spec.thinking is False:
            # gpt-oss cannot stop thinking, and some servers let it ignore "none".
            is_gpt_oss = "gpt-oss" in (self._connection.model or "").lower()
            body["reasoning_effort"] = "low" if is_gpt_oss else "none"
        elif spec.effort:
            body["reasoning_effort"] = spec.effort
        return body

    def chat(self, body: Json, cancel: Cancel) -> Generator[Chunk, None, None]:
        """Until anything is generated, a field that the server refuses is left out."""
        names = ToolNames(body)
        body = self._connection.with_profile(names.in_request(body)) | STREAMING
        suspects: list[str] = []

        def ask() -> Generator[Chunk, None, None]:
            return self._connection.completion(self._refused.adapted(body, suspects), cancel)

        def leave_out_suspect(error: RequestRefused) -> bool:
            if suspect := self._refused.suspect(error, self._refused.adapted(body, suspects)):
                suspects.append(suspect)
            return suspect is not None

        with closing(self._connection.retrying(ask, cancel, leave_out_suspect)) as chunks:
            for chunk in collecting_echoes(chunks, self._origin):
                if not chunk.is_empty:
                    self._refused.confirm(suspects)
                    self._refused.note_reasoning_field(chunk.reasoning_field)
                yield names.in_reply(chunk)
