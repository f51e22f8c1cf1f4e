"""A finding's card while the user edits, splits and moves its cell, in JupyterLab and in Notebook 7."""

import re

import pytest

from tests.panel.browser.jupyter import LOAD, button, opened, resident_mib
from tests.support.leaks import LEAK, MODEL

expect = pytest.importorskip("playwright.sync_api").expect
pytestmark = [pytest.mark.browser, pytest.mark.parametrize("host", ["lab", "notebook"])]

TRAINING = """optimizer = torch.optim.SGD(model.parameters(), 0.01)
losses = []
for step in range(40):
    optimizer.zero_grad()
    loss = model(batches[0]).pow(2).mean()
    loss.backward(retain_graph=True)
    optimizer.step()
    losses.append(loss)"""
NUMPY = "import os, time, numpy as np"
VIEWS = "rows = []\nfor k in range(6):\n    rows.append(np.ones(2**21)[:4])"
FIXED_VIEWS = VIEWS.replace("[:4]", "[:4].copy()")


def test_a_training_fix_ends_in_one_line_and_no_button_trains_again(page, server, host):
    notebook, sidebar = opened(server, page, host, [LOAD, MODEL, TRAINING, "x = 1"], 0, 1, 2)
    card, runs_the_cell = sidebar.locator(".gpumem-finding"), re.compile("Run cell|Apply and run")
    expect(page.locator(".gpumem-marked")).to_be_visible()
    before = resident_mib(sidebar)
    button(card, "Apply fix").click()
    expect(card).to_contain_text("Applied. What is left to do:")
    fixed = notebook.source(2)

    notebook.set_source(2, f"# fixed at last\n{fixed}\nprint(len(losses))")
    expect(card).to_contain_text("The new code is checked the next time that you run it")
    expect(card.get_by_role("button", name=runs_the_cell)).to_have_count(0)
    notebook.set_source(2, f"# fixed at last\n{fixed}  # here")
    expect(card).to_contain_text("Applied. What is left to do:")
    expect(card.get_by_role("button", name=runs_the_cell)).to_have_count(0)

    button(card, "Run").click()
    done = r"Done: 1\d\d MiB in RAM came back from losses\. The edit takes effect the next time that you run cell \[3]"
    expect(sidebar).to_contain_text(re.compile(done))
    expect(card).to_have_count(0)
    expect(page.locator(".gpumem-marked")).to_have_count(0)
    assert before - resident_mib(sidebar) > 100
    assert notebook.js("return cells[2].model.executionCount") == 3

    notebook.set_source(2, TRAINING)
    expect(card).to_contain_text("That memory is free now, but the old code would take it again")
    expect(card).not_to_contain_text(re.compile("Warning|holds"))
    button(card, "Apply fix").click()
    expect(sidebar).to_contain_text("Done:")
    notebook.run(3)
    expect(sidebar).to_contain_text("After cell [5]")
    expect(sidebar).not_to_contain_text("Done:")
    expect(card).to_have_count(0)


def test_typing_goes_on_in_its_cell_while_apply_and_run_goes_through_two_others(page, server, host):
    loop = VIEWS.removeprefix("rows = []\n")
    notebook, sidebar = opened(server, page, host, [LOAD, NUMPY, "rows = []", loop, "# "], 0, 1, 2, 3)
    # The kernel waits before it answers, so that all of the work comes after the first key.
    wait = "while not os.path.exists('enough'): time.sleep(0.02)"
    expect(button(sidebar, "Apply and run")).to_be_visible()
    notebook.js(f'panel.sessionContext.session.kernel.requestExecute({{code: "{wait}", silent: true}})')
    button(sidebar, "Apply and run").click()
    notebook.cell(4).locator(".cm-content").click()
    notebook.end_busy_cell()

    typed = ""
    while "fixed[" not in sidebar.inner_text() and len(typed) < 2000:
        page.keyboard.type("add max", delay=10)  # each of these letters is a shortcut that changes the notebook
        typed += "add max"
    expect(notebook.cell(3)).to_contain_text("fixed[view-pins-storage]")
    assert notebook.js("return cells.map(cell => cell.model.executionCount)") == [1, 2, 6, 7, None]
    assert notebook.source(4) == f"# {typed}"
    expect(notebook.cell(4).locator(".cm-content")).to_be_focused()


def test_a_fix_keeps_a_new_comment_and_an_edited_cell_can_be_dismissed(page, server, host):
    notebook, sidebar = opened(server, page, host, [LOAD, NUMPY, VIEWS], 0, 1, 2)
    card = sidebar.locator(".gpumem-finding")
    notebook.set_source(2, f"# mine\n{VIEWS}  # a leak?\n\n# also mine")
    button(card, "Apply fix").click()
    expect(card).to_contain_text("Applied")
    fixed = FIXED_VIEWS.replace("    rows", "    # a leak?\n    rows")
    assert notebook.source(2) == f"# mine\n{fixed}\n\n# also mine"

    notebook.set_source(2, f"{VIEWS}\nlast = k")
    expect(card).to_contain_text("The cell has changed since it ran")
    button(card, "Dismiss").click()
    expect(page.locator(".gpumem-marked")).to_have_count(0)
    expect(button(sidebar, "Show 1 dismissed finding")).to_be_visible()
    expect(card).to_have_count(0)


@pytest.mark.parametrize("is_split_first", [True, False])
def test_the_steps_run_all_parts_of_a_cell_that_was_split(page, server, host, is_split_first):
    notebook, sidebar = opened(server, page, host, [LOAD, MODEL, LEAK], 0, 1, 2)
    if is_split_first:
        notebook.split(2, line=1)
        button(sidebar, "Apply and run").click()
    else:
        button(sidebar, "Apply fix").click()
        expect(sidebar).to_contain_text("Applied")
        notebook.split(2, line=1)
        button(sidebar, "Run").click()
        expect(sidebar.get_by_role("img", name="Done")).to_be_visible()
        button(sidebar, "Run").click()
    expect(notebook.cell(3)).to_contain_text("fixed[missing-no-grad]")
    assert notebook.source(2) == "scores = []" and "no_grad" in notebook.source(3)
    expect(sidebar.locator(".gpumem-finding")).to_have_count(0)


def test_a_cell_that_is_pasted_back_is_found_again(page, server, host):
    notebook, sidebar = opened(server, page, host, [LOAD, NUMPY, VIEWS], 0, 1, 2)
    button(sidebar, "Apply fix").click()
    expect(sidebar).to_contain_text("Applied")
    notebook.command("notebook:copy-cell")
    notebook.command("notebook:delete-cell")
    expect(sidebar).to_contain_text("no longer in this notebook")
    sidebar.locator(".gpumem-message").click()
    expect(sidebar.get_by_role("button", name=re.compile("^(Apply|Run)"))).to_have_count(0)

    notebook.command("notebook:paste-cell-below")
    expect(sidebar).not_to_contain_text("no longer in this notebook")
    button(sidebar, "Run").click()
    expect(sidebar.get_by_role("img", name="Done")).to_be_visible()
    button(sidebar, "Run").click()
    expect(notebook.cell(2)).to_contain_text("fixed[view-pins-storage]")
