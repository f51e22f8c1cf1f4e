"""One image or recording is too large for the model, so no batch is small enough.

## Why it costs memory

A convolution's output has a number for each of its channels at each position. With 180 channels, a photo of 12 million
pixels becomes 8 GiB in a single layer. The memory grows with the area of an image, and with the length of a recording.

## Example

```python
with torch.no_grad():
    enlarged = upscaler(photo)   # of shape [1, 3, 3000, 4000]
```

## Fix

Give the model one tile, or one chunk of a recording, at a time, and join the outputs. The finding has the size that
fits, and an example. For training, crop or resize the samples.

A diffusers pipeline gets its own switches, which keep the size of the image. They go by the part that failed:

| It failed in | The edit |
|---|---|
| The VAE | `pipe.vae.enable_tiling()` |
| Attention, after `enable_attention_slicing()` | `pipe.disable_attention_slicing()`, since torch's own needs far less |
| Attention that builds the whole table | One head at a time |
| Any part, beside weights that take much room | `pipe.enable_model_cpu_offload()` in place of `.to("cuda")` |
| The same, if that is not enough | `pipe.enable_sequential_cpu_offload()`, which is several times slower |
| A pipeline in float32 | Half precision |

A switch that is already on is left out, and so is offloading if the weights would not fit in RAM.

## When results change

The model sees less around the edge of each tile. Let the tiles overlap and cut the overlap off, or seams may show. A
model that pools over the whole input, as a classifier does, gives something else for tiles: resize its input.

Offloading and the switches of attention keep the results. A VAE's tiles can differ a little in tone.

## False alarms

The size assumes that memory grows in step with the number of positions. It is a guess.
"""

from __future__ import annotations

import ast
import math
from collections.abc import Iterator, Sequence

from jupyter_gpumem.advisor.analyses.evidence import Evidence
from jupyter_gpumem.advisor.analyses.step import MeasuredStep, failed_step, model_call
from jupyter_gpumem.advisor.fixes.steps import FREE
from jupyter_gpumem.advisor.proof.conditions import change, offer
from jupyter_gpumem.advisor.rule import Cause, Claim, Rule
from jupyter_gpumem.advisor.shapes.evaluation import Operation
from jupyter_gpumem.advisor.source.syntax import arguments_of
from jupyter_gpumem.advisor.switches.table import fixes_for
from jupyter_gpumem.model.facts.tasks import Autoencoder, Pipeline, task_of
from jupyter_gpumem.model.facts.values import Model
from jupyter_gpumem.model.report import Finding, Fix
from jupyter_gpumem.model.sizes import on_device

CODE = "oversized-sample"

_USABLE_SHARE = 0.4  # of the room; the layers that were not reached may be wider
_LARGEST_PIECE_SHARE = 0.5  # of the sample
_SHORTEST_SIDE = 32
_KINDS = {1: "recording", 2: "image"}  # by the number of axes; with more it is a volume
_TILES = """rows = []
with torch.no_grad():
    for strip in {input}.split({side}, dim=-2):
        rows.append(torch.cat([{model}(tile){field}.cpu() for tile in strip.split({side}, dim=-1)], dim=-1))
result = torch.cat(rows, dim=-2)"""
_CHUNKS = """with torch.no_grad():
    results = [{model}(chunk){field}.cpu() for chunk in {input}.split({side}, dim=-1)]"""


def check(evidence: Evidence) -> Iterator[Claim]:
    step = failed_step(evidence)
    if step is None or step.model is None:
        return
    pipeline, vae = task_of(evidence.facts.tasks, Pipeline), task_of(evidence.facts.tasks, Autoencoder)
    if pipeline:
        # The model's own batch says nothing: guidance doubles it, and a VAE may take one image at a time.
        if (vae or pipeline).images == 1:
            subject = "One video" if "num_frames" in pipeline.parameters else "One image"
            yield _claim(evidence, step, subject, why=_why_in(pipeline, vae), suggestion=_smaller_image())
    elif step.model.convolves and step.room > 0:
        yield from _of_a_convolution(evidence, step, step.model)


def _why_in(pipeline: Pipeline, vae: Autoencoder | None) -> str:
    part = f"The pipeline's `{pipeline.failed_part}`" if pipeline.failed_part else "The pipeline"
    if vae:
        return f"{part} works at the image's full size, with many channels for each pixel."
    if pipeline.attention:
        return f"{part} builds a table of attention scores, of each position of the image against every other."
    return f"{part} needs memory for each position of the image, so fewer images would not help."


