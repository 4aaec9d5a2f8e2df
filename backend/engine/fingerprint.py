"""Everything that gives a saved state its meaning. The engine itself checks almost none of it."""

import re
from collections.abc import Sequence
from pathlib import Path

from kvchat.backend.checkpoints.slotfile import read_slot_header
from kvchat.backend.checkpoints.staging import Staging
from kvchat.backend.engine.identity import hash_files
from kvchat.backend.engine.log import config_files_in, state_settings_in
from kvchat.backend.engine.spec import EngineSpec
from kvchat.backend.errors import RequestRefused
from kvchat.backend.events import ignore
from kvchat.backend.http.api import Api
from kvchat.backend.tokens import digest_of

# Long enough that a change of rope settings shows in the result.
PROBE = (
    "A ferry leaves the north pier at 7:45, calls at three islands, and is back by noon. "
    "On the day of the storm it left late, and the first island that it reached was"
)
_PLACEMENT = frozenset({
    "cmoe", "cpu-moe", "dev", "device", "fit", "fit-target", "main-gpu", "mg", "mlock", "n-cpu-moe",
    "ncmoe", "no-mmap", "numa", "ot", "override-tensor", "poll", "prio", "rpc", "sm",
    "split-mode", "tensor-split", "ts",
})  # fmt: skip
# These choose their rope factors by the size of the context.
_ROPE_BY_CONTEXT = ("phi3", "phimoe", "minicpm", "minicpm3")


def own_fingerprint(spec: EngineSpec, api: Api, log: str, context_size: int) -> dict[str, str]:
    settings = spec.target.settings
    reported = state_settings_in(log)
    configured = [part for path in config_files_in(log) for part in config_arguments(path)]
    fingerprint = {
        "weights": spec.model.weights,
        "kv_type": f"{settings.kv_type}/{settings.kv_type}",
        "flash_attention": "enabled" if settings.flash_attention else "disabled",
        # Unknown arguments may change anything, the layout of the slots included.
        "arguments": arguments_digest([*configured, *settings.extra_args]),
        "adapters": adapters(api),
        **reported,
    }
    if "rope" not in reported:
        fingerprint["probe"] = digest_of(api.probe(0, PROBE))
    if depends_on_context(spec):
        fingerprint["rope"] = f"{reported.get('rope')}@{context_size}"
    return fingerprint


def depends_on_context(spec: EngineSpec) -> bool:
    """Whether the model's states are of no use in a context of another size."""
    return spec.model.header.architecture in _ROPE_BY_CONTEXT


def arguments_digest(arguments: Sequence[str]) -> str:
    """Leaves out the arguments that only say where and how fast a state is computed."""
    kept, skipping = [], False
    for argument in arguments:
        if re.match(r"--?[a-zA-Z]", argument):
            skipping = argument.lstrip("-") in _PLACEMENT
        if not skipping:
            kept.append(_without_path(argument))
    return digest_of(kept)


def config_arguments(path: Path) -> list[str]:
    """The entries of a llama.cpp `config.ini`, as arguments."""
    arguments, section = [], ""
    for line in path.read_text(encoding="utf-8", errors="replace").splitlines():
        name, equals, value = (part.strip() for part in re.split("[;#]", line)[0].partition("="))
        if equals:
            # The section decides whether an entry applies, so it is part of the value.
            arguments += [f"--{name}", section, value]
        elif name:
            section = name
    return arguments


def adapters(api: Api) -> str:
    return digest_of([(_without_path(path), scale) for path, scale in api.adapters()])


def state_format(api: Api, staging: Staging) -> str | None:
    """The version of the engine's slot files, or None if what it saves does not show up here."""
    api.clear(0)
    with staging.file(0) as file:
        try:
            api.save(0, file.name)
            return str(read_slot_header(file).version)
        except (RequestRefused, OSError, ValueError):
            return None


def _without_path(argument: str) -> str:
    """A file stands for its content: it may move, and it may change where it is."""
    try:
        return hash_files([Path(argument)], ignore) if Path(argument).is_file() else argument
    except OSError:
        return argument
