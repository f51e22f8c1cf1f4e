"""The figures that pyplot has open. A figure is thousands of small objects, so it is sized and not walked."""

from __future__ import annotations

import sys
from typing import Any

from jupyter_gpumem.model.paths import FIGURES, Root
from jupyter_gpumem.probes.scan.kinds import Kinds, Opaque, variables_of
from jupyter_gpumem.probes.scan.reader import Reader
from jupyter_gpumem.probes.user_code import module_variables

_AXES_BYTES = 2**18  # a figure with one empty Axes, measured with tracemalloc
_PIXEL_BYTES = 4
_MOST_ARTISTS = 32  # read in each Axes
_DATA = ("_A", "_xorig", "_yorig", "_xy", "_offsets", "_imcache")


class MatplotlibReader(Reader):
    def roots(self) -> list[tuple[Root, object]]:
        return [(FIGURES, _open_figures())]


def _open_figures() -> list[list[object]]:
    """For each figure, its canvas and the data of its plots.

    Private attributes are read because the public getters may be a subclass's. One that is absent counts as empty.
    """
    registry = module_variables(sys.modules.get("matplotlib._pylab_helpers")).get("Gcf")
    if registry is None or not registry.figs:
        return []
    kinds = Kinds()

    def variables(value: object) -> dict[str, Any]:
        return variables_of(value, kinds.of(value))

    found = []
    for manager in list(registry.figs.values()):
        canvas = variables(variables(manager).get("canvas"))
        renderer = variables(canvas.get("renderer"))
        panels = list(variables(canvas.get("figure")).get("_localaxes", ()))
        pixels = int(renderer.get("width", 0)) * int(renderer.get("height", 0))
        artists = [
            variables(child) for axes in panels for child in variables(axes).get("_children", [])[:_MOST_ARTISTS]
        ]
        data = [artist[name] for artist in artists for name in _DATA if artist.get(name) is not None]
        found.append([Opaque(id(manager), pixels * _PIXEL_BYTES + max(1, len(panels)) * _AXES_BYTES), *data])
    return found


READER = MatplotlibReader
