"""Sizes scikit-learn's trees, whose arrays lie where a walk cannot see them."""

from __future__ import annotations

import sys
from collections.abc import Iterator
from typing import Any

from jupyter_gpumem.probes.scan.kinds import Form, Kind, LibraryType, variables_of
from jupyter_gpumem.probes.scan.position import Position, Split
from jupyter_gpumem.probes.scan.reader import Reader
from jupyter_gpumem.probes.scan.walk import Walk
from jupyter_gpumem.probes.user_code import module_variables

_TREES = "sklearn.tree._tree"
_VALUE_BYTES = 8


class SklearnReader(Reader):
    def types(self) -> Iterator[LibraryType]:
        for module, name, form, read in (
            ("sklearn.ensemble._base", "BaseEnsemble", Form.OBJECT, _ensemble),
            (_TREES, "Tree", Form.LIBRARY, _decision_tree),
            ("sklearn.neighbors._kd_tree", "KDTree", Form.LIBRARY, _search_tree),
            ("sklearn.neighbors._ball_tree", "BallTree", Form.LIBRARY, _search_tree),
        ):
            if found := module_variables(sys.modules.get(module)).get(name):
                yield LibraryType(found, form, read)


def _ensemble(walk: Walk, ensemble: object, kind: Kind, position: Position) -> None:
    """Goes straight to each member's tree. A walk of a thousand members' settings would use up a quick scan."""
    variables = dict(variables_of(ensemble, kind))
    position = position._replace(split=Split.LATER)
    members: Any = variables.get("estimators_")
    if type(members) is sys.modules["numpy"].ndarray:  # gradient boosting has a tree for each stage and class
        members = members.ravel().tolist()
    if type(members) is list:
        del variables["estimators_"]
        walk.unnamed([member for member in members if not _read_as_tree(walk, member, position)], position)
    walk.attributes(variables, position)


def _read_as_tree(walk: Walk, member: object, position: Position) -> bool:
    kind = walk.kinds.of(member)
    tree = variables_of(member, kind).get("tree_") if kind.form is Form.OBJECT else None
    tree_kind = walk.kinds.of(tree)
    if tree_kind.library is None or tree_kind.library.read is not _decision_tree:
        return False
    _decision_tree(walk, tree, tree_kind, position)
    if not position.tally.root.is_pin:
        walk.ledger.own_estimators.add(id(member))
    return True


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
