"""What a quantized weight takes, with its share of the scales."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

_FLOAT16, _FLOAT32 = 2, 4


@dataclass(frozen=True, slots=True, kw_only=True)
class Packing:
    name: str  # as in "weights in ..."
    weight_bytes: float
    bits: int = 0  # for bitsandbytes, whose layers keep more than others do; 0 for the other methods
    is_saved: bool = False  # the checkpoint is like that already
    has_experts: bool = False  # the stacked weights of a mixture of experts are packed too
    spared: tuple[str, ...] = ()  # parts of the names of layers that stay wide


# A float32 scale for each row, or for each block of 64.
ON_LOADING = {
    8: Packing(name="8 bits", weight_bytes=1.005, bits=8),
    4: Packing(name="4 bits", weight_bytes=0.5 + _FLOAT32 / 64, bits=4),
}
_DOUBLE_QUANTIZED_BYTES = 0.5 + 1 / 64 + _FLOAT32 / 64 / 256


def saved_packing(settings: Mapping[str, Any], *, has_float8: bool) -> Packing | None:
    """From a checkpoint's `quantization_config`. None where the size of its loaded weights is unknown."""
    method = str(getattr(settings.get("quant_method"), "value", settings.get("quant_method"))).lower()
    spared = tuple(settings.get("modules_to_not_convert") or settings.get("llm_int8_skip_modules") or ())
    if settings.get("load_in_8bit"):
        packing = ON_LOADING[8]
    elif settings.get("load_in_4bit") and settings.get("bnb_4bit_use_double_quant"):
        packing = replace(ON_LOADING[4], weight_bytes=_DOUBLE_QUANTIZED_BYTES)
    elif settings.get("load_in_4bit"):
        packing = ON_LOADING[4]
    elif method in ("awq", "gptq") and not settings.get("modules_in_block_to_quantize") and not settings.get("dynamic"):
        bits, group = settings.get("bits", 4), settings.get("group_size", 128)
        # Each group has a float16 scale and a packed zero point. A group of -1 is a whole row.
        scales = (_FLOAT16 + bits / 8) / (group if group > 0 else 1024)
        packing = Packing(name=f"{bits}-bit {method.upper()}", weight_bytes=bits / 8 + scales)
    elif method == "fp8" and has_float8:  # on another card transformers widens the weights
        packing = Packing(name="FP8", weight_bytes=1 + _FLOAT32 / 128**2, has_experts=True)
    else:
        return None
    return replace(packing, is_saved=True, spared=spared)
