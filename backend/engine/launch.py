"""The ways to start an engine for a spec, best first."""

import os
import sys
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from kvchat.backend.engine.cores import thread_counts
from kvchat.backend.engine.fingerprint import depends_on_context
from kvchat.backend.engine.fit import Load, fit
from kvchat.backend.engine.fit_advice import fit_advice
from kvchat.backend.engine.growth import context_sizes
from kvchat.backend.engine.log import device_in, layers_in
from kvchat.backend.engine.spec import EngineSpec
from kvchat.backend.engine.state import ContextSizes
from kvchat.backend.engine.target import BUILTIN, INSTALLED
from kvchat.backend.engine.template_dates import pin_dates
from kvchat.backend.gpu.devices import Device, devices_in_use, list_devices
from kvchat.backend.home import Home, write_private
from kvchat.backend.models.shape import read_shape

CUSTOM = "llama-server"
BUILTIN_PROGRAM = (sys.executable, "-P", "-m", "kvchat.backend.engine.builtin")
_CPU_BATCH, _GPU_BATCH = 512, 2048
# The level at which the engine names its device, layers and rope settings, and no text yet.
_VERBOSITY = 4


@dataclass(frozen=True)
class Launch:
    kind: str
    program: list[str]
    version: str = ""
    environment: dict[str, str] = field(default_factory=dict)
    # The GPUs that it will use.
    devices: Sequence[Device] = ()
    cpu_only: bool = False

    @property
    def on_gpu(self) -> bool:
        return bool(self.devices)


def launches(spec: EngineSpec, avoid_gpu: bool) -> Iterator[Launch]:
    from importlib.metadata import version

    settings = spec.target.settings
    cpu_only = avoid_gpu or settings.gpu_layers == 0

    def devices_of(server: Path, environment: dict[str, str]) -> list[Device]:
        listed = [] if cpu_only else list_devices(server, environment, settings.extra_args)
        return devices_in_use(listed, settings.extra_args)

    if spec.program:
        devices = devices_of(spec.program, {})
        yield Launch(CUSTOM, [str(spec.program)], "", {}, devices, cpu_only)
        return
    if installed := spec.installed:
        devices = devices_of(installed.server, installed.environment)
        # On a CPU or a weak GPU that build is slower than the built-in one: it must be asked for.
        is_faster = any(settings.gpu_layers or not device.weak for device in devices)
        if is_faster or spec.target.llama_server == INSTALLED:
            facts = (installed.version, installed.environment, devices, cpu_only)
            yield Launch(installed.backend, [str(installed.server)], *facts)
    program = list(BUILTIN_PROGRAM)
    if not cpu_only and (metal := _metal_devices()):
        yield Launch(BUILTIN, program, version("xllamacpp"), devices=metal)
        cpu_only = True
    yield Launch(BUILTIN, program, version("xllamacpp"), cpu_only=cpu_only)


def batch_size(spec: EngineSpec, launch: Launch) -> int:
    return spec.target.settings.batch_size or (_GPU_BATCH if launch.on_gpu else _CPU_BATCH)


def contexts(spec: EngineSpec, launch: Launch) -> ContextSizes:
    target, load = spec.target, _load(spec, launch)
    may_grow = not depends_on_context(spec)
    sizes = context_sizes(
        load, launch.devices, _ram_bytes(), may_grow, target.min_context, target.chat_tokens
    )
    return replace(sizes, chosen=target.ctx_size or sizes.chosen)


def command(
    home: Home, spec: EngineSpec, launch: Launch, context: int, port: int, slots: Path
) -> list[str]:
    settings = spec.target.settings
    generating, reading = (settings.threads,) * 2 if settings.threads else thread_counts()
    options: dict[str, object] = {
        "--model": spec.model.path,
        **_memory(spec, launch, context),
        "--parallel": settings.slots,
        "--threads": generating,
        "--threads-batch": reading,
        "--batch-size": batch_size(spec, launch),
        "--flash-attn": "on" if settings.flash_attention else "off",
        "--cache-type-k": settings.kv_type,
        "--cache-type-v": settings.kv_type,
        # The engine's RAM cache would empty idle slots behind kvchat's back.
        "--cache-ram": 0,
        # Two let a hybrid model step back over a reply. Each more swells every saved state.
        "--ctx-checkpoints": 2,
        "--log-verbosity": _VERBOSITY,
        **_speculation(spec),
        **_images(spec),
        **_template(home, spec),
    }
    switches = ["--jinja", "--metrics", "--no-webui"]
    switches += ["--kv-unified"] if settings.slots > 1 else []
    switches += ["--no-mmproj-offload"] if spec.projector and launch.cpu_only else []
    # Last, so that no extra argument can open the engine to the network.
    fixed = ["--host", "127.0.0.1", "--port", str(port), "--slot-save-path", f"{slots}{os.sep}"]
    pairs = [str(part) for pair in options.items() for part in pair]
    return [*launch.program, *pairs, *switches, *settings.extra_args, *fixed]


