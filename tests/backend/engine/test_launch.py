"""What the engine is started with, on machines that are not this one."""

import platform
import shlex
from types import SimpleNamespace

import psutil
import pytest

from kvchat.backend.engine import builtin, cores, launch
from kvchat.backend.engine.cores import intel_fast_cores, thread_counts
from kvchat.backend.engine.fingerprint import arguments_digest
from kvchat.backend.engine.log import failure_in, layers_in
from kvchat.backend.engine.spec import resolve
from kvchat.backend.engine.state import running_engine, stop_engine
from kvchat.backend.engine.target import LocalTarget
from kvchat.backend.events import Notice, ignore
from kvchat.backend.gpu import detect
from kvchat.backend.gpu.devices import devices_in_use, list_devices, parse_devices
from kvchat.backend.gpu.installed import InstalledEngine, record_engine
from kvchat.backend.settings import EngineSettings
from tests.support.chats import Session, tiny
from tests.support.faulty import needs_posix
from tests.support.old_engine import use_vulkan
from tests.support.real_shapes import real_shape_model

GIB = 2**30


def commands(home, llama_server=None, context=None, **settings):
    """The kind and the arguments of each way to start the dense 8B shape, best first."""
    model = str(real_shape_model("dense-8b"))
    spec = resolve(
        home, LocalTarget(model, EngineSettings(**settings), context, llama_server), ignore
    )
    return [
        (
            each.kind,
            launch.command(home, spec, each, launch.contexts(spec, each).chosen, 1, home.run)[
                len(each.program) :
            ],
        )
        for each in launch.launches(spec, avoid_gpu=False)
    ]


def value(arguments, name):
    return arguments[arguments.index(name) + 1] if name in arguments else None


def become_mac(monkeypatch, arch, ram):
    monkeypatch.setattr(platform, "system", lambda: "Darwin")
    monkeypatch.setattr(platform, "machine", lambda: arch)
    monkeypatch.setattr(psutil, "virtual_memory", lambda: SimpleNamespace(total=ram * GIB))
    monkeypatch.setattr(detect, "sysctl", lambda name: "")


def test_on_a_mac_kvchat_chooses_the_layers(home, monkeypatch):
    become_mac(monkeypatch, "arm64", ram=6)
    (_, metal), (_, fallback) = commands(home)
    # Metal lends 4 GiB, of which 1 stays free, and a token takes 128 KiB.
    assert (value(metal, "--ctx-size"), value(metal, "--n-gpu-layers")) == ("23552", "33")
    assert value(fallback, "--n-gpu-layers") == "0"
    (_, partly), _ = commands(home, context=32_768)
    monkeypatch.setenv("LLAMA_API_KEY", "key")
    params = builtin.parse(partly)
    assert (params.n_gpu_layers, params.load_mode) == (24, 0)


def test_an_intel_mac_starts_on_the_cpu(home, monkeypatch):
    become_mac(monkeypatch, "x86_64", ram=16)
    ((_, arguments),) = commands(home)
    assert value(arguments, "--batch-size") == "512"


def install_listing(home, monkeypatch, *devices):
    lines = [f"  Vulkan{n}: {d} (4096 MiB, 4096 MiB free)\n" for n, d in enumerate(devices)]
    monkeypatch.setattr(launch, "list_devices", lambda *_: parse_devices("".join(lines)))
    record_engine(home, InstalledEngine(real_shape_model("dense-8b"), "vulkan", "1"))


def test_an_integrated_gpu_beside_a_card_adds_no_context(home, monkeypatch):
    install_listing(home, monkeypatch, "NVIDIA GeForce GTX 1650")
    alone = commands(home)[0]
    install_listing(home, monkeypatch, "AMD Radeon(TM) Graphics", "NVIDIA GeForce GTX 1650")
    assert commands(home)[0] == alone
    assert int(value(alone[1], "--ctx-size")) < 32_768 and "--n-gpu-layers" not in alone[1]


def test_a_weak_gpu_is_used_only_when_asked_for(home, monkeypatch):
    install_listing(home, monkeypatch, "Intel(R) UHD Graphics 620 (KBL GT2)")
    assert commands(home)[0][0] == "builtin"
    assert commands(home, "installed")[0][0] == commands(home, gpu_layers=99)[0][0] == "vulkan"


