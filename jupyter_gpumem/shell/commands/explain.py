"""`%gpumem explain`: a rule's page."""

from __future__ import annotations

from IPython.core.error import UsageError
from IPython.display import display

from jupyter_gpumem.advisor.pages import rule_pages
from jupyter_gpumem.shell.command import Command, Context, unknown


def run(context: Context, arguments: list[str]) -> None:
    pages = rule_pages()
    if len(arguments) != 1:
        raise UsageError(f"%gpumem explain takes one rule: {', '.join(pages)}.")
    code = arguments[0].lower().replace("_", "-")
    if code not in pages:
        raise UsageError(f"%gpumem explain: {unknown('rule', arguments[0], list(pages))}")
    display({"text/plain": pages[code], "text/markdown": pages[code]}, raw=True)


COMMAND = Command(
    name="explain", usage="RULE", summary="The rule's page", run=run, complete=lambda context: list(rule_pages())
)
