"""Each worker of a DataLoader ends up with its own copy of a long Python list in the dataset.

## Why it costs memory

A forked worker shares the notebook's memory until it writes to it. Python writes to an object whenever it reads one,
to count the reference. So a worker that reads the items of a list or dict copies them, page by page, and memory grows
through each epoch towards one copy for each worker. A NumPy array is one object, however many items it has.

## Example

```python
class Reviews(Dataset):
    def __init__(self, texts):
        self.texts = texts  # a list of a million strings

loader = DataLoader(Reviews(texts), num_workers=8)
```

## Fix

```python
        self.texts = np.array(texts)
```

For dicts or tuples, make one array for each field. An array with `dtype=object` still holds Python objects, and does
not help. NumPy pads strings to the longest, at four bytes a character, so long texts are better kept in an Arrow
table, such as a Hugging Face `datasets.Dataset`.

## When results change

The items come back as NumPy's types, such as `np.str_` and `np.int64`. Code that checks for an exact type may differ.

## False alarms

None are known: the system is asked which of the list's pages each worker has copied. That needs Linux, and workers
that are forked.
"""

from __future__ import annotations

from collections.abc import Iterator

from jupyter_gpumem.advisor.analyses.evidence import Evidence
from jupyter_gpumem.advisor.flow.program import location_of
from jupyter_gpumem.advisor.proof.conditions import doubt, offer
from jupyter_gpumem.advisor.rule import LEAK, Claim, Rule
from jupyter_gpumem.model.evidence import CopiedList
from jupyter_gpumem.model.report import Finding, Fix
from jupyter_gpumem.model.sizes import format_size

CODE = "worker-copies"


def check(evidence: Evidence) -> Iterator[Claim]:
    for copied in evidence.snapshot.copied:
        if copied.bytes < evidence.warn_above:
            continue
        workers = f"{copied.workers} DataLoader workers" if copied.workers > 1 else "A DataLoader worker"
        start = copied.started_at
        finding = Finding(
            CODE,
            "warning",
            f"{workers} copied about {format_size(copied.bytes)} of `{copied.path}`,"
            f" a {copied.kind} of {copied.length:,} Python objects",
            why="Reading a Python object writes to its reference count,"
            " so each worker must copy the items that it reads.",
            bytes=copied.bytes,
            holder=copied.path,
            location=location_of(start.code, start.line) if start else None,
            fixes=tuple(_fixes(copied)),
        )
        yield Claim(finding)


def _fixes(copied: CopiedList) -> Iterator[Fix]:
    path, arrow = copied.path, "an Arrow table such as a `datasets.Dataset`"
    fits_one_array = copied.kind in ("list", "tuple") and copied.item_kind in ("str", "int", "float")
    if fits_one_array and not path.startswith("<"):
        title = f"Keep the items in one array, before the loop: `{path} = np.array({path})`"
        if copied.item_kind == "str":
            title += f". For long texts, use {arrow}"
    else:
        title = f"Keep the items of `{path}` in one NumPy array for each field, or in {arrow}"
    yield offer(title, doubt("the values stay the same, but the dataset may get them as other types"))
    yield offer(
        "Or use fewer workers, since each has its own copy", doubt("random augmentations are drawn differently")
    )


RULE = Rule(CODE, check, LEAK)
