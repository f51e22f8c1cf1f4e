"""The kinds of model beyond text, against torch's CUDA allocator."""

import pytest

from tests.support.kernel import ROOT, Kernel

pytestmark = [pytest.mark.cuda, pytest.mark.kernel]

SETUP = f"""
import sys, pathlib, torch, transformers
sys.path.insert(0, {str(ROOT)!r})
from jupyter_gpumem import plan
from tests.support import kinds
from tests.support.true_jobs import peak_of_code, true_peak, true_peak_of_embedder, true_peak_of_pipeline
from tests.support.ways import way_with
"""


@pytest.fixture(scope="module")
def kernel():
    with Kernel(extension=False) as kernel:
        kernel.ok(SETUP)
        yield kernel


@pytest.mark.parametrize(
    "job",
    [
        "kinds.llava(256, side=224), batch=8, length=64",
        "kinds.gemma_3(256, side=224), task='generate', batch=32, length=64, new_tokens=4",
        "kinds.qwen_vl(256), batch=4, length=64, image_size=448, lora=8, lora_targets=['q_proj']",
        "kinds.smolvlm(256, side=256), batch=4, length=64, image_size=512",
        "kinds.mixtral(256), batch=8, length=256",
    ],
)
def test_a_vision_language_model_and_a_mixture_of_experts_peak_as_planned(kernel, job):
    assert kernel.value(f"plan({job}).peak_bytes") == pytest.approx(kernel.value(f"true_peak({job})"), rel=0.1)


def test_an_embedder_peaks_as_planned_and_its_code_runs_on_quantized_weights(kernel, tmp_path):
    kernel.ok(f"folder = kinds.save_embedder(pathlib.Path({str(tmp_path)!r}), width=256)")
    for job in ("folder, batch=32, length=128", "folder, task='generate', batch=128, length=128"):
        true = kernel.value(f"true_peak_of_embedder({job})")
        assert kernel.value(f"plan({job}).peak_bytes") == pytest.approx(true, rel=0.05), job
    kernel.ok("way = way_with(folder, {'half', '4-bit', 'lora'}, batch=32, length=128)")
    assert kernel.value("peak_of_code(way.torch_code, 2**32)") < 1.1 * kernel.value("way.peak_bytes")


@pytest.mark.parametrize(
    ("family", "job"),
    [("sd", "task='generate', batch=2, length=256"), ("sd3", "batch=2, length=256, lora=4, checkpointing=True")],
)
def test_a_pipeline_peaks_as_planned(kernel, family, job):
    true = kernel.value(f"true_peak_of_pipeline(lambda: kinds.empty_pipeline({family!r}), {job})")
    assert kernel.value(f"plan(kinds.empty_pipeline({family!r}), {job}).peak_bytes") == pytest.approx(true, rel=0.1)


@pytest.mark.parametrize(
    ("model", "job"),
    [
        ("BertForSequenceClassification(transformers.BertConfig(**sizes))", "bits=4"),
        ("DistilBertModel(transformers.DistilBertConfig(**sizes))", "bits=8, classifier=True"),
        ("LlamaForCausalLM(transformers.LlamaConfig(pad_token_id=0, **sizes))", "bits=4, classifier=True"),
        ("ViTForImageClassification(transformers.ViTConfig(image_size=32, **sizes))", "bits=4"),
    ],
)
def test_the_code_trains_a_classifiers_head_on_quantized_weights(kernel, tmp_path, model, job):
    kernel.ok(f"""
        folder, sizes = {str(tmp_path)!r}, kinds.text_sizes(64, 1)
        transformers.{model}.save_pretrained(folder)
        way = way_with(folder, {{"half"}}, batch=2, length=32, lora=4, memory="T4", {job})
    """)
    for code in kernel.value("[way.torch_code, way.trainer_code]"):
        assert kernel.value(f"peak_of_code({code!r}, 2**32)") < 1.1 * kernel.value("way.peak_bytes"), code


@pytest.mark.parametrize("architecture", ["llama", "gpt2"])
def test_the_code_runs_for_qlora_and_for_a_checkpoint_that_is_quantized(kernel, tmp_path, architecture):
    """The checkpoint has 8 bits. One with 4 reads its settings from the device, where a simulated one has no values."""
    kernel.ok(f"""
        plain, packed = {str(tmp_path / "plain")!r}, {str(tmp_path / "packed")!r}
        config = transformers.AutoConfig.for_model({architecture!r}, vocab_size=1000, **kinds.text_sizes(512, 2))
        loader = transformers.AutoModelForCausalLM
        loader.from_config(config).half().save_pretrained(plain)
        quantization = transformers.BitsAndBytesConfig(load_in_8bit=True)
        loader.from_pretrained(plain, quantization_config=quantization).save_pretrained(packed)
    """)
    for job in ("plain, bits=4, lora=8, mixed='float16'", "plain, bits=8, lora=8", "packed"):
        kernel.ok(f"way = way_with({job}, savings=set(), batch=8, length=256)")
        for code in kernel.value("[way.torch_code, way.trainer_code]"):
            assert kernel.value(f"peak_of_code({code!r}, 2**32)") < 1.1 * kernel.value("way.peak_bytes"), code
