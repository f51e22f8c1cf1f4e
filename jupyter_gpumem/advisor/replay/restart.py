"""What a second try needs besides the edits: the state that the failed statement began with, and room."""

from __future__ import annotations

import ast
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import replace
from itertools import takewhile

from jupyter_gpumem.advisor.replay.changes import Change, whole
from jupyter_gpumem.advisor.replay.history import Notebook, is_same_cell
from jupyter_gpumem.advisor.replay.selection import Goals, Selection, reset_of, select
from jupyter_gpumem.advisor.replay.statements import DEFINITIONS, IMPORTS, LOOPS, Statement
from jupyter_gpumem.advisor.replay.usage import Path, is_within, overlaps, own_usage
from jupyter_gpumem.advisor.replay.work import Work, is_same_twice
from jupyter_gpumem.advisor.source.identifiers import identifiers
from jupyter_gpumem.advisor.source.parsing import parse
from jupyter_gpumem.advisor.source.rewrite import CannotRewrite
from jupyter_gpumem.advisor.source.syntax import is_call_of, last_name, nodes_of, words
from jupyter_gpumem.advisor.trials import Trial

_GIVE_NUMBERS = words("ceil float floor int len max min round sqrt")
_GENERATORS = words("Generator RandomState default_rng manual_seed")


