"""Code that is written to get a false "yes". The notebooks are model-labelled."""

import pytest

from tests.advisor.common import SETUP

GRADIENTS = "[p.grad for p in net.parameters()]"
STEP = "def step(x, y):\n    F.cross_entropy(net(x), y).backward()\n"
TERMS = "terms = []\nfor x, y in batches:\n    terms.append(F.cross_entropy(net(x), y))  # <-\n"
OUTPUTS = "outs = []\nfor x, y in batches:\n    {}\n    outs.append(net(x))  # <-"

NOT_A_PLAIN_SUM = {
    "an item is taken out": TERMS + "first = terms.pop(0)\nsum(terms).backward()",
    "a helper takes one out": TERMS + "def trim(it): it.pop()\ntrim(terms)\nsum(terms).backward()",
    "a sum of the user's": TERMS + "def sum(it): return torch.stack(it).max()\nsum(terms).backward()",
    "a helper clears": TERMS + "clear = opt.zero_grad\nclear()\nsum(terms).backward()",
    "a hook clips": "net[4].bias.register_hook(lambda g: g.clamp(-0.1, 0.1))\n" + TERMS + "sum(terms).backward()",
}


@pytest.mark.parametrize("name", NOT_A_PLAIN_SUM)
def test_backward_stays_where_it_is(notebook, name):
    played = notebook.play(SETUP, NOT_A_PLAIN_SUM[name])
    assert "checkpoint(" in notebook.check_fix(played, "backward-outside-loop", "terms", GRADIENTS)


TRAINS_ON_THE_SIDE = {
    "partial": (STEP + "go = functools.partial(step, y=batches[0][1])", "go(x)"),
    "an index": (STEP + "class Fit:\n    def __getitem__(self, it): step(*it)\nfit = Fit()", "fit[x, y]"),
    "a test of truth": (
        STEP + "class Fit:\n    def __bool__(self): return bool(step(x, y))\nfit = Fit()",
        "if fit: pass",
    ),
    "an error's argument": (STEP, "try: raise ValueError(step(x, y))\n    except ValueError: pass"),
    "a call of itself": (STEP + "def again(go=False):\n    if not go: return again(True)\n    step(x, y)", "again()"),
    "a timed magic": (STEP, "r = %time step(x, y)"),
    "a flag that other code sets": (
        STEP + "class On: train = False\non = On()\nvars(on)['train'] = True",
        "if on.train: step(x, y)",
    ),
    "a flag that the loop sets": (STEP + "a = b = False", "a, b, c = b, True, a\n    if c: step(x, y)"),
}


@pytest.mark.parametrize("name", TRAINS_ON_THE_SIDE)
def test_no_grad_leaves_out_what_trains(notebook, name):
    helpers, line = TRAINS_ON_THE_SIDE[name]
    played = notebook.play(SETUP, helpers, OUTPUTS.format(line))
    assert "    with torch.no_grad():\n        outs" in notebook.check_fix(played, "missing-no-grad", "outs", GRADIENTS)


WAYS_BACK = {
    "picked at random": "import random; picked = random.choice([it.out for it in rows])",
    "an attribute behind a slice": "picked = rows[1:][0].out",
}


@pytest.mark.parametrize("name", WAYS_BACK)
def test_a_stored_value_that_a_later_backward_uses_is_not_cut(notebook, name):
    cell = "from types import SimpleNamespace\nrows = [SimpleNamespace(out=net(x).sum()) for x, _ in batches]\n"
    played = notebook.play(SETUP, f"{cell}{WAYS_BACK[name]}\n(picked + net[0].bias.sum()).backward(retain_graph=True)")
    assert [it["rule"] for it in played.report["findings"]] == ["backward-outside-loop"]


