"""Code that is written to get a false "yes". The notebooks are model-labelled."""

import math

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


def edited(notebook, played, fix, results):
    """Whether each of the results is the same when the edited notebook runs from the top."""
    before = [notebook.value(f"_fingerprint({it})") for it in results]
    notebook.play_fixed(played, fix)
    after = [notebook.value(f"_fingerprint({it})") for it in results]
    pairs = zip(before, after, strict=True)
    return [n == m and math.dist(old, new) <= 1e-5 * math.hypot(*old) for (n, old), (m, new) in pairs]


FAILING_STEP = """
def step(epoch):
    total = 0
    for i, (x, y) in enumerate(batches):
        total += F.cross_entropy(net(x), y)  # <-
        assert (epoch, i) != (0, 20)
    total.backward()
    opt.step()
    opt.zero_grad()
"""
SKIPPED_STEPS = {
    "a caller catches": "for epoch in range(2):\n    try: step(epoch)\n    except AssertionError: continue",
    "it is suppressed": """
        from contextlib import suppress
        for epoch in range(2):
            with suppress(AssertionError): step(epoch)
    """,
    "a decorator catches": """
        def forgiving(function):
            def inner(*given):
                try: return function(*given)
                except Exception: print("skipped")
            return inner
        for epoch in range(2): forgiving(step)(epoch)
    """,
    "a context manager catches": """
        class Calm:
            def __enter__(self): pass
            def __exit__(self, *error): return True
        for epoch in range(2):
            with Calm(): step(epoch)
    """,
    "the step is taken in any case": """
        def careful(epoch):
            total = 0
            try:
                for i, (x, y) in enumerate(batches):
                    total += F.cross_entropy(net(x), y)  # <-
                    assert (epoch, i) != (0, 20)
                total.backward()
            finally:
                opt.step()
                opt.zero_grad()
                return None
        careful(0); careful(1)
    """,
    "the last window has a backward of its own": """
        total = 0
        for i, (x, y) in enumerate(batches):
            total += F.cross_entropy(net(x), y)  # <-
            if i % 20 == 19:
                total.backward(); opt.step(); opt.zero_grad()
                total = 0
        total.backward(); opt.step()
    """,
    "a window goes on into the next epoch": """
        total, seen = 0, 0
        for epoch in range(2):
            for x, y in batches:
                total += F.cross_entropy(net(x), y)  # <-
                seen += 1
                if seen % 20 == 0:
                    opt.zero_grad()
                    total.backward()
                    opt.step()
                    total = 0
    """,
}


@pytest.mark.parametrize("name", SKIPPED_STEPS)
def test_terms_whose_step_is_skipped_leave_no_gradients(notebook, name):
    played = notebook.play(SETUP, FAILING_STEP, SKIPPED_STEPS[name])
    assert "checkpoint(" in notebook.check_fix(played, "backward-outside-loop", "total", "net")


def test_backward_still_moves_where_only_an_interrupt_is_caught(notebook):
    played = notebook.play(SETUP, FAILING_STEP, "try: step(1)\nexcept KeyboardInterrupt: pass")
    assert "part.backward()" in notebook.check_fix(played, "backward-outside-loop", "total", "net")


def test_an_incomplete_window_is_dropped_whatever_the_form_of_its_test(notebook):
    cell = """
        for epoch in range(2):
            total = 0
            for i, (x, y) in enumerate(batches):
                total += F.cross_entropy(net(x), y)  # <-
                if i and i % 20 == 0:
                    total.backward()
                    opt.step()
                    opt.zero_grad()
                    total = 0
    """
    assert "part.backward()" in notebook.check_fix(notebook.play(SETUP, cell), "backward-outside-loop", "total", "net")


KEPT_GRADIENTS = """
outs = []
for x, y in batches:
    out = net(x)
    out.retain_grad()
    F.cross_entropy(out, y).backward(retain_graph=True)
    outs.append(out)  # <-
"""
GRADIENT_READS = {
    "in a comprehension": "norms = [it.grad.norm().item() for it in outs]",
    "of the last": "print(outs[-1].grad.shape)",
    "in a helper": "def norm(it): return it.grad.norm().item()\nnorms = list(map(norm, outs))",
    "by getattr": "found = [getattr(it, 'grad') for it in outs]",
}


@pytest.mark.parametrize("name", GRADIENT_READS)
def test_a_value_whose_gradient_is_read_is_not_detached(notebook, name):
    [fix] = notebook.play(SETUP, KEPT_GRADIENTS + GRADIENT_READS[name]).first["fixes"]
    assert (fix["edits"], fix["run"], fix["keeps_results"]) == ([], None, False) and "reads a `.grad`" in fix["remark"]


def test_what_a_hook_stores_is_not_detached_if_its_gradient_is_read(notebook):
    cell = """
        maps = []
        def keep(module, inputs, output):
            output.retain_grad()
            maps.append(output)
        handle = net[1].register_forward_hook(keep)
        for x, y in batches:
            F.cross_entropy(net(x), y).backward(retain_graph=True)
        handle.remove()
        heat = [(it * it.grad).sum().item() for it in maps]
    """
    [fix] = notebook.play(SETUP, cell).first["fixes"]
    assert not fix["edits"] and "line 9 of cell [3] reads a `.grad`" in fix["remark"]


