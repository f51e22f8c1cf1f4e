"""The planner beside figures that others have measured on real cards, and published. It needs no GPU.

    python -m benchmarks.published

Each setup is rebuilt from its description, with today's libraries. `docs/performance.md` has the sources. It exits with
1 if a setup whose loop is known in full is off by more than 5%.
"""

import math
import sys
from collections.abc import Iterator
from typing import NamedTuple

import torch
import transformers
from torch import nn
from torch.nn import functional

from benchmarks.estimates import TOLERANCE
from jupyter_gpumem import plan
from jupyter_gpumem.model.sizes import GIB
from jupyter_gpumem.planner.budget import kernels_of
from jupyter_gpumem.planner.configs.plan import JobPlan
from jupyter_gpumem.planner.jobs.job import read_job
from jupyter_gpumem.planner.tracing.allocator import reserved_bytes
from jupyter_gpumem.planner.tracing.tracer import Tracer
from jupyter_gpumem.sizing.cards import parse_memory

MB = 10**6
WIDTH, HEADS, LAYERS, WORDS, POSITIONS, DROPOUT = 768, 12, 12, 50257, 1024, 0.1


class Row(NamedTuple):
    setup: str
    published_bytes: float
    predicted_bytes: int


class SpelledOutNorm(nn.LayerNorm):
    def forward(self, states):
        centre, variance = states.mean(-1, keepdim=True), states.var(-1, keepdim=True, correction=0)
        return self.weight * ((states - centre) / (variance + self.eps).sqrt()) + self.bias


class SpelledOutGelu(nn.Module):
    def forward(self, states):
        return 0.5 * states * (1 + (math.sqrt(2 / math.pi) * (states + 0.044715 * states**3)).tanh())


class Attention(nn.Module):
    def __init__(self, is_fused):
        super().__init__()
        self.is_fused = is_fused
        widths = [3 * WIDTH] if is_fused else [WIDTH] * 3
        self.inputs = nn.ModuleList(nn.Linear(WIDTH, width, bias=False) for width in widths)
        self.output = nn.Linear(WIDTH, WIDTH)

    def forward(self, states):
        parts = [part for layer in self.inputs for part in layer(states).split(WIDTH, -1)]
        queries, keys, values = (part.unflatten(-1, (HEADS, -1)).transpose(1, 2) for part in parts)
        if self.is_fused:
            mixed = functional.scaled_dot_product_attention(queries, keys, values, dropout_p=DROPOUT, is_causal=True)
        else:
            future = torch.ones(POSITIONS, POSITIONS, dtype=torch.bool, device=states.device).triu(1)
            scores = (queries @ keys.mT).masked_fill_(future, -math.inf)
            mixed = functional.dropout((scores / math.sqrt(WIDTH / HEADS)).softmax(-1), DROPOUT) @ values
        return self.output(mixed.transpose(1, 2).flatten(2))


class Residual(nn.Sequential):
    def forward(self, states):
        return states + functional.dropout(super().forward(states), DROPOUT)


class TextbookGpt(nn.Module):
    def __init__(self, has_torch_layers, has_fused_attention):
        super().__init__()
        norm, gelu = (nn.LayerNorm, nn.GELU) if has_torch_layers else (SpelledOutNorm, SpelledOutGelu)
        self.words, self.positions = nn.Embedding(WORDS, WIDTH), nn.Embedding(POSITIONS, WIDTH)
        self.layers = nn.Sequential(nn.Dropout(DROPOUT))
        for _ in range(LAYERS):
            self.layers.append(Residual(norm(WIDTH), Attention(has_fused_attention)))
            self.layers.append(Residual(norm(WIDTH), nn.Linear(WIDTH, 4 * WIDTH), gelu(), nn.Linear(4 * WIDTH, WIDTH)))
        self.layers.extend([norm(WIDTH), nn.Linear(WIDTH, WORDS, bias=False)])

    def forward(self, tokens):
        logits = self.layers(self.words(tokens) + self.positions.weight)
        return functional.cross_entropy(logits.flatten(0, 1), tokens.flatten())


def traced(model, optimizer, card, step):
    """As `estimate()` does it. `step` gets the tracer, whose `outputs` stands for the loop's variable."""
    tracer = Tracer(
        lambda: step(tracer),
        model.train(),
        optimizer,
        target="cuda",
        measure=False,
        kernels=kernels_of(parse_memory(card).generation),
        says_no=True,
    )
    return tracer.trace({})


def textbook() -> Iterator[Row]:
    for setup, gib, dtype, has_torch_layers, has_fused_attention in (
        ("float32", 26.2422, torch.float32, False, False),
        ("bfloat16", 13.7871, torch.bfloat16, False, False),
        ("and torch's norm and GELU", 11.5645, torch.bfloat16, True, False),
        ("and flash attention", 5.9004, torch.bfloat16, True, True),
    ):
        with torch.device("meta"):
            model = TextbookGpt(has_torch_layers, has_fused_attention).to(dtype)
        optimizer = torch.optim.AdamW(model.parameters())
        step = traced(model, optimizer, "A100", lambda _, model=model: model(torch.randint(WORDS, (8, POSITIONS))))
        yield Row(f"A GPT from scratch, 8 x 1024, reserved: {setup}", gib * GIB, reserved_bytes(step))


