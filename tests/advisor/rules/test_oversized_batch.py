import pytest

from tests.support.keras_models import setup
from tests.support.kernel import MIB, Kernel
from tests.support.small_net import SETUP


def test_a_large_step_that_fitted_is_a_note_with_what_it_was_made_of(notebook):
    notebook.ok(SETUP + "net[1].register_forward_hook(lambda *_: time.sleep(0.3))")
    reply, report = notebook.ok("net(torch.randn(20_000, 8)).mean().backward()"), notebook.report()
    note = report["findings"][0]
    assert (note["rule"], note["severity"], reply.displays) == ("oversized-batch", "note", [])
    assert "[20000, 8]" in note["message"] and note["suggested_batch"] < 20_000
    assert report["breakdown_at_peak"]["ram"]["activations"] == pytest.approx(2 * 20_000 * 1024 * 4, rel=0.05)


@pytest.mark.parametrize(
    ("step", "rows", "least"),
    [
        ("net(batch(rows)).mean().backward(); optimizer.step()", 200_000, 16_384),  # fails in the forward pass
        ("net(batch(rows)).pow(2).mean().backward(); optimizer.step()", 47_000, 16_384),  # and in backward
        ("torch.no_grad()(net)(batch(rows))", 220_000, 65_536),
    ],
)
def test_the_batch_suggested_for_an_oversized_step_runs(cramped_notebook, step, rows, least):
    cramped_notebook.ok(f"def step(rows):\n    {step}")
    assert cramped_notebook.run(f"step({rows})").status == "error"
    report = cramped_notebook.report()
    (finding,) = [it for it in report["findings"] if it["severity"] == "warning"]
    assert (finding["rule"], report["out_of_memory"]["cause"]) == ("oversized-batch", "step")
    assert f"[{rows}, 512]" in finding["message"] and finding["suggested_batch"] >= least
    cramped_notebook.ok("%gpumem free")
    cramped_notebook.ok(f"step({finding['suggested_batch']})")


MODEL = setup(LENGTH=512, WIDTH=128, DEPTH=8, SAMPLES=1024, BATCH=1024)
TRAIN = """
    tweets = tf.pad(posts[:, :32] % 49 + 1, [[0, 0], [0, 480]])
    def train(data):
        with tf.GradientTape() as tape:
            loss = criterion(data[:, 0] % 2, net(data, training=True))
        opt.apply(tape.gradient(loss, net.trainable_variables), net.trainable_variables)
    train(tweets[:1])
"""


@pytest.mark.parametrize(
    ("cell", "is_padded"), [("train(tweets[:64])", True), ("train(posts[:64])", False), ("y = net(tweets[:96])", True)]
)
def test_a_large_step_is_noted_with_its_padding(keras_notebook, cell, is_padded):
    finding = keras_notebook.play(MODEL, TRAIN, f"%%gpumem\n{cell}").first
    assert (finding["rule"], finding["severity"]) == ("oversized-batch", "note")
    assert ", 512]" in finding["message"]
    assert ("94% of that input is padding" in finding["why"]) == is_padded


@pytest.mark.kernel
@pytest.mark.tensorflow
def test_after_running_out_the_suggested_batch_runs():
    # The cap on oneDNN's pool makes TensorFlow run out as it does on a GPU. Under an rlimit it may abort.
    with Kernel({"TF_ENABLE_ONEDNN_OPTS": "1", "TF_MKL_ALLOC_MAX_BYTES": str(900 * MIB)}) as kernel:
        kernel.ok(MODEL)
        kernel.ok(TRAIN)
        kernel.ok(f"%config GpuMem.ram_limit = {kernel.report()['memory']['ram']['rss'] + 900 * MIB}")
        assert "ResourceExhaustedError" in kernel.run("train(tweets[:500])").error
        report = kernel.report()
        finding = report["findings"][0]
        assert (report["cell"]["status"], finding["rule"], finding["severity"]) == ("oom", "oversized-batch", "warning")
        assert "[500, 512]" in finding["message"]
        assert "padding" in finding["why"]
        assert "estimate()" not in str(finding["fixes"])
        assert finding["suggested_batch"] >= 32
        kernel.ok(finding["fixes"][0]["run"])
        kernel.ok(f"train(tweets[:{finding['suggested_batch']}])")
