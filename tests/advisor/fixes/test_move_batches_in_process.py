"""The edit that leaves the data in RAM. `test_move_batches.py` also moves the batches, on a device."""

import pytest

from jupyter_gpumem.advisor.fixes.move_batches import keep_in_ram
from jupyter_gpumem.advisor.source.rewrite import CannotRewrite
from tests.advisor.fixes.in_process import Example


def without_move(value):
    """The new line for `data = value`, and the call that moves a batch."""
    draft = Example("device, data = 'cuda', torch.ones(8)", f"data = {value}").draft()
    made = draft.program.record.notebook.history["data"][-1].place
    move = keep_in_ram(draft, made, made.stmt.value, "data")
    return draft.edits("Title").edits[0].source, move


@pytest.mark.parametrize(
    ("value", "line", "move"),
    [
        ("torch.cat(batches).cuda()", "data = torch.cat(batches)", ".cuda()"),
        ("torch.cat(batches).to(device)", "data = torch.cat(batches)", ".to(device)"),
        ("torch.ones(8, device=device)", "data = torch.ones(8)", ".to(device)"),
        ("data.cuda()", "data = data.cpu()", ".cuda()"),
    ],
)
def test_the_move_is_taken_out_of_the_line(value, line, move):
    assert without_move(value) == (line, move)


def test_a_line_without_a_move_gets_no_edit():
    with pytest.raises(CannotRewrite, match="does not show where it is moved"):
        without_move("torch.cat(batches)")
