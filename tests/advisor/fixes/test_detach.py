import pytest

from tests.advisor.fixes.in_process import WEIGHTS, Example, refusal

RULE = "missing-detach"
# The graphs are retained, so that eight small steps keep enough memory for a finding.
TRAINING = """
          history, total = [], 0
          for x in batches:
              optimizer.zero_grad()
              loss = net(x).square().mean()
              loss.backward(retain_graph=True)
              optimizer.step()"""
EDITS = {
    "a tensor": """
        -     history.append(loss)
        +     history.append(loss.detach())
    """,
    "the tensor in a tuple": """
        -     history.append((len(x), loss))
        +     history.append((len(x), loss.detach()))
    """,
    "the tensor in a dict": """
        -     history.append({"rows": len(x), "loss": loss})
        +     history.append({"rows": len(x), "loss": loss.detach()})
    """,
    "a dict that has a name": """
              record = {"rows": len(x), "loss": loss}
        -     history.append(record)
        +     history.append({k: v.detach() if torch.is_tensor(v) else v for k, v in record.items()})
    """,
    "a term of a running sum": """
        -     total += loss * len(x)
        +     total += loss.detach() * len(x)
    """,
}


@pytest.mark.parametrize("name", EDITS)
def test_the_stored_values_and_the_training_stay_the_same(name):
    example = Example(TRAINING + EDITS[name])
    example.assert_edits_and_keeps(example.fixes(RULE)[0], f"history, total, {WEIGHTS}")


def test_a_helper_is_left_alone_and_its_argument_is_detached():
    meter = """
        class Meter:
            total = 0
            def update(self, value):
                self.total = self.total + value
        meter = Meter()
    """
    update = """
        -     meter.update(loss)
        +     meter.update(loss.detach())
    """
    example = Example(meter, TRAINING + update)
    fix = example.fixes(RULE)[0]
    example.assert_edits_and_keeps(fix, "meter.total")
    assert example.run(fix)["meter"].total.grad_fn is None


def test_a_dict_that_changes_after_it_is_stored_is_not_copied():
    store = """
              record = {"loss": loss}
              history.append(record)
              record["rows"] = len(x)
    """
    (fix,) = Example(TRAINING + store).fixes(RULE)
    assert refusal(fix) == "it would store a copy, and line 9 of cell [2] changes the original"


def test_tensors_whose_gradients_are_read_are_not_detached():
    (fix,) = Example("""
        outputs = []
        for x in batches:
            output = net(x)
            output.retain_grad()
            output.sum().backward(retain_graph=True)
            outputs.append(output)
        slopes = [output.grad for output in outputs]
    """).fixes(RULE)
    assert refusal(fix) == "line 7 of cell [2] reads a `.grad` of `outputs`, which needs the graph"
    assert fix.keeps_results is False
