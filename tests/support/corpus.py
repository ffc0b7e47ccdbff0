"""The optional folder of real models."""

import json
import os
from pathlib import Path

import pytest

FOLDER = Path(os.environ["LITELOWER_CORPUS"]) if os.environ.get("LITELOWER_CORPUS") else None
MANIFEST = json.loads((FOLDER / "MANIFEST.json").read_text()) if FOLDER else []

needs_corpus = pytest.mark.skipif(FOLDER is None, reason="LITELOWER_CORPUS is not set")


def path(name):
    return FOLDER / f"{name}.tflite"


def names(*suites):
    """Model names, of the given suites or of all."""
    entries = (entry for entry in MANIFEST if not suites or entry["suite"] in suites)
    return [entry["file"].removesuffix(".tflite") for entry in entries]


def each_model(models):
    """Run a test for each of `models`, as its `name` argument."""
    return lambda test: needs_corpus(pytest.mark.parametrize("name", models or [None])(test))
