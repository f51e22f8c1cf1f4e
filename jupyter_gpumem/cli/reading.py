"""The cells to run, from a notebook or a script."""

from __future__ import annotations

import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from jupyter_gpumem.cli.errors import CannotRun, need_packages
from jupyter_gpumem.cli.notebooks import read_ipynb

_SKIP_TAG = "skip-execution"


@dataclass(frozen=True)
class CodeCell:
    source: str
    tags: tuple[str, ...] = ()


@dataclass(frozen=True)
class NotebookFile:
    path: Path
    cells: list[CodeCell]  # those that "Run All" gives a number
    kernel: str | None = None


def read_notebook(path: Path) -> NotebookFile:
    try:
        node = _read(path)
    except OSError as error:
        raise CannotRun(f"cannot read {path}: {(error.strerror or str(error)).lower()}.") from None
    except (UnicodeError, SyntaxError):  # the second is how Python refuses a script's bytes
        raise CannotRun(f"cannot read {path}: it is not UTF-8 text. Save it as UTF-8.") from None
    except ValueError as error:
        raise CannotRun(f"cannot read {path}: {error}.") from None
    cells = [_code_cell(cell) for cell in node.cells if cell.cell_type == "code"]
    cells = [cell for cell in cells if cell.source.strip() and _SKIP_TAG not in cell.tags]
    if not cells:
        raise CannotRun(f"{path} has no code to run.")
    for number, cell in enumerate(cells, 1):
        if half := re.search("[\ud800-\udfff]", cell.source):
            line = cell.source.count("\n", 0, half.start()) + 1
            raise CannotRun(f"cannot read {path}: cell [{number}], line {line} has half of an emoji. Delete that half.")
    kernel = _part(node.metadata, "kernelspec")
    language = kernel.get("language") or _part(node.metadata, "language_info").get("name") or "python"
    if "python" not in str(language).lower():
        raise CannotRun(f"cannot read {path}: its language is {language!r:.30}, not Python.")
    return NotebookFile(path, cells, kernel["name"] if isinstance(kernel.get("name"), str) else None)


def _read(path: Path) -> Any:
    """As a notebook of nbformat 4."""
    if path.is_dir():
        raise ValueError("it is a folder")
    if path.suffix.lower() == ".ipynb":
        return read_ipynb(path.read_bytes())
    path.stat()
    if path.suffix.lower() != ".py":
        raise ValueError("it is neither an .ipynb nor a .py file")
    need_packages("running a .py file", "jupytext")
    from jupyter_gpumem.cli.scripts import read_script

    return read_script(path.read_bytes())


def _code_cell(cell: Any) -> CodeCell:
    tags = cell.metadata.get("tags")
    return CodeCell(re.sub(r"\r\n?", "\n", cell.source), tuple(map(str, tags)) if isinstance(tags, list) else ())


def _part(metadata: dict[str, Any], key: str) -> dict[str, Any]:
    found = metadata.get(key)
    return found if isinstance(found, dict) else {}
