"""Real libraries' loops. Healthy use gives no warning, and a leak in a callback is put at the user's line."""

import pytest

SETUP = """
%config GpuMem.warn_above = "4MiB"
import torch, transformers
torch.manual_seed(0)
sizes = dict(vocab_size=200, hidden_size=64, num_hidden_layers=2, num_attention_heads=2, intermediate_size=512)
bert = transformers.BertForSequenceClassification(transformers.BertConfig(**sizes))
rows = [{"input_ids": torch.randint(5, 200, (64,)), "labels": torch.tensor(i % 2)} for i in range(96)]
"""
TRAIN = """
arguments = transformers.TrainingArguments(
    "out", per_device_train_batch_size=8, gradient_accumulation_steps=2, num_train_epochs=1, eval_strategy="epoch",
    save_strategy="no", report_to=[], disable_tqdm=True, use_cpu=True,
)
trainer = Trainer(bert, arguments, train_dataset=rows, eval_dataset=rows[:32])
result = trainer.train()
"""
LIGHTNING = """
import lightning
class Task(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.bert = bert
    def training_step(self, batch, index):
        out = self.bert(**batch, output_hidden_states=True)
        self.log("loss", out.loss)
        return {"loss": out.loss, "spread": out.hidden_states[-1].repeat(1, 1, 8).tanh().std()}
    def validation_step(self, batch, index):
        self.log("val_loss", self.bert(**batch).loss)
    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters())
loader = torch.utils.data.DataLoader(rows, batch_size=8)
quiet = dict(max_epochs=1, logger=False, enable_checkpointing=False, enable_progress_bar=False, accelerator="cpu")
"""
HEALTHY = {
    "Trainer": "Trainer = transformers.Trainer" + TRAIN,
    "generate": """
        config = transformers.GPT2Config(vocab_size=2000, n_embd=128, n_layer=2, n_head=2, eos_token_id=0)
        gpt = transformers.GPT2LMHeadModel(config).eval()
        texts = [gpt.generate(torch.randint(1, 200, (16, 32)), max_new_tokens=20, pad_token_id=0) for _ in range(3)]
    """,
    "pipeline": """
        name = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
        classify = transformers.pipeline("text-classification", name)
        verdicts = [classify(f"Film number {n} was " + "very " * 40 + "good.") for n in range(8)]
    """,
    "Lightning": LIGHTNING + "lightning.Trainer(**quiet).fit(Task(), loader, loader)",
    "scikit-learn and pandas": """
        import numpy as np, pandas as pd
        from sklearn.linear_model import LogisticRegression
        from sklearn.model_selection import cross_val_score, train_test_split
        from sklearn.pipeline import make_pipeline
        from sklearn.preprocessing import StandardScaler
        table = pd.DataFrame(np.random.default_rng(0).random((100_000, 20))).add_prefix("x")
        table["label"] = table.x0 > 0.5
        train, test = train_test_split(table, random_state=0)
        scores = {}
        for c in (0.1, 1.0):
            model = make_pipeline(StandardScaler(), LogisticRegression(C=c))
            scores[c] = cross_val_score(model, train.drop(columns="label"), train.label, cv=2).mean()
        table.describe()
    """,
}


@pytest.mark.parametrize("name", HEALTHY)
def test_healthy_use_gives_no_warning(notebook, name):
    assert notebook.play(SETUP, HEALTHY[name], "%gpumem").warnings == []


def test_a_leak_in_a_trainer_subclass(notebook):
    subclass = """
        class Trainer(transformers.Trainer):
            spreads = []
            def compute_loss(self, model, inputs, return_outputs=False, **more):
                out = model(**inputs, output_hidden_states=True)
                self.spreads.append(out.hidden_states[-1].repeat(1, 1, 8).tanh().std())  # <-
                return (out.loss, out.logits[None]) if return_outputs else out.loss
    """
    played = notebook.play(SETUP, subclass, TRAIN)
    notebook.check_fix(played, "missing-detach", "Trainer.spreads", "[bert, Trainer.spreads]")


def test_a_leak_in_a_lightning_callback(notebook):
    callback = """
        class Spread(lightning.Callback):
            def __init__(self):
                self.seen = []
            def on_train_batch_end(self, trainer, module, outputs, batch, index):
                self.seen.append(outputs["spread"])  # <-
        spread = Spread()
        lightning.Trainer(callbacks=[spread], **quiet).fit(Task(), loader)
    """
    notebook.check_fix(
        notebook.play(SETUP, LIGHTNING, callback), "missing-detach", "spread.seen", "[bert, spread.seen]"
    )
