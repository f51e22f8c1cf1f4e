"""An operation's operands broadcast to something far larger than either.

## Why it costs memory

Where one operand has an axis of length 1, NumPy and torch repeat it along the other's. A column of shape `[N, 1]` minus
a vector of shape `[N]` is therefore a table of `[N, N]`: every prediction minus every target. That is mostly a slip,
and the loss is then wrong at any size. `a[:, None] - b` does the same on purpose, but builds the differences of all
pairs, though the code may want only one number for each row.

## Example

```python
loss = ((net(features) - prices) ** 2).mean()       # [N, 1] - [N]

gaps = points[:, None] - centres                    # [N, M, D]
nearest = (gaps ** 2).sum(-1).argmin(1)             # [N]
```

## Fix

A slip is mended by dropping the column's extra axis. Where the lines below need a column, as `X.T @ errors` does for
weights of shape `[D, 1]`, the vector gets that axis instead.

```python
loss = ((net(features).squeeze(-1) - prices) ** 2).mean()
```

A table that is meant gets a loop over blocks of its rows:

```python
block_size = 500
nearest_parts = []
for start in range(0, len(points), block_size):
    stop = start + block_size
    gaps_block = points[start:stop, None] - centres
    nearest_parts.append((gaps_block ** 2).sum(-1).argmin(1))
nearest = np.concatenate(nearest_parts)
```

The loop takes in all the code that treats each row by itself, in NumPy or torch: arithmetic, comparisons, reductions,
`einsum`, sorting, `topk`, `fill_diagonal`, and a call of your own function that only assigns and returns. The
temporaries of one block take about 256 MiB in RAM, and at most 1 GiB on a GPU. `%gpumem retry` halves the block if that
runs out. A variable of the notebook that takes under a sixteenth of the memory is still made whole, since a later cell
may use it. The fix names the larger ones that are no longer made.

Under autograd a plain loop saves nothing, since the graph keeps every block. There each block goes through
`torch.utils.checkpoint`, which computes it again in the backward pass.

There is no edit where the result itself is too large, or where a line needs all the rows at once. The fix then says
which, and shows the loop for you to finish. Where nothing reduces the table, and `a` and `b` have the same shape, it
asks whether you meant `a - b`.

## When results change

Mending a slip changes the result, since the old one was wrong. Blocks give the same shape, type and values, except that
a sum or a matrix product may round differently in its last digit. In a function, the loop is written for arrays with as
many axes as those of the call that failed, and with at least one row.

## False alarms

A column minus a vector may be meant. It is called a slip only in a loss function, or where the code has not itself
added the extra axis.

The operands of a library's function are read from its frame. An operator such as `-` has no frame, so where an operand
is the result of another call, its shape is inferred from the size of the request, and the finding says "probably".
On a cell that succeeded, the shapes are those of the variables at its end, and count only if they agree with its peak.
A table inside one of your functions is found only when it runs out of memory.
"""

from __future__ import annotations

import ast
from collections.abc import Iterator

from jupyter_gpumem.advisor.analyses.account import in_use_at_failure, missing_bytes
from jupyter_gpumem.advisor.analyses.evidence import Evidence
from jupyter_gpumem.advisor.analyses.failure import (
    as_requested,
    failed_operation,
    operations_at,
    peak_operations,
    stops,
)
from jupyter_gpumem.advisor.fixes.blocks import in_blocks
from jupyter_gpumem.advisor.fixes.extra_axis import with_same_shape
from jupyter_gpumem.advisor.flow.program import location_of
from jupyter_gpumem.advisor.proof.conditions import change, offer
from jupyter_gpumem.advisor.rule import RESULT, Claim, Rule
from jupyter_gpumem.advisor.shapes import broadcasts
from jupyter_gpumem.advisor.shapes.broadcasts import Broadcast, has_new_axis, without_new_axis
from jupyter_gpumem.advisor.shapes.evaluation import Operation
from jupyter_gpumem.advisor.source.parsing import parse
from jupyter_gpumem.advisor.source.syntax import names_in, nodes_of
from jupyter_gpumem.model.facts.tasks import Pipeline, task_of
from jupyter_gpumem.model.facts.values import Array
from jupyter_gpumem.model.report import Finding, Fix, Severity
from jupyter_gpumem.model.sizes import format_size, on_device

CODE = "broadcast-blowup"

_LARGE_SHARE = 1 / 8  # of the memory; a smaller table that is meant is only the last request


