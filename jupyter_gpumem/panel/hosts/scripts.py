"""The bundles that `labextension/build.mjs` writes into this package."""

from __future__ import annotations

from pathlib import Path


def script(name: str) -> str:
    return (Path(__file__).parents[1] / "static" / f"{name}.js").read_text(encoding="utf-8")
