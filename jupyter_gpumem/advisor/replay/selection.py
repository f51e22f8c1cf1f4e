"""Picks the statements to run again, so that the variables are what the edited code would have made them."""

from __future__ import annotations

import ast
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, field, replace

from jupyter_gpumem.advisor.replay.changes import Change, Narrower, in_place, whole
from jupyter_gpumem.advisor.replay.definitions import Function, functions_in
from jupyter_gpumem.advisor.replay.history import History
from jupyter_gpumem.advisor.replay.settings import construction_of, entries_of
from jupyter_gpumem.advisor.replay.statements import DEFINITIONS, IMPORTS, LOOPS, Statement
from jupyter_gpumem.advisor.replay.usage import (
    APPENDS,
    ERASES,
    Path,
    Usage,
    body_usage,
    is_within,
    overlaps,
    own_usage,
    parameters_of,
    path_of,
)
from jupyter_gpumem.advisor.replay.work import Work, is_same_twice
from jupyter_gpumem.advisor.source.graphs import reachable
from jupyter_gpumem.advisor.source.rewrite import CannotRewrite
from jupyter_gpumem.advisor.source.syntax import called_names, last_name, nodes_of, words
from jupyter_gpumem.model.evidence import Code

_ALIKE_FOR_ANY_BATCH = words("class_indices class_names class_to_idx classes dataset num_classes")
_MAKE_FILES = {APPENDS, ERASES, *words("makedirs mkdir save save_pretrained save_weights to_csv")}
_SETTERS = ("compile", "configure", "set_")


@dataclass(frozen=True, kw_only=True)
class Goals:
    needs: frozenset[Path] = frozenset()  # what must be up to date
    forced: Mapping[Statement, Change] = field(default_factory=dict)  # to run even if nothing that they read is new
    released: frozenset[str] = frozenset()  # variables that are deleted first
    revived: frozenset[str] = frozenset()  # variables that are needed, although the user has deleted them
    is_set: frozenset[str] = frozenset()  # variables that other code brings up to date
    has_run: frozenset[str] = frozenset()  # that code's statements, as `ast.unparse` writes them
    may_evaluate: frozenset[Statement] = frozenset()  # evaluations whose results are to be replaced
    can_graft: bool = True

    def forcing(self, more: Mapping[Statement, Change]) -> Goals:
        forced = dict(self.forced)
        for statement, change in more.items():
            known = forced.get(statement)
            if known is None or change.runs:
                forced[statement] = change
            elif not known.runs:
                forced[statement] = _both(known, change)
        return replace(self, forced=forced)


def select(history: History, work: Work, goals: Goals) -> Selection:
    """Raises CannotRewrite where that would repeat or lose work."""
    while True:
        selection = Selection(history, work, goals)
        required = (pair for statement in selection.chosen for pair in selection.required_by(statement).items())
        missing = {statement: change for statement, change in required if not selection.covers(statement, change)}
        if not missing:
            return selection
        goals = goals.forcing(missing)


