"""`%gpumem top`, `why`, `diff`, `fix`, `free` and `explain`, their completion, and the settings."""

import re

import pytest

from jupyter_gpumem.probes.scan.paths import routes
from tests.kernel import MIB

SETUP = '%config GpuMem.warn_above = "8MiB"\nimport numpy as np\nimport torch\nfrom torch import nn'
VIEWS = "rows = []\nfor k in range(3):\n    rows.append(np.ones(2**20)[:4])"
SCHEDULED = """
model = nn.Linear(2048, 2048)
optimizer = torch.optim.SGD(model.parameters())
schedule = torch.optim.lr_scheduler.StepLR(optimizer, 5)
registry = {"best": model}
"""


def row(reply, start):
    """The cells of the table row that begins so."""
    return next(re.split(r"\s{2,}", it) for it in reply.shown.splitlines() if it.startswith(start))


def test_top_lists_more_holders_than_a_report_and_the_unexplained_rest(notebook):
    notebook.play(SETUP, "\n".join(f"a{k} = np.ones({k} * 2**17)" for k in range(1, 16)))
    reply = notebook.ok("%gpumem top")
    assert re.findall(r"^a(\d+) ", reply.shown, re.M) == [str(k) for k in range(15, 0, -1)]
    assert row(reply, "a15")[:4] == ["a15", "ndarray", "RAM", "15.0 MiB"]
    assert re.search(r"RAM: [\d.]+ .iB is unexplained", reply.shown)
    assert "13 smaller holders have 91.0 MiB" in notebook.ok("%gpumem top 2").shown


def test_why_gives_every_path_to_a_deleted_variable(notebook):
    notebook.play(SETUP, SCHEDULED + "model", "del model, optimizer", "x = 1")
    reply = notebook.ok("%gpumem why model")
    for path in ("schedule.optimizer.param_groups[0]['params'][0]", "registry['best']", "Out[3]"):
        assert row(reply, path)[1] == "16.0 MiB"
    notebook.play("del schedule, registry", "%gpumem free")
    shown = notebook.ok("%gpumem why model").shown
    assert "No path leads to that memory now" in shown and "unexplained" in shown


def test_a_slow_garbage_collection_does_not_shorten_a_path(notebook):
    notebook.play(SETUP, SCHEDULED, "del model, optimizer, registry")
    notebook.ok("""
        import gc, sys, time
        def slow(phase, info):
            frame = sys._getframe()
            while frame and not frame.f_code.co_filename.endswith("paths.py"):
                frame = frame.f_back
            until = time.thread_time() + 0.15 * bool(frame)
            while time.thread_time() < until:
                pass
        usual = gc.get_threshold()
        gc.callbacks.append(slow)
        gc.set_threshold(20)
    """)
    reply = notebook.run("%gpumem why model")
    notebook.ok("gc.callbacks.remove(slow); gc.set_threshold(*usual)")
    assert row(reply, "schedule.optimizer.param_groups[0]['params'][0]")[1] == "16.0 MiB"


def test_paths_say_when_their_time_ran_out():
    block = bytes(MIB)
    holder = {"outer": {"inner": block}}
    found, truncated = routes(holder, {id(block)}, [], budget_s=60)
    assert [[step.key for step in steps] for steps, _ in found] == [["outer", "inner"]] and not truncated
    assert routes(holder, {id(block)}, [], budget_s=0).truncated


def test_why_says_what_deleting_a_variable_gives_back(notebook):
    notebook.play(SETUP, "log = {'a': [np.ones(2**20)], 'b': [np.ones(2**21)]}\npart = log['a'][0][:5]\nsmall = 1")
    assert "deleting it gives all of that back" in notebook.ok("%gpumem why log['b']").shown
    reply = notebook.ok("%gpumem why log")
    assert "Deleting it gives back 16.0 MiB" in reply.shown and row(reply, "part")[1] == "8.00 MiB"
    assert "nothing large" in notebook.ok("%gpumem why small").shown
    assert "Did you mean 'part'?" in notebook.run("%gpumem why prat").stderr


def test_why_works_when_the_variable_went_before_loading(notebook):
    notebook.restart(extension=False)
    notebook.ok("import torch\nfrom torch import nn" + SCHEDULED + "del model, optimizer, registry")
    notebook.play("%load_ext jupyter_gpumem", SETUP)
    assert row(notebook.ok("%gpumem why model"), "schedule.optimizer")[1] == "16.0 MiB"


def test_diff_shows_the_change_of_each_holder(notebook):
    notebook.play(SETUP, "a, b, c = (np.ones(2**21) for _ in 'abc')", "x = 1", "del a\nb = np.ones(2**22)\nd = c * 2")
    reply = notebook.ok("%gpumem diff 4 [5]")
    assert row(reply, "a ") == ["a", "RAM", "16.0 MiB", "-", "-16.0 MiB"]
    assert row(reply, "b ") == ["b", "RAM", "16.0 MiB", "32.0 MiB", "+16.0 MiB"]
    assert row(reply, "d ")[-1] == "+16.0 MiB" and "\nc " not in reply.shown
    assert "No large holder changed" in notebook.ok("%gpumem diff 3 4").shown


def test_fix_puts_the_corrected_cell_below_and_runs_nothing(notebook):
    assert "no finding" in notebook.play(SETUP, "%gpumem fix").shown
    notebook.play(VIEWS)
    reply = notebook.ok("%gpumem fix")
    assert [(it["text"], it["replace"]) for it in reply.payload] == [(VIEWS.replace("[:4]", "[:4].copy()"), False)]
    assert "`del rows`" in reply.shown and "Run cell [4] again" in reply.shown
    assert notebook.value("rows[0].base.size") == 2**20
    assert "Choose from 1 (view-pins-storage)" in notebook.run("%gpumem fix 2").stderr


