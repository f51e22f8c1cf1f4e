"""The sizes that follow from a transformer's config alone, and the rounding of a guessed batch."""

from __future__ import annotations

import math

from jupyter_gpumem.model.facts.values import Model, Transformer
from jupyter_gpumem.sizing.shapes import ITEM_BYTES

_FLOAT_BYTES = 4


def logit_bytes(model: Model, tokens: int) -> int:
    """Of one copy in float32, which the loss takes. 0 for a model that has no output for each word."""
    config = model.transformer
    return tokens * config.vocabulary * _FLOAT_BYTES if config and model.out_features == config.vocabulary else 0


def attention_bytes(model: Model, rows: int, length: int) -> int:
    """Of one layer's table of scores. 0 where a fused kernel never builds it."""
    config = model.transformer
    return rows * config.heads * length**2 * _FLOAT_BYTES if config and config.is_eager else 0


def cache_bytes(model: Model) -> int:
    """The keys and values of one token. A quantized model computes in 16 bits."""
    config = model.transformer
    item_bytes = ITEM_BYTES.get(model.dtype, 2) if "float" in model.dtype else 2
    return 2 * config.layers * config.key_heads * config.head_size * item_bytes if config else 0


def cached_tokens(config: Transformer, tokens: int) -> int:
    return min(tokens, config.window or tokens)


def batch_that_fits(batch: int, room: float, whole: float, *, divides: bool = False) -> int:
    """A batch from 1 to `batch` that fits into `room`, where the step of `batch` takes `whole` bytes.

    With `divides`, it is a divisor of `batch` where one is near.
    """
    if whole <= room:
        return batch
    most = max(1, math.floor(batch * max(0, room) / max(1, whole)))
    power = 1 << (most.bit_length() - 1)
    rounded = most if most < 8 else power
    if not divides or (most >= 8 and batch % power == 0):
        return rounded
    part_counts = range(math.ceil(batch / most), 2 * batch // most + 1)
    return next((batch // parts for parts in part_counts[:1000] if batch % parts == 0), rounded)