OBSTACLES = {
    "text that is run": (OUTPUTS.format("exec('pass')"), "`exec()` on line 3 of cell [3] runs code that"),
    "an unknown library": ("import pprint\n" + OUTPUTS.format("pprint.isreadable(outs)"), "`isreadable()` on line 4"),
    "a layer that works in place": (
        "rows, act = [], nn.ReLU(inplace=True)\nfor i in range(8):\n    big = -torch.ones(500, 1000)\n"
        "    rows.append(big[0])\n    z = act(big)",
        "`act()` on line 5 of cell [3] changes an object in place",
    ),
    "weights written in between": (
        TERMS + "    net[4].weight.data *= 0.9\nsum(terms).backward()", "line 4 of cell [3] changes an object in place",
    ),
}  # fmt: skip


@pytest.mark.parametrize("name", OBSTACLES)
def test_the_line_that_stands_in_the_way_is_shown(notebook, name):
    cell, words = OBSTACLES[name]
    played = notebook.play(SETUP, cell)
    fix = played.first["fixes"][0]
    assert fix["edits"] and fix["keeps_results"] is None and words in fix["reason"]
    assert words in played.shown


def test_the_run_vetoes_no_grad_where_the_source_hides_the_training(live_notebook):
    live_notebook.play(SETUP)
    live_notebook.run(STEP + "F.trained = lambda x, y: step(x, y)", silent=True)  # no cell shows this
    fixes = live_notebook.play(OUTPUTS.format("done = F.trained(x, y)")).first["fixes"]
    live_notebook.run("del F.trained", silent=True)
    assert ".detach()" in fixes[0]["edits"][0]["source"] and fixes[0]["rerun"] == []
    assert not fixes[1]["edits"] and "source does not show" in fixes[1]["remark"]


def test_checkpointing_is_not_offered_where_the_inputs_are_the_memory(notebook):
    cell = """
        head = nn.Linear(1024, 1)
        scores = []
        for _ in range(24):
            scores.append(head(torch.ones(256, 1024)).mean()); time.sleep(0)
        torch.stack(scores).max().backward()
    """
    assert [it["keeps_results"] for it in notebook.play(SETUP, cell).first["fixes"]] == [False]


def test_a_cell_keeps_the_value_that_it_shows(notebook):
    played = notebook.play(SETUP, "outs = []", "len([outs.append(net(x)) for x, _ in batches])  # <-")
    assert ".detach()" in notebook.check_fix(played, "missing-no-grad", "outs", "outs")


LASTING = {
    "it trains": ("", "net(x).sum().backward(); opt.step()", "`backward()` on line 3 of cell [4] trains"),
    "it counts": ("n = 0", "n += 1", "`n` is no longer what cell [4] began with"),
    "it changes its input": ("", "x *= 0.5", "line 3 of cell [4] changes an object in place"),
    "it prints to a file": ("import io; log = io.StringIO()", "print(1, file=log)", "changes an object in place"),
    "it drops out": ("net.train();", "pass", "dropout is random"),
}


@pytest.mark.parametrize("name", LASTING)
def test_a_cell_with_a_lasting_effect_is_freed_in_place(notebook, name):
    before, line, words = LASTING[name]
    played = notebook.play(SETUP, f"net.eval();\n{before}", OUTPUTS.format(line))
    fix, results = played.first["fixes"][0], notebook.value("_fingerprint([net, outs])")
    assert (fix["release"], fix["rerun"], fix["run"]) == ([], [], "%gpumem detach outs") and words in fix["remark"]
    notebook.follow(fix, played.cells)
    assert notebook.report()["findings"] == [] and notebook.value("_fingerprint([net, outs])") == results


def test_a_cell_that_ran_out_of_memory_runs_again_and_says_what_that_repeats(notebook):
    notebook.play(SETUP)
    notebook.run(OUTPUTS.format("net(x).sum().backward(); opt.step()") + "\nraise MemoryError")
    fix = notebook.report()["findings"][0]["fixes"][0]
    assert (fix["release"], fix["rerun"]) == (["outs"], [3]) and "taken a second time" in fix["remark"]
