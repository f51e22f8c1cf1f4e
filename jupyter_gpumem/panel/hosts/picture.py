"""A frame as static HTML and as text, for wherever the widget does not run.

The styles are inline and the curve is an image, since that is what survives in an untrusted notebook.
"""

from __future__ import annotations

from collections.abc import Sequence
from html import escape

from jupyter_gpumem.panel.protocol import Curve, Details, Finding, Frame, Now, Ranked
from jupyter_gpumem.render.charts.svg import BLUE, GREY, ORANGE, svg_image
from jupyter_gpumem.render.html import inline, page


def picture_html(shown: Frame, css_class: str) -> str:
    now, details = shown["now"], shown["details"]
    blocks = [_row("<b>Memory</b>", escape(_caption(now)))]
    for meter in now["meters"]:
        blocks.append(_row(f"<b>{escape(meter['label'])}</b> {escape(meter['name'] or '')}", escape(meter["text"])))
        if meter["percent"] is not None:
            filled = f'<div style="width:{meter["percent"]}%;height:10px;background-color:{BLUE}"></div>'
            blocks.append(f'<div style="border:1px solid {GREY};margin-bottom:4px">{filled}</div>')
        if meter["curve"]:
            blocks.append(_curve(meter["curve"]))
    blocks.append(f"<div><b>Autograd graph:</b> {escape(now['graph'])}</div>")
    blocks += [f'<div style="margin-top:8px">{inline(outcome["text"])}</div>' for outcome in details["outcomes"]]
    blocks += map(_finding, _standing(details))
    for title, ranked in _rankings(shown):
        blocks.append(f'<div style="margin-top:8px"><b>{title}</b></div>')
        blocks += [_row(f"<code>{escape(item['name'][:60])}</code>", escape(item["size"])) for item in ranked]
    style = f"max-width:560px;padding:10px 12px;border:1px solid {GREY}"
    return f'<div class="gpumem-picture {css_class}" style="{style}">{page(*blocks)}</div>'


def picture_text(shown: Frame) -> str:
    now, details = shown["now"], shown["details"]
    lines = [f"Memory. {_caption(now)}", *(f"{meter['label']}: {meter['text']}" for meter in now["meters"])]
    lines.append(f"Autograd graph: {now['graph']}")
    lines += [outcome["text"] for outcome in details["outcomes"]]
    for finding in _standing(details):
        card = finding["cards"]["unseen"]
        lines.append(f"{card['tone']}[{finding['rule']}]: {card['text']}")
    for title, ranked in _rankings(shown):
        lines += [f"{title}:", *(f"  {item['size']:>10}  {item['name']}" for item in ranked)]
    return "\n".join(lines)


def _standing(details: Details) -> list[Finding]:
    shown = (finding for finding in details["findings"] if not finding["is_dismissed"])
    return [finding for finding in shown if finding["cards"]["unseen"]["tone"] != "done"]


def _caption(now: Now) -> str:
    return f"{now['status']} (a picture of the live panel)"


def _rankings(shown: Frame) -> list[tuple[str, Sequence[Ranked]]]:
    details, curves = shown["details"], (meter["curve"] for meter in shown["now"]["meters"])
    lines = [curve["lines"] for curve in curves if curve and curve["lines"]]
    every: list[tuple[str, Sequence[Ranked]]] = [
        *((listing["title"], listing["ranked"]) for listing in lines),
        ("Largest holders", details["holders"]),
        ("Cells by growth", details["cells"]),
    ]
    return [(title, ranked) for title, ranked in every if ranked]


def _row(left: str, right: str) -> str:
    return f'<div style="margin-top:2px"><span style="float:right">{right}</span>{left}</div>'


def _finding(finding: Finding) -> str:
    card = finding["cards"]["unseen"]
    lines = [f"<b>{card['tone'].capitalize()}</b> {escape(finding['rule'])}: {inline(card['text'])}"]
    if finding["where"]:
        lines[0] += f" ({escape(finding['where'])})"
    for fix in finding["fixes"][:1]:
        lines.append(f"<b>Fix:</b> {inline(fix['title'])}")
        for listing in fix["listings"]:
            code = "\n".join(f"{line['mark']} {line['text']}" for line in listing["lines"])
            lines.append(f'<pre style="margin:4px 0;font-size:12px">{escape(code)}</pre>')
    body = "".join(f"<div>{line}</div>" for line in lines)
    return f'<div style="margin-top:8px;padding-left:8px;border-left:3px solid {ORANGE}">{body}</div>'


def _curve(curve: Curve) -> str:
    marks = [f'<text x="4" y="11">{escape(curve["top"])}</text>']
    for cell in curve["cells"]:
        marks.append(f'<line x1="{cell["start"]}%" x2="{cell["start"]}%" y2="64" stroke="{GREY}" opacity=".4"/>')
        middle = (cell["start"] + cell["end"]) / 2
        marks.append(f'<text x="{middle:.1f}%" y="76" text-anchor="middle">{escape(cell["label"])}</text>')
    for label in curve["labels"]:
        x, y = label["x"], label["y"] * 0.64
        side = 'text-anchor="end" dx="-6"' if x > 25 else 'dx="6"'
        marks.append(f'<circle cx="{x}%" cy="{y:.1f}" r="3" fill="{ORANGE}"/>')
        marks.append(f'<text x="{x}%" y="{y - 2:.1f}" {side}>{escape(label["text"])}</text>')
    plot = (
        '<svg height="64" viewBox="0 0 100 100" preserveAspectRatio="none">'
        f'<polygon points="0,100 {curve["points"]} 100,100" fill="{BLUE}" opacity=".18"/>'
        f'<polyline points="{curve["points"]}" fill="none" stroke="{BLUE}" stroke-width="2" '
        'vector-effect="non-scaling-stroke"/></svg>'
    )
    return svg_image(plot + "".join(marks), 560, 80, curve["title"])
