"""Narrows what is known to survive it. For the rest there is only the saving, and what stands in the way."""

from __future__ import annotations

import ast
from dataclasses import replace

from jupyter_gpumem.advisor.analyses.evidence import Evidence
from jupyter_gpumem.advisor.fixes.draft import Draft
from jupyter_gpumem.advisor.flow.values import Stored, Value, aliases
from jupyter_gpumem.advisor.proof.conditions import offer
from jupyter_gpumem.advisor.proof.data.narrowing import all_survive, obstacles
from jupyter_gpumem.advisor.proof.data.readers import unfollowed_since
from jupyter_gpumem.advisor.proof.obstacles import described
from jupyter_gpumem.advisor.rules.wide_dtype.edits import Origin, conversion, narrow, runs_once
from jupyter_gpumem.advisor.source.rewrite import CannotRewrite
from jupyter_gpumem.model.facts.contents import Contents, Narrowing
from jupyter_gpumem.model.holdings import Holding
from jupyter_gpumem.model.masking import masked_code
from jupyter_gpumem.model.report import Fix
from jupyter_gpumem.model.sizes import format_size

_LEAST_SHARE = 0.25  # of the saving, for an edit of only some columns
_RISKS = {"float32": "where float32 may have too few digits", "category": "where a category may behave otherwise"}
_LATER = "Arithmetic that you add later can overflow a narrow integer, so convert it to int64 first."


def narrowing_fix(evidence: Evidence, index: int, origin: Origin, contents: Contents) -> Fix:
    holding, first = evidence.snapshot.holdings[index], contents.narrowings[0]
    title = f"Make it {first.narrower}" if first.column is None else "Give the columns narrower types"
    try:
        ruled_out = _ruled_out(evidence, index, origin, contents)
        safe = replace(
            contents, narrowings=tuple(narrowing for narrowing in contents.narrowings if narrowing not in ruled_out)
        )
        largest = max(ruled_out, key=lambda column: (column.saved_bytes, -column.position), default=None)
        if largest and safe.saved_bytes < _LEAST_SHARE * contents.saved_bytes:
            raise CannotRewrite(ruled_out[largest])
        draft = Draft(evidence)
        narrow(draft, origin, safe)
        in_place = f"{holding.path} = {holding.path}{conversion(safe)}"
        fix = draft.fix(title, all_survive(safe, ruled_out), holders=[index], in_place=[in_place])
    except CannotRewrite as refusal:
        return offer(f"{title} only if all that you compute from it fits the narrower type", refusal=refusal)
    remarks = [fix.remark] if fix.remark else []
    if largest:
        saving = format_size(safe.saved_bytes)
        remarks.append(
            f"The edit saves {saving}, and leaves out {len(ruled_out)} of the columns: {ruled_out[largest]}."
        )
    if any("int" in narrowing.narrower for narrowing in safe.narrowings):
        remarks.append(_LATER)
    return replace(fix, remark=" ".join(remarks))


def column_name(column: Narrowing) -> str:
    """A name that is not one word may be data, as in a pivot table."""
    name = str(column.column)
    return name if name.isidentifier() and masked_code(name) == name else f"column {column.position + 1}"


def _ruled_out(evidence: Evidence, index: int, origin: Origin, contents: Contents) -> dict[Narrowing, str]:
    """Each column that must stay wide, with the reason. Raises CannotRewrite where nothing can be narrowed."""
    holding = evidence.snapshot.holdings[index]
    store = _only_maker(evidence, holding, origin)
    shared = (part for part in evidence.snapshot.parts if index in part.holders and len(part.holders) > 1)
    if any(part.bytes > holding.owned_bytes / 4 for part in shared):
        raise CannotRewrite("another variable shares its memory, and would keep the wide values")
    values = [store, *_from_other_cells(evidence, holding, store)]
    if obstacle := unfollowed_since(evidence, values) or _write_to_its_base(evidence, store):
        raise CannotRewrite(obstacle)
    reasons = {}
    for column, start in obstacles(evidence, values, contents).items():
        risk = _RISKS.get(column.narrower, f"where {column.narrower} may overflow")
        reasons[column] = f"{start} {_subject(column)}, {risk}"
    for column in contents.narrowings:
        if column.is_crowded:
            crowded = f"some values of {_subject(column)}"
            reasons[column] = f"{crowded} lie too close together for float32 to keep them apart"
    return reasons


def _subject(column: Narrowing) -> str:
    return "it" if column.column is None else f"`{column_name(column)}`"


def _only_maker(evidence: Evidence, holding: Holding, origin: Origin) -> Value:
    """The store whose values are those that were read."""
    store, site = origin.value, origin.store
    if store is None or site is None:
        raise CannotRewrite("no line assigns this variable alone")
    candidates = evidence.program.candidates(holding)
    latest = next(candidate for candidate in candidates if not isinstance(candidate.node, ast.AugAssign))
    stopped_at = site.place.top.code.stopped_at
    has_ended = stopped_at is None or (site.place.top.stmt.end_lineno or 0) < stopped_at
    if latest is not store or not has_ended or not runs_once(site.node, evidence):
        raise CannotRewrite("the line that makes it may also make other values than those that were read")
    return store


def _from_other_cells(evidence: Evidence, holding: Holding, store: Value) -> list[Value]:
    """What the name meant before. The cells that used it then are still in the notebook, and may run again."""
    cell = store.place.top.code if store.place else None
    history = evidence.program.record.notebook.history.get(holding.root.name, [])
    return [
        value for value in history if isinstance(value, Stored) and value.place and value.place.top.code is not cell
    ]


def _write_to_its_base(evidence: Evidence, store: Value) -> str | None:
    """A narrow copy would not follow a write to the array of which this one is a view."""
    bases = set(aliases(store)) - set(store.objects)
    writes = (effect for effect in evidence.program.effects.since([store]) if effect.kind == "write")
    return described(next((write for write in writes if write.targets[0] in bases), None))
