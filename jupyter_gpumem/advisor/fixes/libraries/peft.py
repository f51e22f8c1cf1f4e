"""Wraps a model in one of PEFT's LoRA adapters."""

from __future__ import annotations

from jupyter_gpumem.advisor.fixes.draft import Draft
from jupyter_gpumem.advisor.flow.values import Place
from jupyter_gpumem.model.facts.jobs import Facts
from jupyter_gpumem.model.facts.values import Model
from jupyter_gpumem.sizing.weights import LORA_RANK

# By the ending of the model's class. With a task, PEFT also trains the head that the task has. There is none
# for `ForConditionalGeneration`: PEFT's wrapper for sequences passes `input_ids`, which Whisper does not take.
_TASKS = {
    "ForCausalLM": "CAUSAL_LM",
    "LMHeadModel": "CAUSAL_LM",
    "ForSequenceClassification": "SEQ_CLS",
    "ForTokenClassification": "TOKEN_CLS",
    "ForQuestionAnswering": "QUESTION_ANS",
}

WITHOUT_TORCHAO = "peft.tuners.lora.torchao.is_torchao_available = lambda: False  # torchao here is too old for peft"


def would_train_in_float16(model: Model, cast: str) -> bool:
    """PEFT widens the adapter, and not the head that it trains beside it."""
    return cast == ".half()" and model.kind.endswith(("Classification", "ForQuestionAnswering"))


def lora_lines(facts: Facts, model: Model, name: str, cast: str = "") -> list[str]:
    task = next((task for ending, task in _TASKS.items() if model.kind.endswith(ending)), None)
    task_type = f", task_type=peft.TaskType.{task}" if task else ""
    lines = [WITHOUT_TORCHAO] if facts.has_old_torchao else []
    lines += [
        f'lora_config = peft.LoraConfig(r={LORA_RANK}, target_modules="all-linear"{task_type})',
        f"{name} = peft.get_peft_model({name}{cast}, lora_config)",
    ]
    if would_train_in_float16(model, cast):  # `GradScaler` refuses gradients in float16
        lines.append(f"peft.cast_mixed_precision_params({name}, torch.float16)")
    return lines


def add_lora(draft: Draft, before: Place, model: Model, name: str, cast: str = "") -> None:
    """`cast` is a call such as `.half()`, for the weights that stay frozen."""
    draft.need(before, "peft")
    if would_train_in_float16(model, cast):
        draft.need(before, "torch")
    rewrite = draft.at(before)
    config = rewrite.fresh_name("lora_config", draft.program.record.notebook.variables)
    lines = lora_lines(draft.evidence.facts, model, name, cast)
    rewrite.insert_before(before.stmt, *(line.replace("lora_config", config) for line in lines))
