"""Only IPython's output cache still holds an object.

## Why it costs memory

When a cell ends in an expression, IPython shows its value and also keeps it: in `Out[n]`, `_n`, `_` and some hidden
places. So `del` frees nothing that you have ever displayed, and a large intermediate result stays for good.

## Example

```python
events          # cell [3]: shown, and so kept as Out[3]
```

```python
del events      # frees nothing
```

## Fix

Run `%gpumem free`. It empties the cache in every place where IPython keeps it, which `del Out[3]` does not.

To show a value without keeping it, use `display(events)`.

## When results change

Code that reads `Out`, `_` or `_3` afterwards no longer finds the value. The only copy of a model is kept, unless you
add `--all`.

## False alarms

You may want to use the latest result as `_`, so in its own cell it is only a note.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator

from jupyter_gpumem.advisor.analyses.evidence import Evidence
from jupyter_gpumem.advisor.fixes.steps import FREE
from jupyter_gpumem.advisor.phrases import quoted
from jupyter_gpumem.advisor.proof.commands import no_cell_reads_the_cache
from jupyter_gpumem.advisor.proof.conditions import change, doubt, offer
from jupyter_gpumem.advisor.rule import WASTE, Claim, Rule
from jupyter_gpumem.model.evidence import main_device
from jupyter_gpumem.model.holdings import some_models
from jupyter_gpumem.model.report import Finding, Fix
from jupyter_gpumem.model.sizes import MIB, format_size, on_device

CODE = "output-cache"

_MOST_NAMED = 3


def check(evidence: Evidence) -> Iterator[Claim]:
    snapshot = evidence.snapshot
    entries = {at: holding for at, holding in enumerate(snapshot.holdings) if holding.root.kind == "output"}
    # What the traceback holds too comes back with the same command.
    pins = {at for at, holding in enumerate(snapshot.holdings) if holding.root.is_pin and at not in evidence.explained}
    parts = [part for part in snapshot.parts if part.holders <= pins and not part.holders.isdisjoint(entries)]
    size = sum(part.bytes for part in parts)
    if not parts or size < evidence.warn_above:
        return
    reach = Counter[str]()
    for part in parts:
        for name in {entries[at].root.name for at in part.holders if at in entries}:
            reach[name] += part.bytes
    names = [name for name, held in reach.most_common() if 16 * held >= max(reach.values())]
    entry_names = quoted(names, most=_MOST_NAMED)
    is_latest = size - reach.get(f"Out[{evidence.cell.execution_count}]", 0) < evidence.warn_above and len(names) == 1
    device = main_device(snapshot.exclusive_amounts(pins))
    finding = Finding(
        CODE,
        "note" if is_latest else "warning",
        f"Only IPython's output cache holds {format_size(size)} {on_device(device)}, as {entry_names}",
        "IPython keeps the value of each cell's last expression, even after you delete or replace the variable.",
        size,
        device,
        names[0],
        fixes=_fixes(evidence, size),
        other_holders=tuple(names[1:_MOST_NAMED]),
    )
    yield Claim(finding, frozenset(entries))


def _fixes(evidence: Evidence, size: int) -> tuple[Fix, ...]:
    snapshot, unread = evidence.snapshot, no_cell_reads_the_cache(evidence)
    models = [model for model in snapshot.sole_models if model.root.kind == "output"]
    if not models:
        display = doubt("code that reads `_` or `Out` no longer finds such a value")
        return (
            offer("Empty the output cache", unread, run=FREE),
            offer("Show large values with `display(value)`, which keeps nothing", display),
        )
    loss = change(f"the only copy of {some_models(snapshot.sole_models)} is lost")
    drop = offer("Empty the output cache, with the model", loss, run=f"{FREE} --all")
    if size - sum(model.bytes for model in models) >= evidence.warn_above:
        keep = offer("Keep the model, which `%gpumem free` tells you how to name, and drop the rest", unread, run=FREE)
    else:  # `free` would keep nearly all of it
        title = f"If you need the model, assign `{models[0].path or models[0].root.name}` to a variable"
        keep = offer(title, doubt("it only gives the model a name, and frees nothing"))
    # If the user has deleted a model's name, or that of all that is here, they wanted it gone.
    is_unwanted = any(
        variable.kept and (variable.was_model or size - variable.bytes < MIB) for variable in snapshot.deleted if variable.is_deleted or variable.was_model
    )
    return (drop, keep) if is_unwanted else (keep, drop)


RULE = Rule(CODE, check, WASTE, order=10, while_running=False)
