"""The ways to save memory, what each costs, and which to try first, for the planner and the post-mortem alike."""

from __future__ import annotations

from collections.abc import Iterable

Savings = frozenset[str]

# From the least change to the most.
COSTS = {
    "fused": "The fused optimizer takes the same steps, up to rounding.",
    "accumulation": "Accumulation gives the same gradients, but batch norm and in-batch negatives see only one part.",
    "smaller-batch": "Smaller batches give the same answers, and take longer in all.",
    "checkpointing": "Checkpointing gives the same results, and runs the forward pass twice.",
    "mixed-precision": "Mixed precision changes the results slightly.",
    "adafactor": "Adafactor takes other steps, and may need another learning rate.",
    "half": "Half precision rounds the weights.",
    "lora": "LoRA trains only a small adapter, mostly with a learning rate near 2e-4.",
    "8-bit": "8-bit weights round a little more, are slower, and need the package bitsandbytes.",
    "4-bit": "4-bit weights lose some accuracy, are slower, and need the package bitsandbytes.",
    "shorter": "The model sees less of each sample.",
    "shortest": "",  # goes with `shorter`, and cuts further
}
_ORDER = {kind: position for position, kind in enumerate(COSTS)}


def rank(savings: Iterable[str]) -> int:
    """Lower is better. One saving counts for more than all those before it together."""
    return sum(1 << _ORDER[it] for it in savings)


def in_order(savings: Iterable[str]) -> list[str]:
    return sorted(savings, key=_ORDER.__getitem__)


def that_change_the_job(savings: Savings) -> Savings:
    """Those that do more than round differently."""
    return frozenset(it for it in savings if _ORDER[it] >= _ORDER["adafactor"])


def cost_of(savings: Savings) -> str:
    return " ".join(filter(None, (COSTS[it] for it in in_order(savings))))
