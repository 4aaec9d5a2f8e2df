"""What a model file says of itself."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Literal

from kvchat.backend.errors import ModelError
from kvchat.backend.models.gguf_reader import read_gguf
from kvchat.backend.models.layers import architecture_keys, layer_states
from kvchat.backend.models.naming import split_parts

Family = Literal["dense", "sliding", "hybrid", "recurrent", "unknown"]

# Only a dense state may be cut back, so an architecture is listed once its source was checked.
_DENSE = frozenset({
    "apertus", "arcee", "baichuan", "bailingmoe", "bailingmoe2", "bitnet", "bloom", "chatglm",
    "command-r", "dbrx", "deepseek", "deepseek2", "dots1", "ernie4_5", "ernie4_5-moe", "exaone",
    "falcon", "gemma", "glm4", "glm4moe", "gpt2", "gptneox", "granite", "granitemoe", "grok",
    "hunyuan-dense", "hunyuan-moe", "internlm2", "llama", "minicpm", "minicpm3", "minimax-m2",
    "mistral3", "mistral4", "mpt", "nemotron", "olmo", "olmo2", "olmoe", "phi2", "phi3", "qwen",
    "qwen2", "qwen2moe", "qwen2vl", "qwen3", "qwen3moe", "qwen3vl", "qwen3vlmoe", "seed_oss",
    "smollm3", "stablelm", "starcoder", "starcoder2",
})  # fmt: skip
# These have a window even when the file does not name one.
_SLIDING = frozenset({"gemma2", "llama4"})
_RECURRENT = frozenset({"arwkv7", "mamba", "mamba2", "rwkv6", "rwkv6qwen2", "rwkv7"})
_RECURRENT_KEYS = ("ssm.", "wkv.", "shortconv.", "kda.")
_CONTROL = 3
# The engine also obeys markers that a converter did not mark as control tokens.
_MARKER = re.compile(r"<(\||｜).+>|<.+\|>|<(start|end)_of_turn>|</?(think|tool_\w+)>")


@dataclass(frozen=True)
class ModelHeader:
    name: str
    architecture: str
    family: Family
    layers: int
    kv_values_per_token: int
    kv_row_values: int
    chat_template: str | None
    control_tokens: tuple[str, ...]
    # How many tokens a sliding layer attends to, or 0.
    window: int = 0
    has_mtp_head: bool = False


def read_header(path: Path) -> ModelHeader:
    """Describe a model, after checking that each of its files is whole."""
    parts = [read_gguf(file) for file in model_files(path)]
    metadata = parts[0].metadata
    architecture = metadata.get("general.architecture")
    if not isinstance(architecture, str) or not _is_language_model(metadata):
        raise ModelError(
            f"{path} is a GGUF file but not a language model.",
            "It may be an image projector or an adapter. Name the model's main file.",
        )
    try:
        header = _describe(architecture, metadata, fallback_name=path.stem)
    except (TypeError, ValueError) as error:
        raise damaged_header(path) from error
    # Some files name a head in their keys although its tensors were left out.
    has_head = any(".nextn.eh_proj." in name for part in parts for name in part.tensor_bytes)
    return replace(header, has_mtp_head=has_head)


def damaged_header(path: Path) -> ModelError:
    return ModelError(f"The model {path} has a damaged header.", "Delete it and download it again.")


def model_files(path: Path) -> list[Path]:
    """Every part of a split model in order, or the one file of any other."""
    parts = [path.with_name(name) for name in split_parts(path.name)] if path.name else [path]
    for part in parts:
        if part != path and path.exists() and not part.exists():
            raise ModelError(
                f"The model is in {len(parts)} parts, and {part} is missing.",
                "Put all its parts in one folder.",
            )
    return parts


def _is_language_model(metadata: Mapping[str, Any]) -> bool:
    return metadata["general.architecture"] != "clip" and "adapter.type" not in metadata


def _describe(architecture: str, metadata: Mapping[str, Any], fallback_name: str) -> ModelHeader:
    shape = architecture_keys(metadata)
    family = family_of(architecture, shape)
    states = layer_states(architecture, shape)
    rows = [layer for layer in states if not layer.window]
    template = metadata.get("tokenizer.chat_template")
    return ModelHeader(
        name=str(metadata.get("general.name") or fallback_name),
        architecture=architecture,
        family=family,
        layers=int(shape.get("block_count", 0)),
        kv_values_per_token=sum(layer.key + layer.value for layer in rows),
        kv_row_values=max((layer.key for layer in rows), default=0),
        chat_template=template if isinstance(template, str) else None,
        control_tokens=_control_tokens(metadata),
        window=max((layer.window for layer in states), default=0),
    )


def family_of(architecture: str, shape: Mapping[str, Any]) -> Family:
    """The kind of state that a model keeps. `shape` holds the architecture's own keys."""
    if architecture in _RECURRENT:
        return "recurrent"
    if any(key.startswith(_RECURRENT_KEYS) for key in shape):
        return "hybrid"
    if architecture in _SLIDING or shape.get("attention.sliding_window"):
        return "sliding"
    return "dense" if architecture in _DENSE else "unknown"


def _control_tokens(metadata: Mapping[str, Any]) -> tuple[str, ...]:
    tokens = metadata.get("tokenizer.ggml.tokens", ())
    kinds = metadata.get("tokenizer.ggml.token_type") or [0] * len(tokens)
    found = (
        str(token, errors="replace")
        for token, kind in zip(tokens, kinds, strict=False)
        if kind == _CONTROL
        or (token[:1] == b"<" and _MARKER.fullmatch(str(token, errors="replace")))
    )
    return tuple(token for token in dict.fromkeys(found) if token)
