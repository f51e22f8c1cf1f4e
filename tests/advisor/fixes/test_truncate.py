import pytest
import torch

from tests.advisor.fixes.in_process import Example, refusal

RULE = "carried-state"
CELL = "rnn = nn.GRUCell(8, 32)\nstate = None"
# Each has the cells, and an expression for a tensor of the state.
EDITS = {
    "a tensor": (
        CELL,
        """
          for x in batches:
              state = rnn(x, state)
        -     state.square().mean().backward(retain_graph=True)
        +     state.square().mean().backward()
        +     state = state.detach()
        """,
        "state",
    ),
    "the pair of an LSTM": (
        "rnn = nn.LSTMCell(8, 32)\nstate = None",
        """
          for x in batches:
              state = rnn(x, state)
        -     state[0].square().mean().backward(retain_graph=True)
        +     state[0].square().mean().backward()
        +     state = tuple(part.detach() for part in state)
        """,
        "state[1]",
    ),
    "an item of a dict": (
        "rnn = nn.GRUCell(8, 32)\nmemory = {'h': None}",
        """
          for x in batches:
              memory["h"] = rnn(x, memory["h"])
        -     memory["h"].square().mean().backward(retain_graph=True)
        +     memory["h"].square().mean().backward()
        +     memory = {key: part.detach() for key, part in memory.items()}
        """,
        "memory['h']",
    ),
    "an attribute that the model sets": (
        """
        class Recurrent(nn.Module):
            def __init__(self):
                super().__init__()
                self.cell, self.state = nn.GRUCell(8, 32), None
            def forward(self, x):
                self.state = self.cell(x, self.state)
                return self.state
        rnn = Recurrent()
        """,
        """
          for x in batches:
        -     rnn(x).square().mean().backward(retain_graph=True)
        +     rnn(x).square().mean().backward()
        +     rnn.state = rnn.state.detach()
        """,
        "rnn.state",
    ),
    "two backward passes still need retain_graph": (
        CELL,
        """
          for x in batches:
              state = rnn(x, state)
              state.square().mean().backward(retain_graph=True)
              state.abs().mean().backward(retain_graph=True)
        +     state = state.detach()
        """,
        "state",
    ),
    "a graph from before the loop still needs retain_graph": (
        f"{CELL}\nbias = net(batches[0]).mean()",
        """
          for x in batches:
              state = rnn(x, state)
              (state + bias).square().mean().backward(retain_graph=True)
        +     state = state.detach()
        """,
        "state",
    ),
}


@pytest.mark.parametrize("name", EDITS)
def test_the_state_keeps_its_values_and_the_gradients_change(name):
    *cells, state = EDITS[name]
    example = Example(*cells)
    (fix,) = example.fixes(RULE)
    example.assert_edits(fix)
    old, new = example.run(), example.run(fix)
    assert eval(state, new).equal(eval(state, old))
    assert eval(state, new).grad_fn is None
    assert fix.keeps_results is False
    assert not torch.allclose(next(new["rnn"].parameters()).grad, next(old["rnn"].parameters()).grad)


def test_a_state_of_the_users_own_type_gets_no_edit():
    setup = """
        from collections import namedtuple
        State = namedtuple("State", "hidden steps")
        rnn, state = nn.GRUCell(8, 32), State(None, 0)
    """
    loop = """
        for x in batches:
            state = State(rnn(x, state.hidden), state.steps + 1)
            state.hidden.square().mean().backward(retain_graph=True)
    """
    (fix,) = Example(setup, loop).fixes(RULE)
    assert refusal(fix) == "the state is an object of an unknown form"
