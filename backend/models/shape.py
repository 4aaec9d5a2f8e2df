"""The sizes that decide how much memory a model takes."""

import re
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from kvchat.backend.models.gguf_reader import read_gguf
from kvchat.backend.models.header import damaged_header, model_files
from kvchat.backend.models.layers import LayerState, architecture_keys, by_layer, layer_states

# The tensors that llama-server moves to RAM first. Shared experts and the router stay on the GPU.
_EXPERTS = re.compile(r"\.ffn_\w+_(ch)?exps\b")


@dataclass(frozen=True)
class ModelShape:
    trained_context: int
    states: tuple[LayerState, ...]
    layer_bytes: tuple[int, ...]
    # The part of each layer's bytes that is experts, of which a token uses only a few.
    expert_bytes: tuple[int, ...]
    # The head that turns the last layer's result into logits. The engine counts it as a layer.
    output_bytes: int
    # With the token embeddings, which stay in RAM.
    total_bytes: int
    vocabulary: int
    heads: int
    # The most numbers that a layer holds at once for a token that it is reading.
    working_values: int


def read_shape(path: Path) -> ModelShape:
    parts = [read_gguf(file) for file in model_files(path)]
    tensors = {name: size for part in parts for name, size in part.tensor_bytes.items()}
    try:
        return shape_of(parts[0].metadata, tensors)
    except (TypeError, ValueError, KeyError) as error:
        raise damaged_header(path) from error


def shape_of(metadata: Mapping[str, Any], tensor_bytes: Mapping[str, int]) -> ModelShape:
    keys = architecture_keys(metadata)
    states = layer_states(metadata["general.architecture"], keys)
    blocks: Counter[int] = Counter()
    experts: Counter[int] = Counter()
    for name, size in tensor_bytes.items():
        if block := re.match(r"blk\.(\d+)\.", name):
            blocks[int(block[1])] += size
            if _EXPERTS.search(name):
                experts[int(block[1])] += size
    heads = max(by_layer(keys.get("attention.head_count", 0), len(states)), default=0)
    return ModelShape(
        trained_context=int(keys.get("context_length", 0)),
        states=tuple(states),
        layer_bytes=tuple(blocks[number] for number in range(len(states))),
        expert_bytes=tuple(experts[number] for number in range(len(states))),
        # A model with no head of its own uses a second copy of its embeddings.
        output_bytes=tensor_bytes.get("output.weight", tensor_bytes.get("token_embd.weight", 0)),
        total_bytes=sum(tensor_bytes.values()),
        vocabulary=len(metadata.get("tokenizer.ggml.tokens", ())),
        heads=heads,
        working_values=_working_values(keys, len(states), heads),
    )


def _working_values(keys: Mapping[str, Any], layers: int, heads: int) -> int:
    """The factors match the compute buffers that llama.cpp reserves, and tests hold them to it."""

    def size(name: str) -> int:
        return max(by_layer(keys.get(name, 0), layers), default=0)

    width = size("embedding_length")
    expert = size("expert_feed_forward_length") or size("feed_forward_length")
    widest = max(
        3 * size("feed_forward_length"),
        size("expert_used_count") * (3 * expert + width),
        6 * size("ssm.inner_size"),
        4 * heads * size("attention.key_length"),
    )
    return 5 * width + widest
