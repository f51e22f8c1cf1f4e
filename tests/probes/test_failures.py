import sys
from dataclasses import replace

import numpy as np
import pytest
import torch

from jupyter_gpumem.model.evidence import Failure
from jupyter_gpumem.model.sizes import GIB, MIB
from jupyter_gpumem.probes.failures import describe_failure, status_of


class ResourceExhaustedError(Exception):
    def __init__(self, message):
        super().__init__()
        self._message = message


class InternalError(Exception):
    pass


CupyError = type("OutOfMemoryError", (MemoryError,), {"__module__": "cupy.cuda.memory"})
CUDA = (
    "CUDA out of memory. Tried to allocate 20.00 MiB. GPU 1 has a total capacity of 14.75 GiB."
    " Of the allocated memory 14.00 GiB is allocated by PyTorch, and 512.00 MiB is reserved by PyTorch but unallocated."
)
OLD_CUDA = (
    "CUDA out of memory. Tried to allocate 2.00 GiB (GPU 0; 15.00 GiB total capacity; 12.00 GiB already allocated;"
    " 1.00 GiB free; 13.00 GiB reserved in total by PyTorch)"
)
FORMS = [
    (
        torch.cuda.OutOfMemoryError(CUDA),
        Failure("cuda:1", requested_bytes=20 * MIB, allocated_bytes=14 * GIB, cached_bytes=512 * MIB),
    ),
    (RuntimeError(OLD_CUDA), Failure("cuda:0", requested_bytes=2 * GIB, allocated_bytes=12 * GIB, cached_bytes=GIB)),
    (
        RuntimeError("Allocation on device 0 would exceed allowed memory.\nRequested   : 1.00 GiB"),
        Failure("cuda:0", requested_bytes=GIB),
    ),
    (
        RuntimeError("XPU out of memory. Tried to allocate 1.00 GiB. GPU 0 has"),
        Failure("xpu:0", requested_bytes=GIB, can_expand_segments=False),
    ),
    (
        RuntimeError("DefaultCPUAllocator: not enough memory: you tried to allocate 4096 bytes."),
        Failure("ram", requested_bytes=4096),
    ),
    (
        RuntimeError("MPS backend out of memory. Tried to allocate 256 MB on private pool."),
        Failure("mps:0", requested_bytes=256 * MIB),
    ),
    (RuntimeError("CUDA error: out of memory"), Failure(None)),
    (
        RuntimeError("HIP out of memory. Tried to allocate 2.00 MiB. GPU 0 has"),
        Failure("cuda:0", requested_bytes=2 * MIB),
    ),
    (
        ResourceExhaustedError("OOM when allocating tensor with shape[32,512] and type float on /device:GPU:0"),
        Failure("gpu:0", requested_bytes=32 * 512 * 4, shape=(32, 512), dtype="float32"),
    ),
    (
        CupyError("Out of memory allocating 1,073,741,824 bytes (allocated so far: 0 bytes)."),
        Failure(None, requested_bytes=GIB),
    ),
    (MemoryError(), Failure("ram")),
    (RuntimeError("Invalid buffer size: 16.00 GB"), Failure("mps:0", requested_bytes=16 * GIB)),
    (RuntimeError("CUDA driver error: out of memory"), Failure(None)),
    (RuntimeError("cuDNN error: CUDNN_STATUS_ALLOC_FAILED"), Failure(None)),
    (
        RuntimeError('NVML_SUCCESS == r INTERNAL ASSERT FAILED at "c10/cuda/CUDACachingAllocator.cpp":995'),
        Failure(None, is_certain=False),
    ),
    (RuntimeError("DataLoader worker (pid 7) is killed by signal: Killed."), Failure("ram", is_certain=False)),
    (
        InternalError("Failed copying from /device:CPU:0 to /device:GPU:1: Dst tensor is not initialized."),
        Failure("gpu:1"),
    ),
    (
        InternalError("Failed copying from /device:GPU:0 to /device:CPU:0: Dst tensor is not initialized."),
        Failure("ram"),
    ),
]


@pytest.mark.parametrize(("error", "expected"), FORMS)
def test_each_form_is_read_bare_chained_and_wrapped(error, expected):
    chained = ValueError("training failed")
    chained.__cause__ = error
    for outer in (error, chained, Exception("worker failed", [error])):
        assert (status_of(outer), describe_failure(outer)) == ("oom", expected)


@pytest.mark.parametrize(
    "allocate", [lambda size: torch.empty(size, dtype=torch.uint8), lambda size: np.empty(size, "u1")]
)
def test_real_failures_give_the_size_that_was_asked_for(allocate):
    with pytest.raises((RuntimeError, MemoryError)) as caught:
        allocate(2**58)
    assert replace(describe_failure(caught.value), shape=None, dtype=None) == Failure("ram", requested_bytes=2**58)


@pytest.mark.parametrize(
    "error",
    [
        ValueError("CUDA out of memory"),
        RuntimeError("shapes differ"),
        KeyError(CUDA),
        RuntimeError("Invalid buffer size: 3"),
        InternalError("Blas GEMM launch failed"),
        RuntimeError("DataLoader worker (pid 7) is killed by signal: Aborted."),
    ],
)
def test_other_errors_are_not_taken_for_one(error):
    assert (status_of(error), describe_failure(error)) == ("error", None)


XLA = "RESOURCE_EXHAUSTED: Out of memory allocating 4096 bytes."


@pytest.mark.parametrize(
    ("error", "in_use", "device"),
    [
        (RuntimeError(XLA), ["ram", "cuda:0"], "ram"),
        (RuntimeError(XLA), ["ram", "cuda:0", "jax:1"], "jax:1"),
        (RuntimeError(XLA), ["ram", "jax:0", "jax:1"], None),
        (ResourceExhaustedError(XLA), ["ram", "cuda:1", "gpu:0"], "gpu:0"),
        (RuntimeError("CUDA error: out of memory"), ["ram", "gpu:0", "cuda:1"], "cuda:1"),
    ],
)
def test_an_error_that_names_no_device_goes_to_one_of_its_own_framework(error, in_use, device):
    assert describe_failure(error, in_use).device == device


@pytest.mark.parametrize(
    ("platform", "rocm", "setting", "can"),
    [
        ("linux", None, "", True),
        ("linux", "7.0.1", "max_split_size_mb:128", True),
        ("linux", "6.4.0", "", False),
        ("win32", None, "", False),
        ("linux", None, "backend:cudaMallocAsync", False),
        ("linux", None, "max_split_size_mb:128, expandable_segments: True", False),
    ],
)
def test_expandable_segments_are_advised_only_where_they_exist_and_are_off(monkeypatch, platform, rocm, setting, can):
    monkeypatch.setenv("PYTORCH_CUDA_ALLOC_CONF", setting)
    monkeypatch.delattr(torch._C, "_accelerator_getAllocatorSettings", raising=False)  # as in older versions
    monkeypatch.setattr(torch.version, "hip", rocm)
    with monkeypatch.context() as patch:
        patch.setattr(sys, "platform", platform)
        failure = describe_failure(RuntimeError(CUDA))
    assert failure.can_expand_segments == can
