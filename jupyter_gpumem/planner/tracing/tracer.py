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

from jupyter_gpumem.planner.tracing.as_cuda import AsCuda, Kernels, autocast_redirected
from jupyter_gpumem.planner.tracing.errors import NO_GPU, TraceError
from jupyter_gpumem.planner.tracing.files import FileGuard
from jupyter_gpumem.planner.tracing.interrupts import interrupts_deferred
from jupyter_gpumem.planner.tracing.places import Places
from jupyter_gpumem.planner.tracing.stand_ins import StandIns, random_state_kept
from jupyter_gpumem.planner.tracing.surroundings.leftovers import refuse_leftovers
from jupyter_gpumem.planner.tracing.surroundings.walk import Surroundings
from jupyter_gpumem.planner.tracing.timeline import NEVER, OUTSIDE, Block, TracedStep
from jupyter_gpumem.planner.tracing.tracker import Tracker, storage_key, tensors_in

Variant = Callable[[], AbstractContextManager[object]]

_PRODUCTS = ("mm", "addmm", "bmm", "baddbmm", "convolution", "convolution_backward")
_LIBRARIES = (sysconfig.get_path("purelib"), sysconfig.get_path("stdlib"), str(Path(__file__).parent))


class Tracer:
    def __init__(
        self,
        step: Callable[..., Any],
        model: torch.nn.Module,
        optimizer: torch.optim.Optimizer | None,
        *,
        target: str | None,
        measure: bool,
        kernels: Kernels,
        says_no: bool = False,
    ) -> None:
        """With `says_no`, `if tensor:` is false. That suits a library's checks for padding, NaN and the last token."""
        self._kernels, self._says_no, self._places = kernels, says_no, Places(model)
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
        self.surroundings: Surroundings | None = None  # a step of our own reaches nothing of the user's
        self._fakes: list[weakref.ref[Any]] = []
        self._updates: dict[tuple[frozenset[int], type], tuple[list[Block], list[Block]]] = {}
        self.outputs: object = None  # a step sets it to what the loop around it would keep in a variable
        self.inputs: object = None  # and to its batch, which that loop keeps until the backward pass has ended
        self.built_a_graph = False  # for a result of the step
        self._whole_side = 0
        self._tracker: Tracker | None = None  # of the trace that is under way

    def mark(self) -> None:
        """Notes this moment of the trace."""
        assert self._tracker
        self._tracker.mark()

    @contextmanager
    def keeping_whole(self, side: int) -> Iterator[None]:
        """Meanwhile a trace is refused if it cuts a tensor along a side that is a multiple of this one."""
        self._whole_side = side
        try:
            yield
        finally:
            self._whole_side = 0

    def block_of(self, tensor: torch.Tensor) -> Block | None:
        assert self._tracker
        return self._tracker.block_of(tensor)

    def trace(self, sizes: Mapping[str, Any], variant: Variant = nullcontext) -> TracedStep:
        """One step at these sizes. `variant` is entered around the forward pass, and may alter the model."""
        with self._sandbox(self.optimizer, real=self.measure) as (tracker, stand_ins):
            try:
                with tracker, stand_ins, torch.enable_grad():
                    with variant():
                        tracker.begin_preparation()
                        loss = self.step(**sizes)
                    tracker.phase = "backward"
                    if self._is_loss(loss):
                        loss.backward()
                    del loss
                    self.inputs = None
                    self._note_outputs(tracker.blocks)
            except TraceError:
                raise
            except Exception as error:
                if any(sign in str(error) for sign in ("not compiled with CUDA", "no NVIDIA driver", "No CUDA GPUs")):
                    raise TraceError(NO_GPU) from None
                if reason := _obstacle(error):
                    raise TraceError(_explain(reason, error)) from None
                if isinstance(error, ValueError) and "read-only" in str(error):
                    raise TraceError(_explain_read_only(error)) from None
                raise
            finally:
                self.inputs = self.outputs = None
            trained = set()
            for key, (weight, stand_in) in stand_ins.pairs.items():
                if stand_in.requires_grad and stand_in.grad is not None:
                    trained.add(key)
                    if block := tracker.block_of(stand_in.grad):
                        block.role, block.place = "gradients", self._places.of(weight)
            resident = self._resident(stand_ins)
        step = TracedStep(
            resident=resident,
            passes=tracker.blocks,
            workspaces=self._workspaces(tracker.blocks),
            trained=frozenset(trained),
        )
        return step if self.optimizer is None else self.updated(step, self.optimizer)

    def _note_outputs(self, blocks: list[Block]) -> None:
        """Marks the blocks that only `outputs` keeps after the backward pass."""
        alive = [block for block in blocks if block.died == NEVER]
        self.outputs = None
        for block in alive:
            if block.died != NEVER:
                block.died, block.is_output = NEVER, True

    def updated(self, step: TracedStep, optimizer: torch.optim.Optimizer) -> TracedStep:
        """The same passes, followed by the step of this optimizer."""
        if (key := (step.trained, type(optimizer))) not in self._updates:
            self._updates[key] = self._trace_update(optimizer, step.trained)
        state, update = self._updates[key]
        return replace(step, state=state, update=update)

    def check_nothing_is_left(self) -> None:
        """After the last trace."""
        storages = (reference() for reference in self._fakes)
        left = {storage._cdata for storage in storages if storage is not None}

        def is_left(value: object) -> bool:
            return type(value) is fake_tensor.FakeTensor and storage_key(value) in left

        if left:
            refuse_leftovers(self.step, is_left)

    @contextmanager
    def _sandbox(self, optimizer: torch.optim.Optimizer | None, *, real: bool) -> Iterator[tuple[Tracker, StandIns]]:
        with interrupts_deferred() as check_interrupt, ExitStack() as exits:
            exits.enter_context(random_state_kept())
            if "torch._dynamo" in sys.modules:  # a compiled model would compile again, for the stand-ins
                exits.enter_context(torch.compiler.set_stance("force_eager"))
            if self.as_cuda:
                exits.enter_context(autocast_redirected())
            in_ram = not self.for_cuda and self.device.type == "cpu"
            tracker = Tracker(self._fake_mode, self.device, self._places, real=real, in_ram=in_ram)
            tracker.says_no = self._says_no
            tracker.whole_side = self._whole_side
            exits.callback(setattr, self, "_tracker", None)
            self._tracker = tracker
            exits.callback(self._note_living_fakes, tracker)
            if self.surroundings is not None:
                self.surroundings.protect(exits)
                tracker.old_arrays = self.surroundings.arrays.ranges
            self._files.enter(exits)
            as_cuda = AsCuda(tracker, self._kernels) if self.as_cuda else None
            stand_ins = StandIns(tracker, as_cuda, exits, check_interrupt)
            stand_ins.move_into(self.model)
            if optimizer is not None:
                stand_ins.move_into(optimizer)
                self.model.train()  # as a trainer would; the exit puts each module's mode back
            for model in self.surroundings.models if self.surroundings else ():
                stand_ins.move_into(model)
            exits.callback(tracker.close)
            yield tracker, stand_ins

    def _note_living_fakes(self, tracker: Tracker) -> None:
        self._fakes.extend(reference for reference in tracker.fakes if reference() is not None)

    def _is_loss(self, result: Any) -> bool:
        """Whether a backward pass follows. Without an optimizer, a step may return whatever it likes."""
        is_tensor = isinstance(result, torch.Tensor)
        if self.optimizer is None:
            results = tensors_in(list(result.values()) if isinstance(result, Mapping) else result)
            self.built_a_graph |= any(tensor.grad_fn for tensor in results)
            return bool(is_tensor and result.requires_grad and result.numel() == 1)
        if not is_tensor:
            hint = " Return its `.loss`." if hasattr(result, "loss") else ""
            raise TypeError(f"step must return the loss as a tensor, but it returned {type(result).__name__}.{hint}")
        if not result.requires_grad:
            raise ValueError("The loss has no gradient, so there is nothing to train. For inference, omit optimizer.")
        if result.numel() != 1:
            raise ValueError(f"step must return one number as the loss, but its shape is {list(result.shape)}.")
        return True

    def _resident(self, stand_ins: StandIns) -> list[Block]:
        state = {id(tensor) for _, tensor in _state(self.optimizer)}
        return [
            Block(
                size,
                "parameters" if isinstance(tensor, torch.nn.Parameter) else "other",
                place=self._places.of(tensor),
                tensor=id(tensor),
            )
            for tensor, size in stand_ins.resident()
            if id(stand_ins.of(tensor)) not in state
        ]

    def _workspaces(self, passes: list[Block]) -> list[Block]:
        """cuBLAS takes one at the first product of the forward thread and of the backward thread, for good."""
        first = {block.phase: block for block in reversed(passes) if self.for_cuda and block.operation in _PRODUCTS}
        return [Block(self._kernels.workspace_bytes, "other", born=block.born + 0.25) for block in first.values()]

    def _trace_update(self, optimizer: Any, trained: frozenset[int]) -> tuple[list[Block], list[Block]]:
        """The optimizer's state and the scratch of its second step. Always on fake tensors: no weight is written."""
        with self._sandbox(optimizer, real=False) as (tracker, stand_ins):
            places = {id(stand_in): self._places.of(weight) for weight, stand_in in stand_ins.pairs.values()}
            for key in trained.intersection(stand_ins.pairs):
                stand_in = stand_ins.pairs[key][1]
                stand_in.grad = tracker.fake_like(stand_in)
            # Real CUDA weights take the `foreach` path by default, and fake ones would not.
            is_foreach = self.for_cuda and not isinstance(optimizer, torch.optim.Adafactor)
            for group in optimizer.param_groups:
                if is_foreach and group.get("foreach", False) is None and not group.get("fused"):
                    group["foreach"] = not group.get("differentiable")
            for check in ("_accelerator_graph_capture_health_check", "_cuda_graph_capture_health_check"):
                setattr(optimizer, check, lambda: None)  # it would start CUDA
            tracker.phase = "optimizer"
            try:
                with tracker, stand_ins:
                    _first_step(optimizer)
                    first = len(tracker.blocks)
                    optimizer.step()
            except Exception as error:
                name, reason = type(optimizer).__name__, _obstacle(error) or f"it raises {error!r}"
                raise TraceError(
                    f"The step of {name} cannot be traced: {reason}. Omit optimizer to predict the rest."
                ) from None
            state = {
                storage_key(tensor): Block(
                    tensor.untyped_storage().nbytes(), "optimizer", place=places.get(id(weight), OUTSIDE)
                )
                for weight, tensor in _state(optimizer)
                if tensor.device == self.device
            }
            scratch = [replace(block) for block in tracker.blocks[first:] if block.died != NEVER]
        return list(state.values()), scratch

    def held_bytes(self) -> int:
        """What the model, its gradients and the optimizer take on the device now."""
        weights, state = list(self.model.parameters()), [tensor for _, tensor in _state(self.optimizer)]
        tensors = tensors_in([weights, [weight.grad for weight in weights], [*self.model.buffers(), *state]])
        present = [tensor for tensor in tensors if tensor.device == self.device and tensor.layout is torch.strided]
        return sum({storage_key(tensor): tensor.untyped_storage().nbytes() for tensor in present}.values())


