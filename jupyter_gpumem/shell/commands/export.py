"""`%gpumem export`: the history as one page."""

from __future__ import annotations

import os
from pathlib import Path

from IPython.core.error import UsageError

from jupyter_gpumem.model.masking import escaped
from jupyter_gpumem.render.export import Source, check_replaceable, history_page, write_whole
from jupyter_gpumem.shell.command import Command, Context, check_options


def run(context: Context, words: list[str]) -> None:
    names = [word for word in words if not word.startswith("--")]
    check_options(COMMAND, [word for word in words if word not in names])
    # The suffix keeps a slip of the hand from overwriting a notebook or a data file.
    if len(names) != 1 or not names[0].lower().endswith((".html", ".htm")):
        raise UsageError("%gpumem export needs one file name that ends in .html. Put it in quotes if it has spaces.")
    if "--source" in words and "--no-source" in words:
        raise UsageError("%gpumem export takes --source or --no-source, not both.")
    source: Source = "whole" if "--source" in words else "none" if "--no-source" in words else "findings"
    path, reports, force = Path(os.path.expanduser(names[0])), list(context.recorder.reports), "--force" in words
    try:
        if not force:
            check_replaceable(path)
        write_whole(path, history_page(reports, source), force)
    except OSError as error:
        raise UsageError(f"Could not write {escaped(names[0])}: {error.strerror or error}.") from None
    print(f"Wrote {len(reports)} cell{'' if len(reports) == 1 else 's'} to {escaped(names[0])}")


COMMAND = Command(
    "export",
    "FILE.html [--source | --no-source] [--force]",
    "The whole history as one page that opens offline",
    run,
    ("--source", "--no-source", "--force"),
)
