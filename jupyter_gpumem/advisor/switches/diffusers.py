"""The switches of diffusers. Each is offered only where it bears on the part of the pipeline that failed."""

from __future__ import annotations

import ast
from collections.abc import Sequence

from jupyter_gpumem.advisor.analyses.account import account_of, free_ram
from jupyter_gpumem.advisor.analyses.evidence import Evidence
from jupyter_gpumem.advisor.analyses.step import failed_step
from jupyter_gpumem.advisor.fixes.draft import Draft
from jupyter_gpumem.advisor.fixes.libraries import diffusers as edits
from jupyter_gpumem.advisor.flow.values import Place
from jupyter_gpumem.advisor.proof.conditions import change
from jupyter_gpumem.advisor.proof.switches import each_has_its_generator
from jupyter_gpumem.advisor.source.syntax import assigned_in, root_name
from jupyter_gpumem.advisor.switches.row import AppliedSwitch, LiveCode, Lowering, Switch
from jupyter_gpumem.advisor.switches.sizes import SLIGHT_SHARE, USABLE_RAM_SHARE, half_type
from jupyter_gpumem.model.facts.tasks import Autoencoder, Pipeline, task_of
from jupyter_gpumem.sizing.cards import FULL_SHARE

_MODEL_OFFLOAD, _SEQUENTIAL_OFFLOAD = "enable_model_cpu_offload", "enable_sequential_cpu_offload"


def _on(path: str, methods: Sequence[str]) -> list[str]:
    """No calls where the notebook has no name for the object, which the failed code makes anew."""
    return [f"{path}.{method}" for method in methods] if path else []


def _switched(owner: Pipeline | Autoencoder, title: str, on: Sequence[str], off: Sequence[str]) -> AppliedSwitch:
    def edit(draft: Draft) -> LiveCode:
        edits.call_before(draft, owner, on)
        return LiveCode(undo=_on(owner.global_path, off))

    return AppliedSwitch(title=title, edit=edit)


def _autoencoder_switch(evidence: Evidence, title: str, names: Sequence[str]) -> AppliedSwitch:
    """The methods are the autoencoder's own, since newer pipelines have no `enable_vae_slicing`."""
    owner: Pipeline | Autoencoder | None = task_of(evidence.facts.tasks, Pipeline)
    part = f"{owner.failed_part}." if isinstance(owner, Pipeline) else ""
    owner = owner or task_of(evidence.facts.tasks, Autoencoder)
    assert owner is not None
    on = [f"{part}enable_{name}()" for name in names]
    off = [f"{part}disable_{name}()" for name in names]
    return _switched(owner, title, on, off)


def _autoencoder(evidence: Evidence) -> Autoencoder | None:
    """With a graph, every slice and tile would stay in memory."""
    return None if evidence.facts.builds_graph else task_of(evidence.facts.tasks, Autoencoder)


def _vae_slicing(evidence: Evidence) -> AppliedSwitch | None:
    vae = _autoencoder(evidence)
    if vae is None or not vae.can_slice or vae.images == 1:
        return None
    return _autoencoder_switch(evidence, "have the VAE work on one image at a time", ["slicing"])


def _vae_tiling(evidence: Evidence) -> AppliedSwitch | None:
    vae = _autoencoder(evidence)
    if vae is None or not vae.can_tile:
        return None
    names = ["slicing", "tiling"] if vae.can_slice and vae.images > 1 else ["tiling"]
    return _autoencoder_switch(evidence, "have the VAE work on one tile of the image at a time", names)


def _no_attention_slicing(evidence: Evidence) -> AppliedSwitch | None:
    pipeline = task_of(evidence.facts.tasks, Pipeline)
    if pipeline is None or pipeline.attention != "sliced":
        return None
    title = "turn attention slicing off, since torch's own attention needs far less memory"
    return _switched(pipeline, title, ["disable_attention_slicing()"], ["enable_attention_slicing()"])


def _attention_slicing(evidence: Evidence) -> AppliedSwitch | None:
    """Only where the whole table of scores is built. In place of torch's fused attention it would take more memory."""
    pipeline = task_of(evidence.facts.tasks, Pipeline)
    if pipeline is None or pipeline.attention != "plain":
        return None
    on = [f'{pipeline.failed_part}.set_attention_slice("max")']
    off = [f"{pipeline.failed_part}.set_default_attn_processor()"]
    return _switched(pipeline, "compute attention for one head at a time", on, off)


