"""Keeps a long graph freeable after a walk.

Reading a node gives it a Python object that lives as long as it does. torch frees plain nodes in a loop, but such nodes
by recursion, so deleting a chain of about 50,000 overflows the C stack and kills the process.

Python frees deeply nested tuples without recursion: it sets the inner ones aside until the stack has unwound. So at
intervals a node gets, in its `metadata`, the nodes that it was computed from, wrapped in many tuples. It holds those
anyway, so nothing lives longer, and no code of ours runs when they are freed.
"""

from __future__ import annotations

import sys
from collections.abc import Sequence
from typing import Any

KEY = "jupyter_gpumem"

_STRETCH = 512  # of sequence numbers, which fall along every path and are the same in each scan
# Python sets a tuple aside at a depth of 50. Python 3.13 alone goes by the C recursion limit, which is up to 10,000.
_WRAPPINGS = 1000 if sys.version_info[:2] == (3, 13) else 64


def cut_into_stretches(nodes: Sequence[Any], inputs: Sequence[Sequence[int]]) -> None:
    stretches = [node._sequence_nr() // _STRETCH for node in nodes]
    is_leaf = [type(node).__name__ == "AccumulateGrad" for node in nodes]
    for at, edges in enumerate(inputs):
        # A node that every stretch uses, such as a cached cast of a weight, ends its path: it needs no link.
        crossing = [edge for edge in edges if stretches[edge] != stretches[at] and not is_leaf[edge]]
        crossing = [edge for edge in crossing if not inputs[edge] or not all(is_leaf[node] for node in inputs[edge])]
        if crossing and KEY not in (metadata := nodes[at].metadata):
            link: tuple[Any, ...] = tuple(nodes[edge] for edge in crossing)
            for _ in range(_WRAPPINGS):
                link = (link,)
            metadata[KEY] = link
