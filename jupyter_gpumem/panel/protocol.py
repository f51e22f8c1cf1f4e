"""All that a kernel sends to the view. `make protocol` writes `labextension/src/protocol.ts` from this file.

Python words everything, and the view only draws it. In sentences, code stands between backticks.
"""

from typing import Literal, TypedDict

COMM_ID = "jupyter-gpumem"
SIDEBARS_KEY = "gpumem_sidebars"
GREET_KEY = "gpumem_greet"


class MeterPart(TypedDict):
    label: str
    text: str
    percent: float


class CurveCell(TypedDict):
    label: str
    start: float
    end: float
    peak: float | None


class Curve(TypedDict):
    """Coordinates run from 0 to 100, with y downwards."""

    title: str
    top: str
    points: str
    limit: float | None
    cells: list[CurveCell]


class Meter(TypedDict):
    label: str
    name: str | None
    text: str
    percent: float | None
    nearly_full: bool
    note: str | None
    parts: list[MeterPart]
    curve: Curve | None


class Now(TypedDict):
    """The part that changes on every tick."""

    running: bool
    status: str
    alert: str | None
    meters: list[Meter]
    graph: str


class Place(TypedDict):
    cell_id: str | None
    count: int | None
    line: int | None


class Ranked(TypedDict):
    name: str
    size: str
    percent: float
    note: str


class RankedCell(Ranked):
    place: Place


class Edit(TypedDict):
    cell_id: str | None
    count: int
    original: str | None
    source: str


class Line(TypedDict):
    mark: Literal[" ", "+", "-", "…"]
    text: str


class Copy(TypedDict):
    label: str
    text: str
    hint: str


class Listing(TypedDict):
    """Code to read and to copy: one cell's edit, a file's diff, or code to run once."""

    caption: str
    lines: list[Line]
    copy: Copy | None
    is_edit: bool


class Fix(TypedDict):
    title: str
    keeps_results: str
    next_steps: str
    edits: list[Edit]
    listings: list[Listing]


class Finding(TypedDict):
    key: str
    rule: str
    severity: Literal["warning", "note"]
    message: str
    why: str
    where: str | None
    place: Place | None
    fixes: list[Fix]


class Details(TypedDict):
    """The part that changes with a scan, or when a cell ends."""

    findings: list[Finding]
    more_findings: int
    holders: list[Ranked]
    truncated: bool
    cells: list[RankedCell]


class Frame(TypedDict):
    now: Now
    details: Details


class Update(TypedDict, total=False):
    """A frame, without the parts that the host has already."""

    now: Now
    details: Details


class PageUpdate(Update):
    """For the page behind Colab's port proxy, which asks for what came after its version."""

    version: int


class Badge(TypedDict):
    cell_id: str
    count: int | None
    text: str
    title: str


class SidebarMessage(Update, total=False):
    """`paused` says that no sidebar is open, so that only badges follow."""

    badges: list[Badge]
    open: bool
    paused: bool
    unloaded: bool


class WidgetState(Frame):
    """The traits of the widget."""

    narrow: bool
    picture_class: str
