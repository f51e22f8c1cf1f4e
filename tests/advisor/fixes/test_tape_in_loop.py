"""These cells do not run, so they need no TensorFlow. `make test-tensorflow` compares the gradients."""

from jupyter_gpumem.model.evidence import Snapshot
from jupyter_gpumem.model.holdings import Holding
from jupyter_gpumem.model.paths import Root
from tests.advisor.fixes.in_process import Example

MODEL = "import keras, tensorflow as tf\nmodel = keras.Sequential([keras.layers.Dense(4)])"
TAPE = Holding(
    root=Root("tape"),
    steps=(),
    kind="GradientTape",
    identity=1,
    length=None,
    owned={"ram": 2**20},
    owned_graph_bytes=2**20,
    has_tape=True,
)


def assert_first_fix(cell):
    example = Example(MODEL, cell)
    snapshot = Snapshot(holdings=(TAPE,), model_names=frozenset({"model"}))
    example.assert_edits(example.fixes_for_snapshot("backward-outside-loop", snapshot)[0])


def test_a_mean_of_terms_gets_a_tape_for_each_term():
    assert_first_fix("""
        - with tf.GradientTape() as tape:
        -     total = 0
        -     for x in batches:
        -         total += tf.reduce_mean(model(x))
        -     loss = total / len(batches)
        - grads = tape.gradient(loss, model.trainable_variables)
        + def add_gradients(summed, gradients):
        +     for at, new in enumerate(gradients):
        +         old = summed.get(at)
        +         if old is None or new is None:
        +             summed[at] = new if old is None else old
        +         elif isinstance(old, tf.IndexedSlices) and isinstance(new, tf.IndexedSlices):
        +             values, indices = tf.concat([old.values, new.values], 0), tf.concat([old.indices, new.indices], 0)
        +             summed[at] = tf.IndexedSlices(values, indices, old.dense_shape)
        +         else:
        +             summed[at] = tf.add(old, new)
        +
        + summed = {}
        + total = 0
        + for x in batches:
        +     with tf.GradientTape() as tape:
        +         step_loss = tf.reduce_mean(model(x))
        +     add_gradients(summed, tape.gradient(step_loss, model.trainable_variables))
        +     total += step_loss
        + loss = total / len(batches)
        + grads = [g if g is None else tf.scalar_mul(1.0 / len(batches), g) for g in summed.values()]
    """)


def test_a_loss_that_is_no_sum_keeps_its_one_tape():
    assert_first_fix("""
          with tf.GradientTape() as tape:
              total = 0
              for x in batches:
        -         total += tf.reduce_mean(model(x))
        +         total += tf.reduce_mean(tf.recompute_grad(model)(x))
              loss = tf.sqrt(total)
          grads = tape.gradient(loss, model.trainable_variables)
    """)
