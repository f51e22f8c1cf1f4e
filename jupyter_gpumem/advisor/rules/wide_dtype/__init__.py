"""An array or a data frame has a wider type than its values need.

## Why it costs memory

NumPy and pandas take 8 bytes for each number unless you say otherwise. Dividing pixels by 255 turns each byte into a
float64, `np.eye` makes one-hot labels of them, and `read_csv` gives a count from 0 to 5 an int64. A column that repeats
a few texts keeps each row's text, where a category keeps a small code.

## Example

```python
X = pixels / 255.0
trips = pd.read_csv("trips.csv")
```

## Fix

Give the narrower type on the line that widened it:

```python
X = pixels.astype("float32") / 255.0
trips = pd.read_csv("trips.csv", dtype={"city": "category", "riders": "int8"})
```

Every row is read before a type is offered, so this runs only under `%%gpumem` (for the variables that the cell names),
for a `%gpumem` command, and when RAM has run out. What cannot be read within a second is left out.

## When results change

A narrow integer overflows without a word: in int8, 100 times 100 is 16. float32 keeps about 7 digits, which an offset
or a difference can use up. A category has no order, refuses a text that it has not seen, and gives `groupby` groups
that no row has. So an edit is offered only for the array or the columns whose every use so far is one of these:

| For | Uses that survive |
|---|---|
| Any type | Showing it, its size, picking rows or columns, `head`, `copy`, `dropna`, `describe`, `isna` |
| Integers | Comparisons, `sum`, `mean`, `min`, `max`, dividing by a number, converting to a wide type |
| float32 | Filling an array, scaling by a number, `min`, `max`, the `sum` or `mean` of all, converting to float32 |
| Categories | `==`, `!=`, `isin`, `nunique` |

The values are followed through other names, your own functions and later cells. After any other use, and in polars
after nearly any, the finding gives the saving and names the line, but has no edit. There is none either where a later
line has replaced values, such as 999 for "unknown", or where floats lie too close together for float32, as timestamps
and ids do. Arithmetic that you write after the edit runs in the narrow type, and other data may not fit it.

## False alarms

float64 is often intended, as in statistics and simulations, so this is only a note. Random numbers, and arrays made
with an explicit `dtype`, are left alone. So are floats beyond 16 million, such as timestamps, which float32 would
merge.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator

from jupyter_gpumem.advisor.analyses.evidence import Evidence
from jupyter_gpumem.advisor.analyses.growth import changed_roots
from jupyter_gpumem.advisor.flow.program import locate
from jupyter_gpumem.advisor.rule import WASTE, Claim, Rule, recalled
from jupyter_gpumem.advisor.rules.wide_dtype.edits import origin_of
from jupyter_gpumem.advisor.rules.wide_dtype.fix import column_name, narrowing_fix
from jupyter_gpumem.model.facts.contents import Contents, Narrowing
from jupyter_gpumem.model.holdings import Holding
from jupyter_gpumem.model.report import Finding
from jupyter_gpumem.model.sizes import format_size

CODE = "wide-dtype"

_MOST_LINES = 12


def check(evidence: Evidence) -> Iterator[Claim]:
    snapshot = evidence.snapshot
    read = {contents.path: contents for contents in snapshot.contents}
    for index, holding in enumerate(snapshot.holdings):
        contents = read.get(holding.path)
        if contents is None or holding.root.kind != "global" or index in evidence.explained:
            continue
        saved_bytes = min(contents.saved_bytes, holding.owned_bytes)
        is_worthwhile = saved_bytes >= max(evidence.warn_above, holding.owned_bytes // 5)
        if is_worthwhile and (finding := _finding(index, contents, saved_bytes, evidence)):
            yield Claim(finding)
    if any(earlier.rule == CODE for earlier in evidence.earlier):
        yield from _still_true(evidence, [holding for holding in snapshot.holdings if holding.path not in read])


def _still_true(evidence: Evidence, unread: list[Holding]) -> Iterator[Claim]:
    """The earlier findings about variables whose values this scan has not read, and that have not changed."""
    # `%gpumem unused` spends its time on copies, and reads no ranges.
    changed = changed_roots(evidence, {holding.root for holding in unread}) if evidence.recent_cells is None else set()
    for claim in recalled(evidence, CODE, (holding for holding in unread if holding.root not in changed)):
        yield Claim(claim.finding)


def _finding(index: int, contents: Contents, saved_bytes: int, evidence: Evidence) -> Finding | None:
    holding, first = evidence.snapshot.holdings[index], contents.narrowings[0]
    origin, is_frame = origin_of(holding, evidence), first.column is not None
    may_need_float64 = not is_frame and first.dtype == "float64" and not first.is_whole and not origin.widening
    if origin.is_intended or may_need_float64:
        return None
    wide, narrow = format_size(holding.owned_bytes), format_size(holding.owned_bytes - saved_bytes)
    if is_frame:
        message = f"`{holding.path}` takes {wide}, and would take {narrow} with narrower types"
    else:
        message = f"`{holding.path}` takes {wide} as {first.dtype}, and would take {narrow} as {first.narrower}"
    site = origin.widening or origin.store
    return Finding(
        CODE,
        "note",
        message,
        why=_by_column(contents) if is_frame else _of_array(first),
        bytes=saved_bytes,
        holder=holding.path,
        location=locate(site.place, site.node) if site else None,
        fixes=(narrowing_fix(evidence, index, origin, contents),),
        is_minor=True,
    )


def _of_array(narrowing: Narrowing) -> str:
    why = f"Every value was read, and lies in the range of {narrowing.narrower}."
    if narrowing.is_whole:
        why += " They are all whole numbers, so an integer type may do too."
    return why


def _by_column(contents: Contents) -> str:
    columns = sorted(contents.narrowings, key=lambda column: -column.saved_bytes)
    lines = ["Every row was read. The saving by column:"]
    for column in columns[:_MOST_LINES]:
        lines.append(f"{column_name(column)}: {column.dtype} to {column.narrower}, {format_size(column.saved_bytes)}")
    rest = Counter[str]()
    for column in columns[_MOST_LINES:]:
        rest[f"{column.dtype} to {column.narrower}"] += column.saved_bytes
    lines += [f"other columns: {change}, {format_size(size)}" for change, size in rest.items()]
    return "\n".join(lines)


RULE = Rule(CODE, check, WASTE, order=95, while_running=False)
