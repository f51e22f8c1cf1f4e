"""The chart, the table and the exported page."""

import errno
import os
from base64 import b64decode
from xml.etree import ElementTree

import pytest

from jupyter_gpumem.model.report import Cell, Edit, Finding, Fix, Location, Report, Usage
from jupyter_gpumem.render.charts.history import history_drawing, history_figure
from jupyter_gpumem.render.export import history_json, history_page, write_whole
from jupyter_gpumem.render.history import history_table
from tests.support.kernel import MIB

CODE = "kept.append(net(x, token='hunter2'))"
MASKED = CODE.replace("hunter2", "…")
DIFF = f"--- a.py\n+++ a.py\n@@ -1 +0,0 @@\n-{CODE}"
FIX = Fix(
    f"Detach `{CODE}`.",
    keeps_results=True,
    reason=f"`{CODE}` is not trained",
    edits=(Edit(2, f"{CODE} # new", CODE),),
    diff=DIFF,
    run=CODE,
)
FINDING = Finding(
    "missing-detach",
    "warning",
    f"`kept['a b']` grows in `{CODE}`",
    why=f"`{CODE}` keeps a graph",
    device="cuda:1",
    holder="kept['a b']",
    location=Location(2, 1, text=CODE),
    fixes=(FIX,),
)
GPUS = {"cuda:0": Usage(before=0, after=0, peak=0), "cuda:1": Usage(before=0, after=300 * MIB, peak=400 * MIB)}
REPORTS = [
    Report(Cell(1, source="import torch"), {"ram": Usage(before=100 * MIB, after=150 * MIB, peak=160 * MIB)}),
    Report(
        Cell(2, source=f"%%gpumem\n{CODE}"),
        {"ram": Usage(before=150 * MIB, after=50 * MIB, peak=150 * MIB), **GPUS},
        findings=(FINDING,),
    ),
    Report(Cell(3, status="oom", source="<b>x</b>"), {"ram": Usage()}, findings=(FINDING,)),
]


def test_the_chart_has_a_row_for_each_used_device_and_marks_a_finding_where_it_arose():
    gpu_change, gpu_peak, gpu_findings, ram_change, _, ram_findings = history_figure(REPORTS).data
    assert (gpu_change.y, gpu_peak.y, ram_change.y) == ((None, 300, None), (None, 400, None), (50, -100, None))
    assert (gpu_findings.x, ram_findings.x) == ((1,), ())
    assert MASKED.replace(" ", "\xa0") in ram_change.hovertext[1]
    assert "&lt;b&gt;x" in ram_change.hovertext[2]


def test_the_table():
    table = history_table(REPORTS)
    assert table.header == ("Cell", "cuda:1 change", "cuda:1 peak", "RAM change", "RAM peak", "Findings", "Code")
    assert table.rows == [
        ("[1]", "", "", "+50.0 MiB", "≥ 160 MiB", "", "`import torch`"),
        ("[2]", "+300 MiB", "≥ 400 MiB", "-100 MiB", "≥ 150 MiB", "missing-detach (`kept['a b']`)", f"`{MASKED}`"),
        ("[3]", "", "", "unknown", "unknown", "out of memory", "`<b>x</b>`"),
    ]


@pytest.mark.parametrize("reports", [REPORTS, REPORTS[2:]])
def test_the_static_drawing_is_well_formed(reports):
    drawing = ElementTree.fromstring(b64decode(history_drawing(reports).split(",")[1].split('"')[0]))
    assert "[3]" in drawing.itertext()


def test_no_source_leaves_out_all_code_and_keeps_the_advice():
    assert "hunter2" in history_page(REPORTS, "whole") and "hunter2" not in history_page(REPORTS)
    page = history_page(REPORTS, "none")
    assert "kept.append" not in page and "import torch" not in page and "import\xa0torch" not in page
    assert "missing-detach" in page and "kept[…]" in page


def test_a_full_disk_loses_nothing(tmp_path, monkeypatch):
    def full(descriptor):
        raise OSError(errno.ENOSPC, "No space left on device")

    path = tmp_path / "old.html"
    path.write_text("old")
    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(OSError, match="No space"):
        write_whole(path, "new", force=True)
    assert list(tmp_path.iterdir()) == [path] and path.read_text() == "old"


def test_writing_keeps_a_link_and_a_private_mode(tmp_path):
    target, link = tmp_path / "target.html", tmp_path / "link.html"
    target.touch(0o600)
    link.symlink_to(target)
    write_whole(link, "new")
    assert link.is_symlink() and target.read_text() == "new" and target.stat().st_mode & 0o777 == 0o600


@pytest.mark.parametrize("earlier", [history_page([]), history_json([]), history_json(REPORTS), ""])
def test_only_an_earlier_report_is_replaced(tmp_path, earlier):
    (path := tmp_path / "report").write_text(earlier)
    write_whole(path, '[{"format": 1, "label": "cat"}]')
    with pytest.raises(FileExistsError):
        write_whole(path, "new")
    assert "cat" in path.read_text()
