"""OpenAI's text completions: the client sends the whole prompt, and no template is applied."""

from typing import ClassVar

from kvchat.backend.events import Delta
from kvchat.backend.prompt.history import History, HistoryMessage, Layout, PromptOptions
from kvchat.backend.replies.request import Outcome
from kvchat.backend.serve.errors import ApiError
from kvchat.backend.serve.fields import Unsupported, read_fields, refusal
from kvchat.backend.serve.parsing import ClientRequest, Parser, ServedModel
from kvchat.backend.serve.protocols.interface import Json, ReplyWriter
from kvchat.backend.serve.protocols.openai_reply import CompletionWriter, error_body
from kvchat.backend.serve.protocols.request_fields import Body, client_request


class TextBody(Body):
    unsupported: ClassVar[Unsupported] = {
        **Body.unsupported,
        **dict.fromkeys(("suffix", "input_prefix", "input_suffix", "input_extra"), ()),
        **dict.fromkeys(("tools", "functions", "system_prompt", "chat_template*"), ()),
        "add_special_tokens": (True,),
    }

    prompt: str | list[str]


class TextCompletions:
    path = "/v1/completions"
    name = "text"

    def parse(
        self, raw: bytes, parser: Parser, model: ServedModel
    ) -> tuple[ClientRequest, ReplyWriter]:
        body = read_fields(TextBody, raw)
        prompts = [body.prompt] if isinstance(body.prompt, str) else body.prompt
        if len(prompts) != 1 or not prompts[0]:
            raise refusal("prompt", "must be one text, which is not empty.")
        options = PromptOptions(parser.defaults.today(), layout=Layout.RAW_TEXT)
        history = History((HistoryMessage.of("user", prompts[0]),), options)
        writer = TextWriter(model.name, body.wants_usage)
        return client_request(body, history, parser, model), writer

    def error_body(self, error: ApiError) -> Json:
        return error_body(error)


class TextWriter(CompletionWriter):
    id_prefix = "cmpl"
    whole_object = "text_completion"
    chunk_object = "text_completion"

    def whole_choice(self, outcome: Outcome) -> Json:
        return {"text": "".join(outcome.text)}

    def next_choices(self, delta: Delta) -> list[Json]:
        return [{"text": delta.text}] if delta.text else []

    def last_choice(self) -> Json:
        return {"text": ""}