def _state(optimizer: torch.optim.Optimizer | None) -> Iterator[tuple[object, torch.Tensor]]:
    """Each tensor of the state, after the weight that it is for."""
    if optimizer is None:
        return
    for weight, state in optimizer.state.items():
        for tensor in tensors_in(list(state.values()) if isinstance(state, dict) else state):
            yield weight, tensor


def _first_step(optimizer: torch.optim.Optimizer) -> None:
    try:
        optimizer.step()
    except KeyError:  # memory ran out while it built its state; this is only the sandbox's copy of that
        optimizer.state.clear()
        optimizer.step()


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
    instead = "Pass measure=True to extrapolate from small real runs instead."
    if any(frame.name == "generate" and frame.filename.startswith(_LIBRARIES) for frame in frames):
        instead = 'For `generate`, use `jupyter_gpumem.plan(model.config, task="generate", ...)` instead.'
    return f"The step cannot be traced without its data: {reason}.\n{_lines_of(error)}{instead}"


def _explain_read_only(error: Exception) -> str:
    return (
        "The step writes into an array that is read-only, and so is as it was. During a plan, that goes for each"
        f" array that cannot be put back, such as a large one.\n{_lines_of(error)}"
        "Work on a copy, as in `x = data[:batch].copy()`."
    )


def _lines_of(error: Exception) -> str:
    """The user's innermost line, and the innermost one outside torch."""
    frames = traceback.extract_tb(error.__traceback__)
    torch_folder = str(Path(torch.__file__).parent)
    own = [frame for frame in frames if not frame.filename.startswith(_LIBRARIES)]
    outside_torch = [frame for frame in frames if not frame.filename.startswith((torch_folder, *_LIBRARIES[2:]))]
    lines = (f"  in {frame.name}, line {frame.lineno}: {frame.line}\n" for frame in own[-1:] + outside_torch[-1:])
    return "".join(dict.fromkeys(lines))
