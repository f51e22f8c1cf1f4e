"""Plans for several cards. Those on CUDA are held against a run on two devices, or in torch's fake process group."""

import pytest
import torch
import transformers

from jupyter_gpumem import plan
from tests.support import kinds
from tests.support.kernel import ROOT, Kernel

SETUP = f"""
import sys, torch, transformers
sys.path.insert(0, {str(ROOT)!r})
from jupyter_gpumem import plan
from tests.support import kinds
from tests.support.true_jobs import first_of_ranks, peak_of_code, true_peak_as_loaded, true_peak_of_rank
from tests.support.ways import way_with
llama = transformers.LlamaConfig(vocab_size=8000, **kinds.text_sizes(512, 6))
"""


def llama_of_1_billion():
    return transformers.LlamaConfig(vocab_size=1000, **kinds.text_sizes(4096, 4, heads=32))


def test_the_layers_are_spread_by_default_and_the_fullest_card_is_given():
    one, two = (plan(llama_of_1_billion(), length=64, memory=it) for it in ("T4", "2xT4"))
    assert (one.fits, two.fits) == (False, True)
    assert 0.5 <= two.peak_bytes / one.peak_bytes < 0.8
    assert 'device_map="auto"' in repr(two) and "computed from a trace on one" in repr(two)


def test_ddp_takes_more_than_one_card_does_and_is_offered_fsdp():
    one = plan(llama_of_1_billion(), length=64, memory="T4")
    eight = plan(llama_of_1_billion(), length=64, memory="8xT4", parallel="ddp")
    assert eight.peak_bytes - one.peak_bytes == one.breakdown.parameters
    assert eight.ways[0].title == "FSDP" and "fully_shard" in eight.ways[0].torch_code


def test_fsdp_shards_the_weights_and_leaves_no_process_group():
    whole = plan(llama_of_1_billion(), length=64).breakdown.parameters
    assert plan(llama_of_1_billion(), length=64, memory="8xT4", parallel="fsdp").breakdown.parameters == whole // 8
    assert not torch.distributed.is_initialized()


@pytest.mark.cuda
@pytest.mark.kernel
def test_each_rank_peaks_as_planned_and_its_code_runs():
    with Kernel(extension=False) as kernel:
        kernel.ok(SETUP)
        for job in (
            "parallel='ddp', batch=4, length=128",
            "parallel='ddp', batch=1, length=8, lora=8",  # at its peak while the weights are sent
            "parallel='fsdp', batch=4, length=128",
            "parallel='fsdp', batch=8, length=256, checkpointing=True",
        ):
            said = kernel.value(f"plan(llama, memory='4xT4', {job}).peak_bytes")
            assert said == pytest.approx(kernel.value(f"true_peak_of_rank(llama, cards=4, {job})"), rel=0.1), job
            kernel.ok(f"way = way_with(llama, set(), memory='4xT4', {job})")
            kernel.ok("with first_of_ranks(4): peak = peak_of_code(way.torch_code, 2**33)")
            assert kernel.value("peak") == pytest.approx(kernel.value("way.peak_bytes"), rel=0.15), job


@pytest.mark.cuda
@pytest.mark.kernel
def test_the_fuller_of_two_cards_peaks_as_planned_and_its_code_runs(tmp_path):
    if torch.cuda.device_count() < 2:
        pytest.skip("needs two devices")
    with Kernel(extension=False) as kernel:
        kernel.ok(SETUP + f"folder = {str(tmp_path)!r}; transformers.LlamaForCausalLM(llama).save_pretrained(folder)")
        for job in ("batch=4, length=128", "task='generate', batch=32, length=128, new_tokens=4"):
            said = kernel.value(f"plan(folder, memory='2xT4', {job}).peak_bytes")
            assert said == pytest.approx(kernel.value(f"true_peak_as_loaded(folder, 'auto', {job})"), rel=0.05), job
            kernel.ok(f"way = way_with(folder, set(), memory='2xT4', {job})")
            for code in filter(None, kernel.value("[way.torch_code, way.trainer_code]")):
                assert kernel.value(f"peak_of_code({code!r}, 2**33)") < 1.1 * kernel.value("way.peak_bytes"), code
