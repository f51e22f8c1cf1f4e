"""Reads Lightning's `Trainer`, under either of its import names."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

from jupyter_gpumem.model.facts.jobs import Facts, Training
from jupyter_gpumem.model.facts.values import Loader, Optimizer, Trainer
from jupyter_gpumem.model.holdings import Holding
from jupyter_gpumem.model.paths import Step
from jupyter_gpumem.probes.frames import Stack, locals_in
from jupyter_gpumem.probes.scan.reader import Describer, Reader

_PACKAGES = ("lightning", "pytorch_lightning")
_WAYS_TO_THE_MODULE = (
    ("_data_connector", "_datahook_selector", "model"),
    ("_accelerator_connector", "strategy", "_lightning_module"),
    ("_accelerator_connector", "strategy", "_model"),
)

_MIXED_TYPES = {"16-mixed": "float16", "bf16-mixed": "bfloat16"}


class LightningReader(Reader):
    def typed_steps(self, holding: Holding, root_kind: str) -> tuple[Step, ...]:
        keys = tuple(step.key for step in holding.steps)
        for way in _WAYS_TO_THE_MODULE:
            if keys[: len(way)] == way:
                return (Step(is_attribute=True, key="lightning_module"), *holding.steps[len(way) :])
        return holding.steps

    def read_failure(self, facts: Facts, stack: Stack, describer: Describer) -> Facts:
        for package in _PACKAGES:
            fit = locals_in(stack, package, "_fit_impl")
            if not fit or facts.phase == "loading" or locals_in(stack, package, "_evaluation_step"):
                continue
            trainer = _trainer(fit, describer)
            loops = [entry for entry in stack if entry[0].f_code.co_filename.endswith("training_epoch_loop.py")]
            inputs = describer.arrays(locals_in(loops, package, "advance").get("batch"))
            return replace(facts, job=Training(trainer, inputs))
        return facts


def _trainer(fit: dict[str, Any], describer: Describer) -> Trainer:
    """`fit` has the variables of the call that runs the training."""
    trainer = fit.get("self")
    optimizers = describer.get(trainer, "strategy", "_optimizers")
    optimizer = describer.describe(optimizers[0]) if type(optimizers) is list and optimizers else None
    in_use = describer.get(trainer, "fit_loop", "_combined_loader", "_iterables")
    loader = describer.describe(fit.get("train_dataloaders")) or describer.describe(in_use)
    if not isinstance(loader, Loader):
        loader = Loader(batch=None)
    accumulation = describer.get(trainer, "accumulate_grad_batches")
    precision = describer.get(trainer, "strategy", "_precision_plugin", "precision")
    return Trainer(
        library="lightning",
        model=describer.model(fit.get("model")),
        optimizer=optimizer if isinstance(optimizer, Optimizer) else None,
        batch=loader.batch,
        accumulation=accumulation if type(accumulation) is int else 1,
        lengths=loader.lengths,
        mixed=_MIXED_TYPES.get(precision, "") if type(precision) is str else "",
        samples=loader.samples,
        is_manual=describer.get(fit.get("model"), "_automatic_optimization") is False,
    )


READER = LightningReader
