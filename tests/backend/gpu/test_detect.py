import os
import platform
from types import SimpleNamespace

import psutil
import pytest

from kvchat.backend.gpu import detect
from kvchat.backend.gpu.detect import Gpu
from kvchat.backend.gpu.devices import Device, devices_in_use, list_devices, parse_devices
from kvchat.backend.gpu.names import is_integrated, is_weak

GIB = 2**30


@pytest.fixture
def machine(monkeypatch):
    def become(system="Linux", arch="x86_64", ram=32, cores=8, cards=(), output=lambda *_: ""):
        monkeypatch.setattr(platform, "system", lambda: system)
        monkeypatch.setattr(platform, "machine", lambda: arch)
        monkeypatch.setattr(psutil, "virtual_memory", lambda: SimpleNamespace(total=ram * GIB))
        monkeypatch.setattr(psutil, "cpu_count", lambda logical: cores)
        monkeypatch.setattr(detect, "linux_gpus", lambda: list(cards))
        monkeypatch.setattr(detect, "_output", output)
        monkeypatch.setattr(detect, "metal_budget", lambda: None)

    return become


def test_nvidia_smi_is_read_with_its_gaps():
    assert detect.parse_nvidia_smi("RTX 4090, 24576, 8.9\nGB10, [N/A], [N/A]\n\n") == [
        Gpu("NVIDIA", "RTX 4090", 24 * GIB, 8.9),
        Gpu("NVIDIA", "GB10", None),
    ]


def test_an_nvidia_card_is_listed_once_even_with_an_old_driver(machine):
    intel = Gpu("Intel", "Intel GPU", None)
    machine(
        cards=[intel, Gpu("NVIDIA", "NVIDIA GPU", None)],
        output=lambda *command: "" if "compute_cap" in command[1] else "GTX 1080, 8192\n",
    )
    assert detect.detect_gpus() == [Gpu("NVIDIA", "GTX 1080", 8 * GIB), intel]


def test_linux_lists_real_cards_that_this_system_may_use(tmp_path):
    cards = {
        "renderD128": {"vendor": "0x1002\n", "mem_info_vram_total": f"{16 * GIB}\n"},
        "renderD129": {"vendor": "0x8086\n"},
        "renderD130": {"vendor": "0x1af4\n"},
        "renderD131": {"vendor": "0x10de\n"},
    }
    (tmp_path / "dev/dri").mkdir(parents=True)
    for node, files in cards.items():
        (device := tmp_path / "sys/class/drm" / node / "device").mkdir(parents=True)
        for name, text in files.items():
            (device / name).write_text(text)
    for node in list(cards)[:3]:
        (tmp_path / "dev/dri" / node).touch()
    expected = [Gpu("AMD", "AMD GPU", 16 * GIB), Gpu("Intel", "Intel GPU", None)]
    assert detect.linux_gpus(tmp_path) == expected


def test_windows_passes_over_virtual_displays():
    memory = "HardwareInformation.qwMemorySize"
    adapters = [
        {"DriverDesc": "Radeon", "MatchingDeviceId": r"PCI\VEN_1002&DEV_744C", memory: 20 * GIB},
        {"MatchingDeviceId": r"pci\ven_8086", memory: (8 * GIB).to_bytes(8, "little")},
        {"DriverDesc": "Remote Display Adapter", "MatchingDeviceId": "RdpIdd_IndirectDisplay"},
        {},
    ]
    expected = [Gpu("AMD", "Radeon", 20 * GIB), Gpu("Intel", "Intel GPU", 8 * GIB)]
    assert detect.windows_gpus(adapters) == expected


def test_metal_is_asked_what_it_lends(monkeypatch, tmp_path):
    devices = [{"name": "MTL0", "memory_total": 19 * GIB}, {"name": "CPU", "memory_total": 1}]
    (tmp_path / "xllamacpp.py").write_text(f"print('a log')\nget_device_info = lambda: {devices}")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=os.pathsep)
    monkeypatch.setattr(platform, "system", lambda: "Darwin")
    monkeypatch.setattr(platform, "machine", lambda: "arm64")
    monkeypatch.setattr(detect, "metal_budget", detect.metal_budget.__wrapped__)
    assert [gpu.memory_bytes for gpu in detect.detect_gpus()] == [19 * GIB]


def test_only_apple_silicon_counts_on_a_mac(machine):
    machine("Darwin", "arm64", 24, output=lambda *_: "Apple M3\n")
    assert detect.detect_gpus() == [Gpu("Apple", "Apple M3", 16 * GIB)]
    for chip in ("Intel(R) Core(TM) i9", "Apple M3 under Rosetta"):
        machine("Darwin", output=lambda *_, chip=chip: chip)
        assert detect.detect_gpus() == []


