"""Wraps a model in one of PEFT's LoRA adapters."""

from __future__ import annotations

from jupyter_gpumem.advisor.fixes.draft import Draft
from jupyter_gpumem.advisor.flow.values import Place
from jupyter_gpumem.model.facts.values import Model
from jupyter_gpumem.sizing.weights import LORA_RANK

# By the ending of the model's class. With a task, PEFT also trains the head that the task has.
_TASKS = {
    "ForCausalLM": "CAUSAL_LM",
    "LMHeadModel": "CAUSAL_LM",
    "ForConditionalGeneration": "SEQ_2_SEQ_LM",
    "ForSequenceClassification": "SEQ_CLS",
    "ForTokenClassification": "TOKEN_CLS",
    "ForQuestionAnswering": "QUESTION_ANS",
}


def lora_lines(model: Model, name: str, cast: str = "") -> list[str]:
    task = next((f", task_type=peft.TaskType.{it}" for end, it in _TASKS.items() if model.kind.endswith(end)), "")
    return [
        f'lora_config = peft.LoraConfig(r={LORA_RANK}, target_modules="all-linear"{task})',
        f"{name} = peft.get_peft_model({name}{cast}, lora_config)",
    ]


def add_lora(draft: Draft, before: Place, model: Model, name: str, cast: str = "") -> None:
    """`cast` is a call such as `.half()`, for the weights that stay frozen."""
    draft.need(before, "peft")
    rewrite = draft.at(before)
    config = rewrite.fresh_name("lora_config", draft.program.record.notebook.variables)
    rewrite.insert_before(before.stmt, *(it.replace("lora_config", config) for it in lora_lines(model, name, cast)))
