import sys

import pytest

from tests.support.datasets import EPOCH, SETUP
from tests.support.kernel import MIB

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="needs fork and /proc")

LIST_BYTES = 150_000 * sys.getsizeof("0" * 200)


def test_workers_that_copy_a_list_are_named_with_it_and_the_fix_ends_it(notebook):
    played = notebook.play(SETUP, "reviews = Texts(make(), unused=make())", EPOCH.format("reviews"))
    (finding,) = played.report["findings"]
    assert (finding["rule"], finding["holder"]) == ("worker-copies", "reviews.texts")
    assert finding["bytes"] == pytest.approx(2 * LIST_BYTES, rel=0.15)
    assert (finding["location"]["execution_count"], finding["location"]["line"]) in played.marked
    assert "2 DataLoader workers copied about" in played.shown
    before = played.report["children"]
    assert (before["count"], before["workers"]) == (2, 2)

    fix = finding["fixes"][0]["title"].split("`")[1]
    fixed = notebook.play(fix, "%%gpumem\n" + EPOCH.format("reviews").replace("\n    ", "\n"))
    assert fixed.warnings == []
    assert before["peak"] - fixed.report["children"]["peak"] > finding["bytes"] / 2
    assert notebook.play("x = 1").report["children"] is None


@pytest.mark.parametrize(
    ("cell", "dataset", "holder"),
    [
        ("part = Subset(Texts([{'text': t} for t in make()]), range(10))", "part", "part.dataset.texts"),
        ("titles = make()", "Texts(titles)", "titles"),
        ("corpus = make()\nTexts.__getitem__ = lambda self, i: len(max(corpus))", "Texts(None)", "corpus"),
    ],
)
def test_the_list_is_named_as_the_user_would_type_it(notebook, cell, dataset, holder):
    assert notebook.play(SETUP, cell, EPOCH.format(dataset)).first["holder"] == holder


def test_workers_that_grow_for_another_reason_are_counted_and_not_blamed_on_the_list(notebook):
    cell = """
        class Caching(Texts):
            def __getitem__(self, i):
                self.unused.append(b"x" * 2**24)
                return i
        cached = Caching(make(), unused=[])
    """
    played = notebook.play(SETUP, cell, "%%gpumem\n" + EPOCH.format("cached").replace("\n    ", "\n"))
    assert played.warnings == []
    assert played.report["children"]["peak"] >= 10 * 16 * MIB
    assert "2 DataLoader workers used at least" in played.shown
