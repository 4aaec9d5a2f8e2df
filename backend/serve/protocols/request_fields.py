"""The request fields that all protocols share.

Besides OpenAI's own, these are the fields that llama.cpp, vLLM, OpenRouter and other servers add.
"""

from collections.abc import Iterator
from typing import Annotated, ClassVar, Literal

from pydantic import AliasChoices, Field, Json, JsonValue

from kvchat.backend.prompt.history import History
from kvchat.backend.serve.constraints import Constraint, choice_constraint, schema_constraint
from kvchat.backend.serve.fields import ClosedFields, Fields, Unsupported, refusal
from kvchat.backend.serve.parsing import ClientRequest, Parser, ServedModel

Schema = dict[str, JsonValue]
_Count = Annotated[int, Field(ge=-1, lt=2**31)]
Strings = Annotated[list[str], Field(max_length=256)]
_LIMITS = ("max_completion_tokens", "max_tokens", "n_predict", "max_new_tokens")

# Python takes False for 0 and True for 1, so each entry covers both spellings.
_OFF_AT_ZERO = (
    # Samplers.
    *("top_a", "epsilon_cutoff", "eta_cutoff", "smoothing_factor", "penalty_alpha", "skew"),
    *("nsigma", "dry_range", "no_repeat_ngram_size", "dynamic_temperature", "temperature_last"),
    *("sampler_order", "sampler_priority", "use_beam_search", "watermarking", "vllm_xargs"),
    # Which tokens may come, and where the reply ends.
    *("allowed_token_ids", "bad_words", "banned_*", "custom_token_bans", "ban_eos_token"),
    *("logits_processors", "min_tokens", "min_length", "stop_*", "stopping_strings"),
    *("include_stop_str_in_output", "no_stop_trim", "repetition_detection", "max_length"),
    "n_indent",
    *("guided_*", "grammar_*", "structural_tag", "regex", "ebnf", "format"),
    # What the model is given.
    *("lora", "lora_path", "prompt_embeds", "image_data", "negative_prompt", "options", "preset"),
    *("mm_processor_kwargs", "media_io_kwargs", "cache_salt"),
    # What the reply holds besides its text.
    *("echo", "logprobs", "top_logprobs", "prompt_logprobs", "logprob_token_ids", "n_probs"),
    *("return_tokens", "return_token_ids", "return_prompt_text", "response_fields"),
)
_OFF_AT_ONE = (
    *("best_of", "n_cmpl", "num_beams", "length_penalty", "encoder_repetition_penalty"),
    *("tfs", "tfs_z", "typical", "rep_pen", "guidance_scale", "do_sample"),
    *("skip_special_tokens", "spaces_between_special_tokens", "add_bos_token"),
)
_UNSUPPORTED: Unsupported = {
    "t_max_predict_ms": (0, -1),
    "truncate_prompt_tokens": (),
    # OpenRouter's fields for rewriting the prompt, and for adding search results to it.
    "transforms": (),
    "plugins": (),
    **dict.fromkeys(_OFF_AT_ZERO, (0,)),
    **dict.fromkeys(_OFF_AT_ONE, (1,)),
}


class Samplers(Fields):
    """These go to the engine under the same names."""

    temperature: float | None = None
    dynatemp_range: float | None = None
    dynatemp_exponent: float | None = None
    top_k: _Count | None = None
    top_p: float | None = None
    min_p: float | None = None
    typical_p: float | None = None
    top_n_sigma: float | None = None
    min_keep: int | None = None
    repeat_penalty: float | None = Field(
        None, validation_alias=AliasChoices("repeat_penalty", "repetition_penalty")
    )
    repeat_last_n: _Count | None = Field(
        None, validation_alias=AliasChoices("repeat_last_n", "repetition_penalty_range")
    )
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    dry_multiplier: float | None = None
    dry_base: float | None = None
    dry_allowed_length: _Count | None = None
    dry_penalty_last_n: _Count | None = None
    dry_sequence_breakers: Strings | Json[Strings] | None = None
    xtc_probability: float | None = None
    xtc_threshold: float | None = None
    mirostat: Literal[0, 1, 2] | None = Field(
        None, validation_alias=AliasChoices("mirostat", "mirostat_mode")
    )
    mirostat_tau: float | None = None
    mirostat_eta: float | None = None
    adaptive_target: float | None = None
    adaptive_decay: float | None = None
    samplers: str | Strings | None = None
    ignore_eos: bool | None = None
    # A bias of false bans the token.
    logit_bias: dict[str, float | bool] | list[tuple[int | str, float | bool]] | None = None
    stop: str | Strings | None = None


