"""Turns the user's step into a timeline of blocks, and leaves their objects as they were."""

from __future__ import annotations

import sys
import sysconfig
import traceback
import weakref
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch._subclasses import fake_tensor

from jupyter_gpumem.model.sizes import KIB, MIB
from jupyter_gpumem.planner.tracing.as_cuda import AsCuda, autocast_redirected
from jupyter_gpumem.planner.tracing.errors import NO_GPU, TraceError
from jupyter_gpumem.planner.tracing.files import FileGuard
from jupyter_gpumem.planner.tracing.stand_ins import StandIns, random_state_kept
from jupyter_gpumem.planner.tracing.surroundings import Surroundings, refuse_leftovers
from jupyter_gpumem.planner.tracing.timeline import NEVER, Block, Step
from jupyter_gpumem.planner.tracing.tracker import Tracker, storage_key, tensors_in

Variant = Callable[[], AbstractContextManager[object]]

_PRODUCTS = ("mm", "addmm", "bmm", "baddbmm", "convolution", "convolution_backward")
_WORKSPACE_BYTES = 8 * MIB + 128 * KIB
_LIBRARIES = (sysconfig.get_path("purelib"), sysconfig.get_path("stdlib"), str(Path(__file__).parent))


class Tracer:
    def __init__(
        self,
        step: Callable[..., Any],
        model: torch.nn.Module,
        optimizer: torch.optim.Optimizer | None,
        target: str | None,
        measure: bool,
    ) -> None:
        self.step, self.model, self.optimizer, self.measure = step, model, optimizer, measure
        weights: Counter[torch.device] = Counter()
        for parameter in model.parameters():
            weights[parameter.device] += parameter.numel() * parameter.element_size()
        home = max(weights, key=weights.__getitem__, default=torch.device("cpu"))
        self.spread = len(weights) > 1
        self.as_cuda = target == "cuda" and home.type != "cuda"
        self.device = torch.device("cpu") if self.as_cuda or home.type == "meta" else home
        self.for_cuda = self.as_cuda or home.type == "cuda"
        if measure and home != self.device:
            raise ValueError(f"measure=True runs the model on {self.device}, but its weights are on {home}.")
        self._fake_mode = fake_tensor.FakeTensorMode(allow_non_fake_inputs=True, allow_fallback_kernels=False)
        self._files = FileGuard()
        self._fakes: list[weakref.ref[Any]] = []
        self._updates: dict[frozenset[int], tuple[list[Block], list[Block]]] = {}

    def trace(self, sizes: Mapping[str, Any], variant: Variant = nullcontext) -> Step:
        """One step at these sizes. `variant` is entered around the forward pass, and may alter the model."""
        with self._sandbox(real=self.measure) as (tracker, stand_ins):
            try:
                with tracker, stand_ins, torch.enable_grad():
                    with variant():
                        tracker.begin_preparation()
                        loss = self.step(**sizes)
                    self._check(loss)
                    tracker.phase = "backward"
                    if loss.requires_grad:
                        loss.backward()
                    del loss
            except TraceError:
                raise
            except Exception as error:
                if any(sign in str(error) for sign in ("not compiled with CUDA", "no NVIDIA driver", "No CUDA GPUs")):
                    raise TraceError(NO_GPU) from None
                if reason := _obstacle(error):
                    raise TraceError(_explain(reason, error)) from None
                raise
            trained = set()
            for key, (_, stand_in) in stand_ins.pairs.items():
                if stand_in.requires_grad and stand_in.grad is not None:
                    trained.add(key)
                    if block := tracker.block_of(stand_in.grad):
                        block.role = "gradients"
            resident = self._resident(stand_ins)
        if (key_set := frozenset(trained)) not in self._updates:
            self._updates[key_set] = self._trace_update(key_set)
        return Step(resident, tracker.blocks, *self._updates[key_set], self._workspaces(tracker.blocks))

    def check_nothing_is_left(self) -> None:
        """After the last trace."""
        if left := {it._cdata for it in (reference() for reference in self._fakes) if it is not None}:
            refuse_leftovers(self.step, lambda it: type(it) is fake_tensor.FakeTensor and storage_key(it) in left)

    @contextmanager
    def _sandbox(self, *, real: bool) -> Iterator[tuple[Tracker, StandIns]]:
        with ExitStack() as exits:
            exits.enter_context(random_state_kept())
            if "torch._dynamo" in sys.modules:  # a compiled model would compile again, for the stand-ins
                exits.enter_context(torch.compiler.set_stance("force_eager"))
            if self.as_cuda:
                exits.enter_context(autocast_redirected())
            tracker = Tracker(
                self._fake_mode, self.device, real=real, in_ram=not self.for_cuda and self.device.type == "cpu"
            )
            exits.callback(lambda: self._fakes.extend(it for it in tracker.fakes if it() is not None))
            surroundings = Surroundings(self.step, exits)
            tracker.old_arrays = surroundings.arrays
            self._files.enter(exits)
            stand_ins = StandIns(tracker, AsCuda(tracker) if self.as_cuda else None, exits)
            stand_ins.move_into(self.model)
            if self.optimizer is not None:
                stand_ins.move_into(self.optimizer)
                self.model.train()  # as a trainer would; the exit puts each module's mode back
            for model in surroundings.models:
                stand_ins.move_into(model)
            exits.callback(tracker.close)
            yield tracker, stand_ins

    def _check(self, loss: object) -> None:
        if not isinstance(loss, torch.Tensor):
            hint = " Return its `.loss`." if hasattr(loss, "loss") else ""
            raise TypeError(f"step must return the loss as a tensor, but it returned {type(loss).__name__}.{hint}")
        if loss.requires_grad and loss.numel() != 1:
            raise ValueError(f"step must return one number as the loss, but its shape is {list(loss.shape)}.")
        if not loss.requires_grad and self.optimizer is not None:
            raise ValueError("The loss has no gradient, so there is nothing to train. For inference, omit optimizer.")

    def _state_tensors(self) -> Iterator[torch.Tensor]:
        for state in self.optimizer.state.values() if self.optimizer is not None else ():
            yield from tensors_in(list(state.values()) if isinstance(state, dict) else state)

    def _resident(self, stand_ins: StandIns) -> list[Block]:
        state = set(map(id, self._state_tensors()))
        return [
            Block(size, "parameters" if isinstance(tensor, torch.nn.Parameter) else "other")
            for tensor, size in stand_ins.resident()
            if id(stand_ins.of(tensor)) not in state
        ]

    def _workspaces(self, passes: list[Block]) -> list[Block]:
        """cuBLAS takes one at the first product of the forward thread and of the backward thread, for good."""
        first = {block.phase: block for block in reversed(passes) if self.for_cuda and block.operation in _PRODUCTS}
        return [Block(_WORKSPACE_BYTES, "other", born=block.born + 0.25) for block in first.values()]

    def _trace_update(self, trained: frozenset[int]) -> tuple[list[Block], list[Block]]:
        """The optimizer's state and the scratch of its second step. Always on fake tensors: no weight is written."""
        if self.optimizer is None:
            return [], []
        with self._sandbox(real=False) as (tracker, stand_ins):
            for key in trained.intersection(stand_ins.pairs):
                stand_in = stand_ins.pairs[key][1]
                stand_in.grad = tracker.fake_like(stand_in)
            for group in self.optimizer.param_groups:
                # Real CUDA weights take the `foreach` path by default, and fake ones would not.
                if self.for_cuda and group.get("foreach", False) is None and not group.get("fused"):
                    group["foreach"] = not group.get("differentiable")
            for check in ("_accelerator_graph_capture_health_check", "_cuda_graph_capture_health_check"):
                setattr(self.optimizer, check, lambda: None)  # it would start CUDA
            tracker.phase = "optimizer"
            try:
                with tracker, stand_ins:
                    self.optimizer.step()
                    first = len(tracker.blocks)
                    self.optimizer.step()
            except Exception as error:
                name, reason = type(self.optimizer).__name__, _obstacle(error) or f"it raises {error!r}"
                raise TraceError(
                    f"The step of {name} cannot be traced: {reason}. Omit optimizer to predict the rest."
                ) from None
            sizes = {
                storage_key(tensor): tensor.untyped_storage().nbytes()
                for tensor in self._state_tensors()
                if tensor.device == self.device
            }
            scratch = [replace(block) for block in tracker.blocks[first:] if block.died != NEVER]
        return [Block(size, "optimizer") for size in sizes.values()], scratch

    def held_bytes(self) -> int:
        """What the model, its gradients and the optimizer take on the device now."""
        weights = list(self.model.parameters())
        tensors = tensors_in([weights, [w.grad for w in weights], [*self.model.buffers(), *self._state_tensors()]])
        present = [tensor for tensor in tensors if tensor.device == self.device and tensor.layout is torch.strided]
        return sum({storage_key(tensor): tensor.untyped_storage().nbytes() for tensor in present}.values())


