"""Silences the warnings that our own calls would cause."""

from __future__ import annotations

import logging
import re
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any


@contextmanager
def warnings_ignored(module: str = "") -> Iterator[None]:
    """`catch_warnings` would make Python forget which warnings it has shown, so that the user's would come again."""
    filters: Any = warnings.filters
    ours = ("ignore", None, Warning, re.compile(re.escape(module)), 0)
    filters.insert(0, ours)
    try:
        yield
    finally:
        filters[:] = [entry for entry in filters if entry is not ours]


@contextmanager
def libraries_silenced() -> Iterator[None]:
    """They would warn and log about settings that the user has not chosen."""
    level = logging.root.manager.disable
    logging.disable(logging.ERROR)
    try:
        with warnings_ignored():
            yield
    finally:
        logging.disable(level)