class Selection:
    def __init__(self, history: History, work: Work, goals: Goals) -> None:
        self._history, self._work, self.goals = history, work, goals
        self.outdated: dict[Statement, Change] = {}
        self.left: list[Statement] = []  # outdated, but they have trained, and so stay as they are
        self._stale_names: set[str] = set()
        for statement in (statement for statement in history.statements if not statement.is_undone):
            if change := self._change_of(statement):
                self.outdated[statement] = change
                self._stale_names.update(path[0] for path in change.paths)
        wanted = {*goals.forced, *filter(self._counts_by_itself, self.outdated), *self._needed()}
        wanted = set(reachable(wanted, self._outdated_sources))
        self.chosen = {statement: change for statement, change in self.outdated.items() if statement in wanted}

    def covers(self, statement: Statement, wanted: Change) -> bool:
        change = self.chosen.get(statement)
        if statement.is_undone or change is None:
            return statement.is_undone
        return change.paths >= wanted.paths and (change.runs or not wanted.runs)

    def stale(self, usage: Usage, position: int | None) -> set[Path]:
        """The paths with new values that code at that position reads."""
        found = set[Path]()
        for path in usage.reads | usage.handed:
            if path[0] not in self._stale_names or _is_alike_for_any_batch(path):
                continue
            changes = (
                self.outdated[writer] for writer in self._history.writers(path, position) if writer in self.outdated
            )
            for new in (new for change in changes for new in change.news):
                is_inside = is_within(new, path) and (path in usage.reads or new[-1] in usage.words)
                if is_within(path, new) or is_inside:
                    found.add(new)
        return found

    def _change_of(self, statement: Statement) -> Change | None:
        forced = self.goals.forced.get(statement)
        if not statement.is_edited and not self.stale(statement.usage, statement.position):
            return forced
        change = self._update_of(statement)
        if forced and forced.runs:
            return replace(forced, differing=forced.news | (change or forced).paths)
        if forced and change and not change.runs:
            return _both(forced, change)
        return change or forced

    def _update_of(self, statement: Statement) -> Change | None:
        work, usage = self._work, statement.usage
        is_set = bool(usage.writes) and {path[0] for path in usage.writes} <= self.goals.is_set
        if statement.is_removed and is_same_twice(statement.node):
            return None
        if is_set or statement.is_removed or ast.unparse(statement.node) in self.goals.has_run:
            return replace(whole(statement), runs=False)
        if work.trains(statement) or (work.evaluates(statement) and statement not in self.goals.may_evaluate):
            return None
        if statement.has_stopped or (not statement.is_edited and not self._follows(statement)):
            return None

        def stale_in(node: ast.AST) -> set[Path]:
            return self.stale(self._history.definitions.usage(node), statement.position)

        if narrow := Narrower(statement, self._history, work, stale_in).change(self.goals.can_graft):
            return narrow
        is_stateful = work.makes_optimizer(statement) or work.scheduled_optimizer(statement)
        stale = stale_in(statement.node)
        if is_stateful and not statement.is_edited and all(path[1:] and work.is_model(path[0]) for path in stale):
            return None  # the model has another attribute, and the same weights
        new_weights = {path[0] for path in stale if work.has_weights(path[0])} - self.goals.is_set
        if is_stateful and not statement.is_edited and not new_weights and self._would_lose_state(statement):
            self.left.append(statement)
            return None
        if not statement.is_edited and work.makes_weights(statement) and self._can_stay(statement):
            return None
        return whole(statement)

    def _can_stay(self, statement: Statement) -> bool:
        """A model that has trained, where nothing shows that it was built for the changed setting.

        `build_model(config)` gets all settings, and `Net(x.shape[1:])` only a look at one batch.
        """
        stale = self.stale(statement.usage, statement.position)
        is_named = any(is_within(path, new) for path in statement.usage.inputs for new in stale)
        sources = reachable([statement], self._outdated_sources)
        looks = (source for source in sources if isinstance(source.node, LOOPS) or "next" in source.usage.called)
        has_seen_batch = any(not self._work.makes_loader(look) for look in looks)
        return (has_seen_batch or not is_named) and self._work.has_trained(statement)

    def _would_lose_state(self, statement: Statement) -> bool:
        work = self._work
        return work.has_trained(statement) if work.makes_optimizer(statement) else work.was_trained_with(statement)

    def _follows(self, statement: Statement) -> bool:
        """Whether it is to run again when something that it reads has changed."""
        work, usage = self._work, statement.usage
        if (work.downloads(statement) or work.splits(statement)) and not work.makes_loader(statement):
            return False
        if self._sums_up_old_work(statement):
            return False
        if self._names_files_in_use(statement):
            self.left.append(statement)
            return False
        if usage.binds or usage.fills or usage.stores:
            return True
        return bool(usage.touches) and last_name(getattr(statement.node, "value", None)).startswith(_SETTERS)

    def _sums_up_old_work(self, statement: Statement) -> bool:
        """`mean = total / len(loader)`, where the total stays that of the old batches."""
        work = self._work
        if work.makes_loader(statement) or any(map(work.has_weights, statement.names)):
            return False
        if work.scheduled_optimizer(statement) or work.runs_model(statement):
            return False
        sources = reachable(self._unchanged_sources(statement), self._unchanged_sources)
        return any(
            (work.trains(source) or work.evaluates(source)) and self.stale(source.usage, source.position)
            for source in sources
        )

    def _unchanged_sources(self, statement: Statement) -> Iterable[Statement]:
        """Of the values that it reads. Models and optimizers are not followed."""
        for path in (read for read in statement.usage.inputs if not self._work.has_weights(read[0])):
            writers = (
                writer for writer in self._history.writers(path, statement.position) if writer not in self.outdated
            )
            yield from (writer for writer in writers if overlaps(path, writer.usage.binds | writer.usage.fills))

    def _names_files_in_use(self, statement: Statement) -> bool:
        """`folder = f"runs/{batch_size}"`, where that folder has been made or filled."""
        if not isinstance(statement.node, ast.Assign) or not nodes_of(ast.JoinedStr, statement.node.value):
            return False
        if self._work.makes_loader(statement) or any(map(self._work.has_weights, statement.names)):
            return False
        users = (
            writer for writer in self._history.statements[statement.position + 1 :] if writer.usage.called & _MAKE_FILES
        )
        return any(statement in self._work.upstream([user]) for user in users if not user.is_undone)

    def _counts_by_itself(self, statement: Statement) -> bool:
        """An edit takes effect even if the second try does not read it, unless later code has undone it."""
        if not statement.is_edited or (self._work.runs_model(statement) and statement not in self.goals.may_evaluate):
            return False
        writes = statement.usage.writes
        return not writes or any(statement in self._history.writers(path) for path in writes)

    def _needed(self) -> set[Statement]:
        """Those that made what the second try reads, also through methods and callbacks that a library calls."""
        history = self._history
        direct = {writer for path in self.goals.needs for writer in history.writers(path)}
        seen, late = set[Statement](), set(direct)
        while pending := late - seen:
            every = self._work.upstream(pending) - seen
            seen |= every
            functions = (function for statement in every for function in functions_in(statement.node))
            late.update(
                writer for function in functions for path in _globals_of(function) for writer in history.writers(path)
            )
        return late & self.outdated.keys()

    def _outdated_sources(self, statement: Statement) -> Iterable[Statement]:
        for path in statement.usage.inputs:
            yield from (writer for writer in self._history.writers(path, statement.position) if writer in self.outdated)

    def required_by(self, statement: Statement) -> dict[Statement, Change]:
        """What must run with it: the statements that restore its inputs, and those that change its results."""
        change, required = self.chosen[statement], dict[Statement, Change]()
        if change.runs:
            self._require_no_loss(statement)
        for path in statement.usage.inputs if change.runs or statement.is_removed else ():
            required |= {maker: self._as_before(maker) for maker in self._restoring(path, statement)}
        is_grafted = isinstance(statement.node, ast.ClassDef) and self.goals.can_graft
        is_alias = bool(path_of(getattr(statement.node, "value", None)))
        is_new_object = change.runs and not is_grafted and not is_alias
        for path in statement.usage.binds if is_new_object else change.paths if change.runs or change.code else ():
            for writer in self._later_writers(path, statement):
                own = self.outdated.get(writer)
                if own and path in own.paths:
                    required.setdefault(writer, own)
                elif is_new_object or overlaps(path, writer.usage.writes - writer.usage.touches):
                    required[writer] = self._as_before(writer)
        return required

    def _as_before(self, statement: Statement) -> Change:
        """It gives what it gave the first time, so what was computed from that may stay. New weights are not equal."""
        return replace(whole(statement), differing=None if self._work.makes_weights(statement) else frozenset())

    def _require_no_loss(self, statement: Statement) -> None:
        work = self._work
        # An added line that wraps a model does not lose it, and a fix that replaces an optimizer says so.
        is_replaced = work.makes_weights(statement) or (work.makes_optimizer(statement) and not statement.is_edited)
        if is_replaced and statement.old is not None and work.has_trained(statement):
            name = min(
                (path[0] for path in statement.usage.writes), key=lambda name: (not work.has_weights(name), name)
            )
            raise CannotRewrite(f"`{name}` would have to be made anew, and would lose its training")
        if work.splits(statement) and work.was_trained_with(statement):
            raise CannotRewrite(f"{statement.line} would split the data anew, and a model has trained on the old split")
        if ERASES in statement.usage.called and statement not in self.goals.forced:
            since = (later for later in self._history.statements[statement.position + 1 :] if not later.is_undone)
            if any(work.trains(later) or later.usage.called & _MAKE_FILES for later in since):
                raise CannotRewrite(
                    f"{statement.line} would run again, and erase files that may have been filled since"
                )

    def _restoring(self, path: Path, reader: Statement) -> list[Statement]:
        """Where a variable is no longer what the statement read, the statements that had made it so."""
        makers = self._history.writers(path, reader.position)
        spoiler = next(
            (writer for writer in self._since(path, reader) if self._spoils(writer, path, reader, makers)), None
        )
        if path[0] in self.goals.is_set or (spoiler is None and path[0] not in self.goals.released):
            return []
        if makers and not any(map(self.is_unrepeatable, makers)):
            return makers
        if spoiler is reader:
            raise CannotRewrite(f"cell [{reader.origin.execution_count}] would change `{path[0]}` a second time")
        if not makers:
            return []
        raise CannotRewrite(f"{reader.line} would have to run again, and `{path[0]}` is no longer what it was then")

    def _since(self, path: Path, statement: Statement) -> list[Statement]:
        found = self._history.writers_since(path, statement.position)
        return [
            writer
            for writer in found
            if writer.old is not None and not isinstance(writer.node, (*DEFINITIONS, *IMPORTS))
        ]

    def _spoils(self, writer: Statement, path: Path, reader: Statement, makers: Collection[Statement]) -> bool:
        if is_same_twice(writer.node):
            is_cast = writer.old is not None and not called_names(writer.old).isdisjoint(("half", "bfloat16"))
            return writer is reader and writer.is_edited and is_cast
        if writer is reader:
            return writer.replaces(path) or any(is_within(path, fill) for fill in writer.usage.fills)
        is_made_anew = any(
            maker.origin != reader.origin and _is_later_run(writer.origin, maker.origin) for maker in makers
        )
        is_rescaled = path[1:2] == ("shape",) and isinstance(getattr(writer.node, "value", None), ast.BinOp)
        is_wrapped = self._work.has_weights(path[0]) and overlaps(path, writer.usage.inputs)
        has_changed = writer.replaces(path) or self._changes_data(writer, path, reader)
        return has_changed and not (is_made_anew or is_rescaled or is_wrapped)

    def _changes_data(self, writer: Statement, path: Path, reader: Statement) -> bool:
        """In place, as `rows.extend(more)` and `df["x"] = df["x"] / 2` do."""
        is_data = self._history.has_arrays(path) or self._work.makes_loader(reader)
        if not is_data or writer.is_undone or self._work.has_weights(path[0]) or overlaps(path, reader.usage.writes):
            return False
        usage = writer.usage
        changed = usage.fills | usage.stores | (usage.binds & usage.inputs)
        return any(is_within(changed_path, path) for changed_path in changed) and not self.is_unrepeatable(writer)

    def is_unrepeatable(self, statement: Statement) -> bool:
        work = self._work
        if work.trains(statement) or statement.has_stopped:
            return True
        if work.evaluates(statement):
            return statement not in self.goals.may_evaluate
        is_random = work.draws_data(statement) and not work.makes_weights(statement)
        return statement not in self.outdated and (work.downloads(statement) or is_random)

    def _later_writers(self, path: Path, statement: Statement) -> list[Statement]:
        is_spare = isinstance(statement.node, LOOPS) and not overlaps(path, self.goals.needs)  # a loop's `i`
        if is_spare or path[0] in self.goals.is_set:
            return []
        found = []
        for writer in (
            later for later in self._history.writers_since(path, statement.position + 1) if not later.is_undone
        ):
            has_written = overlaps(path, writer.usage.writes - writer.usage.touches)
            is_revived = path in writer.usage.deletes and path[0] in self.goals.revived
            if is_revived or writer.is_removed or (_is_scratch(path, writer) and self.is_unrepeatable(writer)):
                continue
            if not self.is_unrepeatable(writer):
                found.append(writer)
            elif has_written and not self._is_only_stepped(path, writer):
                raise CannotRewrite(f"`{path[0]}` would lose what {writer.line} has put into it")
        return found

    def _is_only_stepped(self, path: Path, writer: Statement) -> bool:
        """An optimizer or a trainer that the fix replaces. `_require_no_loss` has judged those."""
        return self._work.has_weights(path[0]) and not writer.replaces(path)


