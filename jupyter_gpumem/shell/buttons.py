"""What the panel's buttons ask of the kernel. Each request comes between cells, and shows nothing in any of them."""

from __future__ import annotations

from collections.abc import Callable, Iterable

from IPython.core.error import UsageError

from jupyter_gpumem.model.findings import name_of
from jupyter_gpumem.model.report import Fix, Followed
from jupyter_gpumem.panel.findings import finding_for_view, id_of
from jupyter_gpumem.panel.frame import holder_id
from jupyter_gpumem.panel.protocol import Answer, Request
from jupyter_gpumem.render.wording.tables import Table
from jupyter_gpumem.shell.command import Context
from jupyter_gpumem.shell.commands import free, kernels, unused, why
from jupyter_gpumem.shell.crash_record import CrashRecord
from jupyter_gpumem.shell.output.show import masked_parts
from jupyter_gpumem.shell.recheck import checked_again
from jupyter_gpumem.shell.settings import GpuMem

_NEED_AN_IDLE_KERNEL = ("begin-and-run", "check", "preview-free", "free", "return", "why", "unused")
_OTHER_FIXES = "Nothing was run, since the notebook has changed and this finding has other fixes now."


class Buttons:
    def __init__(self, context: Context, settings: GpuMem, crash_record: CrashRecord) -> None:
        self._context, self._settings, self._crash_record = context, settings, crash_record
        self._recorder, self._findings = context.recorder, context.open_findings

    def answer(self, request: Request) -> Answer:
        target = request["target"]
        actions: dict[str, Callable[[], Answer | None]] = {
            "begin": lambda: self._begin(target, request["fix"], returns_memory=False),
            "take-step": lambda: self._begin(target, request["fix"], returns_memory=True),
            "begin-and-run": lambda: self._begin_and_run(target, request["fix"]),
            "check": lambda: self._check(target, request["fix"]),
            "dismiss": lambda: self._findings.dismiss(name_of(self._followed(target).finding)),
            "bring-back": self._findings.bring_back,
            "preview-free": self._preview,
            "free": lambda: self._free(target),
            "return": lambda: self._said(free.return_caches(self._recorder)),
            "why": lambda: self._why(target),
            "unused": self._unused,
            "kernels": lambda: self._said(kernels.listing(self._context)),
            "switch": lambda: setattr(self._settings, "always_report", target == "on"),
            "forget-crash": self._crash_record.forget_news,
        }
        answer = self._said(["That failed inside jupyter-gpumem. The next cell's output says why."], done=False)
        with self._recorder.contained("A button of the panel"):
            try:
                # A widget's message can come through a subshell, beside a running cell.
                if self._recorder.run is not None and request["action"] in _NEED_AN_IDLE_KERNEL:
                    raise UsageError("A cell is running. Try again once it has ended.")
                answer = actions[request["action"]]() or self._said([])
            except UsageError as refusal:
                answer = self._said([str(refusal)], done=False)
        return {**answer, "id": request["id"]}

    def _said(self, parts: Iterable[str | Table], *, done: bool = True, target: str = "") -> Answer:
        lines: list[str] = []
        for part in masked_parts(self._context.typed_keys, parts):
            lines += [part] if isinstance(part, str) else (_in_a_line(row, part.header) for row in part.rows)
        return {"id": "", "done": done, "lines": lines, "fix": None, "target": target}

    def _followed(self, target: str) -> Followed:
        found = next(
            (followed for followed in self._findings.followed if id_of(name_of(followed.finding)) == target), None
        )
        if found is None:
            raise UsageError("That finding has ended.")
        return found

    def _begin(self, target: str, fix_id: str, *, returns_memory: bool) -> Answer:
        followed = self._followed(target)
        fix = _fix_with_id(followed, fix_id)
        if fix is None:
            raise UsageError(_OTHER_FIXES)
        self._findings.choose(name_of(followed.finding), fix.title, returns_memory=returns_memory)
        return self._with_fix(self._followed(target), fix_id, [])

    def _begin_and_run(self, target: str, fix_id: str) -> Answer:
        name = name_of(self._followed(target).finding)
        if not self._findings.is_fresh(name):  # a cell that was not scanned may have changed an input
            self._recorder.inspect()
        fix = _fix_with_id(self._followed(target), fix_id)
        if fix is None:
            raise UsageError(_OTHER_FIXES)
        if not (fix.is_lossless and self._findings.is_fresh(name)):
            raise UsageError(f"Nothing was changed, since a rerun may no longer be safe. {fix.remark}".strip())
        return self._begin(target, fix_id, returns_memory=True)

    def _check(self, target: str, fix_id: str) -> Answer:
        """Gives the fix only if its edits are still those that the panel shows."""
        followed = self._followed(target)
        checked = checked_again(self._context, followed)
        if checked is None:
            raise UsageError("Nothing was changed, since that finding has ended.")
        old, new = _fix_with_id(followed, fix_id), _fix_with_id(checked, fix_id)
        if old is None or new is None or new.edits != old.edits:
            raise UsageError("Nothing was changed, since the cells that have run meanwhile call for another fix.")
        if new.keeps_results or not old.keeps_results:
            return self._with_fix(checked, fix_id, [])
        if self._findings.is_fresh(name_of(checked.finding)):  # the panel now shows why
            raise UsageError("Nothing was changed, since this edit may no longer keep your results. See why below.")
        caveat = "The check that it keeps your results does not cover the cells that have run since the finding."
        return self._with_fix(checked, fix_id, [caveat])

    def _with_fix(self, followed: Followed, fix_id: str, lines: list[str]) -> Answer:
        fixes = finding_for_view(followed, self._recorder.live())["fixes"]
        return {**self._said(lines), "fix": next((fix for fix in fixes if fix["id"] == fix_id), None)}

    def _preview(self) -> Answer:
        return self._said(free.what_would_go(self._context), target=self._moment())

    def _free(self, moment_of_preview: str) -> Answer:
        if moment_of_preview != self._moment():
            raise UsageError("Nothing was dropped, since that list is out of date. Click again for a new one.")
        return self._said(free.free(self._context))

    def _moment(self) -> str:
        """A text that stays the same until another cell runs, or the kernel restarts."""
        return f"{self._context.panels.instance} {len(self._recorder.reports)}"

    def _unused(self) -> Answer:
        lines, code = unused.listing(self._context)
        return self._said([*lines, *(f"`{line}`" for line in code.splitlines())], target=code)

    def _why(self, target: str) -> Answer:
        holder = next((holder for holder in self._recorder.live().holders if holder_id(holder) == target), None)
        if holder is None:
            raise UsageError("That holder is gone.")
        return self._said(why.explain(self._context, holder.path))


def _fix_with_id(followed: Followed, fix_id: str) -> Fix | None:
    return next((fix for fix in followed.finding.fixes if id_of(fix.title) == fix_id), None)


def _in_a_line(row: tuple[str, ...], header: tuple[str, ...]) -> str:
    """A table would not fit the sidebar."""
    cells = (f"{name} {cell}".strip() for name, cell in zip(header[1:], row[1:], strict=True) if cell)
    return ". ".join([row[0], *cells])
