"""Installing conda-forge's llama.cpp, which has the GPU back ends that the built-in engine lacks.

A conda environment cannot be moved, so each install is made in a new folder where it will stay,
and becomes the one in use when its record is written. Any other folder is left over, and is swept.
"""

import json
import os
import platform
import queue
import shutil
import subprocess
import sys
import threading
from collections.abc import Generator, Iterable, Mapping, Sequence
from contextlib import closing, suppress
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

import psutil

from kvchat.backend.errors import EngineError
from kvchat.backend.events import Downloading, Notice, Report, Status, ignore
from kvchat.backend.gpu.builds import Wanted, plain_version
from kvchat.backend.gpu.detect import Gpu, detect_gpus, worth_using
from kvchat.backend.gpu.devices import Device, list_devices, run_listing
from kvchat.backend.gpu.installed import (
    GpuBackend,
    InstalledEngine,
    engines_folder,
    environment_for,
    installed_engine,
    record_engine,
)
from kvchat.backend.home import Home, private_folder
from kvchat.backend.models.transfers import taking_turns

INSTALLER = (sys.executable, "-P", "-m", "kvchat.backend.gpu.conda")
_SERVER = "Library/bin/llama-server.exe" if os.name == "nt" else "bin/llama-server"
_FOLDER_PREFIX = "llama.cpp-"
_POLL_SECONDS = 0.25
_BACKEND_NAMES = {"cuda": "CUDA", "vulkan": "Vulkan"}


class NothingToInstall(EngineError):
    """The built-in engine is already the best for this machine."""


class _BuildNotInstalled(EngineError):
    """A build was chosen, but could not be downloaded or unpacked. Another may do better."""

    def __init__(self, backend: GpuBackend, problem: str, next_step: str) -> None:
        super().__init__(problem, next_step)
        self.backend: GpuBackend = backend


@dataclass(frozen=True)
class _Attempt:
    """How the best build of one back end fared."""

    backend: GpuBackend
    outcome: InstalledEngine | EngineError
    devices: Sequence[Device] = ()

    def merit(self) -> tuple[bool, bool, bool]:
        has_good_device = any(not device.weak for device in self.devices)
        return has_good_device, bool(self.devices), isinstance(self.outcome, InstalledEngine)


def gpu_without_engine(home: Home) -> Gpu | None:
    """The best GPU that is worth using, if it needs an engine and the home has none."""
    if installed_engine(home):
        return None
    return next((gpu for gpu in worth_using(detect_gpus()) if gpu.vendor != "Apple"), None)


def install_engine(
    home: Home, backend: str = "auto", report: Report = ignore, version: str | None = None
) -> InstalledEngine:
    """Install the best build, or `version`. Until that has worked, the last one stays in use."""
    gpus = detect_gpus()
    wanted = Wanted(
        backends=choose_backends(backend, gpus, platform.system()),
        version=plain_version(version) if version else None,
        capabilities=[gpu.cuda_capability for gpu in gpus if gpu.cuda_capability],
    )
    waits_for = "another kvchat to install the engine"
    try:
        with taking_turns(engines_folder(home) / "install.lock", report, waits_for):
            _sweep(home)
            try:
                engine = _install_working(home, wanted, report)
                record_engine(home, engine)
            finally:
                _sweep(home)
    except OSError as error:
        raise EngineError(
            f"Cannot install the engine in {engines_folder(home)}: {error.strerror or error}.",
            "Check the free space and permissions, then try again.",
        ) from error
    return engine


def choose_backends(backend: str, gpus: Sequence[Gpu], system: str) -> list[GpuBackend]:
    """The back ends among which to choose a build."""
    if backend not in ("auto", "cuda", "vulkan"):
        raise EngineError(f'There is no back end named "{backend}".', "Use auto, cuda or vulkan.")
    if system == "Darwin":
        raise NothingToInstall(
            "There is nothing to install: on a Mac the built-in engine already uses Metal "
            "where the machine has it."
        )
    if backend != "auto":
        return ["cuda" if backend == "cuda" else "vulkan"]
    if not gpus:
        raise NothingToInstall(
            "There is nothing to install: no NVIDIA, AMD or Intel GPU was found, and the built-in "
            "engine is the faster on a CPU. Software devices do not count.",
            "If the machine has a GPU, install its driver or pass --backend cuda or vulkan.",
        )
    if not worth_using(gpus):
        raise NothingToInstall(
            f"There is nothing to install: the {gpus[0].name} is a small integrated GPU, and the "
            "built-in engine is likely the faster on the CPU.",
            "To try it anyway, pass --backend vulkan, and chat with --llama-server installed.",
        )
    return ["cuda", "vulkan"] if any(gpu.vendor == "NVIDIA" for gpu in gpus) else ["vulkan"]


