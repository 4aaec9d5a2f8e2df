"""The program that drives py-rattler for `install.py`.

It is a process of its own because rattler's threads cannot be stopped in any other way. It reads
one JSON line of instructions, prints JSON lines, and exits as soon as its input closes.
"""

import asyncio
import json
import os
import signal
import sys
import threading
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from datetime import UTC, datetime
from pathlib import Path
from typing import Any, NoReturn

import rattler
from rattler.exceptions import SolverError

from kvchat.backend.errors import EngineError
from kvchat.backend.gpu.builds import Build, CudaVersion, Wanted, describe_build, rank_builds
from kvchat.backend.models.transfers import require_room

_CHANNELS, _PACKAGE = ["conda-forge"], "llama.cpp"
# For each back end, so that one whose builds cannot be installed leaves the other its turn.
_MOST_SOLVES = 8
# Measured: the Vulkan build's 0.2 GB unpack to 1.0 GB, and the CUDA build's 0.7 GB to 1.7 GB.
_UNPACKED_FACTOR, _UNPACKED_EXTRA = 2, 700_000_000
_printing = threading.Lock()


def _tell(**message: object) -> None:
    with _printing:
        print(json.dumps(message), flush=True)


class _Reporter:
    """Adds up rattler's progress over all packages. Each call's token is the package's number."""

    def __init__(self, total: int) -> None:
        self._total, self._done = total, 0
        self._positions: dict[int, int] = {}
        self._lock = threading.Lock()

    def on_populate_cache_start(self, operation: int, package_name: str) -> int:
        return operation

    def on_download_start(self, cache_entry: int) -> int:
        return cache_entry

    def on_download_progress(self, download_idx: int, progress: int, total: int | None) -> None:
        with self._lock:
            self._positions[download_idx] = progress
            done = min(sum(self._positions.values()), self._total)
            if done - self._done >= self._total / 200 or done == self._total:
                self._done = done
                _tell(done=done, total=self._total)

    def __getattr__(self, name: str) -> Any:
        return lambda *arguments: 0


async def _install(wanted: Wanted, prefix: Path, scratch: Path) -> None:
    detected = rattler.VirtualPackage.detect(rattler.VirtualPackageOverrides.from_env())
    machine = [package.into_generic() for package in detected]
    gateway = rattler.Gateway(cache_dir=scratch / "index")
    found = await gateway.query(_CHANNELS, [rattler.Subdir.current()], [_PACKAGE], recursive=False)
    builds = [_describe(record) for records in found for record in records]
    ranked = rank_builds(builds, replace(wanted, driver=_cuda_driver(machine)))
    if not ranked:
        raise _nothing_suits(builds, wanted)
    build, records = await _solve_best(ranked, gateway, machine)
    total = sum(record.size or 0 for record in records)
    _tell(backend=build.backend, version=build.release, total=total)
    require_room(scratch, total * _UNPACKED_FACTOR + _UNPACKED_EXTRA, "The engine", EngineError)
    await rattler.install(
        records,
        prefix,
        cache_dir=scratch / "packages",
        execute_link_scripts=False,
        show_progress=False,
        reporter=_Reporter(total),
    )


async def _solve_best(
    ranked: Sequence[Build],
    gateway: rattler.Gateway,
    machine: Sequence[rattler.GenericVirtualPackage],
) -> tuple[Build, list[rattler.RepoDataRecord]]:
    tried: Counter[str | None] = Counter()
    for build in ranked:
        tried[build.backend] += 1
        if tried[build.backend] > _MOST_SOLVES:
            continue
        spec = f"{_PACKAGE} =={build.version} {build.name}"
        try:
            return build, await rattler.solve(_CHANNELS, [spec], gateway, virtual_packages=machine)
        except SolverError as error:
            reason = str(error).strip().splitlines()[-1].strip(" │└├─")
    raise EngineError(
        f"No build of {_PACKAGE} can be installed on this system ({reason}).",
        "Build llama.cpp yourself and pass --llama-server.",
    )


def _describe(record: rattler.RepoDataRecord) -> Build:
    built = record.timestamp or datetime.fromtimestamp(0, UTC)
    return describe_build(str(record.version), str(record.build), built, record.depends)


def _cuda_driver(machine: Sequence[rattler.GenericVirtualPackage]) -> CudaVersion | None:
    versions = (package.version for package in machine if package.name.normalized == "__cuda")
    return next((version.as_major_minor() for version in versions), None)


def _nothing_suits(builds: Sequence[Build], wanted: Wanted) -> EngineError:
    kinds = " or ".join(wanted.backends)
    offered = [build for build in builds if build.backend in wanted.backends]
    if not offered:
        return EngineError(
            f"conda-forge has no {kinds} build of {_PACKAGE} for {rattler.Subdir.current()}.",
            "Build llama.cpp yourself and pass --llama-server.",
        )
    versions = list(dict.fromkeys(b.release for b in sorted(offered, key=lambda b: b.built)))
    if wanted.version and wanted.version not in versions:
        return EngineError(
            f"conda-forge has no {kinds} build of {_PACKAGE} {wanted.version}.",
            f"Its latest are {', '.join(versions[-5:])}.",
        )
    return EngineError(
        f"No CUDA build of {_PACKAGE} suits this machine's NVIDIA driver and cards.",
        "Install or update the driver, or use --backend vulkan.",
    )


def _leave_when_input_closes() -> None:
    sys.stdin.read()
    os._exit(1)


def main() -> NoReturn:
    # Ctrl+C reaches the whole foreground group, and the parent decides what follows.
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    job = json.loads(sys.stdin.readline())
    threading.Thread(target=_leave_when_input_closes, daemon=True).start()
    try:
        asyncio.run(_install(Wanted(**job["wanted"]), Path(job["prefix"]), Path(job["scratch"])))
        _tell(finished=True)
    except EngineError as error:
        _tell(problem=error.problem, next_step=error.next_step)
    # Rattler's errors share no base class.
    except Exception as error:
        reason = " ".join(str(error).split())[:300] or type(error).__name__
        _tell(
            problem=f"The engine could not be installed from conda-forge ({reason}).",
            next_step="Check the connection and the free space, then try again.",
        )
    os._exit(0)


if __name__ == "__main__":
    main()
