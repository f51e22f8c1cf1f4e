"""A finding's way through its states, and the card that each one gets. No kernel and no browser."""

from dataclasses import replace

import pytest

from jupyter_gpumem.model.evidence import Code, Snapshot
from jupyter_gpumem.model.findings import name_of
from jupyter_gpumem.model.holdings import DeletedVariable
from jupyter_gpumem.model.report import Cell, Edit, Finding, FindingState, Fix, Live, Location, Report, Usage
from jupyter_gpumem.model.sizes import MIB
from jupyter_gpumem.panel.findings import findings_for_view
from jupyter_gpumem.panel.protocol import SIGHTS
from jupyter_gpumem.recording.follow_up.open_findings import OpenFindings
from jupyter_gpumem.recording.options import Options
from jupyter_gpumem.recording.sources import Sources

LOOP = "for batch in batches:\n    losses.append(step(batch))"
OLD = f"losses = []\n{LOOP}"
NEW = OLD.replace("step(batch)", "step(batch).detach()")
EDIT = Edit(1, NEW, original=OLD, cell_id="loop")
IN_PLACE = Fix("Detach it", edits=(EDIT,), run="%gpumem detach losses")
BY_RERUN = Fix("Detach it", edits=(EDIT,), release=("losses",), rerun=(1,), is_lossless=True)


class Session:
    """Stands in for the recorder: each cell is given the findings that a scan would have."""

    def __init__(self, fix, *, standing=True):
        self._sources, self.variables = Sources(), {"losses"}
        self.findings = OpenFindings(self._sources, Options(), self.variables)
        self.finding = Finding(
            "missing-detach",
            "warning",
            "`losses` holds 96.0 MiB",
            bytes=96 * MIB,
            holder="losses",
            location=Location(1, 3, text="losses.append(step(batch))", cell_id="loop"),
            fixes=(fix,),
            standing=standing,
        )
        self.run(OLD, cell_id="loop", change_mib=96, has_finding=True)

    def run(self, source, *, cell_id=None, change_mib=0, has_finding=False, truncated=False, deleted=()):
        count = len(self._sources.cells) + 1
        code = Code(source, execution_count=count, cell_id=cell_id or f"cell-{count}")
        self._sources.add(code)
        after = (500 + change_mib) * MIB
        report = Report(
            Cell(count, id=code.cell_id, source=source),
            {"ram": Usage(before=500 * MIB, after=after, peak=max(after, 500 * MIB))},
            findings=(self.finding,) if has_finding else (),
            is_scanned=True,
            truncated=truncated,
        )
        return self.findings.after_cell(code, report, Snapshot(truncated=truncated, deleted=deleted), faint=list)

    def choose(self):
        self.findings.choose(name_of(self.finding), "Detach it", returns_memory=True)

    @property
    def state(self):
        return self.findings.state_of(name_of(self.finding))

    @property
    def views(self):
        return findings_for_view(Live(None, {}, followed=self.findings.followed))[0]

    def card(self, sight):
        return self.views[0]["cards"][sight]

    def offer(self, sight):
        return self.views[0]["fixes"][0]["offers"][sight]


def test_a_fix_in_place_goes_from_open_to_done_and_then_leaves():
    session = Session(IN_PLACE)
    assert (session.state, session.findings.warnings) == (FindingState.OPEN, 1)
    session.choose()
    assert (session.state, session.findings.warnings) == (FindingState.BEGUN, 1)
    assert [session.offer(sight)["steps"] for sight in ("as_ran", "fixed", "gone")] == ["hidden", "to-run", "to-run"]

    session.run("%gpumem detach losses", change_mib=-90)
    assert (session.state, session.findings.warnings) == (FindingState.DONE, 0)
    assert session.findings.wants_caches_emptied
    assert session.card("fixed")["text"] == (
        "Done: 90.0 MiB in RAM came back from `losses`. The edit takes effect the next time that you run cell [1]."
    )
    assert [sight for sight in SIGHTS if session.card(sight)["tone"] == "done"] == ["fixed", "changed", "gone"]
    assert "the old code would take it again" in session.card("as_ran")["text"]

    session.run("x = 1")
    assert (session.state, session.views) == (FindingState.GONE, [])
    assert not session.findings.wants_caches_emptied


def test_freed_memory_with_a_step_left_is_no_warning_and_is_not_called_held():
    session = Session(BY_RERUN)
    session.choose()
    session.variables.clear()
    session.run("del losses", change_mib=-96)
    assert (session.state, session.findings.warnings) == (FindingState.RELEASED, 0)
    assert session.card("fixed") | {"heading": ""} == {
        "tone": "note",
        "heading": "",
        "text": "That memory is free now.",
        "notice": "",
        "runs_cell": False,
    }
    assert [step["is_done"] for step in session.views[0]["fixes"][0]["steps"]] == [True, False]


def test_a_step_for_a_variable_that_has_gone_is_no_longer_offered():
    session = Session(IN_PLACE)
    session.choose()
    session.variables.clear()
    session.run("del losses", change_mib=-96)
    assert session.state is FindingState.DONE


