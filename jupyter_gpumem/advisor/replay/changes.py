"""The least code that brings one statement's result up to date: often one key, and not the whole statement."""

from __future__ import annotations

import ast
from collections.abc import Callable
from copy import deepcopy
from dataclasses import dataclass

from jupyter_gpumem.advisor.replay import settings
from jupyter_gpumem.advisor.replay.definitions import CONSTRUCTORS, Function
from jupyter_gpumem.advisor.replay.history import History
from jupyter_gpumem.advisor.replay.settings import Entries, Entry, changed_entries, entries_of, target_of
from jupyter_gpumem.advisor.replay.statements import DEFINITIONS, IMPORTS, Statement
from jupyter_gpumem.advisor.replay.usage import Path, is_within, overlaps, own_usage, path_of
from jupyter_gpumem.advisor.replay.work import Work
from jupyter_gpumem.advisor.source.graphs import reachable
from jupyter_gpumem.advisor.source.syntax import (
    argument,
    arguments_of,
    called_names,
    is_call_of,
    last_name,
    nodes_of,
    words,
)

# A trainer of transformers looks these up each time that it evaluates.
_READ_LATE = words("compute_metrics eval_accumulation_steps per_device_eval_batch_size preprocess_logits_for_metrics")
_COPIES = ("copy", "deepcopy", "parse_args", *settings.NAMESPACES)
_MAKE_NO_LAYER = words(
    "FloatTensor LongTensor Tensor Variable arange ceil cuda empty full int len max min new new_zeros next ones"
    " parameters randn range to tuple zero_ zeros"
)


@dataclass(frozen=True)
class Change:
    paths: frozenset[Path]  # what gets a new value
    runs: bool = True  # the statement itself
    code: tuple[str, ...] = ()  # in its place, or after it
    differing: frozenset[Path] | None = None  # where only some of them get another value than they had

    @property
    def news(self) -> frozenset[Path]:
        return self.paths if self.differing is None else self.differing


def whole(statement: Statement) -> Change:
    usage = statement.usage
    return Change(frozenset(usage.binds | usage.fills | usage.stores), runs=not statement.is_removed)


def in_place(entries: Entries) -> Change:
    return Change(frozenset(entries), runs=False, code=tuple(entry.code for entry in entries.values()))


