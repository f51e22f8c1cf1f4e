import re
from dataclasses import replace

import pytest

from jupyter_gpumem.model.report import (
    Breakdown,
    Cell,
    Edit,
    Finding,
    Fix,
    Holder,
    Location,
    OutOfMemory,
    Report,
    Usage,
)
from jupyter_gpumem.model.sharing import without_code
from jupyter_gpumem.model.sizes import GIB, MIB, parse_size
from jupyter_gpumem.render.html import answer_html, report_html
from jupyter_gpumem.render.post_mortem.answer import answer_to
from jupyter_gpumem.render.text import answer_text, report_text
from tests.support.answers import assert_short

GPU = "cuda:0"
FREE = "%gpumem free"
SIZE = r"[\d.]+ [KMG]iB"
PINS = Finding("traceback-pins", "note", "The traceback holds 11 GiB", holder="sys.last_traceback", device=GPU)
SHARES = {"parameters": GIB, "pile": 8 * GIB, "activations": 2 * GIB, "temporaries": GIB, "other": 2 * GIB}


def edit(old="rows = 64\nfit(rows)", new="rows = 16\nfit(rows)", **more):
    settings = {"run": FREE, "rerun": (3,), **more}
    return Fix(
        "Use a batch of 16",
        keeps_results=False,
        reason="training takes another path",
        edits=(Edit(3, new, old),),
        **settings,
    )


