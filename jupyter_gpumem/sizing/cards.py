"""The common GPUs, and how much of one a job may count on. The planner and the post-mortem share these allowances."""

from __future__ import annotations

import re
from typing import NamedTuple

from jupyter_gpumem.model.sizes import MIB, parse_size

# The driver's reserve and the CUDA context. Public out-of-memory errors show that these two cards lose more.
OVERHEAD_BYTES = 600 * MIB
_OWN_OVERHEAD_BYTES = {"L4": 734 * MIB, "A100-40GB": 1060 * MIB}
FULL_SHARE = 0.97  # of the rest, that tensors can fill; kernels take scratch that nothing shows beforehand
USABLE_SHARE = 0.9  # of the room, that is safe from the allocator's rounding and fragmentation

_LEAST_BYTES = 200_000  # a smaller number is a card's size in GiB or MiB
_MOST_CARDS = 1024
# As in "2xT4", or as Kaggle writes it: "T4 x2".
_COUNT_FIRST = re.compile(r"(?P<count>\d{1,9})\s*[x\u00d7*]\s*(?P<card>.+)", re.IGNORECASE)
_COUNT_LAST = re.compile(r"(?P<card>.+?)\s*(?<!rt)(?<!gt)(?<!s)[x\u00d7*]\s*(?P<count>\d{1,3})", re.IGNORECASE)


class CardSpec(NamedTuple):
    name: str  # empty where only the size is known
    bytes: int  # as `nvidia-smi` shows it
    generation: int | None = None  # the major number of its compute capability
    number: int = 1  # of such cards


def has_bfloat16(generation: int | None) -> bool | None:
    """It came with the A100, as flash attention did."""
    return None if generation is None else generation >= 8


def has_float8(generation: int | None) -> bool:
    """False where it is not certain. Some cards of generation 8 have it, such as the L4."""
    return generation is not None and generation >= 9


def _cards(*rows: tuple[str, int, int]) -> tuple[CardSpec, ...]:
    return tuple(CardSpec(name, size * MIB, generation) for name, size, generation in rows)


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
    ("A40", 46068, 8),
    ("L40", 46068, 8),
    ("H100-80GB", 81559, 9),
    ("B200", 183359, 10),
    ("RTX 2060", 6144, 7),
    ("RTX 2070", 8192, 7),
    ("RTX 2080", 8192, 7),
    ("RTX 2080 Ti", 11264, 7),
    ("RTX 3060", 12288, 8),
    ("RTX 3060 Ti", 8192, 8),
    ("RTX 3070", 8192, 8),
    ("RTX 3080", 10240, 8),
    ("RTX 3080 Ti", 12288, 8),
    ("RTX 3090", 24576, 8),
    ("RTX 4060", 8188, 8),
    ("RTX 4070", 12282, 8),
    ("RTX 4080", 16376, 8),
    ("RTX 4090", 24564, 8),
    ("RTX 5070", 12227, 12),
    ("RTX 5080", 16303, 12),
    ("RTX 5090", 32607, 12),
    ("RTX A6000", 49140, 8),
    ("RTX PRO 6000", 97887, 12),
)


def _plain(name: str) -> str:
    return re.sub(r"gpu|nvidia|tesla|geforce|rtx|sxm\d?|pcie|hbm\d|[\W_]", "", name.lower())


# A name with no size means the smaller model.
_BY_NAME = {_plain(card.name.partition("-")[0]): card for card in reversed(COMMON + _OTHERS)}
_BY_NAME |= {_plain(card.name): card for card in COMMON + _OTHERS}
_BY_NAME["g4"] = _BY_NAME["pro6000"]  # Colab's name for it


def overhead_of(name: str) -> int:
    """For the card of that name, as people or `nvidia-smi` spell it."""
    card = _BY_NAME.get(_plain(name))
    return _OWN_OVERHEAD_BYTES.get(card.name if card else "", OVERHEAD_BYTES)


def parse_memory(memory: object) -> CardSpec:
    """From a size or a card's name, or several of them. Raises ValueError with one line that names the cause."""
    text = memory.strip() if isinstance(memory, str) else ""
    several = _COUNT_FIRST.fullmatch(text) or _COUNT_LAST.fullmatch(text)
    if several is None:
        return _one_card(memory)
    if not 1 <= int(several["count"]) <= _MOST_CARDS:
        raise ValueError(f"The number of cards must be from 1 to {_MOST_CARDS:,}, not {several['count']}.")
    return _one_card(several["card"])._replace(number=int(several["count"]))


def _one_card(memory: object) -> CardSpec:
    if isinstance(memory, str) and memory.strip()[:1].isalpha():
        if card := _BY_NAME.get(_plain(memory)):
            return card
        # It suggests no card, since one with a like name can have many times the memory.
        names = ", ".join(sorted(card.name for card in COMMON + _OTHERS))
        raise ValueError(f"{memory!r:.60} is not a known card. Give its size, as in '24GiB', or one of {names}.")
    size = parse_size(memory)
    if size < _LEAST_BYTES and not str(memory).strip()[-1].isalpha():
        number = str(memory).strip()
        meant = f"'{number}GiB'" if size < 1000 else f"'{number}MiB'"
        if number in _BY_NAME:
            meant = f"'RTX {number}' or {meant}"
        raise ValueError(f"memory={number} has no unit, and would be {number} bytes. Did you mean {meant}?")
    return CardSpec("", size)
