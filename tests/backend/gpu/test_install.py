import os
import platform
import sys

import psutil
import pytest

from kvchat.backend.errors import Cancelled, EngineError
from kvchat.backend.events import Notice
from kvchat.backend.gpu import install
from kvchat.backend.gpu.detect import Gpu
from kvchat.backend.gpu.install import NothingToInstall, choose_backends, install_engine
from kvchat.backend.gpu.installed import engines_folder, installed_engine
from tests.support.models import skip_unless_ci
from tests.support.old_engine import VERSION, conda_engine, use_conda_engine, use_vulkan

NVIDIA, AMD, APPLE = (Gpu(vendor, "card", None) for vendor in ("NVIDIA", "AMD", "Apple"))

# Stands in for conda.py, to show faults and cards that this machine does not have.
INSTALLER = """
import json, os, pathlib, sys
job = json.loads(input())
fault, backend = os.environ["FAULT"], job["wanted"]["backends"][0]
listed = "Vulkan0: card"
if fault.startswith("vulkan lists "):
    backend = job["wanted"]["backends"][-1]
    listed = "CUDA0: card" if backend == "cuda" else fault.removeprefix("vulkan lists ")
tell = lambda **message: print(json.dumps(message), flush=True)
tell(backend=backend, version=job["wanted"]["version"] or "1")
pathlib.Path(job["scratch"]).mkdir()
server = pathlib.Path(job["prefix"], "bin/llama-server")
server.parent.mkdir()
listing = f"echo '  {listed} (8 MiB, 8 MiB free)'"
server.write_text("#!/bin/sh\\n" + ("echo no libc >&2; exit 1" if fault == "broken" else listing))
server.chmod(0o700)
tell(done=os.getpid(), total=2**32)
if fault == "stall":
    input()
if fault in ("refusal", f"no room for {backend}"):
    tell(problem="No connection.", next_step="Try again.")
if fault != "crash":
    tell(finished=True)
"""


@pytest.fixture
def fault(monkeypatch):
    if os.name == "nt":
        pytest.skip("The stand-in engine is a shell script.")
    monkeypatch.setattr(install, "INSTALLER", (sys.executable, "-c", INSTALLER))
    monkeypatch.setattr(install, "detect_gpus", lambda: [AMD])
    monkeypatch.setattr(platform, "system", lambda: "Linux")
    monkeypatch.setenv("FAULT", "none")
    return lambda name: monkeypatch.setenv("FAULT", name)


def folders(home):
    return [path for path in engines_folder(home).iterdir() if path.is_dir()]


def test_the_real_build_lists_the_software_device(home, monkeypatch):
    device = use_vulkan(home, monkeypatch)
    assert (installed_engine(home).version, device.id) == (VERSION, "Vulkan0")
    assert device.software == ("llvmpipe" in device.name)


def test_the_real_installer_keeps_what_is_there_and_explains_what_is_not(home):
    use_conda_engine(home)
    try:
        assert install_engine(home, "vulkan", version=f"b{VERSION}") == conda_engine()
    except EngineError as error:
        skip_unless_ci(f"conda-forge is out of reach: {error}")
    with pytest.raises(EngineError, match=r"no vulkan build of llama\.cpp 1\. Its latest are"):
        install_engine(home, "vulkan", version="1")
    assert installed_engine(home) == conda_engine() and not folders(home)


def test_auto_follows_the_hardware():
    assert choose_backends("auto", [AMD, NVIDIA], "Windows") == ["cuda", "vulkan"]
    assert choose_backends("auto", [AMD], "Linux") == ["vulkan"]
    assert choose_backends("vulkan", [], "Linux") == ["vulkan"]
    with pytest.raises(NothingToInstall, match="no NVIDIA, AMD or Intel GPU"):
        choose_backends("auto", [], "Linux")
    with pytest.raises(NothingToInstall, match="Metal"):
        choose_backends("auto", [APPLE], "Darwin")
    with pytest.raises(EngineError, match="auto, cuda or vulkan"):
        choose_backends("rocm", [AMD], "Linux")