class Restart:
    """Raises CannotRewrite where the edits cannot take effect without a loss."""

    def __init__(
        self, notebook: Notebook, work: Work, trial: Trial, imports: Mapping[Statement, Change], by_hand: bool
    ) -> None:
        self._notebook, self._work, self._trial, self._by_hand = notebook, work, trial, by_hand
        self._needs = notebook.needs()
        self.not_set_back: dict[str, Statement] = {}  # each variable, with the statement that has changed it
        self.emptied: list[Statement] = []  # the makers of what is set back
        first = (parsed.tree.body for code in trial.first if (parsed := parse(code)))
        goals = Goals(
            needs=frozenset(self._needs),
            forced=imports,
            released=frozenset(trial.release),
            revived=frozenset(path[0] for statement in notebook.since_failure for path in statement.usage.deletes),
            is_set=frozenset(name.partition(".")[0] for name in trial.changed),
            has_run=frozenset(ast.unparse(node) for body in first for node in body),
            can_graft=not by_hand,
        )
        self.selection = select(notebook, work, goals)
        self._replace_edited_results()
        self._make_again_what_is_gone()
        self._build_graph_again()
        for path, statement in self._spoiled():
            is_scaler = any("GradScaler" in writer.usage.called for writer in notebook.writers(path))  # it mends itself
            if not self._set_back(path) and not is_scaler:
                self.not_set_back.setdefault(path[0], statement)
        self._set_mode_back()
        self._seed_again()
        self._update_bystanders()
        self._resume_again()

    @property
    def changed_by_failed_statement(self) -> list[str]:
        """Of the variables that are not set back."""
        failed = self._notebook.failed
        return [name for name, statement in self.not_set_back.items() if statement.position >= failed.position]

    def _select(self, goals: Goals) -> Selection:
        return select(self._notebook, self._work, goals)

    def _force(self, statements: list[Statement]) -> None:
        if not statements:
            return
        goals = self.selection.goals
        goals = replace(goals, may_evaluate=goals.may_evaluate | set(statements))
        self.selection = self._select(goals.forcing({statement: whole(statement) for statement in statements}))

    def _is_affected(self, statement: Statement) -> bool:
        """It is edited, or calls a function that is."""
        stale = self.selection.stale(statement.usage, statement.position)
        definitions = self._notebook.definitions
        return statement.is_edited or any(path[0] in (*definitions.functions, *definitions.classes) for path in stale)

    def _replace_edited_results(self) -> None:
        """An edit to an evaluation above the failure, whose result is in the way, is there to make that smaller."""
        notebook, work = self._notebook, self._work
        for statement in notebook.statements:
            if statement.origin != notebook.cell or statement.is_undone or statement.old is None:
                continue
            names = {path[0] for path in statement.usage.writes if not work.has_weights(path[0])}
            is_in_the_way = bool(names & work.large_names) and self._is_affected(statement)
            if is_in_the_way and work.runs_model(statement) and not work.trains(statement):
                self._force([statement])

    def _make_again_what_is_gone(self) -> None:
        """What the fix releases, and what the user has deleted since the failure."""
        notebook, needed = self._notebook, {path[0] for path in self._needs}
        for name in sorted(needed | set(self._trial.release)):
            writers = notebook.writers((name,))
            is_deleted = bool(writers) and (name,) in writers[-1].usage.deletes and not writers[-1].is_optional
            if is_deleted and writers[-1] in notebook.since_failure and name in needed:
                writers = notebook.writers((name,), writers[-1].position)
            elif name not in self._trial.release or name in self._trial.changed:
                continue
            if name not in needed and (self._work.has_weights(name) or not any(map(self._is_affected, writers))):
                continue
            if training := next(filter(self._work.trains, writers), None):
                if name in needed:
                    raise CannotRewrite(f"`{name}` would lose what {training.line} has put into it")
                continue
            self._force(writers)

    def _build_graph_again(self) -> None:
        """A backward pass that failed has freed a part of the graph that earlier statements built."""
        failed = self._notebook.failed
        if isinstance(failed.node, ast.Expr) and is_call_of(failed.node.value, "backward") and failed.is_undone:
            sources = sorted(self._work.upstream([failed]), key=lambda source: source.position)
            last_step = max(
                (training.position for training in self._work.trainings if training.position < failed.position),
                default=-1,
            )
            passes = [source for source in sources if source.position > last_step and self._work.runs_model(source)]
            self._force(
                [one_pass for one_pass in passes if not one_pass.is_undone and not self._work.makes_weights(one_pass)]
            )

    def _spoiled(self) -> Iterator[tuple[Path, Statement]]:
        """What the second try reads, and the failed run has changed or used up."""
        notebook, work = self._notebook, self._work
        for statement in notebook.undone:
            if isinstance(statement.node, (*DEFINITIONS, *IMPORTS)):
                continue
            usage = statement.usage
            bound = (usage.binds | usage.deletes) - _only_moved(statement.node)
            paths = {path for path in bound if any(is_within(need, path) for need in self._needs)}
            paths.update(path for path in usage.fills if any(need[0] == path[0] for need in self._needs))
            paths.update(path for path in usage.iterates if any(map(work.makes_iterator, notebook.writers(path)[:1])))
            paths.update(path for path in usage.touches if "close" in usage.called and overlaps(path, self._needs))
            paths.update(notebook.hooked if notebook.hooked and work.runs_model(statement) else ())
            for path in sorted(paths):
                makers = notebook.writers(path)
                is_schedule = any(map(work.scheduled_optimizer, makers))
                is_container = any(not maker.usage.called - {"dict", "list"} for maker in makers[:1])
                is_log = path in usage.fills and bool(makers) and _starts_as_literal(makers[0], path)
                has_weights = work.has_weights(path[0]) or any(
                    "requires_grad" in maker.usage.words for maker in makers[:1]
                )
                is_stepped = has_weights and not (is_container or is_log or "param_groups" in path)
                is_made_since = bool(makers) and makers[0].position > statement.position
                if makers and (is_schedule or not is_stepped) and not is_made_since:
                    yield path, statement

    def _set_back(self, path: Path) -> bool:
        selection, work = self.selection, self._work
        writers = self._notebook.writers(path)
        if selection.covers(writers[0], whole(writers[0])):
            return True
        if any(work.trains(writer) or work.runs_model(writer) for writer in writers) or not writers[0].replaces(path):
            return False
        since = (statement for statement in self._notebook.statements[writers[0].position :] if not statement.is_undone)
        if work.makes_optimizer(writers[0]) or (path in self._notebook.hooked and any(map(work.runs_model, since))):
            return False
        if "open" in writers[0].usage.called and not any(
            _reads_or_closes(statement, path) for statement in self._notebook.undone
        ):
            return False  # the old file would write its buffer into the new one
        try:
            wider = self._select(selection.goals.forcing({writers[0]: reset_of(writers[0], path)}))
        except CannotRewrite:
            return False
        added = [
            statement for statement, change in wider.chosen.items() if statement not in selection.chosen and change.runs
        ]
        if not all(map(work.is_cheap, added)):
            return False
        self.selection = wider
        if wider.chosen[writers[0]].runs:
            self.emptied.append(writers[0])
        return True

    def _set_mode_back(self) -> None:
        """A loop that has failed while it validated has left the model in eval mode."""
        notebook = self._notebook
        switching = (statement for statement in notebook.undone if statement.usage.called & {"eval", "train"})
        for path in {
            path for statement in switching for path in statement.usage.touches if self._work.is_model(path[0])
        }:
            last = [writer for writer in notebook.writers(path)[-1:] if writer.origin == notebook.cell]
            if last and isinstance(last[0].node, ast.Expr) and is_call_of(last[0].node.value, "eval", "train"):
                self._force(last)

    def _seed_again(self) -> None:
        """Where only the failed statement has drawn since the seed was set, it gets the same numbers again."""
        notebook = self._notebook
        done = [statement for statement in notebook.statements if not statement.is_undone]
        for path in {path for statement in notebook.undone for path in statement.usage.inputs}:
            makers = notebook.writers(path)
            if makers and makers[0].usage.called & _GENERATORS and self._work.is_cheap(makers[0]):
                others = (
                    statement
                    for statement in done
                    if statement.position > makers[0].position and statement not in makers
                )
                if not any(overlaps(path, other.usage.inputs) for other in others):
                    self._set_back(path)
        callers = [statement for statement in done if statement.origin == notebook.cell and statement.usage.called]
        seeds = takewhile(
            lambda caller: isinstance(caller.node, ast.Expr) and "seed" in last_name(caller.node.value), callers[::-1]
        )
        self._force(list(seeds))

    def _update_bystanders(self) -> None:
        """Later cells would use a loader or a count of steps for the old size, or an optimizer for the old model."""
        work = self._work
        has_new_weights = any(
            work.makes_weights(statement) and change.runs for statement, change in self.selection.chosen.items()
        )
        for statement, current in self.bystanders():
            is_holder = has_new_weights and any(map(work.has_weights, statement.names))
            if statement in self.selection.chosen or not (is_holder or self._is_slight(statement, self.selection)):
                continue
            goals = self.selection.goals
            try:
                wider = self._select(replace(goals, needs=goals.needs | current))
            except CannotRewrite:
                continue
            if is_holder or all(
                self._is_slight(added, wider) for added in wider.chosen if added not in self.selection.chosen
            ):
                self.selection = wider

    def bystanders(self) -> list[tuple[Statement, set[Path]]]:
        """The outdated statements that are not to run, each with the variables that it has made and that would stay."""
        notebook, selection, found = self._notebook, self.selection, []
        looks = set[Statement]()  # at one batch, and what was computed from that
        for statement in (outdated for outdated in selection.outdated if outdated not in selection.chosen):
            usage = statement.usage
            takes_batch = bool(usage.iterates or "next" in usage.called) and not self._work.makes_loader(statement)
            if takes_batch or not looks.isdisjoint(self._work.sources(statement)):
                looks.add(statement)
                continue
            current = {path for path in usage.binds | usage.stores if statement in notebook.writers(path)}
            if isinstance(statement.node, ast.For):
                current -= own_usage(statement.node.target).binds
            if current and not any(later.replaces(min(current)) for later in notebook.rest):
                found.append((statement, current))
        return found

    def _is_slight(self, statement: Statement, selection: Selection) -> bool:
        """Whether bringing it up to date costs and loses nothing."""
        work = self._work
        if not selection.outdated[statement].runs:
            return True
        if not work.is_cheap(statement) or work.runs_model(statement) or "open" in statement.usage.called:
            return False
        if work.makes_loader(statement) or statement.usage.called <= _GIVE_NUMBERS:
            return True
        # An object may have been filled by the code that it was handed to.
        later = (other for other in self._notebook.statements[statement.position + 1 :] if not other.is_undone)
        calls = (
            other for other in later if isinstance(other.node, ast.Expr) and last_name(other.node.value) != "print"
        )
        given = {path[0] for call in calls for path in call.usage.arguments.values() if not path[1:]}
        has_state = not given.isdisjoint(statement.names) and not any(map(work.has_weights, statement.names))
        return not has_state and not work.was_trained_with(statement)

    def _resume_again(self) -> None:
        """A new schedule starts from the first rate, and not from that of the checkpoint that was loaded."""
        notebook, work = self._notebook, self._work
        again = [*(statement for statement, change in self.selection.chosen.items() if change.runs), *notebook.undone]
        for optimizer in set(filter(None, map(work.scheduled_optimizer, again))):
            writers = notebook.writers((optimizer,))
            if not any(map(work.trains, writers)):
                with suppress(CannotRewrite):
                    self._force(
                        [writer for writer in writers if "load_state_dict" in writer.usage.called and not writer.names]
                    )

    def release(self) -> list[str]:
        """Large variables that the second try sets before it reads them, and whose values are not worth keeping."""
        notebook, work = self._notebook, self._work
        running = [statement for statement, change in self.selection.chosen.items() if change.runs or change.code]
        used = {name for code in self._trial.first for name in identifiers(code)}
        found = []
        for statement in (*running, *notebook.rest):
            used.update(path[0] for path in statement.usage.inputs | statement.usage.deletes)
            change = self.selection.chosen.get(statement)
            if statement.is_optional or (change and not change.runs):
                used.update(statement.names)
            bound = {path[0] for path in statement.usage.binds | own_usage(statement.node).binds if len(path) == 1}
            found += [name for name in sorted((bound & work.large_names) - used) if change or self._is_leftover(name)]
            used |= bound
        return list(dict.fromkeys([*self._trial.release, *found]))

    def _is_leftover(self, name: str) -> bool:
        """Whether it is from the failed run. By hand, also whether it is from an earlier run of that cell."""
        notebook = self._notebook
        binders = [writer for writer in notebook.writers_since((name,), 0) if writer.replaces((name,))]
        if not binders:
            return self._by_hand
        last = binders[-1]
        if last in self.selection.outdated and self._work.is_holder(name):
            return not self._work.was_trained_with(last)  # a trainer would keep the old model alive
        if last.is_undone and isinstance(last.node, LOOPS) and self._work.has_weights(name):
            return not any(
                self._work.was_trained_with(binder) for binder in binders[-2:-1] if self._work.makes_weights(binder)
            )
        return last.is_undone or (self._by_hand and is_same_cell(last.origin, notebook.cell))


def _starts_as_literal(maker: Statement, path: Path) -> bool:
    """As `self.losses = []` does, in the constructor of an object that also has a model."""
    reset = reset_of(maker, path)
    values = [getattr(ast.parse(line).body[0], "value", None) for line in reset.code]
    return not reset.runs and not any(nodes_of(ast.Name, value) for value in values if value)


def _reads_or_closes(statement: Statement, file: Path) -> bool:
    usage = statement.usage
    return file in usage.iterates or (file in usage.touches and "close" in usage.called)


def _only_moved(node: ast.stmt) -> set[Path]:
    """What it binds only with lines such as `x = x.to(device)`."""
    moved, others = set[Path](), set[Path]()
    for inner in nodes_of(ast.stmt, node):
        if isinstance(inner, (ast.Assign, ast.AugAssign, ast.AnnAssign)):
            (moved if is_same_twice(inner) else others).update(own_usage(inner).binds)
    return moved - others
