"""A back end that stops taking a type fails here. After one has learned more, run:

pytest tests/ops/test_coverage.py --snapshot-update
"""

from support import coverage, jit
from support.generators import GENERATORS
from support.snapshots import TextFile


@jit.needs_jit
def test_table(snapshot):
    table = "".join(f"{row}\n" for op in sorted(GENERATORS) for row in coverage.rows(op))
    assert table == snapshot.use_extension(TextFile)
