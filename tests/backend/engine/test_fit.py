"""Fitting a model to a machine."""

import re
from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from kvchat.backend.engine.fit import Fit, Load, fit, longest_context_at_no_cost
from kvchat.backend.engine.fit_advice import fit_advice
from kvchat.backend.engine.growth import context_sizes
from kvchat.backend.gpu.devices import Device, devices_in_use
from kvchat.backend.models.shape import read_shape, shape_of
from kvchat.backend.settings import EngineSettings
from tests.support.chats import Session, tiny
from tests.support.old_engine import use_vulkan
from tests.support.real_shapes import SHAPES, real_shape_model, write_model

MIB, GIB = 2**20, 2**30


def published(name, file_bytes, vocabulary):
    """One of SHAPES with the size and the vocabulary of the real model's Q4_K_M file."""
    shape = SHAPES[name]
    keys = {
        "block_count": shape.layers,
        "context_length": 131072,
        "embedding_length": shape.width,
        "feed_forward_length": shape.feed_forward,
        "attention.head_count": shape.heads,
        "attention.head_count_kv": shape.kv_heads,
        "attention.key_length": shape.head_size,
        "attention.value_length": shape.head_size,
        "attention.sliding_window": shape.window,
    }
    if shape.experts:
        keys |= {"expert_used_count": shape.experts_used}
    if shape.state_heads:
        keys |= {"ssm.inner_size": shape.inner, "ssm.state_size": shape.state}
        keys |= {"ssm.group_count": shape.groups, "full_attention_interval": 4}
    metadata = {f"{shape.architecture}.{key}": value for key, value in keys.items()}
    metadata["general.architecture"] = shape.architecture
    metadata["tokenizer.ggml.tokens"] = range(vocabulary)
    # The embeddings take 4.5 bits a number, and the head 6.5.
    ends = {"token_embd.weight": 9, "output.weight": 13}
    tensors = {name: vocabulary * shape.width * share // 16 for name, share in ends.items()}
    each = (file_bytes - sum(tensors.values())) // shape.layers
    # Attention and the router are about a thirtieth of a layer that has experts.
    experts = each * 29 // 30 if shape.experts else 0
    for layer in range(shape.layers):
        tensors |= {f"blk.{layer}.all": each - experts, f"blk.{layer}.ffn_up_exps.weight": experts}
    return Load(shape_of(metadata, tensors), EngineSettings())


HYBRID_9B = published("hybrid-9b", 5_680_000_000, 248_320)
HYBRID_27B = published("hybrid-27b", 18_970_000_000, 248_320)
DENSE_8B = published("dense-8b", 4_920_000_000, 128_256)
SLIDING_12B = published("sliding-12b", 7_300_000_000, 262_144)
EXPERTS_30B = published("experts-30b", 18_560_000_000, 151_936)
MODELS = (HYBRID_9B, HYBRID_27B, DENSE_8B, SLIDING_12B, EXPERTS_30B)


def card(free, total=None, name="NVIDIA GeForce RTX 4060"):
    return Device("Vulkan0", name, "vulkan", int((total or free) * GIB), int(free * GIB), False)


def mac(ram):
    """Metal lends about this share on a recent macOS."""
    return [card(ram * 0.74, name="Apple M2")]


INTEGRATED = card(8, name="Intel(R) UHD Graphics 770 (ADL-S GT1)")


@pytest.mark.parametrize(
    ("load", "listed", "ram", "expected"),
    [
        (HYBRID_9B, [], 32, Fit(32_768, 0)),
        (DENSE_8B, [], 8, Fit(9216, 0)),
        (HYBRID_27B, [], 8, Fit(4096, 0)),
        (HYBRID_9B, [card(7.6, 8)], 32, Fit(32_768, 33)),
        (HYBRID_9B, [card(6.8, 8)], 32, Fit(15_360, 33)),
        (HYBRID_9B, [INTEGRATED, card(6.8, 8)], 32, Fit(15_360, 33)),
        (HYBRID_9B, [card(6.3, 8)], 32, Fit(10_240, 30)),
        (DENSE_8B, [card(7.6, 8)], 32, Fit(16_384, 33)),
        (HYBRID_27B, [card(7.6, 8)], 64, Fit(17_408, 19)),
        (DENSE_8B, [card(11.4, 12)], 32, Fit(32_768, 33)),
        (SLIDING_12B, [card(11.4, 12)], 32, Fit(32_768, 49)),
        (HYBRID_27B, [card(23.2, 24)], 32, Fit(32_768, 65)),
        (HYBRID_27B, [card(11.4, 12), card(11.8, 12)], 32, Fit(32_768, 65)),
        (EXPERTS_30B, [card(3.6, 4)], 32, Fit(15_360, 49, 48)),
        (EXPERTS_30B, [card(7.6, 8)], 32, Fit(32_768, 49, 41)),
        (EXPERTS_30B, [card(11.4, 12)], 32, Fit(32_768, 49, 30)),
        (EXPERTS_30B, [card(15.4, 16)], 32, Fit(32_768, 49, 18)),
        (EXPERTS_30B, [card(23.2, 24)], 32, Fit(32_768, 49, 0)),
        (EXPERTS_30B, [card(7.6, 8)], 16, Fit(10_240, 49, 35)),
        (EXPERTS_30B, mac(32), 32, Fit(32_768, 49, 0)),
        (HYBRID_9B, mac(8), 8, Fit(5120, 28)),
        (HYBRID_9B, mac(16), 16, Fit(32_768, 33)),
        (SLIDING_12B, mac(16), 16, Fit(32_768, 49)),
        (published("dense-8b", 9 * 10**9, 128_256), mac(16), 16, Fit(19_456, 33)),
    ],
)
def test_real_machines(load, listed, ram, expected):
    assert fit(load, devices_in_use(listed), ram * GIB) == expected


sizes = st.integers(0, 400).map(lambda tenths: tenths / 10)
loads = st.builds(
    lambda load, projector, **settings: replace(
        load, settings=EngineSettings(**settings), projector_bytes=projector
    ),
    st.sampled_from(MODELS),
    st.sampled_from([0, GIB]),
    slots=st.integers(1, 4),
    kv_type=st.sampled_from(["f16", "q4_0"]),
    flash_attention=st.booleans(),
    gpu_layers=st.none() | st.integers(1, 99),
)


@given(loads, st.lists(sizes, max_size=2), sizes, sizes)
def test_more_memory_never_gives_a_shorter_context(load, frees, ram, more):
    def context(frees, ram):
        return fit(load, [card(free) for free in frees], ram * GIB).context

    before = context(frees, ram)
    assert context(frees, ram + more) >= before
    if frees:
        assert context([frees[0] + more, *frees[1:]], ram) >= before
        assert context([*frees, more], ram) >= before


@pytest.mark.parametrize("load", MODELS)
def test_there_is_no_cliff_where_the_layers_stop_fitting(load):
    for machine in (lambda size: ([card(size)], 16), lambda size: (mac(size), size)):
        machines = (machine(quarters / 4) for quarters in range(4, 130, 2))
        contexts = [fit(load, devices, ram * GIB).context for devices, ram in machines]
        assert contexts == sorted(contexts) and contexts[0] < contexts[-1] == 32_768


def test_a_given_context_and_the_models_own_limit_are_kept():
    assert fit(DENSE_8B, [card(7.6)], 32 * GIB, context=65_536) == Fit(65_536, 16)
    short = replace(DENSE_8B, shape=replace(DENSE_8B.shape, trained_context=2000))
    assert fit(short, [card(2)], GIB).context == 2000


def test_experts_count_with_their_layers_where_the_engine_will_not_move_them():
    def context(**settings):
        load = replace(EXPERTS_30B, settings=EngineSettings(**settings))
        return fit(load, [card(11.4)], 32 * GIB).context

    assert context(gpu_layers=99) < context(gpu_layers=99, extra_args=("--cpu-moe",)) == 32_768


def test_the_context_grows_unasked_only_while_no_more_experts_leave_the_gpu():
    machine = (EXPERTS_30B, [card(11.4)], 64 * GIB)
    most = longest_context_at_no_cost(*machine, 32_768)
    in_ram = [fit(*machine, context).experts_in_ram for context in (32_768, most, most + 1024)]
    assert in_ram[0] == in_ram[1] < in_ram[2]


def test_a_longer_context_counts_the_experts_that_it_moves_as_its_cost():
    load = replace(EXPERTS_30B, shape=replace(EXPERTS_30B.shape, trained_context=65_536))
    sizes = context_sizes(load, [card(11.4)], 64 * GIB, may_grow=True, at_least=0, tokens=0)
    # 32,768 more tokens take 3.3 GB, and the experts of one layer 0.37 GB.
    assert sizes.costly == [(65_536, 9)]


def test_a_projector_and_a_draft_model_take_room():
    alone = fit(DENSE_8B, [card(9)], 32 * GIB).context
    seeing = fit(replace(DENSE_8B, projector_bytes=GIB), [card(9)], 32 * GIB).context
    assert alone - seeing == GIB // (128 * 1024)
    drafting = replace(HYBRID_27B, draft=HYBRID_9B.shape)
    assert fit(drafting, [card(23.2)], 64 * GIB).gpu_layers < HYBRID_27B.layers


@pytest.mark.parametrize(
    ("load", "device", "words"),
    [
        (HYBRID_9B, card(6.8, 7), r"^All should fit with --ctx-size 15360.$"),
        (DENSE_8B, card(8.1), r"--ctx-size \d+, or with engine.kv_type"),
        (HYBRID_9B, card(4, 12), r"fit if other programs gave up the 8.6 GB"),
        (HYBRID_27B, card(7.6, 8), r"need about 22.\d GB, and 8.2 GB is free"),
    ],
)
def test_advice_names_what_would_help(load, device, words):
    assert re.search(words, fit_advice(load, [device], 32_768))


def allocated(log, kinds, device=r"\S+"):
    """The sum of the buffers that the engine lists for its last loading of the model."""
    log = log.rpartition("load_tensors: loading model tensors")[2]
    return MIB * sum(map(float, re.findall(rf"{device} +(?:{kinds}) buffer size = +(\S+)", log)))


def started(home, path, context, **settings):
    """The estimate for a model, and the log of an engine that has loaded it."""
    with Session(home, replace(tiny(ctx_size=context), model=str(path))) as session:
        session.chat.start_engine()
    return Load(read_shape(path), EngineSettings(**settings)), home.engine_log.read_text("utf-8")


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("hybrid-9b", {"slots": 2}),
        ("dense-8b", {"kv_type": "q4_0"}),
        ("sliding-4b", {}),
    ],
)
def test_the_estimate_is_what_the_engine_allocates(home, monkeypatch, name, settings):
    for setting, value in settings.items():
        monkeypatch.setenv(f"KVCHAT_ENGINE_{setting.upper()}", str(value))
    load, log = started(home, real_shape_model(name), 3000, **settings)
    assert load.state_bytes(3000) == pytest.approx(allocated(log, "KV|RS"), rel=0.001)
    assert load.compute_bytes(3000) == pytest.approx(allocated(log, "compute"), abs=8 * MIB)