def _install_working(home: Home, wanted: Wanted, report: Report) -> InstalledEngine:
    """Install the best build. If that finds no good device, try the other back end's best."""
    first = _attempt(home, wanted, report)
    attempts = [first]
    others = [backend for backend in wanted.backends if backend != first.backend]
    # On a laptop, Vulkan may list the integrated GPU and not the card beside it.
    if others and all(device.weak for device in first.devices):
        fault = "finds no device" if isinstance(first.outcome, InstalledEngine) else "fails"
        failed, other = _BACKEND_NAMES[first.backend], _BACKEND_NAMES[others[0]]
        report(Notice(f"The {failed} build {fault} here. Trying {other}."))
        # If the other back end has no build for this machine, the first outcome says more.
        with suppress(EngineError):
            attempts.append(_attempt(home, replace(wanted, backends=others), report))
    best = max(attempts, key=_Attempt.merit)
    if isinstance(engine := best.outcome, EngineError):
        raise engine
    if not best.devices:
        report(
            Notice(
                f"The engine lists no {engine.backend} device, so kvchat goes on with the CPU "
                f"until it does. Check that the GPU's {engine.backend} driver is installed."
            )
        )
    elif all(device.weak for device in best.devices):
        report(
            Notice(
                f"The engine lists only the {best.devices[0].name}, a small integrated GPU, so "
                "kvchat goes on with the CPU. To use it anyway, pass --llama-server installed."
            )
        )
    return engine


def _attempt(home: Home, wanted: Wanted, report: Report) -> _Attempt:
    """Raises EngineError if no build could even be chosen."""
    try:
        engine = _install(home, wanted, report)
    except _BuildNotInstalled as error:
        return _Attempt(error.backend, error)
    report(Status("checking the engine"))
    if fault := _fault(engine):
        problem = f"llama.cpp {engine.version} ({engine.backend}) does not run here ({fault})."
        next_step = "Check the GPU's driver, or build llama.cpp yourself and pass --llama-server."
        return _Attempt(engine.backend, EngineError(problem, next_step))
    listed = list_devices(engine.server, engine.environment)
    devices = [device for device in listed if device.backend == engine.backend]
    return _Attempt(engine.backend, engine, devices)


def _install(home: Home, wanted: Wanted, report: Report) -> InstalledEngine:
    prefix = private_folder(engines_folder(home) / f"{_FOLDER_PREFIX}{os.urandom(4).hex()}")
    job = {"wanted": asdict(wanted), "prefix": str(prefix), "scratch": f"{prefix}-download"}
    server, present = prefix / _SERVER, installed_engine(home)
    chosen: InstalledEngine | None = None
    status = Status("choosing an engine on conda-forge")
    report(status)
    # With an amount, the repeats below count as progress and are not each printed.
    status = replace(status, done=0)
    failure = ("The installer ended before it had finished.", "Try again.")
    with closing(_run_installer(job)) as messages:
        for message in messages:
            match message:
                case {"backend": backend, "version": version}:
                    if present and _serves(present, backend, version):
                        return present
                    chosen = InstalledEngine(server, backend, version, environment_for(server))
                    text = f"downloading llama.cpp {version} ({backend})"
                    status = Downloading(text, 0, message.get("total"))
                case {"done": done, "total": total}:
                    status = replace(status, done=done, total=total)
                case {"problem": problem, "next_step": next_step}:
                    failure = (problem, next_step)
                    break
                case {"finished": True} if chosen:
                    return chosen
            report(status)
    raise _BuildNotInstalled(chosen.backend, *failure) if chosen else EngineError(*failure)


def _serves(present: InstalledEngine, backend: str, version: str) -> bool:
    """Whether the build is installed already, and sound. A broken one is installed afresh."""
    return (present.backend, present.version) == (backend, version) and not _fault(present)


def _run_installer(job: Mapping[str, object]) -> Generator[dict[str, Any]]:
    """The installer's messages, and an empty one whenever it is quiet, as a chance to cancel."""
    pipe, lines = subprocess.PIPE, queue.SimpleQueue[bytes]()
    with subprocess.Popen(INSTALLER, stdin=pipe, stdout=pipe, stderr=subprocess.DEVNULL) as child:
        assert child.stdin and child.stdout
        reader = threading.Thread(target=_forward, args=(child.stdout, lines), daemon=True)
        reader.start()
        try:
            child.stdin.write(json.dumps(job).encode() + b"\n")
            child.stdin.flush()
            while line := _next_line(lines):
                yield json.loads(line) if line.startswith(b"{") and line.endswith(b"\n") else {}
        finally:
            child.kill()
            reader.join()


def _forward(source: Iterable[bytes], lines: queue.SimpleQueue[bytes]) -> None:
    for line in source:
        lines.put(line)
    lines.put(b"")


def _next_line(lines: queue.SimpleQueue[bytes]) -> bytes:
    try:
        return lines.get(timeout=_POLL_SECONDS)
    except queue.Empty:
        return b"\n"


def _fault(engine: InstalledEngine) -> str | None:
    """Why the program does not run, if it does not."""
    try:
        listing = run_listing(engine.server, engine.environment)
    except (OSError, subprocess.SubprocessError) as error:
        return str(error)
    last_words = listing.stderr.strip().rpartition("\n")[2]
    return (last_words or f"status {listing.returncode}") if listing.returncode else None


def _sweep(home: Home) -> None:
    """Delete every install but the one in use, and any that a running engine still needs."""
    engine = installed_engine(home)
    needed = [engine.server.resolve()] if engine else []
    needed += [Path(each.info["exe"]) for each in psutil.process_iter(["exe"]) if each.info["exe"]]
    for folder in engines_folder(home).resolve().glob(f"{_FOLDER_PREFIX}*"):
        if not any(program.is_relative_to(folder) for program in needed):
            shutil.rmtree(folder, ignore_errors=True)