def reset_of(statement: Statement, path: Path) -> Change:
    """Of a bundle that has more in it, only that part is set back."""
    construction = statement.made_class and construction_of(statement.node, statement.made_class)
    every = construction.entries if construction and path[1:] else entries_of(statement.node)
    entries = {key: entry for key, entry in every.items() if overlaps(key, [path])}
    is_part = entries and (len(entries) < len(every) or isinstance(statement.node, ast.ClassDef))
    return in_place(entries) if is_part else whole(statement)


def _is_later_run(cell: Code, earlier: Code) -> bool:
    has_same_id = cell.cell_id is not None and cell.cell_id == earlier.cell_id
    return cell != earlier and (has_same_id or cell.text == earlier.text)


def _is_scratch(path: Path, writer: Statement) -> bool:
    """A loop's own variable, as in `batch_size = x.size(0)`."""
    return isinstance(writer.node, LOOPS) and path in writer.usage.binds and not overlaps(path, writer.usage.inputs)


def _both(one: Change, other: Change) -> Change:
    return Change(one.paths | other.paths, runs=False, code=tuple(dict.fromkeys([*one.code, *other.code])))


def _is_alike_for_any_batch(path: Path) -> bool:
    """`loader.dataset` or `x.shape[1]`."""
    return path[1:2] != () and (path[1] in _ALIKE_FOR_ANY_BATCH or (path[1] == "shape" and path[2:3] > ("0",)))


def _globals_of(function: Function) -> set[Path]:
    usage = body_usage(function)
    paths = {*usage.reads, *usage.arguments.values(), *own_usage(function).reads}
    return {path for path in paths if path[0] not in parameters_of(function)}
