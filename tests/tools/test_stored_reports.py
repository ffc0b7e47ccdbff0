"""Each field of the JSON reports that release 0.1.0 wrote still says the same."""

import json
from pathlib import Path

import pytest

from support.cli import litelower as command
from support.regressed import small_model

STORED = json.loads((Path(__file__).parents[1] / "stored" / "tool_reports_v1.json").read_text())


def assert_holds(new, old):
    if isinstance(old, dict):
        for key in old.keys() - {"size"}:  # that of a file as today's writer lays it out
            assert_holds(new[key], old[key])
    elif isinstance(old, list):
        for pair in zip(new, old, strict=True):
            assert_holds(*pair)
    else:
        assert new == (pytest.approx(old, rel=1e-4, abs=1e-5) if isinstance(old, float) else old)


@pytest.mark.parametrize("arguments", STORED)
def test_a_report_keeps_its_fields(arguments, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for seed, name in enumerate("ab"):
        Path(f"{name}.tflite").write_bytes(small_model(seed=seed))
    report = json.loads(command(*arguments.split(), "--format", "json").stdout)
    assert_holds(report, STORED[arguments])
