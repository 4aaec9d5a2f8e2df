"""Settings of the engine and the cache, each documented where it is defined."""

from dataclasses import dataclass, field
from typing import Any, TypeVar

T = TypeVar("T")


def setting(default: T, doc: str, **limits: Any) -> T:
    """A dataclass field with its manual entry and limits: `least`, `most`, `choices`, `size`."""
    return field(default=default, metadata={"doc": doc, **limits})


@dataclass(frozen=True)
class EngineSettings:
    threads: int | None = setting(
        None, "Threads. Default: the performance cores, with hyperthreads only to read.", least=1
    )
    batch_size: int | None = setting(
        None, "Tokens read in one batch. Default: 512 on a CPU, 2,048 on a GPU.", least=32
    )
    gpu_layers: int | None = setting(
        None, "Layers on the GPU; 0 keeps to the CPU. Default: as many as fit.", least=0
    )
    kv_type: str = setting(
        "f16",
        "Number format of the engine's state. Smaller ones save memory and disk.",
        choices=("f16", "bf16", "f32", "q8_0", "q5_1", "q5_0", "q4_1", "q4_0"),
    )
    flash_attention: bool = setting(True, "Turning it off makes checkpoints deduplicate poorly.")
    slots: int = setting(1, "Chats that stay resident and can generate at once.", least=1, most=64)
    speculation: str = setting(
        "off",
        "Speculative decoding; `draft` needs `draft_model`, and `mtp` a model with a head for it.",
        choices=("off", "ngram", "draft", "mtp"),
    )
    draft_model: str | None = setting(None, "A small model with the same vocabulary.")
    draft_tokens: int | None = setting(
        None, "Most tokens drafted at once. Default: 16, or 3 with `mtp`.", least=1, most=256
    )
    extra_args: tuple[str, ...] = setting((), "More llama-server arguments, as a list.")
    idle_seconds: float = setting(300.0, "How long the engine outlives its last client.", least=0)
    image_max_tokens: int | None = setting(
        None, "Most tokens for one image, where the model takes any size.", least=64
    )

    @property
    def max_drafted(self) -> int:
        if self.speculation == "off":
            return 0
        # A head is trained to see only a few tokens ahead, and each costs a recurrent state.
        return self.draft_tokens or (3 if self.speculation == "mtp" else 16)


@dataclass(frozen=True)
class CacheSettings:
    budget: int | None = setting(
        None,
        'Most disk for checkpoints, such as "5GB". Default: the lesser of 20 GB and a quarter '
        "of the free space.",
        size=True,
        least=0,
    )
    min_step: int = setting(
        0, "Least tokens between a chat's checkpoints. Its latest is always kept.", least=0
    )
    background: bool = setting(True, "Warm chats, read pastes and prepare summaries in advance.")
    remote_files: int = setting(
        16, "Files kept on a llama-server whose slot folder is out of reach.", least=1
    )
