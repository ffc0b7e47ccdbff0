"""The optional folder of real models, and the folders of other test files beside it."""

import csv
import json
import os
from pathlib import Path

import pytest

FOLDER = Path(os.environ["LITELOWER_CORPUS"]) if os.environ.get("LITELOWER_CORPUS") else None
MANIFEST = json.loads((FOLDER / "MANIFEST.json").read_text()) if FOLDER else []

needs_corpus = pytest.mark.skipif(FOLDER is None, reason="LITELOWER_CORPUS is not set")


def path(name):
    """The file of a corpus model, or of "folder/name" beside the corpus."""
    return (FOLDER.parent if "/" in name else FOLDER) / f"{name}.tflite"


def names(*suites):
    """Model names, of the given suites or of all."""
    entries = (entry for entry in MANIFEST if not suites or entry["suite"] in suites)
    return [entry["file"].removesuffix(".tflite") for entry in entries]


def names_beside(folder):
    files = (FOLDER.parent / folder).glob("*.tflite") if FOLDER else ()
    return sorted(f"{folder}/{file.stem}" for file in files)


def wild_names():
    """The files of wild/ that LiteRT runs."""
    lines = (FOLDER.parent / "wild" / "MANIFEST.tsv").read_text().splitlines() if FOLDER else ()
    rows = (row for row in csv.DictReader(lines, delimiter="\t") if row["litert_runs_it"] == "yes")
    return [f"wild/{Path(row['file']).stem}" for row in rows]


def each_model(models):
    """Run a test for each of `models`, as its `name` argument."""
    return lambda test: needs_corpus(pytest.mark.parametrize("name", models or [None])(test))
