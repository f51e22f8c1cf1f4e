"""What the advisor believes of scikit-learn's estimators, against the estimators themselves."""

import numpy as np
import pytest

from jupyter_gpumem.advisor.proof.data.sparse import NEED_DENSE, SAME_WHEN_SPARSE

sparse = pytest.importorskip("scipy.sparse")
ESTIMATORS = dict(pytest.importorskip("sklearn.utils").all_estimators())
COUNTS = np.random.default_rng(0).poisson(0.5, size=(60, 8)).astype(float)
LABELS = np.arange(60) % 2


@pytest.mark.parametrize("name", sorted(SAME_WHEN_SPARSE))
def test_it_computes_the_same_from_a_sparse_matrix(name):
    def result(samples):
        estimator = ESTIMATORS[name]()
        if "random_state" in estimator.get_params():
            estimator.set_params(random_state=0)
        method = next(it for it in ("predict_proba", "decision_function", "transform") if hasattr(estimator, it))
        return getattr(estimator.fit(samples, LABELS), method)(samples)

    assert result(sparse.csr_matrix(COUNTS)) == pytest.approx(result(COUNTS))


@pytest.mark.parametrize("name", sorted(NEED_DENSE))
def test_it_refuses_a_sparse_matrix(name):
    with pytest.raises((TypeError, ValueError), match=r"(?i)sparse"):
        ESTIMATORS[name]().fit(sparse.csr_matrix(COUNTS), LABELS)
