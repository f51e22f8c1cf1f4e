"""The steps after an edit touch only what has leaked."""

import pytest

from tests.advisor.common import SETUP

SCORES = "scores = []\nfor x, _ in batches:\n    scores.append(net(x).mean())"
OTHER = "net(batches[0][0][:8]).pow(2).mean()"
# name: the tensor that must keep its graph, the command, and the cells
BYSTANDERS = {
    "the same model": ("penalty", "scores", f"penalty = {OTHER}", SCORES),
    "the same weights": ("penalty", "scores", "penalty = net[0].weight.abs().sum()", SCORES),
    "the same cell": ("penalty", "scores", f"{SCORES}\npenalty = {OTHER}"),
    "the same dict": (
        "log['penalty']", "log['val scores']", f"log = {{'penalty': {OTHER}}}",
        "log['val scores'] = []\nfor x, _ in batches:\n    log['val scores'].append(net(x).mean())",
    ),
    "stored beside them": ("penalty", "scores", f"penalty = {OTHER}", SCORES.replace("[]", "[penalty]")),
    "their common start": (
        "shift", "scores", "shift = nn.Linear(1, 8)(torch.ones(1))", SCORES.replace("net(x)", "net(x + shift)"),
    ),
    "a copy of the leak goes too": (
        "penalty", "scores joined", f"penalty = {OTHER}", f"{SCORES}\njoined = torch.stack(scores)",
    ),
}  # fmt: skip


@pytest.mark.parametrize("name", BYSTANDERS)
def test_another_graph_can_still_be_trained_on(notebook, name):
    tensor, detached, *cells = BYSTANDERS[name]
    played = notebook.play(SETUP, *cells)
    fix = played.first["fixes"][0]
    assert (fix["release"], fix["run"]) == ([], f"%gpumem detach {detached}")
    notebook.follow(fix, played.cells)
    assert notebook.report()["findings"] == []
    notebook.ok(f"{tensor}.sum().backward()")


KEYED = "for k, (x, _) in enumerate(batches):\n    log[k] = net(x).mean()"
# name: the other tensor, and the cells
MIXED = {
    "in a dict before": ("log['penalty']", f"log = {{}}\nlog['penalty'] = {OTHER}", KEYED),
    "in a dict's literal": ("log['penalty']", f"log = {{'penalty': {OTHER}}}", KEYED),
    "in a list's literal": ("scores[0]", SCORES.replace("[]", f"[{OTHER}]")),
    "appended later": ("scores[-1]", SCORES, f"scores.append({OTHER})"),
    "appended later, where a rerun is safe": ("scores[-1]", "net.eval();", SCORES, f"scores.append({OTHER})"),
}


@pytest.mark.parametrize("name", MIXED)
def test_no_step_cuts_another_graph_that_only_the_leaking_container_has(notebook, name):
    tensor, *cells = MIXED[name]
    fix = notebook.play(SETUP, *cells).first["fixes"][0]
    assert (fix["release"], fix["run"], fix["is_lossless"]) == ([], None, False)
    assert "has put another tensor with a graph into it" in fix["remark"]
    notebook.ok(f"{tensor}.backward()")


def test_there_is_no_one_click_where_the_edited_cell_makes_another_graph_for_the_container(notebook):
    fix = notebook.play(SETUP, "net.eval();", SCORES.replace("[]", f"[{OTHER}]")).first["fixes"][0]
    assert fix["rerun"] == [4] and not fix["is_lossless"]


def test_one_click_neither_deletes_nor_detaches_another_graph(notebook):
    played = notebook.play(SETUP, f"net.eval()\npenalty = {OTHER}", SCORES)
    fix = played.first["fixes"][0]
    assert (fix["release"], fix["run"], fix["rerun"], fix["is_lossless"]) == (["scores"], None, [4], True)


def test_a_loss_that_has_more_than_the_leak_is_left_alone_and_named(notebook):
    played = notebook.play(SETUP, f"{SCORES}\nobjective = torch.stack(scores).mean() + {OTHER}")
    fix = played.first["fixes"][0]
    notebook.follow(fix, played.cells)
    assert notebook.value("objective.requires_grad") and "leave `objective` alone" in fix["remark"]


GENERATORS = """
import random
from torch.utils.data import DataLoader
gen, rng, dice = torch.Generator().manual_seed(0), np.random.default_rng(0), random.Random(0)
loader = DataLoader(batches, batch_size=None, generator=gen)
net.eval();
"""
DRAWS = {
    "a loader that does not shuffle": ("gen", "for x, _ in loader:\n    outs.append(net(x))"),
    "a counted loader": ("gen", "for i, (x, _) in enumerate(loader):\n    outs.append(net(x))"),
    "in place": ("gen", "for x, _ in batches:\n    outs.append(net(torch.empty_like(x).normal_(generator=gen)))"),
    "by position": ("gen", "for x, _ in batches:\n    outs.append(net(torch.poisson(x.abs(), gen)))"),
    "NumPy's, through a library": (
        "rng", "for x, _ in batches:\n    outs.append(net(x * pd.Series([1, 2]).sample(random_state=rng).item()))",
    ),
    "Python's": ("dice", "for x, _ in dice.sample(batches, 24):\n    outs.append(net(x))"),
}  # fmt: skip


@pytest.mark.parametrize("name", DRAWS)
def test_a_cell_that_draws_from_the_users_generator_is_not_run_again_unsaid(notebook, name):
    generator, loop = DRAWS[name]
    fix = notebook.play(SETUP, GENERATORS, f"outs = []\n{loop}").first["fixes"][0]
    assert (fix["rerun"], fix["run"], fix["is_lossless"]) == ([], "%gpumem detach outs", False)
    assert f"draws from `{generator}`" in fix["remark"]
    notebook.restart()
    notebook.play(SETUP, GENERATORS)
    notebook.run(f"outs = []\n{loop}\nraise MemoryError")
    fix = notebook.report()["findings"][0]["fixes"][0]
    assert fix["rerun"] and not fix["is_lossless"] and f"draws from `{generator}`" in fix["remark"]


def test_a_loader_that_is_told_by_position_to_shuffle_is_not_gone_through_again(notebook):
    cell = "outs = []\nfor x, _ in loader:\n    outs.append(net(x))"
    fix = notebook.play(SETUP, GENERATORS, "loader = DataLoader(batches, 1, True)", cell).first["fixes"][0]
    assert fix["rerun"] == [] and "draws random numbers" in fix["remark"]


def test_a_second_try_that_seeds_its_generator_draws_the_same(notebook):
    notebook.play(SETUP, GENERATORS)
    notebook.run(f"gen.manual_seed(1)\nouts = []\n{DRAWS['in place'][1]}\nraise MemoryError")
    fix = notebook.report()["findings"][0]["fixes"][0]
    assert fix["rerun"] and "draws from" not in fix["remark"]