def partial_offload_notice(spec: EngineSpec, launch: Launch, log: str, context: int) -> str | None:
    """What to say if the engine, now up, has left layers on the CPU for want of room."""
    held, layers = layers_in(log)
    if not launch.on_gpu or held >= layers or spec.target.settings.gpu_layers is not None:
        return None
    if device_in(log)[1] >= layers:
        # A mixture of experts is meant to run like this, so there is nothing to advise.
        return f"Every layer is on the GPU, but {layers - held} of them keep their experts in RAM."
    advice = fit_advice(_load(spec, launch), launch.devices, context)
    return f"Only {held} of {layers} layers fit on the GPU, so replies are slower. {advice}"


def _ram_bytes() -> int:
    import psutil

    return int(psutil.virtual_memory().total)


def _memory(spec: EngineSpec, launch: Launch, context: int) -> dict[str, object]:
    layers = 0 if launch.cpu_only else spec.target.settings.gpu_layers
    options: dict[str, object] = {}
    # llama-server places layers by itself, down to single experts. The built-in engine cannot.
    if launch.kind == BUILTIN and launch.on_gpu:
        load = _load(spec, launch)
        if layers is None:
            layers = fit(load, launch.devices, _ram_bytes(), context).gpu_layers
        if layers and layers < load.layers:
            # Metal takes a mapped file from its first tensor to its last, with all between.
            options["--load-mode"] = "none"
    if layers is not None:
        options["--n-gpu-layers"] = layers
    return {"--ctx-size": context, **options}


def _load(spec: EngineSpec, launch: Launch) -> Load:
    return Load(
        read_shape(spec.model.path),
        spec.target.settings,
        projector_bytes=spec.projector.bytes if spec.projector else 0,
        draft=read_shape(spec.draft) if spec.draft else None,
        reserves_logits=launch.kind != BUILTIN,
        largest_context=spec.target.largest_context,
    )


def _metal_devices() -> list[Device]:
    from kvchat.backend.gpu.detect import apple_gpus

    lent = [(gpu.name, gpu.memory_bytes or 0) for gpu in apple_gpus()]
    return [Device("MTL0", name, "metal", size, size, software=False) for name, size in lent]


def _speculation(spec: EngineSpec) -> dict[str, object]:
    drafts = spec.max_drafted
    if spec.uses_mtp:
        head = {"--spec-draft-model": spec.draft} if spec.draft else {}
        return {"--spec-type": "draft-mtp", **head, "--spec-draft-n-max": drafts}
    if spec.draft:
        chosen = {"--spec-type": "draft-simple", "--spec-draft-model": spec.draft}
        return {**chosen, "--spec-draft-n-max": drafts}
    if spec.target.settings.speculation == "ngram":
        # The engine drafts nothing if a draft may be shorter than the n-gram that it looks up.
        sizes = {"--spec-ngram-simple-size-n": min(drafts, 8), "--spec-ngram-simple-size-m": drafts}
        return {"--spec-type": "ngram-simple", **sizes}
    return {}


def _images(spec: EngineSpec) -> dict[str, object]:
    if spec.projector is None:
        return {}
    most = spec.target.settings.image_max_tokens
    return {"--mmproj": spec.projector.path, **({"--image-max-tokens": most} if most else {})}


def _template(home: Home, spec: EngineSpec) -> dict[str, object]:
    original = spec.model.header.chat_template or ""
    if (pinned := pin_dates(original)) == original:
        return {}
    path = home.run / "template.jinja"
    write_private(path, pinned.encode())
    return {"--chat-template-file": path}
