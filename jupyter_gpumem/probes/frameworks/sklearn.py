"""Sizes scikit-learn's trees, whose arrays lie where a walk cannot see them."""

from __future__ import annotations

import sys
from collections.abc import Iterator
from typing import Any

from jupyter_gpumem.probes.scan.kinds import Form, Kind, LibraryType
from jupyter_gpumem.probes.scan.position import Position
from jupyter_gpumem.probes.scan.reader import Reader
from jupyter_gpumem.probes.scan.walk import Walk
from jupyter_gpumem.probes.user_code import module_variables

_TREES = "sklearn.tree._tree"
_VALUE_BYTES = 8


class SklearnReader(Reader):
    def types(self) -> Iterator[LibraryType]:
        for module, name, read in (
            (_TREES, "Tree", _decision_tree),
            ("sklearn.neighbors._kd_tree", "KDTree", _search_tree),
            ("sklearn.neighbors._ball_tree", "BallTree", _search_tree),
        ):
            if found := module_variables(sys.modules.get(module)).get(name):
                yield LibraryType(found, Form.LIBRARY, read)


def _decision_tree(walk: Walk, tree: Any, kind: Kind, position: Position) -> None:
    """Each node has a record, and a value for each output and class."""
    nodes, outputs, classes = (
        getattr(kind.base, name).__get__(tree) for name in ("capacity", "n_outputs", "max_n_classes")
    )
    node_bytes = sys.modules[_TREES].NODE_DTYPE.itemsize + outputs * classes * _VALUE_BYTES
    walk.ledger.hold_scattered(position.tally, id(tree), nodes * node_bytes)


def _search_tree(walk: Walk, tree: Any, kind: Kind, position: Position) -> None:
    walk.unnamed(kind.base.get_arrays(tree), position)  # its own arrays, and no copies


READER = SklearnReader