def check(evidence: Evidence) -> Iterator[Claim]:
    device = evidence.failed_device
    if evidence.snapshot.failure is None:
        yield from _after_peak(evidence)
    if device is None or not stops(evidence):
        return
    if task_of(evidence.facts.tasks, Pipeline):  # the table is its attention, for which it has its own switches
        return
    operations = operations_at(evidence, stops(evidence)[-1], with_earlier=True, with_later=True)
    for found in _suspects(evidence, operations):
        if not (table := as_requested(evidence, found.table)):
            continue
        if _is_slip(evidence, found, operations) or table.bytes > _LARGE_SHARE * (evidence.memory[device].limit or 0):
            size = evidence.snapshot.failure and evidence.snapshot.failure.requested_bytes
            finding = _finding(evidence, found, operations, size or table.bytes, device, "warning")
            yield Claim(finding, shortfall=missing_bytes(evidence, table.bytes))
            return


def _suspects(evidence: Evidence, operations: list[Operation]) -> Iterator[Broadcast]:
    """The best known come first. A table that was built may fail only where it is used, so earlier lines count too."""
    stop, failure, failed = stops(evidence)[-1], evidence.snapshot.failure, failed_operation(evidence)
    own = [operation for operation in operations if operation.node in set(ast.walk(stop.statement))]
    running = [operation for operation in own if failed is None or operation.node is failed.node]
    have_run = [operation for operation in operations if operation.node.lineno <= (stop.statement.end_lineno or 0)]
    calls = evidence.facts.operands.calls
    if running:
        yield from broadcasts.in_library(calls, running[-1])
    yield from broadcasts.in_source(filter(broadcasts.is_by_entry, reversed(have_run)))
    if not calls:  # a function that is written in C, such as `cosine_similarity` or `where`
        yield from broadcasts.in_source(operation for operation in running if operation.kind == "call")
    yield from broadcasts.of_predictions(have_run)
    lengths = {variable.shape[0] for variable in stop.variables.values() if isinstance(variable, Array) and variable.shape}
    lengths.update(failure.shape[:1] if failure and failure.shape else ())
    for found in broadcasts.inferred(running, lengths):
        if found.table.bytes > in_use_at_failure(evidence):  # or else the unknown operand may be that large itself
            yield found


def _after_peak(evidence: Evidence) -> Iterator[Claim]:
    operations = peak_operations(evidence)
    by_entry = filter(broadcasts.is_by_entry, operations)
    for found in (*broadcasts.in_source(by_entry), *broadcasts.of_predictions(operations)):
        size, device = found.table.bytes, found.table.device
        usage = evidence.memory.get(device)
        if usage is None or usage.rise is None or size < evidence.warn_above:
            continue
        # The peak holds a few tables at once, and a sampled one may have been missed.
        if not usage.rise / 6 <= size <= usage.rise * (1.1 if usage.peak_exact else 2):
            continue
        is_slip = _is_slip(evidence, found, operations)
        if is_slip or (_reduction(found, operations) and not _is_one_block(found)):
            severity: Severity = "warning" if is_slip or size >= 8 * evidence.warn_above else "note"
            yield Claim(_finding(evidence, found, operations, size, device, severity))
            return


def _is_one_block(found: Broadcast) -> bool:
    """An operand is a slice that moves on with a loop, so the code works on a part at a time already."""
    parsed = parse(found.operation.code.text)
    counters = names_in([node.target for node in nodes_of(ast.For, parsed.tree)]) if parsed else set()
    return not counters.isdisjoint(names_in(nodes_of(ast.Slice, found.operation.node)))


def _is_slip(evidence: Evidence, found: Broadcast, operations: list[Operation]) -> bool:
    """An axis too many in a loss, in a prediction, or in a column that is on its way to a single number."""
    if found.extra_axis is None:
        return False
    if found.is_loss:
        return True
    if len(found.narrow.shape) > 1 or _column_makers(evidence, found):
        return False  # the code has made the column, perhaps for this very purpose
    if reduction := _reduction(found, operations):
        return reduction.result is not None and not reduction.result.shape
    return found.table.has_graph or found.is_prediction


def _column_makers(evidence: Evidence, found: Broadcast) -> list[ast.expr]:
    """The expressions that give an operand its extra axis, in that line or where the operand was made."""
    values = (value for node in found.nodes if node for value in evidence.program.record.values.get(node, [])[-1:])
    makers = [source.node for value in values for source in value.objects if isinstance(source.node, ast.expr)]
    return [node for node in (*found.nodes, *makers) if node and has_new_axis(node)]


