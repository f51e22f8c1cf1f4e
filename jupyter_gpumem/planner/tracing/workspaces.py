"""Allowances for memory that oneDNN, cuBLAS and cuDNN take inside one operation, where no trace can see it.

cuDNN's workspace for a convolution counts as nothing, since torch falls back to an algorithm that fits.
"""

from __future__ import annotations

import os
import re
from typing import Any

import torch

from jupyter_gpumem.model.sizes import KIB

# Per layer and direction, in multiples of the layer's output. oneDNN keeps the gates, the states and the gradients
# of both, and pads the states to the input's width. `test_workspaces.py` holds the LSTM's against real
# steps. cuDNN keeps the gates and the states, and has not been measured.
RECURRENT = {torch.lstm: 16, torch.gru: 12, torch.rnn_tanh: 6, torch.rnn_relu: 6}


def cublas_workspace(generation: int | None) -> int:
    """As torch chooses it. Notebooks that want deterministic results set the variable."""
    pattern = r":(\d+):(\d+)"
    usual = ":4096:8" if (generation or 0) >= 9 else ":4096:2:16:8"
    chunks = re.findall(pattern, os.environ.get("CUBLAS_WORKSPACE_CONFIG", "")) or re.findall(pattern, usual)
    return sum(int(size) * KIB * int(count) for size, count in chunks)


def recurrent_workspace(function: Any, arguments: tuple[Any, ...], *, on_cuda: bool) -> int:
    """On the CPU only an LSTM of unpacked sequences is one operation."""
    is_packed = isinstance(arguments[3], (list, tuple))
    if not on_cuda and (function is not torch.lstm or is_packed):
        return 0
    data = arguments[0]
    state = arguments[2] if is_packed else arguments[1]
    state = state[-1] if function is torch.lstm else state  # of all layers and directions, by sample and unit
    rows = data.numel() // max(1, data.shape[-1])
    width = (max(data.shape[-1], state.shape[-1]) + state.shape[-1]) / 2
    return int(RECURRENT[function] * state.shape[0] * rows * width * data.element_size())


def unfolded_input(weight: torch.Tensor, output: torch.Tensor, data: torch.Tensor, *, is_transposed: bool) -> int:
    """Where cuDNN is switched off, torch lays out the window of each position of one sample as a column."""
    is_depthwise, window = weight.shape[1] == 1, weight.shape[2:].numel()
    positions = (data if is_transposed else output).shape[2:].numel()
    if is_depthwise or (window == 1 and data.shape[2:] == output.shape[2:]):
        return 0
    return weight.shape[1] * window * positions * output.element_size()


def convolution_scratch(tensors: list[torch.Tensor]) -> int:
    """On the CPU, oneDNN works on reordered copies of the inputs and the results."""
    return sum(tensor.numel() * tensor.element_size() for tensor in tensors if tensor.is_cpu)