class Narrower:
    """`stale_in` gives the paths with new values that an expression of the statement reads."""

    def __init__(
        self, statement: Statement, history: History, work: Work, stale_in: Callable[[ast.AST], set[Path]]
    ) -> None:
        self._statement, self._history, self._work, self._stale_in = statement, history, work, stale_in
        self._node, self._old = statement.node, statement.old

    def change(self, can_graft: bool) -> Change | None:
        """None where the whole statement must run. `can_graft` says that old objects will get a class's new methods."""
        if self._old is None or self._stale_in_heads():
            return None
        if isinstance(self._node, ast.ClassDef):
            return self._of_class(self._node, self._old, can_graft)
        if isinstance(self._node, Function):
            return self._of_function(self._node)
        ways = (
            self._of_parser,
            self._of_bundle,
            self._of_loader,
            self._of_prepared,
            self._of_object,
            self._of_copy,
            self._of_trainer,
        )
        return next(filter(None, (way() for way in ways)), None)

    def _stale_in_heads(self) -> bool:
        return any(self._stale_in(block.test) for block in self._statement.blocks if isinstance(block, ast.If))

    def _changed(self, new: Entries, old: Entries) -> Entries:
        return changed_entries(new, old, lambda value: bool(self._stale_in(value)))

    def _of_class(self, node: ast.ClassDef, old: ast.stmt, can_graft: bool) -> Change | None:
        entries = self._changed(entries_of(node), entries_of(old))
        texts, old_texts = settings.without_values(node), settings.without_values(old)
        methods = {name for name, text in texts.items() if old_texts.get(name) != text}
        methods.update(
            statement.name for statement in node.body if isinstance(statement, Function) and self._stale_in(statement)
        )
        if "" in methods or (methods and not can_graft and not settings.is_plain_class(node)):
            return None
        paths = frozenset({*entries, *((node.name, name) for name in methods)})
        has_fields = any(isinstance(statement, ast.AnnAssign) for statement in node.body) and (
            node.decorator_list or node.bases
        )
        if not methods and not has_fields:
            return in_place(entries)
        # Only a class with methods is grafted, and it then keeps its old attributes. A dataclass has methods.
        is_grafted = can_graft and not any(last_name(base) == "NamedTuple" for base in node.bases)
        return Change(paths, code=in_place(entries).code if is_grafted else ())

    def _of_function(self, node: Function) -> Change | None:
        """One that makes a parser."""
        options = self._changed(settings.options_of(node), settings.options_of(self._old))
        return Change(frozenset((node.name, *key) for key in options)) if options else None

    def _of_parser(self) -> Change | None:
        if not isinstance(self._node, ast.Expr):
            return None
        options = self._changed(settings.options_of(self._node), settings.options_of(self._old))
        if not options:
            return None
        code = [f"{entry.target}.set_defaults({key[0]}={ast.unparse(entry.value)})" for key, entry in options.items()]
        paths = {(*parser, *key) for parser in self._statement.usage.touches for key in options}
        return Change(frozenset(paths), runs=False, code=tuple(code))

    def _of_bundle(self) -> Change | None:
        """A dict or a namespace that is written out, or `batch_size, width = 64, 128`."""
        assert self._old is not None
        every, old = entries_of(self._node), entries_of(self._old)
        entries = self._changed(every, old)
        if not entries or not old.keys() <= every.keys():
            return None
        return Change(frozenset(entries)) if len(entries) == len(every) else in_place(entries)

    def _of_loader(self) -> Change | None:
        """Where its data has been changed or deleted since, or was drawn on that line, the old loader still has it."""
        statement, target = self._statement, target_of(self._node)
        call, old = getattr(self._node, "value", None), getattr(self._old, "value", None)
        if target is None or not (isinstance(call, ast.Call) and isinstance(old, ast.Call)):
            return None
        data, old_data = argument(call, 0, "dataset"), argument(old, 0, "dataset")
        if not is_call_of(call, "DataLoader") or statement.made_class or data is None or old_data is None:
            return None
        if ast.dump(data) != ast.dump(old_data) or self._stale_in(data) or isinstance(data, ast.Starred):
            return None
        later = self._history.writers_since(path_of(target), statement.position + 1)
        if statement.is_optional or any(writer.replaces(path_of(target)) for writer in later):
            return None
        if any(self._has_changed_since(given) for given in arguments_of(call) if given is not data):
            return None
        if not self._has_changed_since(data) and not self._work.draws_data(statement):
            return None
        remade = deepcopy(call)
        kept = ast.Attribute(target, "dataset", ast.Load())
        if remade.args:
            remade.args[0] = kept
        else:
            next(keyword for keyword in remade.keywords if keyword.arg == "dataset").value = kept
        return in_place({path_of(target): Entry(ast.unparse(target), remade)})

    def _has_changed_since(self, node: ast.expr) -> bool:
        inputs = self._history.definitions.usage(node).inputs
        writers = (writer for path in inputs for writer in self._history.writers_since(path, self._statement.position))
        return any(not isinstance(writer.node, (*DEFINITIONS, *IMPORTS)) for writer in writers)

    def _of_prepared(self) -> Change | None:
        """`model, loader = accelerator.prepare(model, loader)` must not wrap the model a second time."""
        match self._node:
            case ast.Assign([ast.Tuple(targets)], ast.Call(function, given, [])) if last_name(function) == "prepare":
                stale = [
                    (target, value) for target, value in zip(targets, given, strict=False) if self._stale_in(value)
                ]
            case _:
                return None
        if self._statement.is_edited or self._stale_in(function) or len(targets) != len(given):
            return None
        if any(not path_of(target) or self._work.is_model(path_of(target)[0]) for target, _ in stale):
            return None
        return in_place({path_of(to): Entry(ast.unparse(to), ast.Call(function, [value], [])) for to, value in stale})

    def _of_object(self) -> Change | None:
        """An object of the user's class that has only noted the setting, such as a model for its hidden state."""
        statement, made = self._statement, self._statement.made_class
        if made is None or self._history.definitions.lineage(made.name)[1:] or not settings.can_be_set(made):
            return None
        definitions = (
            writer.old for writer in self._history.writers((made.name,), statement.position) if writer.node is made
        )
        old_class = next((definition for definition in definitions if isinstance(definition, ast.ClassDef)), made)
        new, old = settings.construction_of(self._node, made), settings.construction_of(self._old, old_class)
        if new is None or old is None or (made.name,) in self._stale_in(self._node):
            return None
        entries = self._changed(new.entries, old.entries)
        entries |= {
            path: entry for path, entry in new.entries.items() if _reads_through_methods(entry.value, entries, made)
        }
        if list(map(ast.dump, new.others)) != list(map(ast.dump, old.others)):
            return None
        if any(
            self._stale_in(other) or _reads(other, entries) or _reads_through_methods(other, entries, made)
            for other in new.others
        ):
            return None
        if not settings.is_plain_class(made) and any(_may_make_layer(entry, made) for entry in entries.values()):
            return None
        return in_place({path: entry for path, entry in new.entries.items() if path in entries})

    def _of_copy(self) -> Change | None:
        """`args = parser.parse_args([])`, `args = get_args()` or `config = Config`."""
        target, value = target_of(self._node), getattr(self._node, "value", None)
        if target is None or value is None:
            return None
        is_parsed = "parse_args" in self._statement.usage.called and isinstance(value, ast.Call)
        if not (path_of(value) or is_parsed or is_call_of(value, *_COPIES)):
            return None
        keys = list(self._changed(settings.words_of(value), settings.words_of(self._old)))
        if self._statement.is_edited and not (keys and all(self._is_an_attribute(key[0]) for key in keys)):
            return None
        sources = [*own_usage(value).reads, *own_usage(value).arguments.values()]
        for path in self._stale_in(value):
            source = next((source for source in sources if is_within(path, source)), path)
            keys.append(path[len(source) :])
        if not keys or not all(keys):
            return None
        if path_of(value) or any(len(key) > 1 for key in keys):
            return Change(frozenset((*path_of(target), *key) for key in keys))
        return in_place(settings.taken_from(self._node, sorted(set(keys))))

    def _is_an_attribute(self, key: str) -> bool:
        """A flag such as `--bs` may be short for another, or have a `dest`."""
        return any(key in statement.usage.words for statement in self._history.statements)

    def _of_trainer(self) -> Change | None:
        """One that has trained keeps its optimizer and its log, if only the evaluation's settings change."""
        assert self._old is not None
        if not last_name(getattr(self._node, "value", None)).endswith(("Arguments", "Config", "Trainer")):
            return None
        entries = self._changed(settings.keywords_of(self._node), settings.keywords_of(self._old))
        own = {path: entry for path, entry in entries.items() if path[-1] != "args" or not self._is_set_already(entry)}
        is_late = bool(entries) and all(path[-1] in _READ_LATE for path in own)
        return in_place(own) if is_late and self._work.was_trained_with(self._statement) else None

    def _is_set_already(self, entry: Entry) -> bool:
        stale = self._stale_in(entry.value)
        return bool(stale) and all(path[-1] in _READ_LATE for path in stale)


