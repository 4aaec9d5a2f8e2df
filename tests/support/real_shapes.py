"""Random-weight models with the state shape of real ones, built once under `.cache/`.

A narrow one has a residual stream of 32 channels: its file is small, its state is as large as the
real model's, and reading costs only what attending over that state costs. A full-size one has the
real width too, in 4-bit weights, so its memory and its speed are a real model's as well.
Like the tiny models, they reply with plain words, one token each, and never stop by themselves.
"""

import hashlib
from dataclasses import dataclass, replace
from pathlib import Path

import gguf
import numpy as np
from filelock import FileLock

from tests.support import quick, vocabulary
from tests.support.models import CACHE, PLAIN, REWRITING
from tests.support.vocabulary import SPACE, TOKENS, WORDS, add_vocabulary

_NARROW = 32
_Q4_VALUES, _Q4_BYTES, _Q4_SPREAD = 32, 18, 4.6


@dataclass(frozen=True)
class Shape:
    architecture: str
    layers: int
    width: int
    feed_forward: int = 0
    heads: int = 0
    kv_heads: int = 0
    head_size: int = 0
    window: int = 0
    # A recurrent layer's heads, their size, its groups, and the length of a channel's state.
    state_heads: int = 0
    state_head_size: int = 128
    groups: int = 16
    state: int = 128
    # With experts, `feed_forward` is the size of each.
    experts: int = 0
    experts_used: int = 0

    @property
    def inner(self):
        return self.state_heads * self.state_head_size

    @property
    def convolved(self):
        return self.inner + 2 * self.groups * self.state


SHAPES = {
    # Qwen3.5-9B: 32 KiB a token, and 50 MiB of recurrent state
    "hybrid-9b": Shape("qwen35", 32, 4096, 12288, 16, 4, 256, state_heads=32),
    # Qwen3.5-27B: 64 KiB a token, and 150 MiB of recurrent state
    "hybrid-27b": Shape("qwen35", 64, 5120, 17408, 24, 4, 256, state_heads=48),
    # Llama 3.1 8B: 128 KiB a token
    "dense-8b": Shape("llama", 32, 4096, 14336, 32, 8, 128),
    # Qwen3-30B-A3B: 96 KiB a token
    "experts-30b": Shape("qwen3moe", 48, 2048, 768, 32, 4, 128, experts=128, experts_used=8),
    # Gemma 3 4B: 20 KiB a token, and 116 KiB for each of the last 1,024
    "sliding-4b": Shape("gemma3", 34, 2560, 10240, 8, 4, 256, window=1024),
    # Gemma 3 12B: 64 KiB a token, and 320 KiB for each of the last 1,024
    "sliding-12b": Shape("gemma3", 48, 3840, 15360, 16, 8, 256, window=1024),
    # Codestral Mamba 7B: 264 MiB of recurrent state
    "recurrent-7b": Shape("mamba2", 64, 4096, state_heads=128, state_head_size=64, groups=8),
}


def real_shape_model(name, *, full_size=False):
    """The model of one of SHAPES. Its template is PLAIN for dense, and REWRITING otherwise."""
    quick.leave_out()
    shape = SHAPES[name]
    if not full_size:
        # The state holds no queries, so fewer of them make reading cheaper and change nothing else.
        narrow = {"width": _NARROW, "feed_forward": shape.feed_forward and _NARROW}
        shape = replace(shape, heads=shape.kv_heads, **narrow)
    recipe = hashlib.sha256(f"{shape} {PLAIN} {REWRITING}".encode())
    for source in (__file__, vocabulary.__file__):
        recipe.update(Path(source).read_bytes())
    path = CACHE / "models" / recipe.hexdigest()[:12] / f"{name}.gguf"
    path.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(path.with_suffix(".lock")):
        if not path.exists():
            write_model(path.with_suffix(".draft"), name, shape, quantised=full_size)
            path.with_suffix(".draft").replace(path)
    return path


def write_model(path, name, shape, quantised):
    writer = gguf.GGUFWriter(path, shape.architecture, use_temp_file=quantised)
    writer.add_name(name)
    add_vocabulary(writer)
    writer.add_chat_template(PLAIN if shape.architecture == "llama" else REWRITING)
    _add_sizes(writer, shape)
    weights = _Weights(writer, shape, quantised)
    weights.add_ends()
    for layer in range(shape.layers):
        weights.add_layer(layer)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def _add_sizes(writer, shape):
    writer.add_block_count(shape.layers)
    writer.add_context_length(131072)
    writer.add_embedding_length(shape.width)
    writer.add_feed_forward_length(shape.feed_forward)
    writer.add_layer_norm_rms_eps(1e-5)
    # llama.cpp b9222 takes the number of Mamba's heads from here.
    writer.add_head_count(shape.heads or shape.state_heads)
    writer.add_head_count_kv(shape.kv_heads)
    if shape.heads:
        writer.add_key_length(shape.head_size)
        writer.add_value_length(shape.head_size)
        writer.add_rope_dimension_count(64 if shape.state_heads else shape.head_size)
    if shape.experts:
        writer.add_expert_count(shape.experts)
        writer.add_expert_used_count(shape.experts_used)
        writer.add_expert_feed_forward_length(shape.feed_forward)
    if shape.window:
        writer.add_sliding_window(shape.window)
    if shape.state_heads:
        writer.add_ssm_conv_kernel(4)
        writer.add_ssm_inner_size(shape.inner)
        writer.add_ssm_state_size(shape.state)
        writer.add_ssm_time_step_rank(shape.state_heads)
        writer.add_ssm_group_count(shape.groups)
    if shape.architecture == "qwen35":
        writer.add_full_attention_interval(4)
        writer.add_rope_dimension_sections([11, 11, 10, 0])


