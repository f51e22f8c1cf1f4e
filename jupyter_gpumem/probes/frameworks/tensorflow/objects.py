"""Reads TensorFlow's and Keras's objects for a walk, without running an operation.

An operation would be recorded by the user's tape, and reading a variable can copy it. So sizes come from private
attributes, and the types from the modules that define them, whichever of those are loaded.
"""

from __future__ import annotations

import math
import sys
from collections import Counter
from collections.abc import Iterator
from enum import Enum, auto
from typing import Any, NamedTuple

from jupyter_gpumem.model.report import RAM
from jupyter_gpumem.probes.scan.ledger import Ledger, ModelState, Role, Tally


class Piece(Enum):
    TENSOR = auto()
    VARIABLE = auto()
    KERAS_VARIABLE = auto()
    SLICES = auto()
    TAPE = auto()
    LAYER = auto()
    OPTIMIZER = auto()
    MACHINERY = auto()  # large webs of objects that hold no data


_TYPES = {
    "tensorflow.python.framework.ops": {"EagerTensor": Piece.TENSOR}
    | dict.fromkeys(("Graph", "Operation", "SymbolicTensor"), Piece.MACHINERY),
    "tensorflow.python.ops.resource_variable_ops": {"BaseResourceVariable": Piece.VARIABLE},
    "tensorflow.python.framework.indexed_slices": {"IndexedSlices": Piece.SLICES},
    "tensorflow.python.eager.backprop": {"GradientTape": Piece.TAPE},
    "tensorflow.python.module.module": {"Module": Piece.LAYER},  # and so the layers of Keras 2
    "tensorflow.python.eager.context": {"Context": Piece.MACHINERY},
    "tensorflow.python.distribute.distribute_lib": {"StrategyBase": Piece.MACHINERY},
    "tensorflow.python.eager.polymorphic_function.polymorphic_function": {"Function": Piece.MACHINERY},
    "keras.src.backend.tensorflow.layer": {"TFLayer": Piece.LAYER},
    "keras.src.backend.tensorflow.optimizer": {"TFOptimizer": Piece.OPTIMIZER},
    "keras.src.backend.common.variables": {"Variable": Piece.KERAS_VARIABLE},
    "keras.src.backend.common.keras_tensor": {"KerasTensor": Piece.MACHINERY},
    "tf_keras.src.optimizers.optimizer": {"_BaseOptimizer": Piece.OPTIMIZER},
}
# Of a Keras layer's sixty private attributes, these lead to all its weights.
_LAYER_PARTS = {"_trainable_variables", "_non_trainable_variables", "_layers", "_operations", "optimizer"}
_LAYER_PARTS |= {"_trainable_weights", "_non_trainable_weights", "_self_tracked_trackables"}
_OPTIMIZER_PARTS = ("_variables", "_trainable_variables", "inner_optimizer")
_TRIVIAL = (type(None), bool, int, float, str)


class Buffer(NamedTuple):
    address: int
    bytes: int
    device: str
    shape: tuple[int, ...]


class Below(NamedTuple):
    values: list[Any]
    role: Role
    model: ModelState | None = None


def is_loaded() -> bool:
    return hasattr(sys.modules.get("tensorflow"), "GradientTape")


def pieces() -> Iterator[tuple[type, Piece]]:
    for module, names in _TYPES.items() if is_loaded() else ():
        for name, piece in names.items():
            if found := getattr(sys.modules.get(module), name, None):
                yield found, piece


def _device(name: str) -> str:
    kind, _, index = name.rpartition("device:")[2].partition(":")
    return RAM if kind in ("CPU", "") else f"{kind.lower()}:{index}"


def _size(shape: Any, dtype: Any) -> int:
    return int(math.prod(shape) * dtype.size) if dtype.is_numeric or dtype.is_bool else 0


