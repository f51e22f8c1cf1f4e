"""Follows every torch operation of a step, and notes when each storage is made and freed.

Operations run on fake tensors, which have a shape and no data. Small ones on known CPU values run for real, so
that samplers, tokenizers and checks of an attention mask work as they always do. Whatever a real operation writes
into the user's tensors is put back.

torch has no public interface to dispatch modes or fake tensors.
"""

from __future__ import annotations

import itertools
import tracemalloc
import weakref
from collections.abc import Callable, Iterator
from functools import cache, partial
from typing import Any

import torch
from torch._subclasses.fake_tensor import (
    DataDependentOutputException,
    DynamicOutputShapeException,
    FakeTensor,
    FakeTensorMode,
)
from torch.utils._python_dispatch import TorchDispatchMode

from jupyter_gpumem.model.sizes import MIB
from jupyter_gpumem.planner.tracing.errors import NO_GPU, TraceError
from jupyter_gpumem.planner.tracing.places import Places
from jupyter_gpumem.planner.tracing.repeats import fake_of, run_remembered
from jupyter_gpumem.planner.tracing.timeline import ALLOWANCE, MARK, OUTSIDE, UPDATE, Block, ModulePlace, Role
from jupyter_gpumem.planner.tracing.workspaces import convolution_scratch, unfolded_input

aten = torch.ops.aten

_REAL_RESULT_BYTES, _REAL_TOTAL_BYTES = 4 * MIB, 32 * MIB
_TINY_BYTES = 1024  # a smaller result is computed even where the total is used up
_ROLES: dict[str, Role] = {"forward": "activations", "backward": "other", "optimizer": "optimizer"}
_DEVICE = torch.ops.prim.device.default
_ATTENTION = aten._scaled_dot_product_efficient_attention.default
_CUTS = {aten.slice.Tensor, aten.split.Tensor, aten.split_with_sizes.default, aten.unbind.int}
_CONVOLUTIONS = {aten.convolution.default, aten.convolution_backward.default}
_CUDA_ONLY = {_ATTENTION, aten._scaled_dot_product_efficient_attention_backward.default}


def tensors_in(value: Any) -> Iterator[torch.Tensor]:
    if isinstance(value, torch.Tensor):
        yield value
    elif type(value) in (list, tuple):
        for item in value:
            yield from tensors_in(item)


def map_tensors(change: Callable[[torch.Tensor], Any], value: Any) -> Any:
    if isinstance(value, torch.Tensor):
        return change(value)
    if type(value) in (list, tuple):
        return type(value)([map_tensors(change, item) for item in value])
    if type(value) is dict:
        return {key: map_tensors(change, item) for key, item in value.items()}
    return value


def storage_key(tensor: torch.Tensor) -> int:
    return int(tensor.untyped_storage()._cdata) if tensor.layout is torch.strided else id(tensor)


@cache
def _written_arguments(operation: Any) -> tuple[tuple[int, str], ...]:
    # Batch norm updates its running statistics, and its schema does not say so.
    return tuple(
        (position, argument.name)
        for position, argument in enumerate(operation._schema.arguments)
        if (argument.alias_info and argument.alias_info.is_write) or argument.name in ("running_mean", "running_var")
    )


def _check_is_whole(whole_side: int, tensor: torch.Tensor, parts: Any) -> None:
    def has_it(candidate: torch.Tensor) -> bool:
        return any(side % whole_side == 0 for side in candidate.shape)

    if has_it(tensor) and not all(map(has_it, tensors_in(parts))):
        raise TraceError("The step works through its batch in parts.")


def _written_tensors(operation: Any, arguments: Any, keywords: dict[str, Any]) -> list[torch.Tensor]:
    written: list[torch.Tensor] = []
    for position, name in _written_arguments(operation):
        written += tensors_in(arguments[position] if position < len(arguments) else keywords.get(name))
    return written


def _reads_a_flag(operation: Any, arguments: Any) -> bool:
    return operation is aten._local_scalar_dense.default and arguments[0].dtype is torch.bool


