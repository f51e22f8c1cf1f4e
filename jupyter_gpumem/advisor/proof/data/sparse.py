"""The conditions on which a sparse result can stand in for a dense one: the code after it takes both alike."""

from __future__ import annotations

import ast
from collections.abc import Iterator

from jupyter_gpumem.advisor.analyses.evidence import Evidence
from jupyter_gpumem.advisor.analyses.value_uses import ValueUse, uses_in
from jupyter_gpumem.advisor.flow.values import Value, thawed
from jupyter_gpumem.advisor.proof.conditions import Condition, unless
from jupyter_gpumem.advisor.proof.data.readers import nothing_else_reads
from jupyter_gpumem.advisor.proof.obstacles import line_of, unread_code
from jupyter_gpumem.advisor.source.rewrite import CannotRewrite
from jupyter_gpumem.advisor.source.syntax import called_names, is_call_of, last_name, nodes_of, words

# Of scikit-learn. These compute the same from either form. Others, such as `Ridge`, take another solver.
SAME_WHEN_SPARSE = words("""
    BernoulliNB ComplementNB LinearSVC LogisticRegression MultinomialNB TruncatedSVD
""")
NEED_DENSE = words("""
    AgglomerativeClustering CategoricalNB GaussianMixture GaussianNB GaussianProcessClassifier GaussianProcessRegressor
    HistGradientBoostingClassifier HistGradientBoostingRegressor LinearDiscriminantAnalysis MinMaxScaler
    QuadraticDiscriminantAnalysis RobustScaler StandardScaler
""")
ENCODERS = ("OneHotEncoder", "LabelBinarizer", "MultiLabelBinarizer")
_AROUND_ENCODERS = words("ColumnTransformer Pipeline")
_ESTIMATOR_METHODS = words("decision_function fit fit_transform predict predict_proba score transform")
_TAKE_AN_ESTIMATOR = words("cross_val_predict cross_val_score cross_validate")
_SAME_FUNCTIONS = words("chi2 cosine_similarity linear_kernel")
# These fail on a SciPy matrix, wrap it in an array of objects, or give another shape.
_NOT_FOR_SPARSE = words("""
    DataFrame FloatTensor array as_tensor asarray column_stack concatenate dot from_numpy hstack len mean multiply save
    size sum tensor vstack
""")
_CLAIM = "all the code so far takes a sparse result as it took the dense one"


def nothing_uses_the_frame(evidence: Evidence, call: ast.Call | None) -> Condition:
    values = evidence.program.record.values.get(call, []) if call else []
    return nothing_else_reads(evidence, values, "the result", _CLAIM, _is_shown_or_shape)


def sparse_matrix_is_taken(evidence: Evidence, node: ast.expr, *, only_in_products: bool = False) -> Condition:
    """Checks the uses of the value of `node`. Raises CannotRewrite where code is known to need it dense."""
    values = uses_in(evidence).values_of(node)
    obstacle = None if values else "the analysis has not reached the result"
    for use in _uses_of_rows(evidence, values):
        is_product = isinstance(getattr(use.parent, "op", None), ast.MatMult)
        if _is_shown_or_shape(use) or (only_in_products and is_product):
            continue
        if only_in_products or _needs_dense(evidence, use):
            raise CannotRewrite(
                f"{line_of(use.place, use.node)} would not take a sparse matrix as it takes a dense one"
            )
        if use.is_inside or not _is_same_when_sparse(evidence, use):
            obstacle = obstacle or f"{line_of(use.place, use.node)} uses the result"
    return unless(_CLAIM, obstacle or unread_code(evidence, ()))


def estimators_take_sparse(evidence: Evidence, call: ast.Call) -> Condition:
    """Checks the pipeline whose method is called. Raises CannotRewrite if a step is known to need dense input."""
    classes = classes_behind(evidence, call.func)
    # A scaler among them mostly works on other columns than the encoder's.
    if dense := sorted(name for name in classes & NEED_DENSE if "Scaler" not in name):
        raise CannotRewrite(f"`{dense[0]}` takes no sparse matrix")
    others = sorted(classes - SAME_WHEN_SPARSE - _AROUND_ENCODERS - set(ENCODERS))
    return unless(_CLAIM, f"`{others[0]}` may treat it otherwise" if others else None)


def classes_behind(evidence: Evidence, node: ast.expr) -> set[str]:
    """The classes that the objects in an expression were made from, such as the steps of a pipeline."""
    uses, seen, waiting = uses_in(evidence), {node}, [node]
    while waiting:
        for name in nodes_of(ast.Name, waiting.pop()):
            makers = (source.node for value in uses.values_of(name) for source in thawed(value))
            new = [maker for maker in makers if isinstance(maker, (ast.Call, ast.List)) and maker not in seen]
            seen.update(new)
            waiting += new
    return {called for called in called_names(list(seen)) if called[:1].isupper()}


def _uses_of_rows(evidence: Evidence, values: list[Value]) -> Iterator[ValueUse]:
    """`train_test_split` hands the rows on, and so is no use itself."""
    uses = uses_in(evidence)
    for use in uses.of(values):
        call, statement = use.parent, use.place.stmt
        is_split = isinstance(call, ast.Call) and is_call_of(call, "train_test_split") and use.node in call.args
        match statement:
            case ast.Assign([ast.Tuple(targets)], ast.Call(_, given) as value) if is_split and value is call:
                first = 2 * given.index(use.node)  # each argument gives a part to train on and a part to test on
                parts, history = targets[first : first + 2], use.place.scope.history
                stores = (store for part in parts for store in history.get(last_name(part), []))
                yield from _uses_of_rows(evidence, [store for store in stores if store.node is statement])
            case _:
                yield use


def _is_shown_or_shape(use: ValueUse) -> bool:
    """`len` is not among the harmless uses, since a sparse matrix has none."""
    return isinstance(use.parent, ast.Expr) or (isinstance(use.parent, ast.Attribute) and use.parent.attr == "shape")


def _estimators(evidence: Evidence, use: ValueUse) -> set[str]:
    """The classes of the estimator that is given the value as its samples."""
    match use.parent:
        case ast.Call(ast.Attribute(owner, method), [samples, *_]) if method in _ESTIMATOR_METHODS:
            return classes_behind(evidence, owner) if samples is use.node else set()
        case ast.Call(function, [estimator, samples, *_]) if last_name(function) in _TAKE_AN_ESTIMATOR:
            return classes_behind(evidence, estimator) if samples is use.node else set()
    return set()


def _needs_dense(evidence: Evidence, use: ValueUse) -> bool:
    """For SciPy's matrices `*` and `**` are matrix products."""
    if isinstance(getattr(use.parent, "op", None), (ast.Mult, ast.Pow)):
        return True
    if isinstance(use.parent, (ast.Call, ast.Attribute)) and last_name(use.parent) in _NOT_FOR_SPARSE:
        return True
    return not NEED_DENSE.isdisjoint(_estimators(evidence, use))


def _is_same_when_sparse(evidence: Evidence, use: ValueUse) -> bool:
    if isinstance(use.parent, ast.Call) and last_name(use.parent) in _SAME_FUNCTIONS:
        return True
    classes = _estimators(evidence, use)
    gives_rows_back = last_name(use.parent).endswith("transform") and "TruncatedSVD" not in classes
    return bool(classes) and classes <= SAME_WHEN_SPARSE and not gives_rows_back


def leaves_out_only_zeros(work: str) -> Condition:
    """For an edit whose result has the same type and shape as before, so that no later code can tell."""
    return unless(f"it {work}, without the zeros", None)
