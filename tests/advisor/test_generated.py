"""A seeded sample of the differential test. `make promises` runs 1,000 notebooks."""

import pytest

from tests.support.differential import judge
from tests.support.generated import generated


@pytest.mark.parametrize("seed", range(20))
def test_each_edit_does_what_it_says(live_notebook, seed):
    outcome = judge(live_notebook, seed)
    assert outcome.faults == [], "\n\n".join(generated(seed)[0][1:])
    assert outcome.has_yes or not outcome.is_everyday