def _in_parts(evidence: Evidence) -> Lowering | None:
    pipeline, step = task_of(evidence.facts.tasks, Pipeline), failed_step(evidence)
    vae = task_of(evidence.facts.tasks, Autoencoder)
    if pipeline is None or step is None or pipeline.images == 1 or (vae and vae.images == 1):
        return None
    by_prompt = pipeline.prompts > 1
    failed = pipeline.prompts if by_prompt else pipeline.images_per_prompt
    noise = change("the images start from other noise, as with another seed")

    def to(size: int) -> AppliedSwitch:
        what = f"{size} prompt{'s' if size > 1 else ''}" if by_prompt else f"{size} of the {failed} images"
        return AppliedSwitch(
            title=f"call the pipeline for {what} at a time, and join the results",
            edit=lambda draft: edits.generate_in_parts(draft, pipeline, size),
            conditions=[each_has_its_generator() if "generator" in pipeline.listed else noise],
        )

    # The model's own batch may be twice the images, for guidance.
    most, guess = (max(1, failed * rows // step.batch) for rows in (step.most, step.guess))
    name = "number of prompts in each call" if by_prompt else "number of images in each call"
    return Lowering(name=name, failed=failed, most=min(most, failed - 1), guess=min(guess, failed // 2), to=to)


def _on_device(evidence: Evidence, pipeline: Pipeline) -> dict[str, int]:
    return {name: part.on.get(evidence.failed_device or "", 0) for name, part in pipeline.parts.items()}


def _is_worth_freeing(evidence: Evidence, size: int) -> bool:
    account = account_of(evidence)
    return account is not None and size >= max(account.missing, SLIGHT_SHARE * account.limit)


def _offloadable(evidence: Evidence) -> Pipeline | None:
    """Apple's GPUs share the RAM, so offloading gains nothing there."""
    pipeline = task_of(evidence.facts.tasks, Pipeline)
    if pipeline is None or pipeline.offload == "other" or not (evidence.failed_device or "").startswith("cuda"):
        return None
    fits_in_ram = sum(_on_device(evidence, pipeline).values()) < USABLE_RAM_SHARE * free_ram(evidence)
    return pipeline if fits_in_ram else None


def _fits_the_device(evidence: Evidence, size: float) -> bool:
    account = account_of(evidence)
    return account is not None and size < FULL_SHARE * account.limit


def _model_offload(evidence: Evidence) -> AppliedSwitch | None:
    pipeline = _offloadable(evidence)
    if pipeline is None or pipeline.offload != "none" or not pipeline.can_offload_models:
        return None
    if pipeline.is_being_moved:
        helps = _fits_the_device(evidence, max(part.bytes for part in pipeline.parts.values()))
    else:
        idle = sum(size for name, size in _on_device(evidence, pipeline).items() if name != pipeline.failed_part)
        helps = _is_worth_freeing(evidence, idle)
    title = "keep each model of the pipeline in RAM until its turn comes"
    return AppliedSwitch(title=title, edit=lambda draft: _offload(draft, pipeline, _MODEL_OFFLOAD)) if helps else None


def _sequential_offload(evidence: Evidence) -> AppliedSwitch | None:
    """Quantized weights cannot be offloaded layer by layer."""
    pipeline = _offloadable(evidence)
    if pipeline is None or any(not part.dtype.startswith(("float", "bfloat")) for part in pipeline.parts.values()):
        return None
    if not pipeline.is_being_moved and not _is_worth_freeing(evidence, sum(_on_device(evidence, pipeline).values())):
        return None
    title = "keep each layer of the pipeline in RAM until its turn comes, which is several times slower"
    return AppliedSwitch(title=title, edit=lambda draft: _offload(draft, pipeline, _SEQUENTIAL_OFFLOAD))


def _offload(draft: Draft, pipeline: Pipeline, name: str) -> LiveCode:
    """It takes the place of the `.to("cuda")`, which would fill the device first, or of the lighter offload."""
    device = draft.evidence.failed_device
    arguments = "()" if device == "cuda:0" else f'(device="{device}")'
    place: Place | None = None
    if pipeline.offload == "model":
        undo = [_MODEL_OFFLOAD + arguments]
        if earlier := edits.earlier_calls(draft.evidence, pipeline, _MODEL_OFFLOAD):
            edits.rename_method(draft, earlier[0], name)
            place = earlier[0].place
    else:
        undo = ["remove_all_hooks()"] if pipeline.is_being_moved else ["remove_all_hooks()", f'to("{device}")']
        place = edits.offload_in_place_of_move(draft, pipeline, name + arguments)
    if place is None:
        edits.call_before(draft, pipeline, [name + arguments])
        return LiveCode(undo=_on(pipeline.global_path, undo))
    return _without_loading(pipeline, place, [name + arguments], undo)


def _without_loading(pipeline: Pipeline, edited: Place, first: Sequence[str], undo: Sequence[str]) -> LiveCode:
    """Switches the live pipeline, so that the statement that loaded it need not run again."""
    path = pipeline.global_path
    if not path or pipeline.is_being_moved:
        return LiveCode(undo=_on(path, undo))
    changed = sorted(assigned_in(edited.top.stmt) & {root_name(ast.parse(path, mode="eval").body)})
    return LiveCode(first=_on(path, first), undo=_on(path, undo), changed=changed)


def _half_precision(evidence: Evidence) -> AppliedSwitch | None:
    pipeline = task_of(evidence.facts.tasks, Pipeline)
    if pipeline is None or not pipeline.parts or not (evidence.failed_device or "").startswith(("cuda", "mps")):
        return None
    if any(part.dtype != "float32" for part in pipeline.parts.values()):
        return None
    if pipeline.is_being_moved and not _fits_the_device(
        evidence, sum(part.bytes for part in pipeline.parts.values()) / 2
    ):
        return None
    dtype = half_type(evidence)

    def edit(draft: Draft) -> None:
        edits.load_in_half(draft, pipeline, dtype)

    return AppliedSwitch(title=f"load the pipeline in {dtype}", edit=edit)


SWITCHES = (
    Switch(
        name="vae-slicing",
        library="diffusers",
        written="pipe.vae.enable_slicing()",
        saves="the VAE's activations for all images but one",
        cost="The VAE computes each image by itself in any case.",
        keeps_results=True,
        order=10,
        helps=("batch",),
        offer=_vae_slicing,
    ),
    Switch(
        name="no-attention-slicing",
        library="diffusers",
        written="pipe.disable_attention_slicing()",
        saves="the table of scores, which torch's own attention never builds",
        cost="It computes the same attention, and faster.",
        keeps_results=True,
        order=11,
        helps=("batch", "sample"),
        offer=_no_attention_slicing,
    ),
    Switch(
        name="attention-slicing",
        library="diffusers",
        written='pipe.enable_attention_slicing("max")',
        saves="the tables of scores of all heads but one, where attention is not fused",
        cost="It computes the same attention, more slowly.",
        keeps_results=True,
        order=12,
        helps=("batch", "sample"),
        offer=_attention_slicing,
    ),
    Switch(
        name="pipeline-in-parts",
        library="diffusers",
        written="[image for prompt in prompts for image in pipe(prompt).images]",
        saves="activations, in step with the images of one call",
        cost="The images start from other noise, unless each has its own generator.",
        keeps_results=None,
        order=20,
        helps=("batch",),
        offer=_in_parts,
    ),
    Switch(
        name="vae-tiling",
        library="diffusers",
        written="pipe.vae.enable_tiling()",
        saves="the VAE's activations for all tiles but one",
        cost="The image keeps its size, but its tone can differ a little from tile to tile.",
        keeps_results=False,
        order=28,
        helps=("batch", "sample"),
        offer=_vae_tiling,
    ),
    Switch(
        name="model-offload",
        library="diffusers",
        written="pipe.enable_model_cpu_offload()",
        saves="the weights of all of a pipeline's models but one",
        cost="Only the place of the weights changes, and each call takes a few seconds longer.",
        keeps_results=True,
        order=35,
        helps=("batch", "sample", "model"),
        offer=_model_offload,
    ),
    Switch(
        name="sequential-offload",
        library="diffusers",
        written="pipe.enable_sequential_cpu_offload()",
        saves="nearly all of a pipeline's weights",
        cost="Only the place of the weights changes, but each call takes several times as long.",
        keeps_results=True,
        order=48,
        helps=("batch", "sample", "model"),
        offer=_sequential_offload,
    ),
    Switch(
        name="pipeline-in-half",
        library="diffusers",
        written="DiffusionPipeline.from_pretrained(name, torch_dtype=torch.float16)",
        saves="half of the weights and of the activations",
        cost="The numbers are rounded, so the images differ.",
        keeps_results=False,
        order=55,
        helps=("batch", "sample", "model"),
        offer=_half_precision,
    ),
)
