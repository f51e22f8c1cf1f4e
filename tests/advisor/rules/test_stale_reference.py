import pytest

from tests.advisor.common import SETUP, only_finding, play_late, run_fix

BIG = "big = nn.Linear(2048, 2048)\n"
# name: the holder, the severity, and the cells
STALE = {
    "optimizer": ("sgd", "warning", BIG + "sgd = torch.optim.SGD(big.parameters())", "del big  # <-"),
    "model made anew": (
        "sgd", "warning", BIG + "sgd = torch.optim.SGD(big.parameters())", "big = nn.Linear(2048, 2048)  # <-",
    ),
    "in one cell": ("sgd", "warning", BIG + "sgd = torch.optim.SGD(big.parameters())\nbig = None  # <-"),
    "a loss": ("loss", "warning", BIG + "loss = big(torch.rand(2, 2048)).sum()\nloss.backward()", "del big  # <-"),
    "a dict of runs": ("runs['a']['model']", "note", BIG + "runs = {'a': {'model': big, 'score': 1}}", "del big  # <-"),
    "an attribute": (
        "learner.model", "note",
        BIG + "class Learner:\n    def __init__(self, model):\n        self.model = model\nlearner = Learner(big)",
        "del big  # <-",
    ),
    "a loader": (
        "loader", "note",
        "rows = torch.rand(2**22)\nloader = torch.utils.data.DataLoader(torch.utils.data.TensorDataset(rows))",
        "del rows  # <-",
    ),
    "a groupby": (
        "groups", "note", "table = pd.DataFrame(np.ones((2**18, 8)))\ngroups = table.groupby(0)", "del table  # <-",
    ),
    "a cached loader": (
        "load", "note", "@functools.cache\ndef load():\n    return np.ones(2**21)\ntable = load()", "del table  # <-",
    ),
    "a closure": (
        "predict", "warning", BIG + "def wrap(m):\n    return lambda x: m(x)\npredict = wrap(big)",
        "big = nn.Linear(2048, 2048)  # <-",
    ),
    "an optimizer in a registry": (
        "registry", "warning", BIG + "registry = [torch.optim.SGD(big.parameters())]",
        "big = nn.Linear(2048, 2048)  # <-\nregistry.append(torch.optim.SGD(big.parameters()))",
    ),
    "the second name stays": ("other", "note", "table = np.ones(2**21)", "other = table\ndel table  # <-"),
    "an alias": ("raw", "note", "table = np.ones(2**21)\nraw = table", "table = table[:9].copy()  # <-"),
}  # fmt: skip


@pytest.mark.parametrize("name", STALE)
def test_the_holder_of_a_dropped_variable_is_named(notebook, name):
    holder, severity, *cells = STALE[name]
    run_fix(notebook, only_finding(notebook.play(SETUP, *cells), "stale-reference", holder, severity))


@pytest.mark.parametrize("name", ["optimizer", "model made anew", "an attribute", "a loader"])
def test_a_stale_holder_is_found_after_a_late_load(notebook, name):
    holder, severity, *cells = STALE[name]
    only_finding(play_late(notebook, *cells), "stale-reference", holder, severity)


NOT_STALE = {
    "a result computed from it": ("table = np.ones(2**21)", "twice = table * 2\ndel table"),
    "a view of a variable": ("table = np.ones(2**21)\nview = table[1:]", "del view"),
    "both made anew": [BIG + "sgd = torch.optim.SGD(big.parameters())"] * 2,
    "the address is used again": ("table = np.ones(2**21)", "del table\nother = np.ones(2**21)"),
    "wrapped": (BIG + "sgd = torch.optim.SGD(big.parameters())", "big = nn.Sequential(big)"),
    "weights without a model": ("w = torch.rand(2**22, requires_grad=True)\nsgd = torch.optim.SGD([w])\nn = 1\ndel n",),
}


