"""The switches of transformers' `from_pretrained`."""

from __future__ import annotations

from functools import partial

from jupyter_gpumem.advisor.analyses.evidence import Evidence
from jupyter_gpumem.advisor.fixes.libraries import loading
from jupyter_gpumem.advisor.proof.switches import only_moves, same_with_fused_attention
from jupyter_gpumem.advisor.switches.row import AppliedSwitch, Switch
from jupyter_gpumem.advisor.switches.sizes import batch_beside, own_model, own_step, smaller_model
from jupyter_gpumem.sizing.cards import OVERHEAD_BYTES, USABLE_SHARE
from jupyter_gpumem.sizing.weights import QUANTIZED_BYTES, Standing

_SLIGHT_SHARE = 0.1  # of a card; one that has no more than this on it counts as idle


def _fused_attention(evidence: Evidence) -> AppliedSwitch | None:
    step = own_step(evidence)
    model = step.model if step else None
    if not (step and model and model.transformer and model.transformer.is_eager and model.can_fuse_attention):
        return None
    return AppliedSwitch(
        title='load the model with `attn_implementation="sdpa"`',
        edit=loading.use_fused_attention,
        conditions=[same_with_fused_attention(model)],
        example="",
        batch=batch_beside(step),
    )


def _idle_cards(evidence: Evidence) -> dict[str, int]:
    """The free bytes of each. A card is not known to be idle unless the driver says how much of it is used."""
    idle = {}
    for device, usage in evidence.memory.items():
        if not device.startswith("cuda") or device == evidence.failed_device:
            continue
        if not usage.limit or not usage.device_total or usage.device_used is None:
            continue
        if usage.device_used <= OVERHEAD_BYTES + _SLIGHT_SHARE * usage.device_total:
            idle[device] = usage.limit - (usage.after or 0)
    return idle


def _all_cards(evidence: Evidence) -> AppliedSwitch | None:
    size, idle, device = own_model(evidence), _idle_cards(evidence), evidence.failed_device or ""
    if size is None or not size.model.transformer or not idle or not device.startswith("cuda"):
        return None
    is_capped = evidence.memory[device].limit_source != "device"  # which the map cannot see
    is_spread = sum(place.startswith("cuda") for place in size.model.on) > 1
    # Weights that the cards do not hold would go to RAM, or to the disk.
    if is_spread or size.standing.peak_bytes > USABLE_SHARE * (size.room + sum(idle.values())):
        return None
    return AppliedSwitch(
        title=f'spread the model over the idle {" and ".join(idle)} too, with `device_map="auto"`',
        edit=partial(loading.spread_over_cards, rooms={device: size.room, **idle} if is_capped else {}),
        conditions=[only_moves("the layers")],
        needs_edit=True,
        batch=size.step.guess_for(size.room + sum(idle.values()) - size.standing.bytes) if size.step else None,
    )


def _quantized(evidence: Evidence, bits: int) -> AppliedSwitch | None:
    size = own_model(evidence)
    if size is None or size.trains or not size.model.transformer or "float" not in size.model.dtype:
        return None
    can_run = "bitsandbytes" in evidence.facts.installed and (evidence.failed_device or "").startswith("cuda")
    quantized = AppliedSwitch(
        title=f"load it with {bits}-bit weights" + ("" if can_run else ", which needs the package bitsandbytes"),
        edit=partial(loading.quantize, bits=bits) if can_run else None,
        example=loading.quantized_example(size.model, bits),
    )
    return smaller_model(size, Standing(round(QUANTIZED_BYTES[bits] * size.model.parameters)), quantized)


SWITCHES = (
    Switch(
        name="sdpa",
        library="transformers",
        written='attn_implementation="sdpa"',
        saves="attention's table of every position against every other",
        cost="It computes the same attention, and the model is loaded again.",
        keeps_results=None,
        order=28,
        helps=("batch", "cache"),
        offer=_fused_attention,
    ),
    Switch(
        name="all-cards",
        library="transformers",
        written='from_pretrained(..., device_map="auto")',
        saves="the share of the layers that an idle card takes",
        cost="The results stay the same. The model is loaded again, and the cards work in turn.",
        keeps_results=True,
        order=38,
        helps=("model", "batch", "cache"),
        offer=_all_cards,
    ),
    Switch(
        name="8-bit",
        library="transformers",
        written="BitsAndBytesConfig(load_in_8bit=True)",
        saves="all but about 1.1 bytes of each weight",
        cost="8-bit weights round a little more, are slower, and need the package bitsandbytes.",
        keeps_results=False,
        order=66,
        helps=("model", "batch", "cache"),
        offer=partial(_quantized, bits=8),
    ),
    Switch(
        name="4-bit",
        library="transformers",
        written="BitsAndBytesConfig(load_in_4bit=True)",
        saves="all but about 0.65 bytes of each weight",
        cost="4-bit weights lose some accuracy, are slower, and need the package bitsandbytes.",
        keeps_results=False,
        order=68,
        helps=("model", "batch", "cache"),
        offer=partial(_quantized, bits=4),
    ),
)
