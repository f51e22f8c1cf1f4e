import pytest

pytestmark = pytest.mark.cuda  # that environment has these libraries

KEEPER = """
    import lightning as L, peft, torch
    class Keeper(L.LightningModule):
        def __init__(self):
            super().__init__()
            self.layer, self.outputs = torch.nn.Linear(4, 4), [torch.ones(2**21) for _ in range(4)]
        def training_step(self, batch, number):
            return self.layer(batch).sum()
        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 0.1)
"""


@pytest.mark.parametrize(
    ("cell", "path"),
    [
        ("fast = torch.compile(Keeper())", "fast.outputs"),
        ("tuned = peft.get_peft_model(Keeper(), peft.LoraConfig(target_modules=['layer']))", "tuned.outputs"),
        (
            "coach = L.Trainer(max_steps=1, accelerator='cpu', barebones=True)\ncoach.fit(Keeper(),"
            " torch.utils.data.DataLoader(torch.ones(1, 4)))",
            "coach.lightning_module.outputs",
        ),
    ],
    ids=["torch.compile", "peft", "lightning"],
)
def test_a_holder_inside_a_wrapper_has_the_name_that_one_would_type(notebook, cell, path):
    assert notebook.play(KEEPER, cell, "%gpumem").report["holders"][0]["path"] == path
    assert notebook.value(f"len({path})") == 4


def test_a_method_that_a_wrapper_keeps_is_no_name_for_its_model(notebook):
    wrapped = (
        "inner = Keeper()\nouter = torch.nn.Sequential(torch.nn.Sequential(inner))\nouter.step = inner.training_step"
    )
    holders = notebook.play(KEEPER, wrapped, "del inner", "%gpumem").report["holders"]
    assert holders and not any("step" in it["path"] for it in holders)
