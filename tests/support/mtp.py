"""The tiny hybrid model with a random MTP head: inside its file, or in a file of its own."""

import gguf
import numpy as np

from tests.support import models


def hybrid_with_head():
    return models._cached("hybrid-mtp", _with_head, 0, models.REWRITING)


def head_of_hybrid():
    return models._cached("mtp-hybrid", _head_alone, 0, models.REWRITING)


def _with_head(path, seed):
    model = models._hybrid(path, seed)
    layer = len(model.layers)
    del model.writer.kv_data[0][gguf.Keys.LLM.BLOCK_COUNT.format(arch="qwen35")]
    model.writer.add_block_count(layer + 1)
    model.writer.add_uint32("qwen35.nextn_predict_layers", 1)
    model.norms(layer, "attn_norm", "post_attention_norm", "nextn.enorm", "nextn.hnorm")
    model.norms(layer, "attn_q_norm", "attn_k_norm", size=model.head_size)
    model.attention(layer, gated=True)
    model.feed_forward(layer)
    # It passes on the model's own last state, so that its drafts are words and sometimes right.
    passing = np.hstack([np.zeros((model.width, model.width)), np.eye(model.width)])
    model.add(f"blk.{layer}.nextn.eh_proj.weight", passing)
    return model


def _head_alone(path, seed):
    model = _with_head(path, seed)
    tensors, head = model.writer.tensors[0], f"blk.{len(model.layers)}."
    for name in [name for name in tensors if name.startswith("blk.") and not name.startswith(head)]:
        del tensors[name]
    return model
