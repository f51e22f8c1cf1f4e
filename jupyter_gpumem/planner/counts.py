"""The numbers that a batch, a length or a rank can be. It imports no torch, since a job is checked before that."""

from __future__ import annotations

import operator
from typing import Any

MOST = 2**24
COUNT = f"a whole number from 1 to {MOST:,}"


def is_count(value: Any) -> bool:
    """NumPy's integers pass, and `True` does not."""
    return not isinstance(value, bool) and hasattr(value, "__index__") and 1 <= operator.index(value) <= MOST
