"""`%gpumem export`: the history as one page."""

from __future__ import annotations

import os
from pathlib import Path

from IPython.core.error import UsageError

from jupyter_gpumem.render.export import history_page, write_whole
from jupyter_gpumem.shell.command import Command, Context, check_options


def run(context: Context, words: list[str]) -> None:
    names = [word for word in words if not word.startswith("--")]
    check_options(COMMAND, [word for word in words if word not in names])
    # The suffix keeps a slip of the hand from overwriting a notebook or a data file.
    if len(names) != 1 or not names[0].lower().endswith((".html", ".htm")):
        raise UsageError("%gpumem export needs one file name that ends in .html. Put it in quotes if it has spaces.")
    path, reports = Path(os.path.expanduser(names[0])), list(context.recorder.reports)
    try:
        write_whole(path, history_page(reports, source="--no-source" not in words))
    except OSError as error:
        raise UsageError(f"Could not write {path}: {error.strerror or error}.") from None
    print(f"Wrote {len(reports)} cell{'' if len(reports) == 1 else 's'} to {path.absolute()}")


COMMAND = Command(
    "export", "FILE.html [--no-source]", "The whole history as one page that opens offline", run, ("--no-source",)
)
