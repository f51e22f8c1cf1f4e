import json
from dataclasses import fields, is_dataclass
from pathlib import Path
from typing import get_args

import pytest

from jupyter_gpumem import Report
from jupyter_gpumem.model.plain import _types_of_fields

ROOT = Path(__file__).parents[2]
SAMPLE = json.loads((ROOT / "tests" / "samples" / "report-1.json").read_text())


def as_far_as(written, sample):
    """`written` without the keys that were added after the sample was saved."""
    if isinstance(sample, dict):
        return {key: as_far_as(written[key], value) for key, value in sample.items()}
    if isinstance(sample, list):
        return [as_far_as(*pair) for pair in zip(written, sample, strict=True)]
    return written


def keys_of(kind):
    if not is_dataclass(kind):
        return {key for inner in get_args(kind) for key in keys_of(inner)}
    return {it.name for it in fields(kind)}.union(*map(keys_of, _types_of_fields(kind).values()))


def test_a_report_of_format_1_opens_whole():
    report = Report.from_dict(SAMPLE)
    assert as_far_as(report.to_dict(), SAMPLE) == SAMPLE
    assert "warning[missing-no-grad]: `scores` holds" in str(report)


def test_unknown_keys_are_skipped_and_another_format_is_refused():
    assert Report.from_dict(SAMPLE | {"added_later": 1}) == Report.from_dict(SAMPLE)
    with pytest.raises(ValueError, match="its format is 2"):
        Report.from_dict(SAMPLE | {"format": 2})


def test_the_page_lists_every_key():
    page = (ROOT / "docs" / "report-format.md").read_text(encoding="utf-8")
    assert sorted(key for key in keys_of(Report) if f"`{key}`" not in page) == []
