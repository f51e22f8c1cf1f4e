import pytest

from tests.support.keras_models import LARGE_WEIGHTS

TORCH = """
    import torch
    torch.manual_seed(0)
    net = torch.nn.Sequential(*[torch.nn.Linear(1024, 1024) for _ in range(10)])
    weights = list(net.parameters())
    def norm(): return grads[0].norm().item()
"""
LOOP = """
    sums, norms = {start}, []
    for step, x in enumerate(torch.randn(3, 2, 1024)):
        grads = torch.autograd.grad(net(x).square().mean(), weights)
        sums = {sum}  # <-
        {after}
"""
ZEROS, ZIPPED = "[torch.zeros_like(w) for w in weights]", "[s + g for s, g in zip(sums, grads)]"


def test_sums_of_torch_gradients_are_added_in_place(notebook):
    played = notebook.play(TORCH.replace("grads[0]", "weights[0]"), LOOP.format(start=ZEROS, sum=ZIPPED, after=""))
    assert "del grads" in notebook.check_fix(played, "accumulator-copy", "sums", "sums")


def test_gradients_that_a_function_reads_are_not_dropped(notebook):
    by_index = "[sums[n] + g for n, g in enumerate(grads)]"
    played = notebook.play(TORCH, LOOP.format(start=ZEROS, sum=by_index, after="norms.append(norm())"))
    assert "del grads" not in notebook.check_fix(played, "accumulator-copy", "sums", "[sums, norms]")


def test_a_list_that_starts_empty_is_not_filled_by_index(notebook):
    first_or_sum = "[g if step == 0 else sums[n] + g for n, g in enumerate(grads)]"
    [fix] = notebook.play(TORCH, LOOP.format(start="[]", sum=first_or_sum, after="")).first["fixes"]
    assert not fix["edits"] and "may be longer" in fix["remark"]


HELPER = """
    def gradients_of(ids, labels, sources=net.trainable_variables):
        with tf.GradientTape() as tape:
            loss = criterion(labels, net(ids, training=True))
        return tape.gradient(loss, sources)
"""
KERAS_FAULTS = {
    "None, and a name that the loop must not take": ("sums", "del grads", "[*sums, g]", """
        sums, g = [tf.zeros_like(w) for w in weights], 7.0
        for batch in batches:
            grads = gradients_of(*batch, weights)
            sums = [s if g is None else s + tf.convert_to_tensor(g) / 4 for s, g in zip(sums, grads)]  # <-
    """),
    "by index, from shared zeros": ("sums", "sums = list(sums)", "[*sums, *zeros]", """
        zeros = [tf.zeros_like(w) for w in net.trainable_variables]
        sums = zeros
        for batch in batches:
            grads = gradients_of(*batch)
            sums = [tf.add(sums[i], grads[i]) for i in range(len(grads))]  # <-
    """),
    "gradients that are read afterwards": ("sums", "grads = None", "[*sums, last]", """
        sums = [tf.zeros_like(w) for w in net.trainable_variables]
        for batch in batches:
            grads = gradients_of(*batch)
            sums = tf.nest.map_structure(tf.add, sums, grads)  # <-
        last = grads[-1]
    """),
    "local, with a window": ("acc", "del grads", "result", """
        def train():
            acc = None
            for step, batch in enumerate(batches * 2):
                grads = gradients_of(*batch)
                if acc is None:
                    acc = [tf.convert_to_tensor(g) for g in grads]
                else:
                    acc = [a + g for a, g in zip(acc, grads)]  # <-
                if step % 4 == 3:
                    keras.optimizers.SGD().apply(acc, net.trainable_variables)
                    acc = None
            return net.trainable_variables
        result = train()
    """),
    "attribute": ("keeper.sums", "self.sums[at]", "keeper.sums", """
        class Keeper:
            def __init__(self):
                self.sums = [tf.zeros_like(w) for w in net.trainable_variables]
            def add(self, grads):
                self.sums = [s + g for s, g in zip(self.sums, grads)]  # <-
        keeper = Keeper()
        for batch in batches:
            keeper.add(gradients_of(*batch))
    """),
}  # fmt: skip
KERAS_HEALTHY = {
    "variables": """
        sums = [tf.Variable(tf.zeros_like(w), trainable=False) for w in net.trainable_variables]
        for batch in batches:
            for total, g in zip(sums, gradients_of(*batch)):
                total.assign_add(tf.convert_to_tensor(g))
    """,
    "clipping": """
        for batch in batches:
            grads = gradients_of(*batch)
            norm = tf.linalg.global_norm(grads)
            grads = [tf.convert_to_tensor(g) / norm for g in grads]
    """,
    "moving average of the weights": """
        average = [tf.identity(w) + 0 for w in weights]
        for batch in batches:
            grads = gradients_of(*batch)
            average = [0.9 * a + 0.1 * w for a, w in zip(average, weights)]
    """,
}


@pytest.mark.parametrize("name", KERAS_FAULTS)
def test_the_fix_keeps_the_sums(keras_notebook, name):
    holder, expected, results, cell = KERAS_FAULTS[name]
    played = keras_notebook.play(LARGE_WEIGHTS, HELPER, cell)
    assert "graph" not in played.first["message"]
    assert keras_notebook.play("pass").warnings == []
    assert expected in keras_notebook.check_fix(played, "accumulator-copy", holder, results)


@pytest.mark.parametrize("name", KERAS_HEALTHY)
def test_other_model_sized_lists_earn_no_warning(keras_notebook, name):
    assert keras_notebook.play(LARGE_WEIGHTS, HELPER, KERAS_HEALTHY[name]).warnings == []