class Tracker(TorchDispatchMode):
    def __init__(
        self, fake_mode: FakeTensorMode, device: torch.device, places: Places, *, real: bool, in_ram: bool
    ) -> None:
        super().__init__()
        self.fake_mode, self.device, self.places, self.real = fake_mode, device, places, real
        self.says_no = False  # to `if tensor:`, where the value is unknown
        self.whole_side = 0  # no tensor may be cut along a multiple of it
        self.in_ram = in_ram  # False when the CPU only stands in for a GPU
        self.old_arrays: list[tuple[int, int]] = []
        self.fakes: list[weakref.ref[Any]] = []  # the storages of all fake tensors that the step has seen
        self._allowances: list[Block] = []
        self._is_preparing = False
        self.phase = "forward"
        self.blocks: list[Block] = []
        self._clock = itertools.count(1)
        self._made: dict[int, tuple[Block, weakref.ref[Any]]] = {}
        self._node_places: dict[int, ModulePlace] = {}
        self._real_bytes = 0
        self._unknown: dict[int, weakref.ref[Any]] = {}  # real storages that a fake operation wrote to
        self._undo: dict[int, Callable[[], object]] = {}

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # a trace compiles nothing, and the guard against it is slow

    def block_of(self, tensor: torch.Tensor) -> Block | None:
        """The block of a tensor that the step made."""
        made = self._made.get(storage_key(tensor))
        return made[0] if made else None

    def fake_like(self, tensor: torch.Tensor, device: torch.device | None = None) -> torch.Tensor:
        with torch._C.DisableTorchFunction():
            if tensor.layout is not torch.strided:
                return self.fake_mode.from_tensor(tensor)
            fake = fake_of(self.fake_mode, tensor.shape, tensor.stride(), tensor.dtype, device or tensor.device)
            self.fakes.append(weakref.ref(fake.untyped_storage()))
            return fake

    def begin_preparation(self) -> None:
        """Until torch's first call, follow what NumPy and Python allocate while the step builds its batch."""
        self._is_preparing = self.in_ram and not tracemalloc.is_tracing()
        if self._is_preparing:
            tracemalloc.start()

    def end_preparation(self) -> None:
        if self._is_preparing:
            self._is_preparing, peak = False, tracemalloc.get_traced_memory()[1]
            tracemalloc.stop()
            self.blocks.insert(
                0, Block(peak, "other", phase="forward", born=0.25, died=0.5, operation="preparing the batch")
            )

    def allow(self, size: int, *, lasts: bool = False) -> None:
        """Count memory that an operation takes unseen. One that `lasts` is kept for the backward pass."""
        if size:
            place = self.places.running()
            self.blocks.append(
                Block(size, "other", phase=self.phase, born=next(self._clock), operation=ALLOWANCE, place=place)
            )
            self._allowances.append(self.blocks[-1])
            if not lasts:
                self._allowances.pop().died = next(self._clock)

    def mark(self) -> None:
        moment = next(self._clock)
        self.blocks.append(Block(0, "other", phase=self.phase, born=moment, died=moment + 0.5, operation=MARK))

    def close(self) -> None:
        """Stop the clock, and undo what real operations did to the user's tensors and generators."""
        self.end_preparation()
        for block in self._allowances:
            block.died = next(self._clock)
        self._made.clear()
        while self._undo:
            self._undo.popitem()[1]()

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is _DEVICE:
            return args[0].fake_device
        self.end_preparation()
        kwargs = kwargs or {}
        with torch._C.DisableTorchFunction():
            inputs = list(tensors_in([args, list(kwargs.values())]))
            if func is aten.add.Tensor and self._is_sum_of_gradients(args[0]):
                func = aten.add_.Tensor
            result = self._run(func, args, kwargs, inputs)
            if self.whole_side and func in _CUTS:
                _check_is_whole(self.whole_side, args[0], result)
            self._note_results(func, inputs, result)
            if func is aten._softmax_backward_data.default and not self.in_ram:  # CUDA first multiplies its arguments
                self._note(self.fake_like(result), "softmax_backward_data")
            if func in _CONVOLUTIONS:
                self.allow(self._convolution_bytes(func, args, inputs, result))
        return result

    def _note_results(self, func: Any, inputs: list[torch.Tensor], result: Any) -> None:
        # `torch.tensor` and `torch.from_numpy` show their new tensors only here.
        is_fresh = func is aten.lift_fresh.default and self._is_new(result.untyped_storage())
        if func.is_view and not is_fresh:
            return
        old = set() if is_fresh else set(map(storage_key, inputs))
        for tensor in tensors_in(result):
            if tensor.layout is torch.strided and storage_key(tensor) not in old:
                self._note(tensor, func.overloadpacket.__name__.strip("_"))

    def _convolution_bytes(self, func: Any, args: Any, inputs: list[torch.Tensor], result: Any) -> int:
        """The scratch that a convolution takes inside its kernel."""
        if self.in_ram:
            return convolution_scratch([*inputs, *tensors_in(result)])
        if torch.backends.cudnn.enabled:
            return 0
        if func is aten.convolution.default:
            return unfolded_input(args[1], result, args[0], is_transposed=args[6])
        return unfolded_input(args[2], args[0], args[1], is_transposed=args[7])

    def _is_sum_of_gradients(self, value: Any) -> bool:
        """Autograd adds to the running sum of a shared weight's gradients in place, but not under a dispatch mode."""
        node = torch._C._current_autograd_node()
        if not node or torch.is_grad_enabled() or not isinstance(value, FakeTensor):
            return False
        block = self.block_of(value)
        if not block or (block.phase, block.operation) != ("backward", "add"):
            return False
        weights = (getattr(function, "variable", None) for function, _ in node.next_functions)
        return any(weight is not None and weight.shape == value.shape for weight in weights)

    def _is_new(self, storage: Any) -> bool:
        """One over a NumPy array is not resizable, and may be a slice of data that was there before."""
        if storage.resizable():
            return True
        return self.in_ram and not any(start <= storage.data_ptr() < end for start, end in self.old_arrays)

    def _run(self, func: Any, args: Any, kwargs: dict[str, Any], inputs: list[torch.Tensor]) -> Any:
        written = _written_tensors(func, args, kwargs)
        all_real = not any(isinstance(tensor, FakeTensor) for tensor in inputs)
        if all_real and inputs and (func.is_view or torch.Tag.inplace_view in func.tags):
            return func(*args, **kwargs)
        if self.real and func in _CUDA_ONLY and self.device.type == "cpu":
            return self._attend_on_cpu(func, args, kwargs)
        if self.real or func.namespace == "profiler":
            return self._run_real(func, args, kwargs, written)
        is_known = all_real and self._has_known_cpu_values(func, kwargs, inputs)
        return self._run_fake_first(func, args, kwargs, written, is_known=is_known)

    def _has_known_cpu_values(self, func: Any, kwargs: dict[str, Any], inputs: list[torch.Tensor]) -> bool:
        """Whether an operation whose inputs are all real could run on the CPU, and give true values."""
        return (
            all(tensor.is_cpu and storage_key(tensor) not in self._unknown for tensor in inputs)
            and (kwargs.get("device") is None or kwargs["device"].type == "cpu")
            and not kwargs.get("pin_memory")
            and func not in _CUDA_ONLY
        )

    def _run_fake_first(
        self, func: Any, args: Any, kwargs: dict[str, Any], written: list[torch.Tensor], *, is_known: bool
    ) -> Any:
        """With `is_known`, it then runs for real if the fake run needs the values, or shows a small result."""
        try:
            result = self._run_fake(func, args, kwargs)
        except (DataDependentOutputException, DynamicOutputShapeException):
            if is_known:
                return self._run_real(func, args, kwargs, written)
            if self.phase == "optimizer" and func is aten._local_scalar_dense.default:
                return 1  # Adafactor and its kin read norms, which scale the update and not its size
            if self.says_no and (func is aten.equal.default or _reads_a_flag(func, args)):
                return False
            raise
        size = sum(tensor.numel() * tensor.element_size() for tensor in tensors_in([result, written]))
        if is_known and self._has_room_for(size):
            return self._run_real(func, args, kwargs, written)
        for tensor in written:
            if not isinstance(tensor, FakeTensor):
                key = storage_key(tensor)
                self._unknown[key] = weakref.ref(tensor.untyped_storage(), partial(self._unknown.pop, key))
        return result

    def _has_room_for(self, real_bytes: int) -> bool:
        if real_bytes < _TINY_BYTES:
            return True
        return real_bytes <= _REAL_RESULT_BYTES and self._real_bytes <= _REAL_TOTAL_BYTES

    def _run_fake(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        originals = {}
        if func is aten.index.Tensor:
            args = (args[0], [index for mask in args[1] for index in self._positions(mask)])

        def as_fake(tensor: torch.Tensor) -> torch.Tensor:
            if isinstance(tensor, FakeTensor):
                return tensor
            fake = self.fake_like(tensor)
            originals[id(fake)] = tensor
            return fake

        args, kwargs = map_tensors(as_fake, (tuple(args), kwargs))
        if (device := kwargs.get("device")) and device.type == "cuda" and self.device.type != "cuda":
            # Without a GPU, autograd on a fake CUDA tensor aborts the process.
            raise TraceError(NO_GPU)
        result = run_remembered(self.fake_mode, func, args, kwargs)
        return map_tensors(lambda tensor: originals.get(id(tensor), tensor), result) if originals else result

    def _positions(self, index: torch.Tensor | None) -> list[torch.Tensor | None]:
        """A mask whose values are known selects a known number of rows, also from a fake tensor."""
        if index is None or isinstance(index, FakeTensor) or storage_key(index) in self._unknown:
            return [index]
        return list(index.nonzero(as_tuple=True)) if index.dtype is torch.bool and index.is_cpu else [index]

    def _run_real(self, func: Any, args: Any, kwargs: dict[str, Any], written: list[torch.Tensor]) -> Any:
        for tensor in written:
            key = storage_key(tensor)
            if key not in self._made and key not in self._undo and tensor.layout is torch.strided:
                storage = tensor.untyped_storage()
                self._undo[key] = partial(storage.copy_, storage.clone())
        for generator in (*args, *kwargs.values()):
            if isinstance(generator, torch.Generator) and id(generator) not in self._undo:
                self._undo[id(generator)] = partial(generator.set_state, generator.get_state())
        return func(*args, **kwargs)

    def _attend_on_cpu(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        """The tensors that the CUDA kernel makes. Only the forward result needs its values: no weight is updated."""
        result = map_tensors(
            lambda fake: torch.empty_strided(fake.shape, fake.stride(), dtype=fake.dtype).zero_(),
            self._run_fake(func, args, kwargs),
        )
        if func is _ATTENTION:
            query, key, value, mask = args[:4]
            causal = len(args) > 6 and args[6]
            attend = torch.nn.functional.scaled_dot_product_attention
            result[0].copy_(
                attend(query, key, value, mask, is_causal=causal, scale=kwargs.get("scale"), enable_gqa=True)
            )
        return result

    def _owner(self, running: ModulePlace) -> ModulePlace:
        """Scratch of the backward pass belongs to the module whose operation it goes back through."""
        if self.phase == "forward":  # autograd has numbered this operation's node already
            self._node_places.setdefault(torch._C._autograd._get_sequence_nr() - 1, running)
        elif running is OUTSIDE and (node := torch._C._current_autograd_node()):
            return self._node_places.get(node._sequence_nr(), OUTSIDE)
        return UPDATE if self.phase == "optimizer" else running

    def _note(self, tensor: torch.Tensor, operation: str) -> None:
        storage = tensor.untyped_storage()
        key, size = storage._cdata, storage.nbytes()
        if key in self._made:
            return
        place = self.places.running()
        # A module runs in the backward pass only to make its checkpointed activations again.
        role = _ROLES[self.phase] if place is OUTSIDE else "activations"
        block = Block(
            size, role, phase=self.phase, born=next(self._clock), operation=operation, place=self._owner(place)
        )
        block.shape = tuple(tensor.shape)
        real_bytes = 0 if isinstance(tensor, FakeTensor) else size
        self._real_bytes += real_bytes
        if isinstance(tensor, FakeTensor):
            self.fakes.append(weakref.ref(storage))

        def freed(_: object) -> None:
            block.died = next(self._clock)
            self._real_bytes -= real_bytes
            self._made.pop(key, None)

        self._made[key] = block, weakref.ref(storage, freed)
        if tensor.device == self.device:
            self.blocks.append(block)