def test_fix_offers_a_command_or_words_where_there_is_no_edit(notebook):
    notebook.play(
        SETUP, "kept = []\nfor k in range(9):\n    kept.append(np.ones(2**17))", "np.ones(2**21)", "np.ones(2**21)"
    )
    assert notebook.ok("%gpumem fix 1").payload[0]["text"] == "%gpumem free"
    reply = notebook.ok("%gpumem fix 2")
    assert reply.payload == [] and "suggestion" in reply.shown and "Reduce each item" in reply.shown


def test_free_drops_every_pin_and_no_variable(notebook):
    notebook.play(SETUP, "import weakref\nshown = np.ones(2**22)\nalive = weakref.ref(shown)\nshown", "del shown")
    notebook.ok("kept = np.ones(2**21)\n_7 = kept\nkept")
    notebook.run("def fit():\n    net = nn.Linear(2048, 2048)\n    1 / 0\nfit()")
    shown = notebook.ok("%gpumem free").shown
    assert 47 <= float(re.search(r"RAM: ([\d.]+) MiB freed", shown)[1]) < 64
    assert "`net` in `fit()` (Linear)" in shown and "%debug" in shown
    assert notebook.value("[alive() is None, kept.nbytes, _7 is kept, len(Out)]") == [True, 16 * MIB, True, 0]
    assert "Nothing came back" in notebook.ok("%gpumem free").shown
    count = notebook.ok("20 + 1").execution_count
    assert notebook.value(f"[_, Out[{count}]]") == [21, 21]


def test_explain_shows_the_rule_s_page(notebook):
    (page,) = notebook.ok("%gpumem explain hook-leak").displays
    assert page["text/markdown"].startswith("# hook-leak\n") and "## False alarms" in page["text/plain"]


@pytest.mark.parametrize(
    ("line", "hint"),
    [
        ("%gpumem tpo", "Did you mean 'top'?"),
        ("%gpumem top many", "needs a number"),
        ("%gpumem why", "takes one name"),
        ("%gpumem diff 1", "two cells"),
        ("%gpumem diff 999 1", "cell [999] was not recorded"),
        ("%gpumem fix 0", "needs a number"),
        ("%gpumem free all", "takes no arguments"),
        ("%gpumem explain hook-leek", "Did you mean 'hook-leak'?"),
        ("%config GpuMem.ignore = ['hook-leek']", "Did you mean 'hook-leak'?"),
        ("%config GpuMem.warn_above = '8 gibs'", "Did you mean '8GiB'?"),
        ("%config GpuMem.ram_limit = 'plenty'", "is not a size"),
        ("%config GpuMem.warn_abov = '8g'", "warn_above"),
    ],
)
def test_a_typo_gets_one_line(shared_notebook, line, hint):
    reply = shared_notebook.run(line)
    assert hint in reply.stderr and len(reply.stderr.strip().splitlines()) == 1, reply
    assert not reply.traceback


@pytest.mark.parametrize(
    ("typed", "size"),
    [("'8GiB'", 8 * 2**30), ("'8 GB'", 8 * 10**9), ("'8g'", 8 * 2**30), ("'1.5gb'", 15 * 10**8), ("4e9", 4 * 10**9)],
)
def test_sizes_are_read_as_people_type_them(shared_notebook, typed, size):
    shared_notebook.ok(f"%config GpuMem.ram_limit = {typed}")
    options = "__import__('jupyter_gpumem.shell.extension').shell.extension.current().recorder.options"
    assert shared_notebook.value(f"{options}.ram_limit") == size
    shared_notebook.ok("%config GpuMem.ram_limit = None")


@pytest.mark.parametrize("value", ["['view-pins-storage']", "'hook-leak, view-pins-storage'"])
def test_an_ignored_rule_is_dropped_and_no_other_takes_its_place(notebook, value):
    played = notebook.play(SETUP, f"%config GpuMem.ignore = {value}", VIEWS, "%gpumem")
    assert played.report["findings"] == [] and "view-pins-storage" not in played.shown
    assert notebook.play("%config GpuMem.ignore = []", "%gpumem").first["rule"] == "view-pins-storage"


def test_a_comment_drops_the_finding_of_its_line_alone(notebook):
    played = notebook.play(SETUP, VIEWS + "  # gpumem: ignore", VIEWS.replace("rows", "others"))
    assert [it["holder"] for it in played.report["findings"]] == ["others"]


def completions(notebook, line):
    return notebook.client.complete(line, reply=True, timeout=120)["content"]["matches"]


def test_tab_completes_commands_options_rules_and_names_until_unloaded(notebook):
    notebook.play(SETUP, "features = np.ones(2**21)\nfeatures_too = 1", "del features")
    assert {"top", "why", "diff", "fix", "free", "explain", "panel"} <= set(completions(notebook, "%gpumem "))
    assert sorted(completions(notebook, "%gpumem f")) == ["fix", "free"]
    assert completions(notebook, "%gpumem explain hook-") == ["hook-leak"]
    assert completions(notebook, "%gpumem export a.html --no") == ["--no-source"]
    assert sorted(completions(notebook, "%gpumem why feat")) == ["features", "features_too"]
    notebook.ok("%unload_ext jupyter_gpumem")
    assert "hook-leak" not in completions(notebook, "%gpumem explain hook-")
