"""PEFT's LoRA, on frozen weights of each size."""

from __future__ import annotations

from functools import partial

from jupyter_gpumem.advisor.analyses.evidence import Evidence
from jupyter_gpumem.advisor.fixes.draft import Draft
from jupyter_gpumem.advisor.fixes.libraries.loading import quantized_example
from jupyter_gpumem.advisor.fixes.libraries.peft import lora_lines
from jupyter_gpumem.advisor.fixes.weights import CASTS, train_adapter
from jupyter_gpumem.advisor.switches.row import AppliedSwitch, LiveCode, Switch
from jupyter_gpumem.advisor.switches.sizes import half_type, own_model, smaller_model
from jupyter_gpumem.sizing.shapes import ITEM_BYTES
from jupyter_gpumem.sizing.weights import QUANTIZED_BYTES, with_lora


def _lora(evidence: Evidence, *, in_half: bool) -> AppliedSwitch | None:
    size = own_model(evidence)
    step = size.step if size and size.trains else None
    if size is None or step is None or not size.model.transformer or size.model.adapter:
        return None
    model = size.model
    if in_half and ITEM_BYTES.get(model.dtype, 0) <= 2:
        return None
    dtype = half_type(evidence) if in_half else ""

    def edit(draft: Draft) -> LiveCode:
        return LiveCode(undo=train_adapter(draft, step, dtype))

    adapter = AppliedSwitch(
        title="train a LoRA adapter with PEFT, and leave the weights frozen" + (f" in {dtype}" if in_half else ""),
        edit=edit if "peft" in evidence.facts.installed else None,
        example="\n".join(lora_lines(evidence.facts, model, "model", CASTS.get(dtype, ""))),
    )
    return smaller_model(size, with_lora(model, 2 * model.parameters if in_half else model.bytes), adapter)


def _lora_on_4_bits(evidence: Evidence) -> AppliedSwitch | None:
    size = own_model(evidence)
    if size is None or not size.trains or not size.model.transformer or "float" not in size.model.dtype:
        return None
    adapter = AppliedSwitch(
        title="train a LoRA adapter on 4-bit weights, which needs the packages peft and bitsandbytes",
        example="\n".join([quantized_example(size.model, 4), *lora_lines(evidence.facts, size.model, "model")]),
    )
    return smaller_model(size, with_lora(size.model, round(QUANTIZED_BYTES[4] * size.model.parameters)), adapter)


SWITCHES = (
    Switch(
        name="lora",
        library="PEFT",
        written="get_peft_model(model, LoraConfig(r=16))",
        saves="nearly all gradients and optimizer state",
        cost="LoRA trains only a small adapter, mostly with a learning rate near 2e-4.",
        keeps_results=False,
        order=64,
        helps=("model", "batch"),
        offer=partial(_lora, in_half=False),
    ),
    Switch(
        name="lora-on-half",
        library="PEFT",
        written="get_peft_model(model.half(), LoraConfig(r=16))",
        saves="what LoRA does, and half of the weights",
        cost="LoRA trains only a small adapter, and the frozen weights are rounded for good.",
        keeps_results=False,
        order=65,
        helps=("model",),
        offer=partial(_lora, in_half=True),
    ),
    Switch(
        name="lora-on-4-bit",
        library="PEFT",
        written="load_in_4bit=True",
        saves="what LoRA and 4-bit weights do together",
        cost="LoRA trains only a small adapter, and 4-bit weights lose some accuracy.",
        keeps_results=False,
        order=69,
        helps=("model", "batch"),
        offer=_lora_on_4_bits,
    ),
)
