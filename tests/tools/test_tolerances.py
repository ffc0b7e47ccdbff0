import numpy as np
import pytest

from litelower.tools.tolerances import allowance, changed_answers, difference


def head(rng):
    """Four box columns in pixels, and three of scores."""
    return np.concatenate([rng.uniform(0, 640, (1, 64, 4)), rng.uniform(0, 1, (1, 64, 3))], -1)


@pytest.mark.parametrize(("order", "part"), [((0, 1, 2), "[:, :, 4:7]"), ((0, 2, 1), "[:, 4:7]")])
def test_large_parts_do_not_hide_small_ones(order, part):
    right = head(np.random.default_rng(0))
    for factor, error, blank in [(0, 1, "second"), (0.5, 0.5, None)]:
        wrong = right * ([1] * 4 + [factor] * 3)
        found = difference("y", [right.transpose(order)], [wrong.transpose(order)])
        assert found.relative_rms < 2e-3
        assert (found.part, found.error, found.blank) == (part, pytest.approx(error), blank)
        assert part in found.beyond(0.3)


def test_unlikely_classes_and_nearly_dead_channels_are_no_parts():
    rng = np.random.default_rng(0)
    classes = rng.random((64, 3)) * [1, 1e-3, 1e-3]
    features = np.maximum(rng.normal([4, 4, -2], 1, (64, 3)), 0) * [1, 1, 0.01]
    for real, step in [(classes, 1 / 256), (features, 1 / 16)]:
        assert difference("y", [real], [np.rint(real / step) * step]).beyond(0.01) is None


def test_changed_answers_count_where_the_error_is_small_but_near_ties_do_not():
    right = np.tile(np.float32([10, 8, 0, 5]), (100, 1))
    right[50:, 1] = 9.9
    wrong = right.copy()
    wrong[36:, 1] = 10.1
    assert difference("y", [right], [wrong]).error < 0.1
    assert changed_answers([right], [wrong]) == pytest.approx(0.14)


def test_no_spread_excuses_a_blank_result():
    a, b = np.random.default_rng(0).normal(size=(2, 100))
    assert difference("y", [a], [0 * a]).error > allowance([difference("y", [a], [b])])
    offset = difference("y", [a + 50], [0 * a + 50])
    assert offset.error < 0.03
    assert "one number throughout" in offset.beyond(10)