def tensor_buffer(tensor: Any) -> Buffer:
    shape = tensor._shape_tuple() or ()
    size, device, address = _size(shape, tensor.dtype), _device(tensor.backing_device), id(tensor)
    if device == RAM and size >= 1024 and tensor.dtype.name != "bfloat16":
        # A reshaped tensor shares its buffer. On a GPU, asking for the address would wait for the device.
        address = sys.modules["numpy"].asarray(memoryview(tensor)).__array_interface__["data"][0]
    return Buffer(address, size, device, shape)


def variable_buffer(variables: dict[str, Any]) -> Buffer | None:
    """None for a variable that is half built, belongs to a graph, or may change its shape."""
    handle, shape, dtype = (variables.get(name) for name in ("_handle", "_shape", "_dtype"))
    if handle is None or shape is None or dtype is None or variables.get("_in_graph_mode"):
        return None
    return (
        Buffer(id(handle), _size(shape, dtype), _device(handle.device), (*shape,)) if shape.is_fully_defined() else None
    )


def note(
    ledger: Ledger,
    tally: Tally,
    piece: Piece | None,
    value: Any,
    variables: dict[str, Any],
    role: Role,
    model: ModelState | None,
) -> Below:
    """Enter one object in the ledger, and say where the walk goes on."""
    if piece is Piece.LAYER:
        # In training, these layers give another result, or have another effect, when they run again.
        tally.stateful |= not variables.keys().isdisjoint(("seed_generator", "_random_generator", "moving_mean"))
        is_keras = not _LAYER_PARTS.isdisjoint(variables)
        return Below([it for name, it in variables.items() if name in _LAYER_PARTS or not is_keras], role, model)
    if piece is Piece.OPTIMIZER:
        ledger.optimizers.add(type(value).__name__)
        return Below([variables.get(name) for name in _OPTIMIZER_PARTS], Role.OPTIMIZER)
    if piece is Piece.KERAS_VARIABLE:
        return Below([variables.get("_value")], role, model)
    if piece is Piece.SLICES:
        return Below([variables.get("_values"), variables.get("_indices")], Role.GRADIENTS)
    if piece is Piece.TAPE:
        if (record := variables.get("_tape")) is not None:  # `gradient()` drops it, unless it is persistent
            tally.has_tape = True
            kernels = sum(len(it.shape) > 1 for it in record.watched_variables())
            ledger.taped_layers = max(ledger.taped_layers, kernels)
    elif buffer := tensor_buffer(value) if piece is Piece.TENSOR else variable_buffer(variables):
        if piece is Piece.VARIABLE and (model is not None or variables.get("_trainable")):
            role = Role.PARAMETERS
            if model is not None:
                ledger.models.setdefault(buffer.address, []).append(model)
        ledger.add(buffer.address, buffer.bytes, buffer.device, role)
        ledger.shapes[buffer.address] = buffer.shape
        tally.blocks[buffer.address] = buffer.bytes
        tally.arrays += 1
    return Below([], role)


def public_parts(variables: dict[str, Any]) -> dict[str, Any]:
    """What the user's own layer keeps beside its weights."""
    return {name: it for name, it in variables.items() if name[:1] != "_" and type(it) not in _TRIVIAL}


def mark_gradients(ledger: Ledger) -> None:
    """TensorFlow's gradients are plain tensors. A list whose shapes are all those of weights is taken for them."""
    weights = Counter(shape for address, shape in ledger.shapes.items() if address in ledger.models)
    for tally in ledger.tallies if weights else ():
        if (tally.length or 0) > 1 and ledger.models.keys().isdisjoint(tally.blocks):
            dense = [it for it in tally.blocks if it in ledger.shapes and ledger.roles.get(it) is not Role.GRADIENTS]
            shapes = Counter(ledger.shapes[it] for it in dense)
            is_state = any(ledger.roles.get(it) is Role.OPTIMIZER for it in dense)
            if len(shapes) > 1 and shapes <= weights and not is_state:
                ledger.roles.update(dict.fromkeys(dense, Role.GRADIENTS))
