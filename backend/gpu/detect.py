"""The machine's GPUs, found without any engine, and how large a model they allow."""

import csv
import platform
import re
import shutil
import subprocess
import sys
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any, Literal

import psutil

from kvchat.backend.gpu.names import is_weak
from kvchat.backend.models.catalogue import CatalogueEntry, recommend

Vendor = Literal["NVIDIA", "AMD", "Intel", "Apple"]

_PCI_VENDORS: dict[str, Vendor] = {"10de": "NVIDIA", "1002": "AMD", "8086": "Intel"}
_WINDOWS_ADAPTERS = r"SYSTEM\CurrentControlSet\Control\Class\{4d36e968-e325-11ce-bfc1-08002be10318}"
# Less than this is a slice of RAM set aside for an integrated GPU, or too little to matter.
_LEAST_VRAM = 3 * 10**9
# Larger models fit in most machines' RAM, but a CPU writes with them slower than people read.
_MOST_ON_A_CPU, _MOST_ON_A_SMALL_CPU = 6 * 10**9, 3 * 10**9
_SMALL_CPU_CORES = 4
_INTEL_INTEGRATED_SLOT = "0000:00:02.0"
# Linux gives no names, so these are the PCI ids of the integrated GPUs that `is_weak` lets pass.
_STRONG_INTEGRATED = {
    "Intel": ("7d51", "7d55", "64a0", "b08"),
    "AMD": ("1114", "1435", "150e", "1586", "15bf", "163f", "1681", "1900"),
}
_ASK_METAL = """
import xllamacpp
for device in xllamacpp.get_device_info():
    if device["name"].startswith(("MTL", "Metal")):
        print("lends", device["memory_total"])
"""
# Metal may compile the engine's shaders the first time that it starts.
_METAL_SECONDS = 60
# WSL2 keeps the program in a folder that is not on the PATH of a service or an SSH session.
_WSL_NVIDIA_SMI = "/usr/lib/wsl/lib/nvidia-smi"


@dataclass(frozen=True)
class Gpu:
    """`memory_bytes` is None where the driver does not tell. Only NVIDIA has a CUDA capability.

    A `weak` GPU is no faster than the CPU beside it.
    """

    vendor: Vendor
    name: str
    memory_bytes: int | None
    cuda_capability: float | None = None
    weak: bool = False


def detect_gpus() -> list[Gpu]:
    """Real GPUs, largest first. Software renderers and virtual displays are not among them."""
    if platform.system() == "Darwin":
        return apple_gpus()
    nvidia = _nvidia_gpus()
    listed = windows_gpus(_adapter_keys()) if platform.system() == "Windows" else linux_gpus()
    others = [gpu for gpu in listed if not (nvidia and gpu.vendor == "NVIDIA")]
    return sorted(nvidia + others, key=lambda gpu: (gpu.weak, -(gpu.memory_bytes or 0)))


def worth_using(gpus: Iterable[Gpu]) -> list[Gpu]:
    return [gpu for gpu in gpus if not gpu.weak]


def model_memory() -> int:
    """The bytes that a model may use: video memory where there is enough, or else half the RAM."""
    return video_memory(detect_gpus()) or _spare_ram()


def ram_for_experts() -> int:
    """The RAM beside a card's own memory, in which a mixture of experts may keep its experts."""
    gpus = detect_gpus()
    has_own_memory = video_memory(gpus) and all(gpu.vendor != "Apple" for gpu in gpus)
    return _spare_ram() if has_own_memory else 0


def recommended_model() -> CatalogueEntry:
    """The best model of the catalogue that fits and will run at a pleasant speed."""
    if on_gpu := video_memory(detect_gpus()):
        return recommend(on_gpu, ram_for_experts())
    small = (psutil.cpu_count(logical=False) or 1) <= _SMALL_CPU_CORES
    on_cpu = min(_spare_ram(), _MOST_ON_A_SMALL_CPU if small else _MOST_ON_A_CPU)
    # Only a few experts work on each token, so they take room but little time.
    return recommend(on_cpu, _spare_ram() - on_cpu)


def video_memory(gpus: Sequence[Gpu]) -> int:
    """The engine spreads layers over cards of one make, so their memory adds up."""
    totals: dict[Vendor, int] = {}
    for gpu in worth_using(gpus):
        if gpu.memory_bytes and gpu.memory_bytes >= _LEAST_VRAM:
            totals[gpu.vendor] = totals.get(gpu.vendor, 0) + gpu.memory_bytes
    return max(totals.values(), default=0)


def parse_nvidia_smi(output: str) -> list[Gpu]:
    gpus = []
    for row in csv.reader(output.splitlines(), skipinitialspace=True):
        if len(row) >= 2:
            memory = int(row[1]) * 2**20 if row[1].isdecimal() else None
            capability = float(row[2]) if re.fullmatch(r"\d+\.\d+", "".join(row[2:])) else None
            gpus.append(Gpu("NVIDIA", row[0], memory, capability))
    return gpus


