"""Devices that no test machine has. Only the calls that would reach the hardware are fakes, on the real modules."""

import os
import sys
from contextlib import nullcontext
from types import SimpleNamespace

import pynvml
import pytest
import torch

from jupyter_gpumem.model.report import Cell, Report
from jupyter_gpumem.probes.counters import amdgpu
from jupyter_gpumem.probes.devices import Devices
from jupyter_gpumem.probes.frameworks.torch import access as torch_access
from jupyter_gpumem.recording.span import Span
from tests.support.kernel import GIB, MIB


def scan_storage_on(device):
    """The name that a scan gives to a storage on this device."""
    storage = SimpleNamespace(device=torch.device(device), nbytes=lambda: 1, data_ptr=lambda: 1)
    return torch_access.loaded_torch().describe_storage(storage)[0][2]


def report():
    devices = Devices(lambda what, error: pytest.fail(f"{what}: {error!r}"))
    span = Span(devices.read())
    memory = {name: span.usage(name, devices.describe(name, it, None)) for name, it in span.latest.items()}
    devices.close()
    return Report(Cell(1), memory)


@pytest.fixture(autouse=True)
def no_device_met(monkeypatch):
    monkeypatch.setattr(torch_access, "_loaded", None)


@pytest.fixture
def card(monkeypatch):
    """Puts a started card of 16 GiB behind `torch.cuda` or `torch.xpu`, with 1 GiB allocated and 2 GiB reserved."""

    def install(module, **properties):
        stats = {
            "allocated_bytes": {"all": {"current": GIB, "peak": GIB, "allocated": GIB}},
            "reserved_bytes": {"all": {"current": 2 * GIB}},
        }
        described = SimpleNamespace(name="Card", total_memory=16 * GIB, uuid="1234", **properties)
        monkeypatch.setattr(module, "is_initialized", lambda: True)
        monkeypatch.setattr(module, "device_count", lambda: 1)
        monkeypatch.setattr(module, "memory_stats_as_nested_dict", lambda index: stats)
        monkeypatch.setattr(module, "get_device_properties", lambda index: described)
        monkeypatch.setattr(module, "get_per_process_memory_fraction", lambda index: 1.0)
        monkeypatch.setattr(module, "device", nullcontext)

    return install


@pytest.fixture
def no_nvml_calls(monkeypatch):
    calls = []
    monkeypatch.setattr(pynvml, "nvmlInit", lambda: calls.append("nvmlInit"))
    yield
    assert calls == []


@pytest.fixture
def amd_files(monkeypatch, tmp_path, no_nvml_calls):
    monkeypatch.setattr(torch.version, "hip", "6.4.0")
    monkeypatch.setattr(amdgpu, "PCI_DEVICES", tmp_path)
    folder = tmp_path / "0000:c3:00.0"
    folder.mkdir()
    (folder / "mem_info_vram_total").write_text(f"{16 * GIB}\n")
    (folder / "mem_info_vram_used").write_text(f"{5 * GIB}\n")
    return folder


AMD_ADDRESS = {"pci_domain_id": 0, "pci_bus_id": 0xC3, "pci_device_id": 0}


def test_rocm_adds_up_to_the_drivers_figure(card, amd_files):
    card(torch.cuda, **AMD_ADDRESS)
    found = report()
    usage = found.memory[scan_storage_on("cuda:0")]
    assert (usage.after, usage.reserved, usage.device_used, usage.limit) == (GIB, 2 * GIB, 5 * GIB, 13 * GIB)
    assert (usage.context, usage.other_processes) == (None, None)
    assert "amd-smi shows 5.00 GiB = tensors 1.00 GiB + torch's cache 1.00 GiB + context and other" in str(found)
    assert "nvidia" not in str(found)


@pytest.mark.parametrize("fault", ["no address", "no file", "other memory"])
def test_rocm_without_the_drivers_figure_says_unknown(card, amd_files, fault):
    card(torch.cuda, **({} if fault == "no address" else AMD_ADDRESS))
    if fault == "no file":
        (amd_files / "mem_info_vram_used").unlink()
    if fault == "other memory":
        (amd_files / "mem_info_vram_total").write_text(f"{512 * MIB}\n")
    usage = report().memory["cuda:0"]
    assert (usage.after, usage.device_used, usage.limit) == (GIB, None, 16 * GIB)


def test_xpu(card, no_nvml_calls):
    card(torch.xpu)
    found = report()
    usage = found.memory[scan_storage_on("xpu:0")]
    assert (usage.after, usage.reserved, usage.limit, usage.device_used) == (GIB, 2 * GIB, 16 * GIB, None)
    assert list(found.memory) == ["ram", "xpu:0"]


