"""Batches that a library's own loop makes, and the other numbers of a library's call."""

import ast
import textwrap

import pytest

from jupyter_gpumem.advisor.fixes.draft import Draft
from jupyter_gpumem.advisor.fixes.settings import set_argument

ENCODER = """
import torch
def load(rows, size=64, side=8):
    return torch.utils.data.DataLoader(rows, size), None
class Encoder:
    def __init__(self, model, batch_size=None):
        self.model, self.rows = model, batch_size
    @torch.no_grad()
    def encode(self, rows, batch_size=32, max_length=32):
        return torch.cat([self.model(part) for part in rows.split(batch_size)])
    def __call__(self, rows, steps=1):
        return self.encode(rows, self.rows or len(rows))
    def train(self, rows, **options):
        return self.encode(rows, (options or self.rows)["batch"])
    def paint(self, prompt, num_inference_steps=1, num_images_per_prompt=1):
        return self.model(prompt.repeat(num_images_per_prompt, 1))
"""


@pytest.fixture
def with_library(styles, monkeypatch):
    installed = styles.folder / "site-packages"
    installed.mkdir()
    (installed / "encoders.py").write_text(ENCODER)
    monkeypatch.syspath_prepend(installed)
    yield styles
    for file in installed.glob("*.py"):
        styles.forget(file.stem)


@pytest.mark.parametrize(
    "call",
    [
        "Encoder(model).encode(X<<|, batch_size=16>>)",
        "Encoder(model).encode(X[:20]<<|, batch_size=16>>)",
        "Encoder(model).encode(X, <<64|16>>, 64)",
        "Encoder(model).encode(X, max_length=64, batch_size=<<64|16>>)",
        "pipe = Encoder(model, batch_size=<<64|16>>)\n---\nout = list(pipe(X, steps=64))",
        "model = Encoder(model)\nmodel.train(X, imgsz=64, batch=<<64|16>>)",
        "Encoder(model, {'width': 64, 'batch': <<64|16>>}).train(X)",
        "Encoder(model).paint(X[:1], num_inference_steps=64, num_images_per_prompt=<<64|16>>)",
    ],
)
def test_the_parameter_that_has_the_batch_is_set(with_library, call):
    with_library.check(f"from encoders import Encoder\n{call}")


def test_the_one_equal_argument_of_what_made_the_live_loader_is_its_size(with_library):
    loop = "\nfor x in train:\n    model(x)"
    with_library.check("import encoders\ntrain, test = encoders.load(X, <<64|16>>)" + loop)
    evidence = with_library.run_out("import encoders\ntrain, test = encoders.load(X, side=64)" + loop)
    assert with_library.batch(evidence).setting is None


def test_a_tracker_has_the_config_that_it_was_started_with(with_library):
    with_library.forget("wandb")
    (with_library.folder / "site-packages" / "wandb.py").write_text(
        "import types\nconfig = types.SimpleNamespace()\ndef init(**given):\n    vars(config).update(given['config'])"
    )
    with_library.check("""
        import wandb
        wandb.init(config={"width": 64, "n": <<64|16>>})
        config = wandb.config
        for x in DataLoader(X, config.n):
            model(x)
    """)


def test_another_parameter_with_that_value_is_no_setting(with_library):
    evidence = with_library.run_out("from encoders import Encoder\npipe = Encoder(model)\npipe(X[:64], steps=64)")
    assert with_library.batch(evidence).setting is None


LIGHTNING = """
    import lightning as L
    class Lit(L.LightningModule):
        def __init__(self):
            super().__init__()
            self.net = nn.Linear(4, 1)
        def training_step(self, x, index):
            return self.net(x).sum()
        def validation_step(self, x, index):
            self.net(x)
        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 0.1)
    class Data(L.LightningDataModule):
        def __init__(self, rows=64, others=8):
            super().__init__()
            self.save_hyperparameters()
        def train_dataloader(self):
            return DataLoader(X, self.hparams.rows)
        def val_dataloader(self):
            return DataLoader(X, self.hparams.others)
    trainer = L.Trainer(max_epochs=1, accelerator="cpu", barebones=True)
    ---
"""


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    "call",
    [
        "trainer.fit(Lit(), datamodule=Data(<<|rows=16>>))",
        "first, second = Data(<<64|16>>), Data(rows=64)\ntrainer.fit(Lit(), first)",
        "trainer.validate(Lit(), Data(64, <<64|16>>))",
        "trainer.fit(Lit(), DataLoader(X, <<64|16>>), DataLoader(X[:8], 64))",
    ],
)
def test_lightning_has_the_loader_lowered_that_failed(styles, call):
    pytest.importorskip("lightning")
    styles.check(textwrap.dedent(LIGHTNING) + call)


def test_accelerate_gives_each_loader_back(styles, request):
    state = pytest.importorskip("accelerate.state").AcceleratorState
    request.addfinalizer(lambda: state._reset_state(reset_partial_state=True))  # it is one for the whole process
    styles.check("""
        from accelerate import Accelerator
        test, train = DataLoader(X, 64), DataLoader(X, <<64|16>>)
        model, test, train = Accelerator(cpu=True).prepare(model, test, train)
        for x in train:
            model(x).sum().backward()
    """)


@pytest.mark.parametrize(
    ("cell", "edited"),
    [
        ("N = 64\ndict(length=N, width=64)", "N = 16\ndict(length=N, width=64)"),
        ("given = {'length': 64}\ndict(**given)", "given = {'length': 16}\ndict(**given)"),
        ("N = 8\ndict(length=N)", "N = 8\ndict(length=16)"),
        ("N = 64\nnn.Embedding(N, 4)\ndict(length=N)", "N = 64\nnn.Embedding(N, 4)\ndict(length=16)"),
        ("dict(width=64)", "dict(width=64, length=16)"),
    ],
)
def test_any_argument_is_set_where_its_number_is_written(styles, cell, edited):
    evidence = styles.run_out(f"{cell}\n---\nmodel(X)")
    call = next(it for it in evidence.program.record.calls if ast.unparse(it.node.func) == "dict")
    draft = Draft(evidence)
    set_argument(draft, call.node, call.place, "length", 16, old=64)
    assert draft.edits("Shorten it").edits[0].source.strip() == edited
