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
from collections.abc import Iterator

from jupyter_gpumem.advisor.analyses.evidence import Evidence
from jupyter_gpumem.advisor.analyses.step import Step, failed_step, model_call
from jupyter_gpumem.advisor.fixes.steps import FREE
from jupyter_gpumem.advisor.proof.conditions import change, offer
from jupyter_gpumem.advisor.rule import Cause, Claim, Rule
from jupyter_gpumem.advisor.switches.table import fixes_for
from jupyter_gpumem.model.facts.tasks import Autoencoder, Pipeline, task_of
from jupyter_gpumem.model.facts.values import Model
from jupyter_gpumem.model.report import Finding, Fix
from jupyter_gpumem.model.sizes import on_device

CODE = "oversized-sample"

_USABLE_SHARE = 0.4  # of the room; the layers that were not reached may be wider
_SHORTEST_SIDE = 32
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
            yield _claim(evidence, step, subject, _why_in(pipeline, vae), _smaller_image())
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


def _of_a_convolution(evidence: Evidence, step: Step, model: Model) -> Iterator[Claim]:
    axes = model.spatial_axes
    # A sample has channels before those axes, which a recording may lack.
    sides = step.shape[-axes:] if len(step.shape) - axes in (1, 2) else ()
    sample = step.whole / step.batch
    if not sides or step.most > 1 or (step.batch > 1 and sample <= step.room):
        return
    positions = math.prod(sides) * min(0.5, _USABLE_SHARE * step.room / sample)
    side = 1 << max(0, int(math.log2(max(1, positions)) / len(sides)))
    if side < _SHORTEST_SIDE:
        return
    kind = "recording" if len(sides) == 1 else "image" if len(sides) == 2 else "volume"
    subject = f"One {kind} of {' x '.join(f'{length:,}' for length in sides)}"
    if model_call(evidence) or step.trainer:
        fix = _fix(evidence, step, len(sides), side)
    else:  # a library calls the model, perhaps on something smaller than the user's picture
        subject = f"One {kind}"
        title = f"Use the library's tiling, if it has one, or make each side about {side / max(sides):.0%} as long"
        fix = offer(title, change("the result has seams, or fewer details"))
    why = "Each layer's output has all its channels at every position, so a smaller batch would not help."
    yield _claim(evidence, step, subject, why, fix)


def _claim(evidence: Evidence, step: Step, subject: str, why: str, in_words: Fix) -> Claim:
    assert step.model is not None
    pipeline = task_of(evidence.facts.tasks, Pipeline)
    model = pipeline.kind if pipeline else step.model.kind
    switches = fixes_for(evidence, "sample")
    finding = Finding(
        CODE,
        "warning",
        f"{subject} is too large for `{model}` {on_device(step.device)}",
        why,
        step.reached,
        step.device,
        location=evidence.failed_line,
        fixes=(*switches, in_words) if evidence.facts.tasks else (in_words, *switches),
        standing=False,
        model=model,
    )
    return Claim(finding, shortfall=step.shortfall)


def _fix(evidence: Evidence, step: Step, axes: int, side: int) -> Fix:
    size, call = " x ".join([f"{side:,}"] * axes), model_call(evidence)
    names = {"model": "model", "input": "x", "side": side, "field": "[0]" * bool(step.model and step.model.transformer)}
    if call and call.operands and isinstance(call.node, ast.Call):
        names |= {"model": ast.unparse(call.node.func), "input": ast.unparse(call.operands[0][0])}
    alone = ", one at a time" * (step.batch > 1)
    if step.trains or (axes > 1 and step.model and step.model.out_features):
        crop = f"{names['input']}[..., {', '.join([f'start_{axis} : start_{axis} + {side}' for axis in 'zyx'[-axes:]])}]"
        resized = f"torch.nn.functional.interpolate({names['input']}, size={(side,) * axes})"
        title = f"Crop or resize the samples to {size}{alone}"
        return offer(title, change("the model sees a part, or fewer details"), example=crop if axes == 1 else resized)
    title = f"Give the model {'chunks' if axes == 1 else 'tiles'} of {size}{alone}, and join the results"
    example = (_CHUNKS if axes == 1 else _TILES if axes == 2 else "").format(**names)
    if call and isinstance(call.node, ast.Call) and len(call.node.args) + len(call.node.keywords) > 1:
        example = ""  # its other arguments may have to be cut too
    return offer(
        title, change("it sees less around each edge, so let the pieces overlap if seams show"), example=example
    )


RULE = Rule(CODE, check, Cause("sample"), order=80, while_running=False)
