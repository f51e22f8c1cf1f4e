"""The common GPUs, and how much of one a job may count on. The planner and the post-mortem share these allowances."""

from __future__ import annotations

import re
from difflib import get_close_matches
from typing import NamedTuple

from jupyter_gpumem.model.sizes import MIB, parse_size

OVERHEAD_BYTES = 600 * MIB  # the driver's reserve and the CUDA context; real ones vary with the card
FULL_SHARE = 0.97  # of the rest, that tensors can fill; kernels take scratch that nothing shows beforehand
USABLE_SHARE = 0.9  # of the room, that is safe from the allocator's rounding and fragmentation

_LEAST_BYTES = 200_000  # a smaller number is a card's size in GiB or MiB


class Card(NamedTuple):
    name: str  # empty where only the size is known
    bytes: int  # as `nvidia-smi` shows it
    generation: int | None = None  # the major number of its compute capability


def has_bfloat16(generation: int | None) -> bool | None:
    """It came with the A100, as flash attention did."""
    return None if generation is None else generation >= 8


def _cards(*rows: tuple[str, int, int]) -> tuple[Card, ...]:
    return tuple(Card(name, size * MIB, generation) for name, size, generation in rows)


# Those that Colab and the clouds rent out, from the smallest up.
COMMON = _cards(
    ("T4", 15360, 7),
    ("L4", 23034, 8),
    ("A100-40GB", 40960, 8),
    ("L40S", 46068, 8),
    ("A100-80GB", 81920, 8),
    ("H200", 143771, 9),
)
_OTHERS = _cards(
    ("P100", 16384, 6),
    ("V100-16GB", 16384, 7),
    ("V100-32GB", 32768, 7),
    ("A10", 23028, 8),
    ("A10G", 23028, 8),
    ("H100-80GB", 81559, 9),
    ("RTX 3060", 12288, 8),
    ("RTX 3090", 24576, 8),
    ("RTX 4060", 8188, 8),
    ("RTX 4090", 24564, 8),
    ("RTX 5090", 32607, 12),
    ("RTX A6000", 49140, 8),
)


def _plain(name: str) -> str:
    return re.sub(r"nvidia|tesla|geforce|rtx|sxm\d?|pcie|hbm\d|[\W_]", "", name.lower())


# A name with no size means the smaller model.
_BY_NAME = {_plain(it.name.partition("-")[0]): it for it in reversed(COMMON + _OTHERS)}
_BY_NAME |= {_plain(it.name): it for it in COMMON + _OTHERS}


def parse_memory(memory: object) -> Card:
    """From a size or a card's name. Raises ValueError with one line that names the cause."""
    if isinstance(memory, str) and memory.strip()[:1].isalpha():
        if card := _BY_NAME.get(_plain(memory)):
            return card
        near = get_close_matches(_plain(memory), _BY_NAME, n=1, cutoff=0.75)
        hint = f"Did you mean {_BY_NAME[near[0]].name!r}? " if near else ""
        names = ", ".join(sorted(it.name for it in COMMON + _OTHERS))
        raise ValueError(f"{memory!r:.60} is not a known card. {hint}Give its size, as in '24GiB', or one of {names}.")
    size = parse_size(memory)
    if size < _LEAST_BYTES and not str(memory).strip()[-1].isalpha():
        number = str(memory).strip()
        meant = f"'RTX {number}' or " * (number in _BY_NAME) + f"'{number}{'GiB' if size < 1000 else 'MiB'}'"
        raise ValueError(f"memory={number} has no unit, and would be {number} bytes. Did you mean {meant}?")
    return Card("", size)