def test_a_record_that_is_completed_after_it_is_stored_is_not_copied(notebook):
    cell = """
        log = []
        for x, y in batches:
            record = {"loss": F.cross_entropy(net(x), y)}
            record["loss"].backward(retain_graph=True)
            log.append(record)
            record["size"] = len(x)
    """
    [fix] = notebook.play(SETUP, cell).first["fixes"]
    assert not fix["edits"] and "line 6 of cell [3] changes the original" in fix["remark"]


def test_a_retained_gradient_that_nothing_has_read_yet_is_named_and_outlasts_the_steps(notebook):
    played = notebook.play(SETUP, KEPT_GRADIENTS)
    fix, gradients = played.first["fixes"][0], notebook.value("_fingerprint([it.grad for it in outs])")
    assert fix["keeps_results"] is None and "line 4 of cell [3] has called `retain_grad()`" in fix["reason"]
    notebook.follow(fix, played.cells)
    assert notebook.value("_fingerprint([it.grad for it in outs])") == gradients
    assert edited(notebook, played, fix, ["outs", GRADIENTS]) == [True, True]


def test_a_gradient_that_is_read_before_the_value_is_stored_is_no_obstacle(notebook):
    played = notebook.play(SETUP, f"norms = []{KEPT_GRADIENTS}    norms.append(out.grad.norm().item())")
    assert "out.detach()" in notebook.check_fix(played, "missing-detach", "outs", "[outs, norms]")


def test_an_input_that_is_stored_beside_the_loss_keeps_its_gradient(notebook):
    cell = """
        pairs = []
        for x, y in batches:
            x = x.clone().requires_grad_()
            loss = F.cross_entropy(net(x), y)
            loss.backward(retain_graph=True)
            pairs.append((x, loss))  # <-
        slopes = [pair[0].grad for pair in pairs]
    """
    assert "(x, loss.detach())" in notebook.check_fix(notebook.play(SETUP, cell), "missing-detach", "pairs", "slopes")


def test_a_question_about_the_graph_gets_another_answer_and_the_fix_says_so(notebook):
    played = notebook.play(SETUP, OUTPUTS.format("pass") + "\nasked = [outs[0].requires_grad]")
    fix = played.first["fixes"][0]
    assert fix["keeps_results"] is False and "line 5 of cell [3] asks about the graph" in fix["reason"]
    assert edited(notebook, played, fix, ["outs", "asked"]) == [True, False]


def test_a_note_names_the_sign_that_backward_may_be_due(notebook):
    played = notebook.play(SETUP, "out = net(torch.ones(4096, 8))")
    fix = played.first["fixes"][0]
    assert fix["keeps_results"] is None and "the model behind `out` is in training mode" in fix["reason"]
    assert edited(notebook, played, fix, ["out"]) == [True]


NO_SUM = "score = 0\nfor x, _ in batches:\n    score += net(x).mean()\n    {}\nscore.pow(2).backward()"
LAYER = "class Layer(nn.Module):\n    def forward(self, x):\n        {}\n        return x\nnet.insert(1, Layer());"
DONE_TWICE = {
    "batch norm": ("net.insert(1, nn.BatchNorm1d(512));", "net[1].running_mean", "updated twice"),
    "a layer that logs": ("log = []\n" + LAYER.format("log.append(1)"), "log", "line 4 of cell [3] changes an object"),
}


@pytest.mark.parametrize("name", DONE_TWICE)
def test_checkpointing_says_what_it_does_twice(notebook, name):
    layer, changed, words = DONE_TWICE[name]
    played = notebook.play(SETUP, layer, NO_SUM.format("pass"))
    fix = played.first["fixes"][0]
    assert fix["keeps_results"] is False and words in fix["reason"]
    assert edited(notebook, played, fix, [GRADIENTS, changed]) == [True, False]


OTHER_SECOND_RUN = {
    "NumPy's noise": (LAYER.format("x = x * np.random.rand()"), "pass"),
    "the user's generator": (
        "gen = torch.Generator()\n" + LAYER.format("x = x * torch.rand(1, generator=gen)"),
        "pass",
    ),
    "a counter that it reads": ("n = 0\n" + LAYER.format("x = x * n"), "n += 1"),
    "weights written in between": ("pass", "net[4].weight.data *= 0.9"),
}


@pytest.mark.parametrize("name", OTHER_SECOND_RUN)
def test_a_pass_that_would_differ_the_second_time_is_not_checkpointed(notebook, name):
    layer, line = OTHER_SECOND_RUN[name]
    fixes = notebook.play(SETUP, layer, NO_SUM.format(line)).first["fixes"]
    assert [(it["edits"], it["keeps_results"]) for it in fixes] == [([], False)] * 2
    assert "the second run of each pass may differ" in fixes[0]["remark"]