def linux_gpus(root: Path = Path("/")) -> list[Gpu]:
    gpus = []
    # A container sees all of the host's cards in /sys, and in /dev only those that it may use.
    for node in sorted(root.glob("dev/dri/renderD*")):
        device = root / "sys/class/drm" / node.name / "device"
        if vendor := _PCI_VENDORS.get(_read(device / "vendor").removeprefix("0x")):
            memory = _read(device / "mem_info_vram_total")
            name = _read(device / "product_name") or f"{vendor} GPU"
            size = int(memory) if memory.isdecimal() else None
            gpus.append(Gpu(vendor, name, size, weak=_is_weak_on_linux(vendor, device, size)))
    return gpus


def _is_weak_on_linux(vendor: Vendor, device: Path, memory: int | None) -> bool:
    if _read(device / "device").removeprefix("0x").startswith(_STRONG_INTEGRATED.get(vendor, ())):
        return False
    if vendor == "Intel":
        return f"PCI_SLOT_NAME={_INTEL_INTEGRATED_SLOT}" in _read(device / "uevent")
    return memory is not None and memory < _LEAST_VRAM


def windows_gpus(adapters: Iterable[Mapping[str, Any]]) -> list[Gpu]:
    """`adapters` holds the values of each display adapter's key in the registry."""
    gpus = []
    for values in adapters:
        maker = re.search(r"ven_(\w{4})", str(values.get("MatchingDeviceId")).lower())
        if maker and (vendor := _PCI_VENDORS.get(maker[1])):
            memory = values.get("HardwareInformation.qwMemorySize")
            if isinstance(memory, bytes):
                memory = int.from_bytes(memory, "little")
            name = str(values.get("DriverDesc") or f"{vendor} GPU")
            size = memory if isinstance(memory, int) else None
            gpus.append(Gpu(vendor, name, size, weak=is_weak(str(values.get("DriverDesc")))))
    return gpus


def _adapter_keys() -> Iterator[Mapping[str, Any]]:
    if sys.platform == "win32":
        import winreg

        for number in range(32):
            name = rf"{_WINDOWS_ADAPTERS}\{number:04}"
            try:
                with winreg.OpenKey(winreg.HKEY_LOCAL_MACHINE, name) as key:
                    count = winreg.QueryInfoKey(key)[1]
                    yield dict(winreg.EnumValue(key, index)[:2] for index in range(count))
            except OSError:
                continue
    yield from ()


def _nvidia_gpus() -> list[Gpu]:
    is_off_path = Path(_WSL_NVIDIA_SMI).exists() and not shutil.which("nvidia-smi")
    program = _WSL_NVIDIA_SMI if is_off_path else "nvidia-smi"
    # Drivers before 510 refuse a query that asks for the capability.
    for fields in ("name,memory.total,compute_cap", "name,memory.total"):
        output = _output(program, f"--query-gpu={fields}", "--format=csv,noheader,nounits")
        if gpus := parse_nvidia_smi(output):
            return gpus
    return []


def apple_gpus() -> list[Gpu]:
    """The GPU that the built-in engine can use. Its wheel for Intel, and Rosetta, has no Metal."""
    if (platform.system(), platform.machine()) != ("Darwin", "arm64"):
        return []
    name = sysctl("machdep.cpu.brand_string") or "Apple GPU"
    # If Metal cannot be asked, assume the least share of the RAM that any macOS lends.
    return [Gpu("Apple", name, metal_budget() or psutil.virtual_memory().total * 2 // 3)]


@cache
def metal_budget() -> int | None:
    """The bytes that Metal lends, which depend on the RAM, the macOS and `iogpu.wired_limit_mb`.

    A child process asks, because asking loads the whole engine and starts Metal.
    """
    answer = _output(sys.executable, "-P", "-c", _ASK_METAL, seconds=_METAL_SECONDS)
    budget = re.search(r"^lends (\d+)$", answer, re.MULTILINE)
    return int(budget[1]) if budget else None


def sysctl(name: str) -> str:
    """A value of macOS's kernel, or nothing."""
    return _output("/usr/sbin/sysctl", "-n", name).strip()


def _spare_ram() -> int:
    return int(psutil.virtual_memory().total // 2)


def _output(*command: str, seconds: float = 10) -> str:
    try:
        return subprocess.check_output(
            command,
            stdin=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            errors="replace",
            timeout=seconds,
        )
    except (OSError, subprocess.SubprocessError):
        return ""


def _read(path: Path) -> str:
    try:
        return path.read_text(errors="replace").strip()
    except OSError:
        return ""
