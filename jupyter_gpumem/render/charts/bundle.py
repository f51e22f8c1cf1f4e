"""A plotly chart as a notebook output that is never blank."""

from __future__ import annotations

import json
from typing import Any
from uuid import uuid4

from jupyter_gpumem.render.charts.svg import GREY

CONFIG = {"displaylogo": False, "showSendToCloud": False}  # that button would upload the chart
ON_ANY_PAGE = {"font_color": GREY, "paper_bgcolor": "rgba(0,0,0,0)", "plot_bgcolor": "rgba(0,0,0,0)"}


def chart_bundle(figure: Any, drawing: str, text: str, *, on_colab: bool) -> dict[str, Any]:
    """`Figure.show` would give a blank output without plotly's Lab extension, or embed 5 MB of script."""
    bundle: dict[str, Any] = {"text/plain": text, "text/html": drawing}
    if on_colab:
        # Colab has no renderer for plotly's JSON, and loads plotly.js from its CDN. The drawing stays if that fails.
        name = f"gpumem-{uuid4().hex}"
        live = figure.to_html(
            full_html=False,
            config=CONFIG,
            include_plotlyjs="cdn",
            post_script=f"document.getElementById('{name}').className = 'gpumem-drawn'; "
            "Plotly.Plots.resize('{plot_id}')",
        )
        hiding = ".gpumem-drawn > img, .gpumem-undrawn > div {display: none}"
        bundle["text/html"] = f'<style>{hiding}</style><div id="{name}" class="gpumem-undrawn">{drawing}{live}</div>'
    else:
        bundle["application/vnd.plotly.v1+json"] = {**json.loads(figure.to_json()), "config": CONFIG}
    return bundle
