import json
import os
import struct
from contextlib import suppress

import gguf
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from kvchat.backend.engine import identity
from kvchat.backend.errors import ModelError
from kvchat.backend.events import ignore
from kvchat.backend.models.gguf_reader import TENSOR_BLOCKS
from kvchat.backend.models.header import family_of, model_files, read_header
from kvchat.backend.models.layers import LayerState, layer_states
from tests.support.models import FAMILIES, PLAIN, tiny_model
from tests.support.vocabulary import CONTROL_TOKENS


def write_model(path, architecture="llama", tokens=None, tensors=1, split=0, **shape):
    writer = gguf.GGUFWriter(path, architecture, split_max_tensors=split)
    for key, value in shape.items():
        add = writer.add_array if isinstance(value, list) else writer.add_uint32
        add(f"{architecture}.{key.replace('__', '.')}", value)
    if tokens:
        writer.add_token_list(list(tokens))
        writer.add_token_types(list(tokens.values()))
    for number in range(tensors):
        writer.add_tensor(f"t{number}", np.ones((2, 32), np.float32))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


@pytest.mark.parametrize("family", FAMILIES)
def test_each_family_is_told_apart(family):
    header = read_header(tiny_model(family, template=PLAIN))
    assert (header.family, header.name) == (family, family)
    assert (header.chat_template, header.control_tokens) == (PLAIN, CONTROL_TOKENS)


@pytest.mark.parametrize(
    ("family", "per_token", "row"),
    [("dense", 3 * 2 * 128, 128), ("hybrid", 2 * 128, 128), ("recurrent", 0, 0)],
)
def test_only_attention_layers_count_towards_the_state(family, per_token, row):
    header = read_header(tiny_model(family))
    assert (header.kv_values_per_token, header.kv_row_values) == (per_token, row)


def test_head_counts_by_layer_and_an_implied_head_size(tmp_path):
    shape = {"attention__head_count": 8, "attention__head_count_kv": [0, 2, 0, 4]}
    path = write_model(tmp_path / "m.gguf", "lfm2", block_count=4, embedding_length=512, **shape)
    header = read_header(path)
    assert (header.kv_values_per_token, header.kv_row_values) == (2 * 6 * 64, 4 * 64)


ATTENDS = {"block_count": 3, "embedding_length": 64, "attention.head_count": 2}
MAMBA = {"ssm.conv_kernel": 4, "ssm.inner_size": 10, "ssm.state_size": 5}
FULL, RECURS = LayerState(64, 64), LayerState(recurrent=3 * 10 + 5 * 10)


@pytest.mark.parametrize(
    ("architecture", "keys", "states"),
    [
        ("gpt-oss", {"attention.sliding_window": 128}, [LayerState(64, 64, 128), FULL]),
        (
            "gemma4",
            {
                "attention.sliding_window": 512,
                "attention.sliding_window_pattern": [True, False, True],
                "attention.key_length_swa": 8,
                "attention.value_length_swa": 8,
                "attention.shared_kv_layers": 1,
            },
            [LayerState(16, 16, 512), FULL, LayerState()],
        ),
        ("deepseek2", {"attention.key_length_mla": 8}, [LayerState(64, 0)]),
        ("falcon-h1", MAMBA, [LayerState(64, 64, recurrent=80)]),
        (
            "nemotron_h",
            MAMBA | {"attention.head_count_kv": [0, 0, 2], "feed_forward_length": [0, 9, 0]},
            [RECURS, LayerState(), FULL],
        ),
        ("rwkv7", {"wkv.head_size": 8}, [LayerState(recurrent=64 * (2 + 8))]),
    ],
)
def test_what_each_layer_keeps(architecture, keys, states):
    assert layer_states(architecture, ATTENDS | keys)[: len(states)] == states


@pytest.mark.parametrize(
    ("architecture", "shape", "family"),
    [
        ("qwen3", {}, "dense"),
        ("phi3", {"attention.sliding_window": 0}, "dense"),
        ("olmo2", {"attention.sliding_window": 4096}, "sliding"),
        ("llama4", {}, "sliding"),
        ("granite", {"ssm.state_size": 128}, "hybrid"),
        ("lfm2", {"shortconv.l_cache": 3, "attention.sliding_window": 512}, "hybrid"),
        ("rwkv7", {"wkv.head_size": 64}, "recurrent"),
        ("not-yet-invented", {}, "unknown"),
    ],
)
def test_nothing_doubtful_is_called_dense(architecture, shape, family):
    assert family_of(architecture, shape) == family