class _Weights:
    """No layer writes to channel 0 of the residual stream. It stays positive, which lets the
    output head rule out every token that is not a whole word."""

    def __init__(self, writer, shape, quantised):
        self._writer, self._shape, self._quantised = writer, shape, quantised
        self._random = np.random.default_rng(0)
        self._prefix = ""

    def add_ends(self):
        width = self._shape.width
        embeddings = self._normal(len(TOKENS), width) * width**0.5
        embeddings[:, 0] = 1
        is_word = np.isin(TOKENS, [SPACE + word for word in WORDS])
        head = 3 * self._normal(len(TOKENS), width) * is_word[:, None]
        head[:, 0] = np.where(is_word, 0, -1000)
        # Gemma multiplies embeddings by the root of the width.
        self._add("token_embd.weight", embeddings / (width**0.5 if self._shape.window else 1))
        self._add("output.weight", head)
        self._norms(width, "output_norm")

    def add_layer(self, layer):
        shape, self._prefix = self._shape, f"blk.{layer}."
        self._norms(shape.width, "attn_norm")
        if shape.architecture == "mamba2":
            self._mamba()
            return
        if shape.state_heads and layer % 4 != 3:
            self._delta_net()
        else:
            self._attention()
        self._norms(shape.width, "post_attention_norm" if shape.state_heads else "ffn_norm")
        if shape.window:
            self._norms(shape.width, "post_ffw_norm")
            # At full strength the context drowns the last token, and a reply repeats one word.
            self._add("post_attention_norm.weight", np.full(shape.width, 0.3))
        if shape.experts:
            self._experts()
            return
        self._reads(ffn_gate=shape.feed_forward, ffn_up=shape.feed_forward)
        self._writes("ffn_down", shape.feed_forward)

    def _experts(self):
        shape = self._shape
        self._add("ffn_gate_inp.weight", self._normal(shape.experts, shape.width))
        for name in ("ffn_gate_exps", "ffn_up_exps"):
            self._matrix(name, shape.feed_forward, shape.width, 0, shape.experts)
        self._matrix("ffn_down_exps", shape.width, shape.feed_forward, 1, shape.experts)

    def _attention(self):
        shape = self._shape
        queries, row = shape.heads * shape.head_size, shape.kv_heads * shape.head_size
        if shape.architecture != "llama":
            self._norms(shape.head_size, "attn_q_norm", "attn_k_norm")
        # A hybrid's queries come with a gate each.
        self._reads(attn_q=queries * (2 if shape.state_heads else 1), attn_k=row, attn_v=row)
        self._writes("attn_output", queries)

    def _delta_net(self):
        shape, heads = self._shape, self._shape.state_heads
        self._reads(attn_qkv=shape.convolved, attn_gate=shape.inner)
        self._reads(ssm_alpha=heads, ssm_beta=heads)
        self._norms(shape.state_head_size, "ssm_norm")
        self._add("ssm_conv1d.weight", self._normal(shape.convolved, 4))
        self._add("ssm_dt.bias", np.zeros(heads))
        self._add("ssm_a", -np.geomspace(1e-4, 1e-2, heads))
        self._writes("ssm_out", shape.inner)

    def _mamba(self):
        shape, heads = self._shape, self._shape.state_heads
        self._reads(ssm_in=shape.inner + shape.convolved + heads)
        self._add("ssm_norm.weight", np.ones((shape.groups, shape.inner // shape.groups)))
        self._add("ssm_conv1d.weight", self._normal(shape.convolved, 4))
        self._add("ssm_conv1d.bias", np.zeros(shape.convolved))
        self._add("ssm_dt.bias", np.full(heads, -2.0))
        self._add("ssm_a", -np.geomspace(1e-3, 10, heads)[:, None])
        self._add("ssm_d", np.ones((heads, 1)))
        self._writes("ssm_out", shape.inner)

    def _norms(self, size, *names):
        for name in names:
            self._add(f"{name}.weight", np.ones(size))

    def _reads(self, **rows):
        for name, count in rows.items():
            self._matrix(name, count, self._shape.width, blank_rows=0)

    def _writes(self, name, columns):
        self._matrix(name, self._shape.width, columns, blank_rows=1)

    def _matrix(self, name, rows, columns, blank_rows, experts=0):
        if self._quantised:
            values, kind = self._blocks(rows, columns), gguf.GGMLQuantizationType.Q4_0
        else:
            values, kind = self._normal(rows, columns), None
        values[:blank_rows] = 0
        if experts:
            values = np.stack([values] * experts)
        self._writer.add_tensor(f"{self._prefix}{name}.weight", values, raw_dtype=kind)

    def _blocks(self, rows, columns):
        """Q4_0 blocks drawn as bytes: quantising billions of drawn numbers would take minutes."""
        size = (rows, columns // _Q4_VALUES, _Q4_BYTES)
        blocks = self._random.integers(256, size=size, dtype=np.uint8)
        # A block starts with its scale, which keeps the drawn sign so that the mean is zero.
        scales = blocks.view(np.uint16)[:, :, 0]
        scales &= 0x8000
        scales |= np.float16(1 / (_Q4_SPREAD * columns**0.5)).view(np.uint16)
        return blocks.reshape(rows, -1)

    def _normal(self, rows, columns):
        return self._random.standard_normal((rows, columns), np.float32) / columns**0.5

    def _add(self, name, values):
        self._writer.add_tensor(self._prefix + name, values.astype(np.float32))