def test_the_estimate_holds_for_a_recurrent_model(home, tmp_path):
    path = tmp_path / "four-layers.gguf"
    write_model(path, "four-layers", replace(SHAPES["recurrent-7b"], layers=4, width=32), False)
    load, log = started(home, path, 3000)
    assert load.state_bytes(3000) == pytest.approx(allocated(log, "RS"), rel=0.001)
    assert load.compute_bytes(3000) == pytest.approx(allocated(log, "compute"), rel=0.05)


def test_the_estimate_holds_for_a_layer_of_real_width_on_vulkan(home, monkeypatch, tmp_path):
    device, path = use_vulkan(home, monkeypatch), tmp_path / "one-layer.gguf"
    monkeypatch.setenv("KVCHAT_ENGINE_EXTRA_ARGS", "--no-warmup")
    shape = replace(SHAPES["dense-8b"], layers=1, width=2048, feed_forward=8192, head_size=64)
    write_model(path, "one-layer", shape, quantised=True)
    load, log = started(home, path, 8192)
    held = allocated(log, "model|KV", device.id)
    assert sum(load.layer_bytes(8192)) == pytest.approx(held, rel=0.001)
    assert 0 <= load.compute_bytes(8192) - allocated(log, "compute", device.id) < 40 * MIB


def test_the_estimate_holds_for_experts_in_ram_beside_vulkan(home, monkeypatch, tmp_path):
    device, path = use_vulkan(home, monkeypatch), tmp_path / "experts.gguf"
    monkeypatch.setenv("KVCHAT_ENGINE_EXTRA_ARGS", "--no-warmup --no-mmap --n-cpu-moe 1")
    shape = replace(SHAPES["experts-30b"], layers=2, width=256, heads=4, head_size=32, experts=16)
    # A software device takes far longer to compile the shaders for quantised weights.
    write_model(path, "experts", shape, quantised=False)
    load, log = started(home, path, 8192)
    held = allocated(log, "model|KV", device.id)
    assert sum(load.layer_bytes(8192, experts_in_ram=1)) == pytest.approx(held, rel=0.001)
    assert sum(load.layer_bytes(8192)) > 1.2 * held
    assert abs(load.compute_bytes(8192) - allocated(log, "compute", device.id)) < 40 * MIB
