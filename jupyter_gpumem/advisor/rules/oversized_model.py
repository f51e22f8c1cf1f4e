"""The weights, with their gradients and the optimizer's state, do not fit on the device, whatever the batch.

## Why it costs memory

A weight takes 4 bytes in float32 and 2 in half precision. Training adds a gradient for each weight, and Adam keeps two
more numbers for each. So a model of one billion weights takes 4 GB to load and 16 GB to train, before it has seen any
input. One layer can be most of that, such as a linear layer after a large image has been flattened.

## Example

```python
model = AutoModelForCausalLM.from_config(LlamaConfig())   # 6.7 billion weights, 25 GiB in float32
```

## Fix

Those of these with which the model fits are offered, with a smaller batch if that is needed too. Where a second card is
idle, `device_map="auto"` spreads a model of transformers' over both, and changes no weight.

| To | Use | Bytes for each weight |
|---|---|---|
| Load or predict | `dtype=torch.float16` | 2 |
| | 8-bit or 4-bit weights, with bitsandbytes | About 1.1 or 0.65 |
| Train | `fused=True`, which saves Adam's temporary copy | 16, not 20 |
| | Adafactor | 8 |
| | LoRA, with PEFT | 4, or 2 with the frozen weights in half precision |

bfloat16 is advised only for a card that computes in it, which a T4 or a V100 does not.

## When results change

All but the fused optimizer change the numbers, and so may a smaller batch that comes with it. Half precision and
quantization round the weights. Adafactor takes other steps than Adam, and LoRA trains a small adapter in place of the
weights. Both mostly need another learning rate.

## False alarms

A model that failed while it was being built does not exist, so its size is worked out from its config, or is only a
lower bound. The figures for quantized weights are computed, and have not been measured.
"""

from __future__ import annotations

from collections.abc import Iterator

from jupyter_gpumem.advisor.analyses.account import Account, account_of
from jupyter_gpumem.advisor.analyses.evidence import Evidence
from jupyter_gpumem.advisor.analyses.model_size import ModelSize, model_size
from jupyter_gpumem.advisor.analyses.step import MeasuredStep
from jupyter_gpumem.advisor.proof.conditions import change, offer
from jupyter_gpumem.advisor.rule import Cause, Claim, Rule
from jupyter_gpumem.advisor.switches.table import fixes_for
from jupyter_gpumem.model.facts.values import Model
from jupyter_gpumem.model.report import Finding, Fix
from jupyter_gpumem.model.sizes import counted, format_size, on_device
from jupyter_gpumem.sizing.cards import USABLE_SHARE
from jupyter_gpumem.sizing.shapes import ITEM_BYTES

CODE = "oversized-model"

_LEAST_LOADING_SHARE = 1 / 4  # of the device, for a model that fails to load
_LEAST_STEP_SHARE = 1 / 2  # of the device, for a model in a step, with its gradients and the optimizer's memory
_NOTICEABLE_SHARE = 1 / 20  # of the device; where other variables hold more, the finding says so


def check(evidence: Evidence) -> Iterator[Claim]:
    size, account = model_size(evidence), account_of(evidence)
    if size is None or account is None:
        return
    if size.step:
        yield from _in_a_step(evidence, size, size.step)
    elif size.model.bytes >= _LEAST_LOADING_SHARE * size.limit:
        yield _when_loading(evidence, size, account)


def _when_loading(evidence: Evidence, size: ModelSize, account: Account) -> Claim:
    model, item_bytes = size.model, ITEM_BYTES.get(size.model.dtype, 4)
    why = f"It has {size.hedge}{counted(model.parameters)} weights, of {item_bytes} bytes each in {model.dtype}."
    fixes = fixes_for(evidence, "model")
    is_mostly_one_request = account.requested > model.bytes / 2
    if model.largest is None and not model.transformer and is_mostly_one_request:
        why += f" The layer that this line makes has {counted(account.requested // item_bytes)} of them."
        fixes.insert(0, _shrink_layer(model))
    finding = _finding(evidence, size, why, fixes)
    return Claim(finding, shortfall=max(1, round(account.earlier + model.bytes - size.room)))