def test_the_offer_is_made_only_where_it_would_help(home, fault, monkeypatch):
    assert install.gpu_without_engine(home)
    with monkeypatch.context() as mac:
        mac.setattr(install, "detect_gpus", lambda: [APPLE])
        assert not install.gpu_without_engine(home)
    install_engine(home)
    assert not install.gpu_without_engine(home)


def test_an_update_replaces_the_old_install_and_whatever_a_kill_left(home, fault):
    install_engine(home)
    (engines_folder(home) / "llama.cpp-killed/bin").mkdir(parents=True)
    engine = install_engine(home, version="2")
    assert installed_engine(home) == engine and engine.version == "2"
    assert folders(home) == [engine.server.parents[1]]


def test_a_broken_install_is_repaired(home, fault):
    install_engine(home).server.write_text("#!/bin/sh\nexit 1")
    assert "Vulkan0" in install_engine(home).server.read_text()


@pytest.mark.parametrize(
    ("name", "words"),
    [("crash", "ended before"), ("refusal", "No connection"), ("broken", "not run here.*no libc")],
)
def test_a_failed_install_leaves_the_old_one_in_use(home, fault, name, words):
    old = install_engine(home)
    fault(name)
    with pytest.raises(EngineError, match=words):
        install_engine(home, version="2")
    assert installed_engine(home) == old and folders(home) == [old.server.parents[1]]


@pytest.mark.parametrize("stop", [Cancelled, KeyboardInterrupt])
def test_a_stalled_install_can_be_stopped_and_leaves_nothing(home, fault, stop):
    pids = []

    def report(event):
        pids.extend([event.done] if event.done else [])
        if len(pids) == 2:
            raise stop

    fault("stall")
    with pytest.raises(stop):
        install_engine(home, report=report)
    assert installed_engine(home) is None and not folders(home) and not psutil.pid_exists(pids[0])


@pytest.mark.parametrize(
    ("backend", "installed", "words"),
    [("auto", "vulkan", "Trying Vulkan"), ("cuda", "cuda", "lists no cuda device")],
)
def test_a_cuda_build_that_finds_no_device(home, fault, monkeypatch, backend, installed, words):
    monkeypatch.setattr(install, "detect_gpus", lambda: [NVIDIA])
    events = []
    assert install_engine(home, backend, events.append).backend == installed
    (notice,) = [event.text for event in events if isinstance(event, Notice)]
    assert words in notice and len(folders(home)) == 1


@pytest.mark.parametrize(
    ("name", "installed"),
    [
        ("vulkan lists nothing", "cuda"),
        ("vulkan lists Vulkan0: Intel(R) UHD Graphics 770", "cuda"),
        ("no room for cuda", "vulkan"),
    ],
)
def test_each_back_end_is_the_others_fallback(home, fault, monkeypatch, name, installed):
    monkeypatch.setattr(install, "detect_gpus", lambda: [NVIDIA])
    fault(name)
    assert install_engine(home).backend == installed and len(folders(home)) == 1


def test_an_engine_that_lists_only_a_weak_gpu_says_that_the_cpu_stays_in_use(home, fault):
    fault("vulkan lists Vulkan0: Intel(R) UHD Graphics 770")
    events = []
    install_engine(home, "vulkan", events.append)
    (notice,) = [event.text for event in events if isinstance(event, Notice)]
    assert "UHD Graphics 770" in notice and "goes on with the CPU" in notice


@pytest.mark.parametrize(
    "record", [b"", b"[]", b'{"server": "/gone", "backend": "cuda", "version": 1}']
)
def test_a_useless_record_means_no_engine(home, record):
    engines_folder(home).mkdir(parents=True)
    (engines_folder(home) / "installed.json").write_bytes(record)
    assert installed_engine(home) is None


def test_a_weak_integrated_gpu_gets_no_offer_and_no_install_unless_asked(home, monkeypatch):
    weak = [Gpu("Intel", "UHD Graphics", None, weak=True)]
    monkeypatch.setattr(install, "detect_gpus", lambda: weak)
    assert not install.gpu_without_engine(home)
    with pytest.raises(install.NothingToInstall, match="small integrated GPU"):
        install.choose_backends("auto", weak, "Linux")
    assert install.choose_backends("vulkan", weak, "Linux") == ["vulkan"]
