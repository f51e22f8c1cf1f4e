import weakref
from collections import defaultdict
from types import SimpleNamespace

import pytest
import torch

from jupyter_gpumem.shell.typed_paths import exists


class Lazy:
    @property
    def size(self):
        raise AssertionError("it was run")

    def __getitem__(self, key):
        raise AssertionError("it was run")


NAMES = {
    "net": torch.nn.Sequential(torch.nn.Linear(2, 2)),
    "layer": torch.nn.Linear(2, 2),
    "log": defaultdict(list, loss=[1, 2], **{"3": 0}),
    "by_pair": {(1, 2): 0},
    "run": SimpleNamespace(lazy=Lazy(), count=3),
    "torch": torch,
}
NAMES["proxy"] = weakref.proxy(NAMES["layer"])


@pytest.mark.parametrize(
    ("path", "expected"),
    [
        ("layer.weight", True),
        ("layer.wieght", False),
        ("net[0]", None),
        ("log[loss][-1]", True),
        ("log['loss'][2]", False),
        ("log[3]", True),
        ("log[accuracy]", False),
        ("by_pair[1, 2]", None),
        ("run.count[0]", False),
        ("run.lazy.size", None),
        ("run.lazy[0].anything", None),
        ("run.lazy.other", False),
        ("run.count()", None),
        ("log[layer]", None),
        ("torch.a_lazy_module", None),
        ("proxy.weight", None),
    ],
)
def test_a_path_is_looked_up_without_running_the_users_code(path, expected):
    assert exists(NAMES, path) is expected
    assert list(NAMES["log"]) == ["loss", "3"]