def failed(*fixes, why="Each row needs its activations.", others=(), **failure):
    place = Location(3, 2, text="fit(rows)")
    fixes = fixes or (edit(),)
    cause = Finding(
        "oversized-batch", "warning", "One step is too large", why=why, device=GPU, location=place, fixes=fixes
    )
    return Report(
        Cell(3, status="oom"),
        {GPU: Usage(before=GIB, after=13 * GIB, peak=13 * GIB, limit=29 * GIB // 2, reserved=14 * GIB)},
        breakdown={GPU: Breakdown(GIB, 0, 0, 10 * GIB, 2 * GIB)},
        holders=(
            Holder("sys.last_traceback", 10 * GIB, device=GPU),
            Holder("photos", 3 * GIB),
            Holder("model", GIB, device=GPU),
        ),
        findings=(replace(cause, cause="step", number=1), PINS, *others),
        out_of_memory=OutOfMemory(device=GPU, requested_bytes=GIB, cause="step", shares=SHARES, **failure),
    )


def shown(report):
    return answer_text(answer_to(report))


def words(markup):
    return " ".join(re.sub("<[^>]+>", " ", markup).split())


def test_it_has_the_cause_the_change_and_the_next_step():
    assert (
        shown(failed(edit(), Fix("Use mixed precision")))
        == """\
Cell [3] ran out of memory on cuda:0. The cause is one step that is too large.
A request for 1.00 GiB failed.
14.0 GiB of 14.5 GiB was in use: a pile that kept growing 8.00 GiB + the step under way 2.00 GiB + unexplained \
2.00 GiB + weights 1.00 GiB + temporary results (since freed) 1.00 GiB.

warning[oversized-batch]: One step is too large
 --> cell [3], line 2
   2 | fit(rows)
why: Each row needs its activations.
fix: Use a batch of 16.
  in cell [3]:
  - rows = 64
  + rows = 16
    fit(rows)
next: Make this change, run `%gpumem free`, then run cell [3] again.
keeps results: no; training takes another path

`%gpumem` shows the figures and another fix."""
    )


def test_html_folds_what_the_text_leaves_out():
    other = Finding("missing-detach", "warning", "`total` holds a graph")
    report = failed(edit(), Fix("Use mixed precision"), others=[other])
    visible, folded = map(words, answer_html(answer_to(report)).split("<details>", 1))
    for text in ("mixed precision", "holds a graph", "Held now"):
        assert text in folded and text in report_text(report)
        assert text not in visible + shown(report)
    assert "Keeps results: no" in visible and len(visible) <= len(shown(report))
    assert "another fix and another warning" in shown(report)
    assert "traceback-pins" not in visible + folded + shown(report) and "traceback-pins" in report_text(report)


@pytest.mark.parametrize("separator", [" ", "\n"])
def test_a_long_answer_loses_whole_sentences_and_never_a_warning(separator):
    reasons = [f"`part.{number}` has 1.50 GiB. It was made in cell [{number}]." for number in range(40)]
    loss, doubt = "That loses what `model` has learned.", "It may also be `cache`, which the scan could not read."
    report = failed(edit(remark=loss), why=separator.join(reasons), other_cause=doubt, only_in_traceback=("teacher",))
    text = shown(report)
    assert_short(text.replace("\n     ", "\n"))
    assert all(part in text for part in (reasons[0], loss, doubt, "`teacher`", "keeps results: no; training"))
    assert "The likely cause" in text and reasons[-1] not in text and reasons[-1] in report_text(report)
    assert re.search(r"(GiB|\])\.\nfix:", text)


def test_code_among_the_steps_is_not_printed_a_second_time():
    text = shown(failed(edit(run=f"{FREE}\nrows = 16", release=("trainer",))))
    assert text.count("rows = 16") == 1 and "`%gpumem fix 1`" in text and "`del trainer`" in text


@pytest.mark.parametrize(
    "fix",
    [
        edit(run=f"{FREE}\ndata = load('secret.csv')"),
        edit(run=f"{FREE}\ndef load():\n    return read('secret.csv')"),
        Fix("Load it in parts", example="parts = load('secret.csv')"),
    ],
)
def test_masked_code_is_never_given_as_code_to_run(fix):
    report = failed(fix, fix)
    for output in (shown(report), answer_html(answer_to(report)), report_text(report), report_html(report)):
        assert "…" not in output and "secret" not in output
    assert "%gpumem fix 1" in shown(report)


@pytest.mark.parametrize(
    ("new", "added"),
    [
        ("a = Args('secret', batch=8, log='secret')", "+ ... batch=8, ..."),
        ("a = Args('secret', batch=64,\n    half=True, log='secret')", "+ ... half=True, log="),
    ],
)
def test_a_masked_line_is_cut_down_to_its_change_or_marked(new, added):
    text = shown(failed(edit("print('secret')\na = Args('secret', batch=64, log='secret')", f"print('secret')\n{new}")))
    if "log" in added:
        assert "Do not copy" in text and "%gpumem fix 1" in text
    else:
        assert added in text and "…" not in text


def test_a_long_diff_is_left_to_the_new_cell():
    old, new = ("\n".join(f"{name}{number} = 0" for number in range(30)) for name in "ab")
    text = shown(failed(edit(old, new)))
    assert len(text.splitlines()) < 40 and "more lines" in text and "%gpumem fix 1" in text


def test_the_totals_of_a_full_report_agree():
    text = report_text(failed())
    total, _, *parts = map(parse_size, re.findall(SIZE, re.search(".* was in use: .*", text)[0]))
    _, after, peak, _ = map(parse_size, re.findall(SIZE, re.search(rf"(?m)^{GPU}  .*", text)[0]))
    held = map(parse_size, re.findall(SIZE, re.search(r"(?s)Held now.*?\n\n", text)[0]))
    assert total == sum(parts) == peak and sum(held) == after
    assert "14.0 GiB was in use at the failure, and 13.0 GiB is in use now" in text and "Made of" not in text


def test_the_parts_of_a_nearly_empty_device_are_left_out():
    report = failed()
    report = replace(report, out_of_memory=replace(report.out_of_memory, shares={"other": 8 * MIB, "data": MIB}))
    assert "Only 9.00 MiB of 14.5 GiB was in use." in shown(report)


def test_the_second_cause_is_masked_too():
    report = failed(other_cause="It may also be `cache['jane doe']`, or `f(x) + 1`.")
    assert (
        "jane" not in shown(report) + report_text(report)
        and "f(x)" not in without_code(report).out_of_memory.other_cause
    )


@pytest.mark.parametrize(
    "fix", [edit(run=None, release=("kept",)), edit(run="rows = 16"), Fix("Use smaller photos"), edit()]
)
def test_every_next_step_frees_the_errors_variables_once(fix):
    assert shown(failed(fix)).count(FREE) == 1
