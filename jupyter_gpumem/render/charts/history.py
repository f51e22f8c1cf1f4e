"""The history of all cells as a plotly chart, and as a static drawing of it."""

from __future__ import annotations

from collections.abc import Sequence
from html import escape
from typing import Any

from jupyter_gpumem.model.findings import new_findings
from jupyter_gpumem.model.report import RAM, Finding, Report, Usage
from jupyter_gpumem.model.sizes import GIB, MIB, device_label, format_change, format_size
from jupyter_gpumem.render.charts.svg import BLUE, GREY, ORANGE, svg_image
from jupyter_gpumem.render.history import devices_of
from jupyter_gpumem.render.labels import cell_label, clip, first_line
from jupyter_gpumem.render.wording import format_peak

_GRID = "rgba(128,128,128,0.25)"
_HOVER_LINES, _HOVER_CHARS = 12, 80
_MOST_TICKS = 20


def history_figure(reports: Sequence[Report]) -> Any:
    """A plotly Figure with one row for each device. Its colours suit a light and a dark page."""
    from plotly import graph_objects as go
    from plotly.subplots import make_subplots

    devices, arisen = devices_of(reports), new_findings(reports)
    figure = make_subplots(rows=len(devices), cols=1, shared_xaxes=True, vertical_spacing=0.12 / len(devices))
    places = list(range(len(reports)))
    for row, device in enumerate(devices, 1):
        usages = [report.memory.get(device, Usage()) for report in reports]
        unit, factor = ("GiB", GIB) if max(usage.peak or 0 for usage in usages) >= 2 * GIB else ("MiB", MIB)
        marked = [place for place in places if any(_row_of(one, devices) == device for one in arisen[place])]
        traces = [
            go.Bar(
                name="change",
                x=places,
                y=[None if usage.change is None else usage.change / factor for usage in usages],
                marker_color=BLUE,
                hovertext=[_hover(report, device) for report in reports],
            ),
            go.Scatter(
                name="peak",
                x=places,
                y=[None if usage.peak is None else usage.peak / factor for usage in usages],
                mode="lines+markers",
                line={"color": GREY, "width": 1.5, "shape": "hvh"},
                marker_size=5,
                hovertext=[_hover(report, device) for report in reports],
            ),
            go.Scatter(
                name="finding",
                x=marked,
                y=[(usages[place].peak or 0) / factor for place in marked],
                mode="markers",
                marker={"color": ORANGE, "symbol": "triangle-up", "size": 14},
                cliponaxis=False,
                hovertext=[_hover(reports[place], device, arisen[place]) for place in marked],
            ),
        ]
        for trace in traces:
            listed = any(shown.name == trace.name and shown.x for shown in figure.data)
            trace.update(hoverinfo="text", legendgroup=trace.name, showlegend=not listed)
            figure.add_trace(trace, row=row, col=1)
        figure.update_yaxes(title_text=f"{device_label(device)} ({unit})", row=row, col=1)
    ticks = _ticks(reports)
    figure.update_xaxes(
        tickvals=ticks, ticktext=[cell_label(reports[at].cell) for at in ticks], showgrid=False, zeroline=False
    )
    figure.update_xaxes(title_text="cell", row=len(devices), col=1)
    figure.update_yaxes(gridcolor=_GRID, zerolinecolor=GREY, rangemode="tozero")
    return figure.update_layout(
        template="none",
        height=120 + 200 * len(devices),
        margin={"l": 70, "r": 20, "t": 40, "b": 50},
        paper_bgcolor="rgba(0,0,0,0)",
        plot_bgcolor="rgba(0,0,0,0)",
        font_color=GREY,
        legend={"orientation": "h", "x": 0, "y": 1.02, "yanchor": "bottom"},
        hoverlabel={"align": "left", "bgcolor": "#22262c", "font": {"color": "#f2f2f2", "family": "monospace"}},
    )


def history_drawing(reports: Sequence[Report]) -> str:
    """The chart as an image, for a page where plotly does not run."""
    left, width, row_height, devices, arisen = 70, 640, 150, devices_of(reports), new_findings(reports)
    step = width / len(reports)
    shapes = [
        f'<text x="{left}" y="12"><tspan fill="{BLUE}">■</tspan> change &#160; ━ peak &#160; '
        f'<tspan fill="{ORANGE}">▲</tspan> finding</text>'
    ]
    for row, device in enumerate(devices):
        usages = [report.memory.get(device, Usage()) for report in reports]
        high = max(1, *(max(usage.peak or 0, usage.change or 0) for usage in usages))
        low = min(0, *(usage.change or 0 for usage in usages))
        top, scale = 40 + row * row_height, (row_height - 40) / (high - low)
        zero = top + high * scale
        shapes.append(f'<text x="0" y="{top - 12}" font-weight="bold">{escape(device_label(device))}</text>')
        for size, y in ((high, top), (0, zero)):
            shapes.append(f'<path d="M{left} {y:.1f}h{width}" stroke="{_GRID}"/>')
            shapes.append(f'<text x="{left - 6}" y="{y + 4:.1f}" text-anchor="end">{format_size(size)}</text>')
        bars, peaks, marks = "", "", ""
        for place, usage in enumerate(usages):
            x, peak_y = left + step * (place + 0.1), zero - (usage.peak or 0) * scale
            if usage.change:
                bars += f"M{x:.1f} {zero:.1f}v{-usage.change * scale:.1f}h{step * 0.8:.2f}V{zero:.1f}z"
            if usage.peak is not None:
                peaks += f"M{x:.1f} {peak_y:.1f}h{step * 0.8:.2f}"
            if any(_row_of(finding, devices) == device for finding in arisen[place]):
                marks += f"M{x + step * 0.4:.1f} {peak_y - 14:.1f}l6 11h-12z"
        shapes.append(f'<path d="{bars}" fill="{BLUE}"/><path d="{peaks}" stroke="{GREY}" stroke-width="2"/>')
        shapes.append(f'<path d="{marks}" fill="{ORANGE}"/>')
    bottom = 16 + len(devices) * row_height
    for at in _ticks(reports):
        middle = left + step * (at + 0.5)
        shapes.append(f'<text x="{middle:.1f}" y="{bottom}" text-anchor="middle">{cell_label(reports[at].cell)}</text>')
    return svg_image("".join(shapes), left + width + 16, bottom + 6, "The change and the peak of memory in each cell")


def _row_of(finding: Finding, devices: list[str]) -> str:
    return finding.device if finding.device in devices else RAM


def _ticks(reports: Sequence[Report]) -> list[int]:
    return list(range(0, len(reports), len(reports) // _MOST_TICKS + 1))


def _hover(report: Report, device: str, findings: Sequence[Finding] = ()) -> str:
    usage = report.memory.get(device, Usage())
    lines = [f"Cell {cell_label(report.cell)}: {format_change(usage.change)}, peak {format_peak(usage)}"]
    lines += [f"{finding.rule}: {finding.message}" for finding in findings]
    lines += filter(None, [first_line(report.cell)])
    # plotly reads a subset of HTML in labels, links included.
    first, *rest = (escape(clip(line, _HOVER_CHARS), quote=False).replace(" ", "\xa0") for line in lines)
    return "<br>".join([f"<b>{first}</b>", *rest])