def _reads(node: ast.AST, entries: Entries) -> bool:
    usage = own_usage(node)
    return any(overlaps(path, entries) for path in (*usage.reads, *usage.arguments.values()) if path[1:])


def _methods_used(node: ast.AST, made: ast.ClassDef) -> list[Function]:
    """Also through each other."""
    methods = {
        statement.name: statement
        for statement in made.body
        if isinstance(statement, Function) and statement.name not in CONSTRUCTORS
    }

    def named_in(code: ast.AST) -> list[Function]:
        names = {attribute.attr for attribute in nodes_of(ast.Attribute, code)} | {
            f"__{name}__" for name in called_names(code)
        }
        return [method for name, method in methods.items() if name in names]

    return list(reachable(named_in(node), named_in))


def _reads_through_methods(node: ast.AST, changed: Entries, made: ast.ClassDef) -> bool:
    """`self.hidden = self.init_hidden()`, where that reads `self.batch_size`."""
    attributes = {path[-1] for path in changed}
    return any(attribute.attr in attributes for attribute in nodes_of(ast.Attribute, _methods_used(node, made)))


def _may_make_layer(entry: Entry, made: ast.ClassDef) -> bool:
    methods = _methods_used(entry.value, made)
    return not called_names([entry.value, *methods]) <= _MAKE_NO_LAYER | {method.name for method in methods}
