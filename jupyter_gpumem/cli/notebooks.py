"""Reads an `.ipynb` file with nbformat. Only the code matters, so a flaw in its outputs or metadata does not."""

from __future__ import annotations

import json
import re
from typing import Any

import nbformat


def read_ipynb(data: bytes) -> Any:
    """A notebook of nbformat 4. Raises ValueError with the cause."""
    try:
        stored = json.loads(data)  # given bytes, it reads UTF-8 and UTF-16, with or without a byte-order mark
    except json.JSONDecodeError as error:
        raise ValueError(_why_not_json(error)) from None
    except RecursionError:
        raise ValueError("it is nested too deeply to be a notebook") from None
    if not isinstance(stored, dict) or not {"cells", "worksheets"} & stored.keys():
        raise ValueError("it is JSON, but not a notebook")
    if (version := stored.get("nbformat", 4)) not in (2, 3, 4):
        raise ValueError(f"it has nbformat {version!r:.20}, and only 2 to 4 are known")
    version = 4 if "cells" in stored else min(version, 3)
    stored["nbformat"] = version
    try:
        _keep_only_code(stored)
        notebook = nbformat.convert(nbformat.versions[version].to_notebook_json(stored), 4)
        if any(not isinstance(cell["source"], str) for cell in notebook["cells"]):
            raise TypeError
    except KeyError as error:
        raise ValueError(f"a cell or worksheet in it has no {error}") from None
    except (TypeError, AttributeError, nbformat.ValidationError):
        raise ValueError("its cells do not have the form of a notebook's") from None
    return notebook


def _keep_only_code(stored: dict[str, Any]) -> None:
    """nbformat would refuse the whole notebook for one broken output."""
    sheets = [stored] if "cells" in stored else stored["worksheets"]
    for sheet in sheets:
        code = (cell for cell in sheet["cells"] if cell["cell_type"] == "code")
        sheet["cells"] = [{**cell, "outputs": [], "attachments": {}} for cell in code]
    for part in (stored, *(cell for sheet in sheets for cell in sheet["cells"])):
        if not isinstance(part.get("metadata"), dict):
            part["metadata"] = {}


def _why_not_json(error: json.JSONDecodeError) -> str:
    text = error.doc
    if not text.strip():
        return "it is empty"
    if conflict := re.search(r"^<{7} ", text, re.MULTILINE):
        line = text.count("\n", 0, conflict.start()) + 1
        return f"it has an unresolved merge conflict at line {line}"
    if text.startswith("version https://git-lfs"):
        return "it is only a Git LFS pointer. Run `git lfs pull`"
    if text.lstrip().startswith("<"):
        return "it is a web page. Download the raw file"
    if error.pos >= len(text.rstrip()) or error.msg.startswith("Unterminated string"):
        return f"it is cut off at line {error.lineno}"
    return f"it is not valid JSON at line {error.lineno}, column {error.colno}"