@pytest.mark.parametrize("name", NOT_STALE)
def test_look_alikes_are_not_stale(notebook, name):
    assert notebook.play(SETUP, *NOT_STALE[name]).report["findings"] == []


SECOND_NAMES = {
    "in one line": ("table = np.ones(2**21)", "alias = table; del alias"),
    "in two cells": ("table = pd.DataFrame(np.ones((2**18, 8)))", "alias = table", "del alias"),
    "of an item": ("data = {'x': np.ones(2**21)}", "x = data['x']\ndel x"),
    "of an item added later": ("data = {}\ndata['x'] = np.ones(2**21)", "x = data['x']", "del x"),
    "of an attribute": ("class Box: pass\nbox = Box()\nbox.x = np.ones(2**21)", "x = box.x\ndel x"),
    "of a loop": ("parts = [np.ones(2**21)]", "for part in parts:\n    part.sum()\ndel part"),
    "through a function": ("table = np.ones(2**21)\ndef same(x): return x", "alias = same(table)\ndel alias"),
}


@pytest.mark.parametrize("name", SECOND_NAMES)
def test_deleting_a_second_name_leaves_nothing_stale(notebook, name):
    assert "stale-reference" not in notebook.play(SETUP, *SECOND_NAMES[name], "%gpumem").shown


SAVED = "torch.manual_seed(0)\n" + BIG + "torch.save({'model': big.state_dict(), 'epoch': 3}, 'big.pt')"


@pytest.mark.parametrize(
    "cell",
    [
        "saved = torch.load('big.pt')  # <-\nbig.load_state_dict(saved['model'])\nepoch = saved['epoch']",
        "saved = torch.load('big.pt')  # <-\nweights = {k.strip(): v for k, v in saved['model'].items()}\n"
        "big.load_state_dict(weights)\nepoch = saved['epoch']",
        "def resume():\n    found = torch.load('big.pt')\n    big.load_state_dict(found['model'])\n    return found\n"
        "saved = resume()  # <-\nepoch = saved['epoch']",
    ],
    ids=["directly", "renamed", "returned"],
)
def test_a_checkpoint_that_outlives_its_copy_is_deleted(notebook, cell):
    played = notebook.play(SETUP, SAVED, cell)
    fix = only_finding(played, "stale-reference", "saved", "note")["fixes"][0]
    before = notebook.value("_fingerprint([big, epoch])")
    assert fix["keeps_results"] and notebook.play_fixed(played, fix).report["findings"] == []
    assert notebook.value("_fingerprint([big, epoch])") == before


LOADED = "saved = torch.load('big.pt')\nbig.load_state_dict(saved['model'])\n"


@pytest.mark.parametrize(
    "cells",
    [
        ("def epoch(): return saved['epoch']", LOADED + "start = epoch()"),
        (LOADED + "epoch = lambda: saved['epoch']\nx = 1",),
        (LOADED + "sizes = (len(saved[it]) for it in ['model'])\nx = 1",),
        (LOADED + "start = eval('saved')['epoch']",),
    ],
    ids=["a function", "a lambda", "a generator", "eval"],
)
def test_a_checkpoint_that_code_still_reads_gets_no_edit(notebook, cells):
    fix = notebook.play(SETUP, SAVED, *cells).first["fixes"][0]
    assert not fix["edits"] and fix["keeps_results"] is None and "`saved`" in fix["remark"]


def test_a_checkpoint_that_became_the_weights_is_not_stale(notebook):
    cell = "saved = torch.load('big.pt')\nbig.load_state_dict(saved['model'], assign=True);"
    assert notebook.play(SETUP, SAVED, cell).report["findings"] == []


def test_data_that_a_deleted_model_only_shared_is_not_stale(notebook):
    cells = "rows = torch.ones(2**22)", "model = nn.Linear(4, 4)\nvars(model).update(data=rows)\n%gpumem", "del model"
    assert notebook.play(SETUP, *cells).report["findings"] == []
