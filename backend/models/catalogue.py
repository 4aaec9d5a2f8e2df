"""The models that kvchat knows by a short name."""

import functools
import re
import tomllib
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from kvchat import assets
from kvchat.backend.models.naming import HubName

# Beside its weights a model needs room for its state and for the engine's working buffers.
_WEIGHT_FACTOR = 1.15
_WORKING_BYTES = 1_200_000_000
_QUANTISATION = re.compile(r"[-._](ud-)?([it]?q\d\w*|b?f16|f32|(mx|nv)fp4(_moe)?)$")
# The llama-server arguments by which a user sets what a default would.
_ARGUMENTS = {
    "temperature": ("--temp", "--temperature"),
    "max_tokens": ("-n", "--predict", "--n-predict"),
    "thinking": ("-rea", "--reasoning", "--reasoning-budget", "--chat-template-kwargs"),
}


@dataclass(frozen=True)
class ModelDefaults:
    """How a model is run where neither the chat nor the config says otherwise."""

    thinking: bool | None = None
    max_tokens: int | None = None
    samplers: dict[str, float] = field(default_factory=dict)
    thinking_samplers: dict[str, float] = field(default_factory=dict)
    # False for a server, and for an engine whose own arguments say whether the model thinks.
    decides_thinking: bool = False


@dataclass(frozen=True)
class CatalogueEntry:
    name: str
    repository: str
    file: str
    bytes: int
    note: str
    # For a model that kvchat converts: the size of what it is made from.
    source_bytes: int | None = None
    # For a mixture of experts: about how much of the file the experts take. They may stay in RAM.
    expert_bytes: int = 0
    # The name of the same model with an MTP head inside, where this repository has no head.
    with_mtp_head: str | None = None
    # The fields of its ModelDefaults.
    defaults: dict[str, Any] = field(default_factory=dict, hash=False)

    @property
    def download_bytes(self) -> int:
        return self.source_bytes or self.bytes

    @property
    def hub_name(self) -> HubName:
        return HubName(self.repository, file=self.file)

    def fits(self, memory_bytes: int, ram_for_experts: int = 0) -> bool:
        """Whether it runs well in this memory, with as many experts as need be in RAM."""
        in_ram = min(self.expert_bytes * _WEIGHT_FACTOR, ram_for_experts)
        return self.bytes * _WEIGHT_FACTOR + _WORKING_BYTES - in_ram <= memory_bytes


def load_catalogue() -> list[CatalogueEntry]:
    """Every entry, smallest first."""
    return sorted(_by_preference(), key=lambda entry: entry.bytes)


def find_entry(name: str) -> CatalogueEntry | None:
    return next((entry for entry in load_catalogue() if entry.name == name.lower()), None)


def default_entry() -> CatalogueEntry:
    return _entry_for("default")


def starter_entry() -> CatalogueEntry:
    return _entry_for("starter")


def entry_like(model_name: str) -> CatalogueEntry | None:
    """The entry of which this model is a quantisation, by any publisher."""
    name = _base_name(model_name)
    return next((e for e in load_catalogue() if _base_name(Path(e.file).stem) == name), None)


def recommend(memory_bytes: int, ram_for_experts: int = 0) -> CatalogueEntry:
    """The most preferred model that fits, or the starter if none does."""
    fitting = [entry for entry in _by_preference() if entry.fits(memory_bytes, ram_for_experts)]
    return fitting[-1] if fitting else starter_entry()


def defaults_for(model_name: str, engine_arguments: Sequence[str]) -> ModelDefaults:
    """Those of any quantisation of a catalogue model, less what the engine's arguments set."""
    given = {argument.partition("=")[0].replace("_", "-") for argument in engine_arguments}

    def unless_given(values: dict[str, Any]) -> dict[str, Any]:
        return {
            name: unless_given(value) if isinstance(value, dict) else value
            for name, value in values.items()
            if given.isdisjoint(_ARGUMENTS.get(name, [f"--{name.replace('_', '-')}"]))
        }

    own = entry.defaults if (entry := entry_like(model_name)) else {}
    values = unless_given(_document()["defaults"] | own)
    return ModelDefaults(**values, decides_thinking=given.isdisjoint(_ARGUMENTS["thinking"]))


def _base_name(name: str) -> str:
    """Some publishers put the maker first: Qwen_Qwen3.5-2B-Q8_0."""
    return _QUANTISATION.sub("", name.lower()).rpartition("_")[2].replace(" ", "-")


def _by_preference() -> list[CatalogueEntry]:
    return [CatalogueEntry(**entry) for entry in _document()["models"]]


def _entry_for(role: str) -> CatalogueEntry:
    return next(entry for entry in load_catalogue() if entry.name == _document()[role])


@functools.cache
def _document() -> dict[str, Any]:
    return tomllib.loads(Path(assets.__file__).with_name("models.toml").read_text("utf-8"))
