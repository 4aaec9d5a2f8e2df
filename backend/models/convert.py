"""Makes the starter's GGUF from its safetensors. This is for SmolLM2, not for any model."""

import json
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import gguf
import numpy as np
from numpy.typing import NDArray

from kvchat.backend.errors import ModelError
from kvchat.backend.events import Report, Status
from kvchat.backend.models.library import draft_of

Weights = NDArray[np.float32]

_Q8_0 = gguf.GGMLQuantizationType.Q8_0
_ROTATED = ("q_proj.weight", "k_proj.weight")


def convert_starter(sources: Path, target: Path, report: Report) -> None:
    """Write `target` whole or not at all. The same sources always give the same bytes."""
    draft = draft_of(target, "converting")
    draft.touch(mode=0o600)
    writer = gguf.GGUFWriter(draft, "llama")
    try:
        _write(writer, sources, target.stem, report)
        with draft.open("r+b") as written:
            os.fsync(written.fileno())
        draft.replace(target)
    except (ValueError, LookupError, TypeError) as error:
        raise ModelError(
            f"The starter's files in {sources} cannot be converted ({error!r}).",
            "Delete that folder and try again.",
        ) from error
    finally:
        writer.close()
        draft.unlink(missing_ok=True)


def _write(writer: gguf.GGUFWriter, sources: Path, name: str, report: Report) -> None:
    text = f"converting {name}"
    report(Status(text))
    config = _read_json(sources / "config.json")
    writer.add_name(name.removesuffix("-Q8_0"))
    _add_shape(writer, config)
    _add_tokenizer(writer, sources, config)
    weights = sources / "model.safetensors"
    done, total = 0, weights.stat().st_size
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config["num_hidden_layers"])
    for source_name, values in _read_tensors(weights):
        tensor = names[source_name.removesuffix(".weight")] + ".weight"
        if source_name.endswith(_ROTATED):
            values = _interleave_halves(values, _head_size(config))
        if values.ndim == 2:
            writer.add_tensor(tensor, gguf.quantize(values, _Q8_0), raw_dtype=_Q8_0)
        else:
            writer.add_tensor(tensor, values)
        done += 2 * values.size
        report(Status(text, done, total))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def _add_shape(writer: gguf.GGUFWriter, config: dict[str, Any]) -> None:
    writer.add_file_type(gguf.LlamaFileType.MOSTLY_Q8_0)
    writer.add_quantization_version(gguf.GGML_QUANT_VERSION)
    writer.add_block_count(config["num_hidden_layers"])
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_head_count(config["num_attention_heads"])
    writer.add_head_count_kv(config["num_key_value_heads"])
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])
    writer.add_rope_freq_base(config["rope_theta"])
    writer.add_rope_dimension_count(_head_size(config))


def _add_tokenizer(writer: gguf.GGUFWriter, sources: Path, config: dict[str, Any]) -> None:
    tokenizer = _read_json(sources / "tokenizer.json")
    spellings = {number: token for token, number in tokenizer["model"]["vocab"].items()}
    spellings |= {added["id"]: added["content"] for added in tokenizer["added_tokens"]}
    control = {added["id"] for added in tokenizer["added_tokens"] if added["special"]}
    numbers, kinds = range(config["vocab_size"]), gguf.TokenType
    merges = tokenizer["model"]["merges"]
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("smollm")
    writer.add_token_list([spellings[number] for number in numbers])
    writer.add_token_types([kinds.CONTROL if n in control else kinds.NORMAL for n in numbers])
    writer.add_token_merges([pair if isinstance(pair, str) else " ".join(pair) for pair in merges])
    writer.add_bos_token_id(config["bos_token_id"])
    writer.add_eos_token_id(config["eos_token_id"])
    writer.add_add_bos_token(False)
    writer.add_chat_template(_read_json(sources / "tokenizer_config.json")["chat_template"])


def _read_tensors(path: Path) -> Iterator[tuple[str, Weights]]:
    with path.open("rb") as file:
        index_bytes = int.from_bytes(file.read(8), "little")
        if index_bytes > path.stat().st_size:
            raise ValueError(f"{path.name} is not a safetensors file")
        index = json.loads(file.read(index_bytes))
        index.pop("__metadata__", None)
        for name, tensor in sorted(index.items()):
            if tensor["dtype"] != "BF16":
                raise ValueError(f"{name} is {tensor['dtype']}, not BF16")
            start, end = tensor["data_offsets"]
            file.seek(8 + index_bytes + start)
            # A bfloat16 is the upper half of a float32.
            halves = np.frombuffer(file.read(end - start), "<u2").reshape(tensor["shape"])
            yield name, np.left_shift(halves, 16, dtype=np.uint32).view(np.float32)


def _interleave_halves(rows: Weights, head_size: int) -> Weights:
    """Transformers rotates row i of a head with row i + half. llama.cpp rotates neighbours."""
    order = np.arange(len(rows)).reshape(-1, 2, head_size // 2).transpose(0, 2, 1)
    return rows[order.ravel()]


def _head_size(config: dict[str, Any]) -> int:
    return int(config["hidden_size"] // config["num_attention_heads"])


def _read_json(path: Path) -> Any:
    return json.loads(path.read_bytes())