class StreamOptions(Fields):
    include_usage: bool | None = None


class SchemaHolder(ClosedFields):
    value: Schema | None = Field(None, alias="schema")
    strict: bool | None = None
    name: str | None = None
    description: str | None = None


class ResponseFormat(SchemaHolder):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: SchemaHolder | None = None

    def constraints(self, field: str) -> Iterator[Constraint]:
        """Plain text has none. `field` is where the request has this object."""
        if self.type != "text":
            holder = self.json_schema or self
            yield schema_constraint(field, holder.value or {}, holder.strict is not False)


class StructuredOutputs(ClosedFields):
    """vLLM's newer form of its `guided_` fields."""

    value: Schema | Json[Schema] | None = Field(None, alias="json")
    json_object: bool | None = None
    choice: list[str] | None = None
    grammar: str | None = None


class Body(Samplers):
    unsupported: ClassVar[Unsupported] = _UNSUPPORTED

    # The served model answers, whatever name this gives.
    model: JsonValue = None
    stream: bool | None = None
    stream_options: StreamOptions | None = None
    max_tokens: _Count | None = None
    max_completion_tokens: _Count | None = None
    n_predict: _Count | None = None
    max_new_tokens: _Count | None = None
    seed: int | None = None
    n: int | None = None
    response_format: ResponseFormat | None = None
    structured_outputs: StructuredOutputs | None = None
    json_schema: Schema | Json[Schema] | None = None
    guided_json: Schema | Json[Schema] | None = None
    guided_choice: list[str] | None = None
    grammar: str | None = None
    guided_grammar: str | None = None

    @property
    def wants_usage(self) -> bool:
        return bool(self.stream_options and self.stream_options.include_usage)

    def own_constraints(self) -> Iterator[Constraint]:
        """Those in fields that only one protocol has."""
        yield from ()


def client_request(
    body: Body, history: History, parser: Parser, model: ServedModel
) -> ClientRequest:
    """Adds the shared fields to a history. Raises ApiError for those that cannot be obeyed."""
    if body.n not in (None, 1):
        raise refusal("n", "must be 1, since only one choice is given. Send a request for each.")
    constraint = _only_constraint(body, model)
    sampling = parser.sampling(body.seed, _max_tokens(body), _samplers(body, model), constraint)
    ignored = body.ignored_names()
    exact = parser.defaults.exact
    return ClientRequest(history, sampling, bool(body.stream), exact, constraint, ignored=ignored)


def _max_tokens(body: Body) -> int | None:
    """The first limit that is given. -1 asks for none."""
    for name in _LIMITS:
        limit: int | None = getattr(body, name)
        if limit == 0:
            raise refusal(name, "must be at least 1. For no limit, leave it out.")
        if limit is not None and limit > 0:
            return limit
    return None


def _samplers(body: Body, model: ServedModel) -> dict[str, object]:
    given = {name: getattr(body, name) for name in Samplers.model_fields}
    samplers = {name: value for name, value in given.items() if value is not None}
    for name in ("repeat_last_n", "dry_penalty_last_n"):
        # -1 means the whole context, but the built-in engine takes only a length.
        if samplers.get(name) == -1 and model.context_size:
            samplers[name] = model.context_size
    return samplers


def _only_constraint(body: Body, model: ServedModel) -> Constraint | None:
    constraints = _constraints(body)
    if (first := next(constraints, None)) is None:
        return None
    for other in constraints:
        if (other.schema, other.grammar) != (first.schema, first.grammar):
            raise refusal(other.field, f"cannot be combined with `{first.field}`. Send only one.")
    if first.grammar and not model.takes_grammars:
        raise refusal(first.field, "needs llama.cpp, and this model is on another server.")
    return first


def _constraints(body: Body) -> Iterator[Constraint]:
    yield from body.own_constraints()
    if body.response_format:
        yield from body.response_format.constraints("response_format")
    outputs = body.structured_outputs or StructuredOutputs.model_validate({})
    schemas = {
        "json_schema": body.json_schema,
        "guided_json": body.guided_json,
        "structured_outputs.json": outputs.value,
        "structured_outputs.json_object": {} if outputs.json_object else None,
    }
    choices = {"guided_choice": body.guided_choice, "structured_outputs.choice": outputs.choice}
    grammars = {
        "grammar": body.grammar,
        "guided_grammar": body.guided_grammar,
        "structured_outputs.grammar": outputs.grammar,
    }
    yield from (schema_constraint(name, each) for name, each in schemas.items() if each is not None)
    yield from (choice_constraint(name, each) for name, each in choices.items() if each)
    yield from (Constraint(name, grammar=each) for name, each in grammars.items() if each)
