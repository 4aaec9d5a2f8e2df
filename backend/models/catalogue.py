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
_QUANTISATION = re.compile(r"[-._](ud-)?(i?q\d\w*|b?f16|f32)$")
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
    # The fields of its ModelDefaults.
    defaults: dict[str, Any] = field(default_factory=dict, hash=False)

    @property
    def download_bytes(self) -> int:
        return self.source_bytes or self.bytes

    @property
    def hub_name(self) -> HubName:
        return HubName(self.repository, file=self.file)

    def fits(self, memory_bytes: int) -> bool:
        return self.bytes * _WEIGHT_FACTOR + _WORKING_BYTES <= memory_bytes


def load_catalogue() -> list[CatalogueEntry]:
    """Every entry, smallest first."""
    entries = (CatalogueEntry(**entry) for entry in _document()["models"])
    return sorted(entries, key=lambda entry: entry.bytes)


def find_entry(name: str) -> CatalogueEntry | None:
    return next((entry for entry in load_catalogue() if entry.name == name.lower()), None)


def default_entry() -> CatalogueEntry:
    return _entry_for("default")


def starter_entry() -> CatalogueEntry:
    return _entry_for("starter")


def recommend(memory_bytes: int) -> CatalogueEntry:
    """The largest model that fits, or the starter if none does."""
    fitting = [entry for entry in load_catalogue() if entry.fits(memory_bytes)]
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

    entries = (
        e for e in load_catalogue() if _base_name(Path(e.file).stem) == _base_name(model_name)
    )
    own = next((entry.defaults for entry in entries), {})
    values = unless_given(_document()["defaults"] | own)
    return ModelDefaults(**values, decides_thinking=given.isdisjoint(_ARGUMENTS["thinking"]))


def _base_name(name: str) -> str:
    """Some publishers put the maker first: Qwen_Qwen3.5-2B-Q8_0."""
    return _QUANTISATION.sub("", name.lower()).rpartition("_")[2].replace(" ", "-")


def _entry_for(role: str) -> CatalogueEntry:
    return next(entry for entry in load_catalogue() if entry.name == _document()[role])


@functools.cache
def _document() -> dict[str, Any]:
    return tomllib.loads(Path(assets.__file__).with_name("models.toml").read_text("utf-8"))
