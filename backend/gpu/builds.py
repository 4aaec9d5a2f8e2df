"""Which of conda-forge's llama.cpp builds suits a machine. Pure functions."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from datetime import datetime, timedelta

from kvchat.backend.gpu.installed import GpuBackend

CudaVersion = tuple[int, int]

# CUDA is the faster on NVIDIA cards, but an old engine does not know new models at all.
CUDA_MAY_LAG = timedelta(days=30)
# CUDA 13 dropped the cards before Turing, and Blackwell needs 12.8.
_TURING, _BLACKWELL = 7.5, 10.0


@dataclass(frozen=True)
class Build:
    """One package. `cuda` is the toolkit that it was built with, for a CUDA build.

    `version` is conda-forge's: a build number at first, and `1!1.0.0` from release 1.0.0 on.
    """

    version: str
    name: str
    built: datetime
    backend: GpuBackend | None
    cuda: CudaVersion | None = None

    @property
    def release(self) -> str:
        return plain_version(self.version)


@dataclass(frozen=True)
class Wanted:
    """`driver` is the CUDA version of the NVIDIA driver; `capabilities` are the cards'."""

    backends: Sequence[GpuBackend]
    version: str | None = None
    driver: CudaVersion | None = None
    capabilities: Sequence[float] = ()


def plain_version(version: str) -> str:
    """The version as kvchat shows it: `b9222` is 9222, and `v1.0.0` and `1!1.0.0` are 1.0.0."""
    return re.sub(r"^(\d+!|[bv])", "", version)


def describe_build(version: str, name: str, built: datetime, depends: Iterable[str]) -> Build:
    if toolkit := re.match(r"cuda(\d+)(\d)_", name):
        return Build(version, name, built, "cuda", (int(toolkit[1]), int(toolkit[2])))
    # The builds named "cpu" carry the Vulkan back end too. Those for ROCm weigh gigabytes.
    # From 1.0.0 on, the back ends and their dependencies are in the package libllama.
    loads_vulkan = any(each.startswith(("libvulkan-loader", "libllama")) for each in depends)
    vulkan = name.startswith("vulkan") or (name.startswith("cpu") and loads_vulkan)
    return Build(version, name, built, "vulkan" if vulkan else None)


def rank_builds(builds: Sequence[Build], wanted: Wanted) -> list[Build]:
    """The builds that the machine can use, best first."""
    # A version is as old as its first build: a later rebuild teaches it no new models.
    released: dict[str, datetime] = {}
    for build in builds:
        released[build.version] = min(build.built, released.get(build.version, build.built))

    def merit(build: Build) -> tuple[datetime, bool, CudaVersion, datetime, str]:
        date = released[build.version] + (CUDA_MAY_LAG if build.cuda else timedelta())
        toolkit = build.cuda or (0, 0)
        # A driver that is as new as the toolkit can also compile for a card that the build lacks.
        return date, toolkit <= (wanted.driver or (0, 0)), toolkit, build.built, build.name

    return sorted((build for build in builds if _usable(build, wanted)), key=merit, reverse=True)


def _usable(build: Build, wanted: Wanted) -> bool:
    if build.backend not in wanted.backends or wanted.version not in (None, build.release):
        return False
    if build.cuda is None:
        return True
    # A driver runs every toolkit of its own major version: one for 12.4 runs a 12.9 build.
    if wanted.driver is None or build.cuda[0] > wanted.driver[0]:
        return False
    return all(_compiled_for(card, build.cuda) for card in wanted.capabilities)


def _compiled_for(capability: float, cuda: CudaVersion) -> bool:
    if capability < _TURING:
        return cuda < (13, 0)
    return capability < _BLACKWELL or cuda >= (12, 8)