def _smaller_image() -> Fix:
    title = "Make a smaller image, with a lower `height` and `width` or a smaller input image"
    return offer(title, change("it is another image, with fewer details"), run=FREE)


def _of_a_convolution(evidence: Evidence, step: MeasuredStep, model: Model) -> Iterator[Claim]:
    axes = model.spatial_axes
    # A sample has channels before those axes, which a recording may lack.
    sides = step.shape[-axes:] if len(step.shape) - axes in (1, 2) else ()
    sample_bytes = step.whole / step.batch
    smaller_batch_may_fit = step.most > 1 or (step.batch > 1 and sample_bytes <= step.room)
    if not sides or smaller_batch_may_fit:
        return
    side = _side_that_fits(sides, sample_bytes, step.room)
    if side < _SHORTEST_SIDE:
        return
    subject = f"One {_KINDS.get(len(sides), 'volume')}"
    if model_call(evidence) or step.trainer:
        subject += f" of {_dimensions(sides)}"
        fix = _fix(evidence, step, len(sides), side)
    else:  # a library calls the model, perhaps on something smaller than the user's picture
        title = f"Use the library's tiling, if it has one, or make each side about {side / max(sides):.0%} as long"
        fix = offer(title, change("the result has seams, or fewer details"))
    why = "Each layer's output has all its channels at every position, so a smaller batch would not help."
    yield _claim(evidence, step, subject, why=why, suggestion=fix)


def _side_that_fits(sides: Sequence[int], sample_bytes: float, room: int) -> int:
    """The side of a square tile, or the length of a chunk, rounded down to a power of two."""
    positions = math.prod(sides) * min(_LARGEST_PIECE_SHARE, _USABLE_SHARE * room / sample_bytes)
    return 1 << int(math.log2(max(1, positions)) / len(sides))


def _dimensions(sides: Sequence[int]) -> str:
    return " x ".join(f"{length:,}" for length in sides)


def _claim(evidence: Evidence, step: MeasuredStep, subject: str, *, why: str, suggestion: Fix) -> Claim:
    assert step.model is not None
    pipeline = task_of(evidence.facts.tasks, Pipeline)
    model = pipeline.kind if pipeline else step.model.kind
    switches = fixes_for(evidence, "sample")
    finding = Finding(
        CODE,
        "warning",
        f"{subject} is too large for `{model}` {on_device(step.device)}",
        why=why,
        bytes=step.reached,
        device=step.device,
        location=evidence.failed_line,
        fixes=(*switches, suggestion) if evidence.facts.tasks else (suggestion, *switches),
        standing=False,
        model=model,
    )
    return Claim(finding, shortfall=step.shortfall)


def _fix(evidence: Evidence, step: MeasuredStep, axes: int, side: int) -> Fix:
    sides, call = (side,) * axes, model_call(evidence)
    pieces = _dimensions(sides)
    if step.batch > 1:
        pieces += ", one at a time"
    pools_over_image = axes > 1 and step.model and step.model.out_features
    if step.trains or pools_over_image:
        _, sample = _callee_and_input(call)
        if axes == 1:
            example = f"{sample}[..., start_x : start_x + {side}]"
        else:
            example = f"torch.nn.functional.interpolate({sample}, size={sides})"
        title = f"Crop or resize the samples to {pieces}"
        return offer(title, change("the model sees a part, or fewer details"), example=example)
    title = f"Give the model {'chunks' if axes == 1 else 'tiles'} of {pieces}, and join the results"
    condition = change("it sees less around each edge, so let the pieces overlap if seams show")
    return offer(title, condition, example=_loop_over_pieces(step, call, axes, side))


def _callee_and_input(call: Operation | None) -> tuple[str, str]:
    """As the user's line writes them, where that is known."""
    if call and call.operands and isinstance(call.node, ast.Call):
        first_operand, _ = call.operands[0]
        return ast.unparse(call.node.func), ast.unparse(first_operand)
    return "model", "x"


def _loop_over_pieces(step: MeasuredStep, call: Operation | None, axes: int, side: int) -> str:
    """Empty for a volume, and for a call with other arguments, which may have to be cut too."""
    has_other_arguments = call and isinstance(call.node, ast.Call) and len(arguments_of(call.node)) > 1
    if axes > 2 or has_other_arguments:
        return ""
    callee, sample = _callee_and_input(call)
    field = "[0]" if step.model and step.model.transformer else ""
    template = _CHUNKS if axes == 1 else _TILES
    return template.format(model=callee, input=sample, side=side, field=field)


RULE = Rule(CODE, check, Cause("sample"), order=80, while_running=False)