def test_memory_that_another_variable_has_taken_over_is_not_called_free():
    session = Session(BY_RERUN)
    session.choose()
    session.variables.clear()
    moved = DeletedVariable("losses", is_deleted=True, was_model=False, bytes=96 * MIB, kept={1: 96 * MIB}, likely={})
    session.run("kept = losses\ndel losses", deleted=(moved,))
    assert session.state is FindingState.UNSEEN


def test_a_copy_of_the_old_cell_does_not_become_the_cell_to_run():
    session = Session(BY_RERUN)
    session.choose()
    session.variables.clear()
    session.run("del losses", change_mib=-96)
    session.run(OLD, cell_id="backup", truncated=True)
    assert session.views[0]["fixes"][0]["steps"][-1]["place"]["cell_id"] == "loop"


def test_a_cell_that_ran_ahead_of_its_turn_must_run_again():
    session = Session(replace(BY_RERUN, rerun=(1, 2)))
    session.run("result = train()", cell_id="call", has_finding=True)
    session.choose()
    session.run("result = train()", cell_id="call", truncated=True)
    assert session.findings.followed[0].done == {2}
    session.run(NEW, cell_id="loop", truncated=True)
    assert session.findings.followed[0].done == {1}


def test_steps_that_free_nothing_leave_the_warning():
    session = Session(IN_PLACE)
    session.choose()
    session.run("%gpumem detach losses", has_finding=True)
    assert (session.state, session.findings.warnings) == (FindingState.STILL_HELD, 1)
    assert session.card("fixed")["tone"] == "warning" and "still shows" in session.card("fixed")["notice"]


def test_a_scan_that_was_cut_short_does_not_show_that_memory_is_free():
    session = Session(IN_PLACE)
    session.choose()
    session.run("%gpumem detach losses", truncated=True)
    assert session.state is FindingState.UNSEEN
    assert not any("free" in session.card(sight)["text"] for sight in SIGHTS)


def test_a_peak_is_done_only_while_the_page_sees_the_edit():
    session = Session(replace(IN_PLACE, run=None), standing=False)
    session.run("x = 1")
    assert (session.state, session.card("as_ran")["text"]) == (FindingState.OPEN, "`losses` holds 96.0 MiB")
    session.choose()
    assert (session.state, session.findings.warnings) == (FindingState.DONE, 0)
    assert [sight for sight in SIGHTS if session.card(sight)["tone"] == "done"] == ["fixed"]


@pytest.mark.parametrize(
    ("fix", "runs_cell"),
    [(IN_PLACE, False), (BY_RERUN, True), (replace(BY_RERUN, rerun=(1, 2), is_lossless=False), False)],
)
def test_a_changed_cell_is_offered_for_a_run_only_if_the_fix_would_run_it(fix, runs_cell):
    session = Session(fix)
    assert [sight for sight in SIGHTS if session.card(sight)["runs_cell"]] == (["changed"] if runs_cell else [])
    assert not session.offer("changed")["applies"] and not session.offer("changed")["copies_edit"]
    assert session.offer("as_ran")["applies_and_runs"] == runs_cell


def test_a_dismissed_finding_comes_back_when_its_cell_runs_with_other_code():
    session = Session(BY_RERUN)
    session.findings.dismiss(name_of(session.finding))
    session.run(f"{OLD}  # a comment", cell_id="loop", has_finding=True)
    assert (session.state, session.findings.warnings) == (FindingState.DISMISSED, 0)
    session.run(f"{OLD}\nlast = batch", cell_id="loop", has_finding=True)
    assert session.state is FindingState.OPEN


@pytest.mark.parametrize("keeps_id", ["first", "last"])
def test_a_split_cell_is_judged_when_its_last_part_has_run(keeps_id):
    session = Session(BY_RERUN)
    first, rest = NEW.split("\n", 1)
    assert session.run(first, cell_id="loop" if keeps_id == "first" else None, change_mib=-96).resolved == ()
    [outcome] = session.run(rest, cell_id="loop" if keeps_id == "last" else None).resolved
    assert outcome.rule == "missing-detach"


@pytest.mark.parametrize(
    ("added", "is_a_try"),
    [
        ("print(len(losses))", False),
        ("import time\nstarted = time.time()", False),
        ("gc.collect()", True),
        ("torch.set_grad_enabled(False)", True),
        ("losses = losses[:]", True),
    ],
)
def test_only_a_change_that_may_be_a_try_is_said_not_to_have_helped(added, is_a_try):
    report = Session(BY_RERUN).run(f"{OLD}\n{added}", cell_id="loop", change_mib=96, has_finding=True)
    assert bool(report.unresolved) == is_a_try


def test_a_long_line_of_a_diff_is_shown_to_its_end():
    old = "total = " + " + ".join(f"part_{number}" for number in range(60))
    session = Session(Fix("Detach it", edits=(Edit(1, f"with torch.no_grad():\n    {old}", original=old),)))
    assert session.views[0]["fixes"][0]["listings"][0]["lines"][-1]["text"] == f"    {old}"