def mosaic() -> Iterator[Row]:
    for gib, checkpointing in ((5.08, False), (3.01, True)):
        said = plan(transformers.GPT2Config(), batch=4, length=512, checkpointing=checkpointing, memory="A100")
        yield Row(f"GPT-2, 4 x 512, checkpointing={checkpointing}", gib * GIB, said.peak_bytes)


def without_optimizer(loader, config, card, cases) -> Iterator[Row]:
    """The loop of transformers' model pages: float16, the sum of the logits as the loss, and `outputs` kept."""
    for attention, batch, length, megabytes in cases:
        with torch.device("meta"):
            model = loader.from_config(config, dtype=torch.float16, attn_implementation=attention)

        def step(tracer, model=model, shape=(batch, length)):
            tracer.outputs = model(torch.randint(999, shape))
            return tracer.outputs.logits.sum()

        peak = traced(model, None, card, step).peak_bytes
        yield Row(f"{config.model_type}, {batch} x {length}, {attention}", megabytes * MB, peak)


def biogpt() -> Iterator[Row]:
    cases = (("sdpa", 8, 256, 2986), ("eager", 8, 256, 3990))
    return without_optimizer(transformers.AutoModelForCausalLM, transformers.BioGptConfig(), "T4", cases)


def bert() -> Iterator[Row]:
    cases = (("sdpa", 4, 256, 765), ("sdpa", 16, 512, 3961), ("eager", 4, 512, 1970), ("eager", 16, 512, 6965))
    return without_optimizer(transformers.AutoModelForMaskedLM, transformers.BertConfig(), "A100", cases)


def pythia() -> Iterator[Row]:
    config = transformers.GPTNeoXConfig(
        vocab_size=50304, hidden_size=1024, num_hidden_layers=24, num_attention_heads=16, intermediate_size=4096
    )
    cases = (("sdpa", 1, 2048, 3882), ("sdpa", 4, 2048, 12705))
    return without_optimizer(transformers.AutoModelForCausalLM, config, "RTX 3080", cases)


def metamath() -> Iterator[Row]:
    config = transformers.LlamaConfig(
        vocab_size=128256,
        hidden_size=3072,
        intermediate_size=8192,
        num_hidden_layers=28,
        num_attention_heads=24,
        num_key_value_heads=8,
        tie_word_embeddings=True,
    )
    for gib, lora in ((36.20, None), (20.76, 32)):
        job = read_job(batch=4, length=768, dtype="bfloat16", lora=lora, memory="L40S")
        step = JobPlan(config, job, lambda text: None)._step
        yield Row(f"Llama 3.2 3B, 4 x 768, reserved, lora={lora}", gib * GIB, reserved_bytes(step))


def largest_batches():
    """timm lowers the batch until it runs, so the true largest lies between that one and the one tried before."""
    small_vit = {
        "hidden_size": 384,
        "num_attention_heads": 6,
        "intermediate_size": 1536,
        "attn_implementation": "eager",
    }
    for name, config, ran, failed in (
        ("ResNet-50", transformers.ResNetConfig(), 512, None),
        ("ResNet-101", transformers.ResNetConfig(depths=[3, 4, 23, 3]), 256, 384),
        ("ConvNeXt-T", transformers.ConvNextConfig(), 256, 384),
        ("ConvNeXt-S", transformers.ConvNextConfig(depths=[3, 3, 27, 3]), 192, 256),
        ("ViT-S/16", transformers.ViTConfig(**small_vit), 384, 512),
        ("Swin-T", transformers.SwinConfig(attn_implementation="eager"), 256, 384),
    ):
        config.num_labels = 1000
        said = plan(config, length=224, mixed="float16", optimizer="sgd", memory="RTX 3090")
        print(f"{name:12} on an RTX 3090: {ran} ran, {failed} failed; predicted largest {said.largest_batch}")


def errors_of(*setups):
    errors = []
    for row in (row for setup in setups for row in setup()):
        errors.append(row.predicted_bytes / row.published_bytes - 1)
        sizes = f"published {row.published_bytes / GIB:5.2f} GiB, predicted {row.predicted_bytes / GIB:5.2f} GiB"
        print(f"{row.setup:68} {sizes}, {errors[-1]:+.1%}", flush=True)
    return errors


def main():
    transformers.logging.set_verbosity_error()
    worst = max(map(abs, errors_of(textbook, mosaic, biogpt)))
    errors_of(bert, pythia, metamath)
    largest_batches()
    return int(worst > TOLERANCE)


if __name__ == "__main__":
    sys.exit(main())