def test_turn_markers_count_as_control_tokens_however_they_are_typed(tmp_path):
    tokens = {"</s>": 3, "<|im_end|>": 1, "<｜User｜>": 4, "<end_of_turn>": 4, "<td>": 4, "<|": 1}
    header = read_header(write_model(tmp_path / "m.gguf", tokens=tokens))
    assert header.control_tokens == ("</s>", "<|im_end|>", "<｜User｜>", "<end_of_turn>")


def test_block_sizes_agree_with_the_gguf_package():
    assert TENSOR_BLOCKS.items() <= gguf.GGML_QUANT_SIZES.items()


def test_a_split_model_needs_each_part_whole(tmp_path):
    write_model(tmp_path / "m.gguf", tensors=3, split=1, block_count=7)
    parts = sorted(tmp_path.glob("m-*.gguf"))
    assert model_files(parts[1]) == parts
    assert read_header(parts[0]).layers == 7
    parts[2].write_bytes(parts[2].read_bytes()[:-1])
    with pytest.raises(ModelError, match=r"00003-of-00003\.gguf is cut off"):
        read_header(parts[0])
    parts[2].unlink()
    with pytest.raises(ModelError, match=r"00003-of-00003\.gguf is missing"):
        read_header(parts[0])


@pytest.mark.parametrize(
    ("content", "words"),
    [
        (None, "does not exist"),
        (b"", "not a GGUF"),
        (b"version https://git-lfs", "not a GGUF"),
        (b"GGUF", "cut off"),
        (b"GGUF" + bytes(4096), "damaged"),
        (b"GGUF" + struct.pack("<IQQ", 3, 2**62, 2**62) + bytes(4096), "damaged"),
        (b"GGUF" + struct.pack("<IQQ", 3, 0, 0), "not a language model"),
    ],
    ids=range(7),
)
def test_a_bad_file_is_explained(tmp_path, content, words):
    path = tmp_path / "m.gguf"
    if content is not None:
        path.write_bytes(content)
    with pytest.raises(ModelError, match=words):
        read_header(path)


def test_folders_pipes_and_projectors_are_refused(tmp_path):
    with pytest.raises(ModelError, match="is a folder"):
        read_header(tmp_path)
    with pytest.raises(ModelError, match="image projector"):
        read_header(write_model(tmp_path / "m.gguf", "clip"))
    if hasattr(os, "mkfifo"):
        os.mkfifo(tmp_path / "pipe")
        with pytest.raises(ModelError, match="not a GGUF"):
            read_header(tmp_path / "pipe")


@pytest.fixture(scope="module")
def scratch(tmp_path_factory):
    return tmp_path_factory.mktemp("header") / "m.gguf"


@given(share=st.floats(0, 1, exclude_max=True))
def test_a_file_cut_anywhere_is_refused(scratch, share):
    whole = tiny_model("hybrid").read_bytes()
    scratch.write_bytes(whole[: int(share**4 * (len(whole) - 32))])
    with pytest.raises(ModelError):
        read_header(scratch)


@given(damage=st.dictionaries(st.integers(0, 700), st.integers(0, 255), min_size=1, max_size=4))
def test_damage_gives_a_header_or_a_model_error(scratch, damage):
    content = bytearray(tiny_model("dense").read_bytes())
    for offset, byte in damage.items():
        content[offset] = byte
    scratch.write_bytes(content)
    with suppress(ModelError):
        assert read_header(scratch).family in ("dense", "unknown")


def test_a_note_of_another_version_costs_no_second_hashing(home, monkeypatch):
    model = identity.identify(home, tiny_model("sliding"), ignore)
    (note,) = (home.cache / "models").glob("*.json")
    noted = json.loads(note.read_text())
    del noted["header"]["window"]
    note.write_text(json.dumps(noted))
    monkeypatch.delattr(identity, "hash_files")
    assert identity.identify(home, model.path, ignore) == model and model.header.window == 64
