"""Public files of every sort: what LiteRT runs, we run too, with the same outputs."""

import pytest

from support import corpus, whole_models


@pytest.mark.parametrize("threads", [1, 2])
@corpus.each_model(corpus.wild_names())
def test_outputs_agree_with_litert(name, threads):
    ours = whole_models.ours(name, num_threads=threads)
    whole_models.assert_agrees(name, whole_models.run(ours, name))
