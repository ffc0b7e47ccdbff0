"""Top-k and the suppression of boxes at real sizes, where scores tie and trees have levels."""

import numpy as np
import pytest

import litelower
from support import jit, oracle
from support.generators import Sketch
from support.nodes import check

pytestmark = jit.needs_jit


def assert_agrees(op, case, backends=("jit", "numpy")):
    expected = case.results()
    with jit.guard_pages("end"):
        assert all(check(op, backend, case, expected) for backend in backends)


@pytest.mark.parametrize("kind", ["float32", "int32", "uint8"])
@pytest.mark.parametrize(("length", "k"), [(1, 1), (32, 32), (33, 33), (1025, 200), (40000, 50)])
def test_top_k_keeps_the_order_of_ties(kind, length, k):
    g = Sketch(np.random.default_rng(length))
    pool = {
        "float32": [-np.inf, -2, -0.0, 0.0, 1e-40, 3, np.inf],
        "int32": [-(2**31), 0, 2**31 - 1],
    }
    data = g.feed([3, length], kind, values=g.rng.choice(pool.get(kind, 256), (3, length)))
    g.node("TOPK_V2", [data, g.constant(k)], [g.output(None, kind), g.output(None, "int32")])
    assert_agrees("TOPK_V2", g.case())


def suppression(count, most, sigma):
    g = Sketch(rng := np.random.default_rng(count))
    corners = rng.random((count, 2))
    boxes = np.hstack([corners, corners + rng.uniform(-0.3, 0.3, (count, 2))])
    inputs = [
        g.feed([count, 4], values=boxes),
        g.feed([count], values=rng.integers(0, 32, count) / 32),
    ]
    inputs += [g.constant(most), *(g.feed([], values=number) for number in (0.4, 0.1, sigma))]
    outputs = [g.output(None, kind) for kind in ("int32", "float32", "int32")]
    g.node("NON_MAX_SUPPRESSION_V5", inputs, outputs)
    return g.case()


@pytest.mark.parametrize("sigma", [0, 0.5])
@pytest.mark.parametrize(("count", "most"), [(1, 3), (37, 50), (500, 500), (6000, 100)])
def test_suppression_keeps_the_order_of_ties(count, most, sigma):
    assert_agrees("NON_MAX_SUPPRESSION_V5", suppression(count, most, sigma))


def test_a_negative_sigma_fails_the_call():
    case = suppression(5, 3, -0.25)
    with pytest.raises(litelower.ModelError, match=r"is -0\.25, but may not be negative"):
        oracle.run_litelower(case.model, case.calls, ["jit"])


@pytest.mark.parametrize("kind", ["float32", "uint8"])
@pytest.mark.parametrize(
    ("is_regular", "per_box", "per_class"),
    [(False, 1, 1), (False, 5, 1), (True, 1, 100), (True, 1, 2)],
)
def test_detection_keeps_the_order_of_ties(kind, is_regular, per_box, per_class):
    g, count, classes = Sketch(rng := np.random.default_rng(per_box)), 1917, 20

    def stored(steps, scale, zero_point=0):
        if kind == "uint8":
            return steps, {"scale": scale, "zero_point": zero_point}
        return (steps - zero_point) * scale, {}

    (codes, a), (scores, b), (anchors, c) = (
        stored(rng.integers(100, 156, (1, count, 4)), 0.05, 128),
        stored(rng.binomial(24, 0.4, (1, count, classes + 1)), 1 / 32),
        stored(rng.integers(30, 200, (count, 4)), 1 / 256),
    )
    inputs = [
        g.feed(codes.shape, kind, values=codes, **a),
        g.feed(scores.shape, kind, values=scores, **b),
        g.constant(anchors, kind, **c),
    ]
    options = {
        "num_classes": classes,
        "max_detections": 45,
        "max_classes_per_detection": per_box,
        "detections_per_class": per_class,
        "use_regular_nms": is_regular,
        "nms_score_threshold": 0.25,
        "nms_iou_threshold": 0.4,
        **{f"{axis}_scale": 10.0 if axis in "yx" else 5.0 for axis in "yxhw"},
    }
    g.custom("TFLite_Detection_PostProcess", inputs, [g.output(None) for _ in range(4)], options)
    assert_agrees("TFLite_Detection_PostProcess", g.case(oracle="builtin"))
