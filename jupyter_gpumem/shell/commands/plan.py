"""`%gpumem plan`: whether a model fits, from its config."""

from __future__ import annotations

import argparse
from typing import NoReturn

from IPython.core.error import UsageError
from IPython.display import display

from jupyter_gpumem.planner.errors import PlanError
from jupyter_gpumem.planner.jobs.options import OPTIONS, SUMMARY, add_options, keywords
from jupyter_gpumem.shell.command import Command, Context, check_options


class _MagicParser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise UsageError(f"%gpumem plan: {message}. An example: %gpumem plan openai-community/gpt2 --batch 8")


def run(context: Context, words: list[str]) -> None:
    from jupyter_gpumem.planner.configs.start import start
    from jupyter_gpumem.shell.output.progress import on_screen

    parser = _MagicParser(prog="%gpumem plan", description=f"{SUMMARY}.", allow_abbrev=False)
    add_options(parser)
    if "-h" in words or "--help" in words:
        return parser.print_help()
    check_options(COMMAND, [word.partition("=")[0].replace("_", "-") for word in words if word.startswith("--")])
    options = parser.parse_args(words)
    try:
        said = start(options.model, on_screen, **keywords(options))
        said.to_dict()  # all the work, here: `display` would swallow an error in it
    except PlanError as error:
        raise UsageError(f"%gpumem plan: {error}") from None
    display(said)


COMMAND = Command(name="plan", usage="MODEL [options]", summary=SUMMARY, run=run, options=tuple(OPTIONS))
