from dataclasses import replace

from jupyter_gpumem.model.findings import Announced, merge, new_findings
from jupyter_gpumem.model.report import Cell, Finding, Location, Report

LEAK = Finding("rule", "warning", "`outs` holds 1 GiB", bytes=1, holder="outs", location=Location(3, 2, text="f(x)"))
RERUN = replace(LEAK, message="`outs` holds 2 GiB", bytes=2, location=Location(9, 5, text="f(x)"))
EDITED = replace(RERUN, location=Location(10, 5, text="f(x).cpu()"))
PEAK = replace(LEAK, standing=False)


def reports(*cells):
    return [Report(Cell(at), {}, findings=findings) for at, findings in enumerate(cells)]


def announced(*cells):
    return list(map(Announced().add, reports(*cells)))


def test_the_key_survives_edits_and_reruns_and_tells_holders_and_rules_apart():
    assert LEAK.key == RERUN.key == EDITED.key == PEAK.key
    others = [replace(LEAK, holder="other"), replace(LEAK, rule="other"), replace(LEAK, holder=None)]
    others.append(replace(LEAK, holder=None, device="cuda:0"))
    assert len({it.key for it in (LEAK, *others)}) == 5


def test_a_fault_seen_twice_is_listed_once_even_under_another_name():
    elsewhere = replace(LEAK, holder="other", location=Location(4, 1))
    assert merge([LEAK], [RERUN, replace(PEAK, holder="local"), elsewhere]) == [LEAK, elsewhere]


def test_a_finding_is_announced_again_only_if_it_came_back_or_says_something_else():
    assert announced([LEAK], [RERUN], [], [LEAK], [EDITED]) == [[LEAK], [], [], [LEAK], [EDITED]]
    note = replace(LEAK, severity="note")
    assert announced([note], [LEAK]) == [[note], [LEAK]]


def test_a_peak_is_announced_once_and_marked_in_the_history_each_time():
    assert announced([PEAK], [], [PEAK]) == [[PEAK], [], []]
    assert new_findings(reports([PEAK], [PEAK], [LEAK], [RERUN])) == [[PEAK], [PEAK], [LEAK], []]


def test_memory_that_stands_is_not_also_listed_as_a_peak_under_another_name():
    earlier = replace(PEAK, holder="item", location=Location(3, 7))
    assert merge([LEAK], [earlier]) == [LEAK]
    assert len(merge([LEAK], [replace(earlier, bytes=5)])) == 2
