"""`%gpumem unused`: what could be deleted."""

from __future__ import annotations

from IPython.core.error import UsageError

from jupyter_gpumem.advisor.rules.unused_variable import CODE
from jupyter_gpumem.model.masking import masked_sentence
from jupyter_gpumem.model.report import Finding, Fix
from jupyter_gpumem.model.sizes import format_size
from jupyter_gpumem.render import html
from jupyter_gpumem.render.wording.remarks import gaps
from jupyter_gpumem.shell.command import Command, Context, whole_number
from jupyter_gpumem.shell.output.show import show

_MOST_SHOWN = 30


def run(context: Context, words: list[str]) -> None:
    if len(words) > 1:
        raise UsageError("%gpumem unused takes at most a number of cells, as in `%gpumem unused 10`.")
    lines, code = listing(context, whole_number("unused", words[0]) if words else 0)
    markup = html.page(*map(html.paragraph, lines), html.plain_code(code))
    show("\n".join([*lines, code]).strip(), markup)


def listing(context: Context, recent_cells: int = 0) -> tuple[list[str], str]:
    """Its sentences, and the code that deletes the variables. With 0 cells, the rule chooses how many."""
    if CODE in context.recorder.options.ignore:
        return [f"Nothing is listed, since the setting `ignore` has {CODE}."], ""
    report = context.recorder.inspect(recent_cells)
    groups = sorted(
        (finding for finding in report.findings if finding.rule == CODE), key=lambda group: -(group.bytes or 0)
    )
    if not groups and (report.problems or report.truncated):
        return ["The scan did not finish, so it is unknown which variables could go.", *gaps(report)], ""
    if not groups:
        advice = "`%gpumem unused 1` looks at the last cell alone, and `%gpumem top` lists all holders."
        return [f"No large variable was found that recent cells have not read. {advice}", *gaps(report)], ""
    shown = groups[:_MOST_SHOWN]
    lines = [masked_sentence(f"{group.message}.\n  {group.why}", context.typed_keys) for group in shown]
    if rest := groups[_MOST_SHOWN:]:
        rest_bytes = sum(group.bytes or 0 for group in rest)
        lines.append(f"{len(rest)} smaller groups, with {format_size(rest_bytes)}, are left out.")
    lines += gaps(report)
    fixes = [group.fixes[0] for group in shown]
    code = _deleting_lines(fixes)
    lines += {masked_sentence(fix.remark, context.typed_keys) for fix in fixes if fix.remark}
    subject = "These lines give" if len(code) > 1 else "This line gives"
    lines.append(
        f"Nothing has been deleted. {subject} back {_amount(shown)}."
        " A later cell may still need some of these names, so take those out first:"
    )
    return lines, "\n".join(code)


def _deleting_lines(fixes: list[Fix]) -> list[str]:
    lines = [f"del {', '.join(name for fix in fixes for name in fix.release)}"]
    if commands := [fix.run for fix in fixes if fix.run]:
        lines.append(max(commands))  # the one with `--all`, if any has that
    return lines


def _amount(groups: list[Finding]) -> str:
    known = [group.bytes for group in groups if group.bytes is not None]
    if not known:
        return "an unknown amount"
    return format_size(sum(known)) if len(known) == len(groups) else f"at least {format_size(sum(known))}"


COMMAND = Command(
    name="unused", usage="[N]", summary="The large variables that the last N cells have not read", run=run
)