@pytest.fixture
def mps(monkeypatch):
    """The calls that reached Metal, on a machine of 32 GiB."""
    calls = []
    figures = {"currentAllocatedMemory": GIB, "driverAllocatedMemory": 3 * GIB, "recommendedMaxMemory": 10 * GIB}
    for name, figure in {**figures, "emptyCache": None}.items():
        fake = lambda name=name, figure=figure: calls.append(name) or figure  # noqa: E731
        monkeypatch.setattr(torch._C, f"_mps_{name}", fake, raising=False)
    machine = SimpleNamespace(virtual_memory=lambda: SimpleNamespace(total=32 * GIB))
    monkeypatch.setattr("jupyter_gpumem.probes.frameworks.torch.mps.psutil", machine)
    monkeypatch.delenv("PYTORCH_MPS_HIGH_WATERMARK_RATIO", raising=False)
    return calls


def test_mps_is_not_started_by_us(mps):
    scan_storage_on("cpu")
    assert list(report().memory) == ["ram"]
    Devices().empty_caches()
    assert mps == []


@pytest.mark.parametrize(
    ("ratio", "limit", "source"),
    [(None, 17, "device"), ("0.5", 5, "PYTORCH_MPS_HIGH_WATERMARK_RATIO"), ("0.0", 32, "machine")],
)
def test_mps_once_a_scan_has_met_it(mps, monkeypatch, ratio, limit, source):
    if ratio:
        monkeypatch.setenv("PYTORCH_MPS_HIGH_WATERMARK_RATIO", ratio)
    name = scan_storage_on("mps:0")
    found = report()
    usage = found.memory[name]
    assert (usage.after, usage.reserved, usage.limit, usage.limit_source) == (GIB, 3 * GIB, limit * GIB, source)
    assert not usage.peak_exact
    assert "mps:0: tensors 1.00 GiB + torch's cache and Metal's own buffers 2.00 GiB" in str(found)
    Devices().empty_caches()
    assert mps[-1] == "emptyCache"


def test_mps_is_left_alone_in_a_forked_child(mps, monkeypatch):
    scan_storage_on("mps:0")
    monkeypatch.setattr(torch.mps, "_is_in_bad_fork", lambda: True)
    assert list(report().memory) == ["ram"]
    assert mps == []


def refuse(code):
    def query(*arguments, **keywords):
        raise pynvml.NVMLError(code)

    return query


def processes(pid, size):
    return lambda handle: [SimpleNamespace(pid=pid, usedGpuMemory=size)]


MEMORY, PROCESSES = "nvmlDeviceGetMemoryInfo", "nvmlDeviceGetComputeRunningProcesses"
NOTHING, CARD_ONLY = (None, None, None), (5 * GIB, None, None)
NVML_FAULTS = {
    "none": ({}, (5 * GIB, GIB, 2 * GIB)),
    "no library": ({"nvmlInit": refuse(pynvml.NVML_ERROR_LIBRARY_NOT_FOUND)}, NOTHING),
    "no driver": ({"nvmlInit": refuse(pynvml.NVML_ERROR_DRIVER_NOT_LOADED)}, NOTHING),
    "card not listed": ({"nvmlDeviceGetHandleByUUID": refuse(pynvml.NVML_ERROR_NOT_FOUND)}, NOTHING),
    "unified memory": ({MEMORY: refuse(pynvml.NVML_ERROR_NOT_SUPPORTED)}, NOTHING),
    "all zeros": ({MEMORY: lambda handle, version: SimpleNamespace(total=0, used=0, free=0)}, NOTHING),
    "no permission": ({PROCESSES: refuse(pynvml.NVML_ERROR_NO_PERMISSION)}, CARD_ONLY),
    "the host's process ids": ({PROCESSES: processes(-1, 3 * GIB)}, CARD_ONLY),
    "WDDM": ({PROCESSES: processes(os.getpid(), None)}, CARD_ONLY),
    "a stranger with our id": ({PROCESSES: processes(os.getpid(), MIB)}, CARD_ONLY),
}


@pytest.mark.parametrize("fault", NVML_FAULTS)
def test_what_nvml_cannot_tell_is_unknown(card, monkeypatch, fault):
    card(torch.cuda)
    working = {
        "nvmlInit": lambda: None,
        "nvmlShutdown": lambda: None,
        "nvmlDeviceGetHandleByUUID": lambda uuid: uuid,
        MEMORY: lambda handle, version: SimpleNamespace(total=16 * GIB, used=5 * GIB, free=11 * GIB),
        PROCESSES: processes(os.getpid(), 3 * GIB),
    }
    broken, expected = NVML_FAULTS[fault]
    for name, query in (working | broken).items():
        monkeypatch.setattr(pynvml, name, query)
    usage = report().memory["cuda:0"]
    assert (usage.device_used, usage.context, usage.other_processes) == expected
    assert usage.after == GIB
    assert usage.limit >= 13 * GIB


def test_without_the_nvml_binding(card, monkeypatch):
    card(torch.cuda)
    monkeypatch.setitem(sys.modules, "pynvml", None)
    found = report()
    assert found.to_dict()["memory"]["cuda:0"]["device_used"] is None
    assert "The whole card's use is unknown." in str(found)