@needs_posix
def test_the_memory_of_rpc_servers_counts_and_their_addresses_change_no_state(
    home, monkeypatch, tmp_path
):
    program = tmp_path / "llama-server"
    program.write_text(
        '#!/bin/sh\necho "  MTL0: Apple M2 (1500 MiB, 1500 MiB free)"\n'
        '[ "$1" = --rpc ] && echo "  RPC0: $2 (8192 MiB, 8192 MiB free)"\n'
    )
    program.chmod(0o700)
    monkeypatch.setattr(launch, "_ram_bytes", lambda: 2 * GIB)
    remote = ("--rpc", "intel-box:50052")
    ((_, alone),) = commands(home, str(program))
    ((_, split),) = commands(home, str(program), extra_args=remote)
    assert int(value(alone, "--ctx-size")) < int(value(split, "--ctx-size")) == 32_768
    used = devices_in_use(list_devices(program, {}, remote), remote)
    assert [device.id for device in used] == ["RPC0", "MTL0"]
    assert arguments_digest(remote) == arguments_digest([])


def test_it_says_when_the_engine_leaves_layers_on_the_cpu(home, monkeypatch):
    use_vulkan(home, monkeypatch)
    monkeypatch.setenv("KVCHAT_ENGINE_EXTRA_ARGS", "--no-warmup")
    events = []
    model = str(real_shape_model("dense-8b"))
    with Session(home, tiny(model=model, ctx_size=10_240)) as session:
        session.chat.start_engine(events.append)
    (notice,) = (event.text for event in events if isinstance(event, Notice))
    held = running_engine(home).facts.gpu_layers
    assert 0 < held < 33 and notice.startswith(f"Only {held} of 33 layers fit on the GPU")
    assert "--ctx-size 7168" in notice


def test_layers_whose_experts_stay_in_ram_do_not_count_as_held():
    trial = "fit:   - CUDA0 (RTX 4060): 49 layers ({} overflowing),   6900 MiB used\n"
    log = trial.format(48) + trial.format(31) + "load_tensors: offloaded 49/49 layers to GPU\n"
    assert layers_in(log) == (18, 49)
    spec = SimpleNamespace(target=LocalTarget(None, EngineSettings()))
    card = parse_devices("  CUDA0: RTX 4060 (8000 MiB, 8000 MiB free)")
    on_card = launch.Launch("cuda", [], devices=card)
    notice = launch.partial_offload_notice(spec, on_card, f"using device CUDA0\n{log}", 32_768)
    assert notice == "Every layer is on the GPU, but 31 of them keep their experts in RAM."


@needs_posix
def test_a_config_file_that_the_engine_reads_is_part_of_the_fingerprint(home, tmp_path):
    config, program = tmp_path / "config.ini", tmp_path / "llama-server"
    engine = shlex.join(launch.BUILTIN_PROGRAM)
    program.write_text(
        f'#!/bin/sh\n[ "$1" = --list-devices ] && exit\n'
        f'[ -e "{config}" ] && echo "0.00.001 I using config file: {config}"\nexec {engine} "$@"\n'
    )
    program.chmod(0o700)

    def fingerprint():
        with Session(home, tiny(llama_server=str(program))) as session:
            session.chat.start_engine()
        found = running_engine(home).facts.fingerprint
        stop_engine(home)
        return found

    without = fingerprint()
    # What 0.1.0 stored: any other value would have every chat read again.
    assert without["arguments"] == "7ebb3c7c2a87b1a2f8a7ed729ecb040d"
    config.write_text("; two cards\n[*]\ntensor-split = 1,2  # the second is larger\n")
    assert fingerprint() == without
    config.write_text("[*]\ntensor-split = 1,2\nyarn-attn-factor = 1.2\n")
    assert fingerprint() != without


def test_a_missing_windows_library_gets_advice():
    log = "ImportError: DLL load failed while importing xllamacpp: Das Modul wurde nicht gefunden."
    assert "Visual C++ Redistributable" in failure_in(log)[1]


@pytest.mark.parametrize(
    ("allowed", "expected"), [(range(8), (2, 4)), ({1, 6}, (1, 1)), ({5, 6}, None)]
)
def test_intels_efficiency_cores_are_left_out(tmp_path, allowed, expected):
    files = {"cpu_core/cpus": "0-2,3"}
    for number, siblings in enumerate(["0-1", "0-1", "2-3", "2-3", "4", "5", "6", "7"]):
        files[f"system/cpu/cpu{number}/topology/thread_siblings_list"] = siblings
    assert intel_fast_cores(set(allowed), tmp_path) is None
    for name, text in files.items():
        (path := tmp_path / "sys/devices" / name).parent.mkdir(parents=True)
        path.write_text(f"{text}\n")
    assert intel_fast_cores(set(allowed), tmp_path) == expected


def test_apples_efficiency_cores_are_left_out(monkeypatch):
    monkeypatch.setattr(cores, "sys", SimpleNamespace(platform="darwin"))
    monkeypatch.setattr(cores, "usable_cores", lambda: 10)
    monkeypatch.setattr(detect, "sysctl", lambda name: "4" if "perflevel0" in name else "10")
    assert thread_counts() == (4, 4)