def _may_be_slip(evidence: Evidence, found: Broadcast, operations: list[Operation]) -> bool:
    """A column meets a vector, and neither nearby code that made it nor a search among the pairs shows a purpose."""
    if found.extra_axis is None or evidence.snapshot.failure is None:
        return False
    nearby = set(nodes_of(ast.expr, stops(evidence)[-1].body))
    reduction = _reduction(found, operations)
    is_search = reduction is not None and reduction.callee not in ("mean", "norm", "sum")
    return not is_search and nearby.isdisjoint(_column_makers(evidence, found))


def _reduction(found: Broadcast, operations: list[Operation]) -> Operation | None:
    """The first one that takes the table."""
    later = operations[operations.index(found.operation) :]
    reductions = (operation for operation in later if operation.kind == "reduction" and operation.operands)
    return next((reduction for reduction in reductions if reduction.operands[0][1].shape == found.table.shape), None)


def _finding(
    evidence: Evidence, found: Broadcast, operations: list[Operation], size: int, device: str, severity: Severity
) -> Finding:
    shapes = f"{list(found.wide.shape)} and {list(found.narrow.shape)}"
    subject = f"The operands probably have shapes {shapes}, and" if found.is_guess else f"Shapes {shapes}"
    if _is_slip(evidence, found, operations):
        why = f"{_pairs_all(found)}, not each with its own. So the result is wrong too, at any size."
        fixes = [with_same_shape(evidence, found)]
    else:
        why, fixes = _for_a_table_that_may_be_meant(evidence, found, operations, device)
    return Finding(
        CODE,
        severity,
        f"{subject} broadcast to {list(found.table.shape)}, which takes {format_size(size)} {on_device(device)}",
        why,
        bytes=size,
        device=device,
        location=location_of(found.operation.code, found.operation.node.lineno),
        fixes=tuple(fixes),
        standing=False,
    )


def _pairs_all(found: Broadcast) -> str:
    return f"{'If so, this' if found.is_guess else 'This'} pairs every row with every other row"


def _for_a_table_that_may_be_meant(
    evidence: Evidence, found: Broadcast, operations: list[Operation], device: str
) -> tuple[str, list[Fix]]:
    blocks = in_blocks(evidence, found.operation.node, found.table, device)
    fixes = [blocks.fix]
    if _may_be_slip(evidence, found, operations):
        why = f"{_pairs_all(found)}. Did you mean each with its own? Then the result is wrong too."
        return why, [with_same_shape(evidence, found, ", unless you do want all pairs"), *fixes]
    if "cosine" in found.operation.callee.lower():
        fixes.append(offer("Scale both sets of rows with `F.normalize`, and take their matrix product, `a @ b.T`"))
    if blocks.result and blocks.is_reduced:
        result = f"a result of shape {list(blocks.result.shape)}" if blocks.result.shape else "one number"
        kept = f"It builds an entry for every pair, and keeps only {result}."
        return kept if blocks.fits else f"{kept} That result is too large as well.", fixes
    if not _reduction(found, operations) and (plain := _without_new_axes(found)):
        # It has no edit, since the code has made that axis, and a retry should not take the guess.
        meant = offer(f"If you meant each row with its own, write `{plain}`", change("it no longer gives all pairs"))
        return f"{_pairs_all(found)}. Did you mean `{plain}`?", [*fixes, meant] if blocks.fix.edits else [meant, *fixes]
    return "It builds an entry for every pair, though the code may need only a part at a time.", fixes


def _without_new_axes(found: Broadcast) -> str | None:
    """`a - b` for `a[:, None] - b[None]`, if those are two arrays of the same shape."""
    node = found.operation.node
    one, other = ([length for length in operand.shape if length != 1] for operand in (found.wide, found.narrow))
    if not isinstance(node, ast.BinOp) or one != other:
        return None
    left, right = without_new_axis(node.left), without_new_axis(node.right)
    if ast.unparse(left) == ast.unparse(right) or has_new_axis(left) or has_new_axis(right):
        return None
    return None if left is node.left and right is node.right else ast.unparse(ast.BinOp(left, node.op, right))


RULE = Rule(CODE, check, RESULT, order=72, while_running=False)