def _obstacle(error: Exception) -> str | None:
    """Why fake tensors could not stand in, or None if the error is the step's own."""
    if isinstance(error, fake_tensor.DataDependentOutputException):
        return "it reads the value of a tensor, as `.item()`, `.tolist()` and `if tensor:` do"
    if isinstance(error, fake_tensor.DynamicOutputShapeException):
        return f"the shape that `{error.func}` returns depends on the data, as with a boolean mask or `unique`"
    if isinstance(error, fake_tensor.UnsupportedOperatorException):
        return f"torch cannot tell the shape that `{error.func}` returns without running it"
    if isinstance(error, fake_tensor.UnsupportedFakeTensorException):
        return f"torch has no fake form of one of its tensors ({error.reason})"
    if any(sign in str(error) for sign in ("tensor subclasses", "FakeTensor", "meta tensor", "data pointer")):
        return "it hands a tensor's data to NumPy or to other code outside torch"
    return None


def _explain(reason: str, error: Exception) -> str:
    frames = traceback.extract_tb(error.__traceback__)
    torch_folder = str(Path(torch.__file__).parent)
    own = [frame for frame in frames if not frame.filename.startswith(_LIBRARIES)]
    outside_torch = [frame for frame in frames if not frame.filename.startswith((torch_folder, *_LIBRARIES[2:]))]
    places = {f"  in {frame.name}, line {frame.lineno}: {frame.line}\n": 0 for frame in own[-1:] + outside_torch[-1:]}
    return (
        f"The step cannot be traced without its data: {reason}.\n{''.join(places)}"
        "Pass measure=True to extrapolate from small real runs instead."
    )