def _in_a_step(evidence: Evidence, size: ModelSize, step: MeasuredStep) -> Iterator[Claim]:
    model, standing = size.model, size.standing
    is_updating = evidence.facts.phase == "optimizer"
    # A sample that checkpointing can make smaller is not the model's fault.
    can_shrink = is_updating or (step.trains and model.can_checkpoint and not model.is_checkpointed)
    sample_bytes = 0 if can_shrink else step.reached // step.batch
    is_too_large = is_updating or standing.bytes + max(standing.update, sample_bytes / USABLE_SHARE) > size.room
    if not is_too_large or standing.peak_bytes < _LEAST_STEP_SHARE * size.limit or sample_bytes > standing.bytes:
        return
    finding = _finding(evidence, size, _why_in_a_step(size, step, sample_bytes), fixes_for(evidence, "model"))
    yield Claim(finding, shortfall=max(step.shortfall, round(standing.peak_bytes - size.room)))


def _why_in_a_step(size: ModelSize, step: MeasuredStep, sample_bytes: int) -> str:
    model, standing = size.model, size.standing
    why = f"It has {counted(model.parameters)} weights in {model.dtype}"
    if step.trains:
        why += f": weights {format_size(standing.weights)} + gradients {format_size(standing.gradients)}"
        if step.optimizer and standing.state:
            why += f" + {step.optimizer.kind}'s state {format_size(standing.state)}"
    why += "."
    extra_bytes = max(standing.update, sample_bytes)
    if extra_bytes and standing.bytes <= size.room:
        subject = "A single sample" if sample_bytes > standing.update else "The optimizer's step"
        why += f" {subject} needs about {format_size(extra_bytes)} more."
    return why


def _finding(evidence: Evidence, size: ModelSize, why: str, fixes: list[Fix]) -> Finding:
    model, largest, device = size.model, size.model.largest, evidence.failed_device or ""
    if size.others > _NOTICEABLE_SHARE * size.limit:
        why += f" Other variables and libraries hold {format_size(size.others)}."
    if largest and largest.layer and largest.bytes > model.bytes / 2:
        share = f"{largest.bytes / model.bytes:.0%}".replace("100%", "Nearly all")
        layer = largest.layer[1:] if largest.layer.startswith(".") else f"model{largest.layer}"
        why += f" {share} of them are in one layer, `{layer}`, whose weight has the shape {list(largest.shape)}."
        fixes.insert(0, _shrink_layer(model))
    if not fixes:
        title = "Use a smaller model, or a device with more memory"
        fixes = [offer(title, change("a smaller model gives other results"))]
    verdict = "is too large" if size.standing.bytes > size.limit else "leaves too little room"
    amount = size.hedge + format_size(size.standing.bytes)
    if size.trains:
        amount += " with their gradients and the optimizer's state"
    return Finding(
        CODE,
        "warning",
        f"`{model.kind}` {verdict}: its weights take {amount}, and there is {format_size(size.limit)}"
        f" {on_device(device)}",
        why=why,
        bytes=size.standing.bytes,
        device=device,
        location=evidence.failed_line,
        fixes=tuple(fixes),
        standing=False,
        model=model.kind,
    )


def _shrink_layer(model: Model) -> Fix:
    if model.largest and "Embedding" in model.largest.kind:
        title = "Give that embedding fewer rows, by dropping or hashing rare ids, or fewer columns"
    elif model.convolves:
        title = (
            "Give that layer fewer inputs: pool before you flatten, as with `nn.AdaptiveAvgPool2d(4)`, and"
            " lower `in_features` to match"
        )
    else:
        title = "Give that layer fewer inputs or outputs, by pooling before it or with a narrow layer in between"
    return offer(title, change("it is another model"))


RULE = Rule(CODE, check, Cause("model"), order=77, while_running=False)
