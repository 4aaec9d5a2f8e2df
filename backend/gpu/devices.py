"""The devices that a llama-server program can compute on, as it lists them itself."""

import os
import re
import subprocess
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path

from kvchat.backend.gpu.names import is_integrated, is_weak

_MIB = 2**20
_LINE = re.compile(
    r"^\s+(?P<id>(?P<backend>[A-Za-z]+)\d*): (?P<name>.*) "
    r"\((?P<total>\d+) MiB, (?P<free>\d+) MiB free\)\s*$",
    re.MULTILINE,
)
_SOFTWARE = re.compile(r"llvmpipe|lavapipe|swiftshader|basic render|software", re.IGNORECASE)
_CPU_BACKENDS = ("blas", "cpu")
_TIMEOUT_SECONDS = 60


@dataclass(frozen=True)
class Device:
    """`backend` is lower case: cuda, vulkan, metal, or rpc for a device of another machine.

    A `software` device is the CPU in disguise. The `name` of an RPC device is its server's address.
    """

    id: str
    name: str
    backend: str
    total_bytes: int
    free_bytes: int
    software: bool

    @property
    def is_remote(self) -> bool:
        return self.backend == "rpc"

    @property
    def shares_ram(self) -> bool:
        return not self.is_remote and (self.software or is_integrated(self.name))

    @property
    def weak(self) -> bool:
        return not self.is_remote and is_weak(self.name)


def list_devices(
    server: Path, environment: Mapping[str, str] | None = None, arguments: Sequence[str] = ()
) -> list[Device]:
    """What `server --list-devices` prints with `environment` added; nothing if it cannot run.

    If the engine's `arguments` name RPC servers, the devices of those machines are listed too.
    """
    remote = _argument(arguments, "--rpc")
    options = ["--rpc", remote] if remote else []
    try:
        return parse_devices(run_listing(server, environment or {}, options).stdout)
    except (OSError, subprocess.SubprocessError):
        return []


def run_listing(
    server: Path, environment: Mapping[str, str], options: Sequence[str] = ()
) -> subprocess.CompletedProcess[str]:
    return subprocess.run(
        [server, *options, "--list-devices"],
        env={**os.environ, **environment},
        stdin=subprocess.DEVNULL,
        capture_output=True,
        encoding="utf-8",
        errors="replace",
        timeout=_TIMEOUT_SECONDS,
        check=False,
    )


def parse_devices(listing: str) -> list[Device]:
    devices = [
        Device(
            id=line["id"],
            name=line["name"],
            backend=line["backend"].lower().replace("mtl", "metal"),
            total_bytes=int(line["total"]) * _MIB,
            free_bytes=int(line["free"]) * _MIB,
            software=bool(_SOFTWARE.search(line["name"])),
        )
        for line in _LINE.finditer(listing)
    ]
    return [device for device in devices if device.backend not in _CPU_BACKENDS]


def devices_in_use(listed: Sequence[Device], arguments: Sequence[str] = ()) -> list[Device]:
    """The devices over which llama-server spreads a model when it is given these arguments."""
    if names := _argument(arguments, "--device", "-dev"):
        used = [device for name in names.split(",") for device in listed if device.id == name]
    else:
        # A card that two back ends list is used through the first.
        first = {device.name: device.backend for device in reversed(listed)}
        used = [device for device in listed if device.backend == first[device.name]]
        remote = [device for device in used if device.is_remote]
        local = [device for device in used if not device.is_remote]
        used = remote + ([device for device in local if not device.shares_ram] or local)
    if _argument(arguments, "--split-mode", "-sm") == "none":
        main = _argument(arguments, "--main-gpu", "-mg") or "0"
        return [device for number, device in enumerate(used) if str(number) == main]
    return used


def _argument(arguments: Sequence[str], *names: str) -> str:
    values = [value for name, value in pairwise(arguments) if name in names]
    return values[-1] if values else ""