@pytest.mark.parametrize(
    ("name", "kind"),
    [
        ("NVIDIA GeForce RTX 4060 Laptop GPU", "card"),
        ("AMD Radeon RX 7900 XTX (RADV NAVI31)", "card"),
        ("AMD Radeon RX 6800M", "card"),
        ("AMD Radeon RX Vega 56 (RADV VEGA10)", "card"),
        ("AMD Radeon Graphics (RADV GFX1201)", "card"),
        ("Intel(R) Arc(tm) A770 Graphics (DG2)", "card"),
        ("Intel(R) Arc(TM) B580 Graphics", "card"),
        ("Intel(R) Graphics (BMG G21)", "card"),
        ("Intel(R) Arc(tm) Graphics (MTL)", "strong"),
        ("Intel(R) Arc(TM) 140V GPU (16GB)", "strong"),
        ("Intel(R) Arc(TM) B390 GPU", "strong"),
        ("AMD Radeon 780M Graphics (RADV PHOENIX)", "strong"),
        ("AMD Radeon(TM) 8060S Graphics", "strong"),
        ("AMD Radeon Graphics (RADV GFX1151)", "strong"),
        ("NVIDIA GB10", "strong"),
        ("Apple M1", "strong"),
        ("Intel(R) UHD Graphics 620 (KBL GT2)", "weak"),
        ("Intel(R) Iris(R) Xe Graphics", "weak"),
        ("Intel(R) Graphics (RPL-S)", "weak"),
        ("AMD Radeon(TM) Graphics", "weak"),
        ("AMD Radeon(TM) 610M", "weak"),
        ("AMD Radeon Vega 8 Graphics (RADV RAVEN)", "weak"),
        ("AMD Ryzen 9 7950X 16-Core Processor (RADV RAPHAEL_MENDOCINO)", "weak"),
    ],
)
def test_a_name_tells_a_card_from_an_integrated_gpu(name, kind):
    assert (is_integrated(name), is_weak(name)) == (kind != "card", kind == "weak")


@pytest.mark.parametrize(
    ("vendor", "chip", "slot", "memory", "weak"),
    [
        ("8086", "a7a0", "00:02.0", "", True),
        ("8086", "64a0", "00:02.0", "", False),
        ("8086", "56a0", "03:00.0", "", False),
        ("1002", "164e", "0e:00.0", GIB // 2, True),
        ("1002", "15bf", "c1:00.0", GIB // 2, False),
    ],
)
def test_linux_tells_a_weak_gpu_with_no_name(tmp_path, vendor, chip, slot, memory, weak):
    (tmp_path / "dev/dri").mkdir(parents=True)
    (tmp_path / "dev/dri/renderD128").touch()
    (device := tmp_path / "sys/class/drm/renderD128/device").mkdir(parents=True)
    files = {"vendor": f"0x{vendor}", "device": f"0x{chip}", "mem_info_vram_total": memory}
    for name, text in (files | {"uevent": f"DRIVER=x\nPCI_SLOT_NAME=0000:{slot}"}).items():
        (device / name).write_text(f"{text}\n")
    assert [gpu.weak for gpu in detect.linux_gpus(tmp_path)] == [weak]


@pytest.mark.parametrize(
    ("arguments", "used"),
    [
        ("", "CUDA0 CUDA1 Vulkan2"),
        ("--device Vulkan0,CUDA1", "Vulkan0 CUDA1"),
        ("-dev none", ""),
        ("--split-mode none --main-gpu 1", "CUDA1"),
    ],
)
def test_only_the_devices_that_the_engine_takes_count(arguments, used):
    names = {"CUDA0": "RTX 3060", "CUDA1": "RTX 3060", "Vulkan0": "Intel(R) UHD Graphics 770"}
    names |= {"Vulkan1": "RTX 3060", "Vulkan2": "AMD Radeon RX 7600"}
    listing = "".join(f"  {id}: {name} (8 MiB, 8 MiB free)\n" for id, name in names.items())
    devices = devices_in_use(parse_devices(listing), arguments.split())
    assert [device.id for device in devices] == used.split()


@pytest.mark.parametrize(
    ("hardware", "gibibytes", "name"),
    [
        ({"ram": 128}, 64, "qwen3.6-35b-a3b"),
        ({"ram": 16}, 8, "qwen3.5-4b"),
        ({"cores": 2}, 16, "qwen3.5-2b"),
        ({"ram": 2}, 1, "smollm2-135m"),
        ({"cards": [Gpu("AMD", "integrated", GIB // 2)], "ram": 16}, 8, "qwen3.5-4b"),
        ({"cards": [Gpu("AMD", "one", 8 * GIB)], "ram": 16}, 8, "qwen3.5-9b"),
        ({"cards": [Gpu("AMD", "one", 12 * GIB)], "ram": 8}, 12, "gemma-4-12b"),
        ({"cards": [Gpu("AMD", "one", 12 * GIB)], "ram": 16}, 12, "gemma-4-26b-a4b"),
        ({"cards": [Gpu("AMD", "one", 12 * GIB)]}, 12, "qwen3.6-35b-a3b"),
        ({"cards": [Gpu("Apple", "M2", 12 * GIB)], "ram": 16}, 12, "gemma-4-12b"),
        ({"cards": [Gpu("AMD", "two", 12 * GIB)] * 2}, 24, "qwen3.8-27b"),
    ],
)
def test_what_a_machine_can_hold_and_what_it_runs_well(machine, hardware, gibibytes, name):
    machine(**hardware)
    assert (detect.model_memory(), detect.recommended_model().name) == (gibibytes * GIB, name)


def test_the_engines_own_listing_is_read():
    listing = (
        "Available devices:\r\n"
        "  CUDA0: NVIDIA RTX 4090 (24576 MiB, 1024 MiB free)\r\n"
        "  Vulkan1: llvmpipe (LLVM 15.0.6, 256 bits) (2048 MiB, 2048 MiB free)\r\n"
        "  BLAS: MKL (0 MiB, 0 MiB free)\r\n"
    )
    assert parse_devices(listing) == [
        Device("CUDA0", "NVIDIA RTX 4090", "cuda", 24 * GIB, GIB, software=False),
        Device("Vulkan1", "llvmpipe (LLVM 15.0.6, 256 bits)", "vulkan", 2 * GIB, 2 * GIB, True),
    ]


def test_a_program_that_cannot_run_has_no_devices(tmp_path):
    assert list_devices(tmp_path / "absent", {}) == []
