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
    has_bfloat16: bool | None = None  # it is of the A100's generation or a later one


def _cards(*rows: tuple[str, int, bool]) -> tuple[Card, ...]:
    return tuple(Card(name, size * MIB, has_bfloat16) for name, size, has_bfloat16 in rows)


# Those that Colab and the clouds rent out, from the smallest up.
COMMON = _cards(
    ("T4", 15360, False),
    ("L4", 23034, True),
    ("A100-40GB", 40960, True),
    ("L40S", 46068, True),
    ("A100-80GB", 81920, True),
    ("H200", 143771, True),
)
_OTHERS = _cards(
    ("P100", 16384, False),
    ("V100-16GB", 16384, False),
    ("V100-32GB", 32768, False),
    ("A10", 23028, True),
    ("A10G", 23028, True),
    ("H100-80GB", 81559, True),
    ("RTX 3060", 12288, True),
    ("RTX 3090", 24576, True),
    ("RTX 4060", 8188, True),
    ("RTX 4090", 24564, True),
    ("RTX 5090", 32607, True),
    ("RTX A6000", 49140, True),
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
