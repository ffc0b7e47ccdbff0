"""Whole networks and tile edges, on every target, with every buffer beside a guard page."""

import os
from contextlib import nullcontext

import numpy as np
import pytest

import litelower
from litelower_lowering.backends.jit.kernels import byte_contraction
from litelower_lowering.backends.jit.passes import choices, schedule, strips
from litelower_lowering.backends.jit.runtime import compiler, native
from support import inner_loops, jit, oracle
from support.networks import Network, assert_right, random_network
from support.tangles import random_tangle

pytestmark = jit.needs_jit

KINDS = ("float32", "int8", "uint8", "int16")
SEEDS = int(os.environ.get("LITELOWER_SEEDS", "12"))
TINY_CACHE = 2**14  # so that small tensors already run in strips


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("seed", range(SEEDS))
def test_random_network(seed, kind):
    model, data = random_network(4 * seed + KINDS.index(kind), kind)
    with (
        jit.on_target(jit.NAMES[seed % len(jit.NAMES)], cache_bytes=TINY_CACHE << seed % 3),
        jit.guard_pages("end" if seed % 4 else "start"),
        jit.eager_threads(),
    ):
        assert_right(model, data, "jit", num_threads=1 + seed % 3)


@pytest.mark.parametrize("seed", range(3 * SEEDS))
def test_random_tangle_of_views(seed):
    model, data = random_tangle(seed, KINDS[seed % 3 // 2])
    with (
        jit.on_target(jit.targets.host_target().name, cache_bytes=2**9 << seed % 5),
        jit.guard_pages("end" if seed % 4 else "start"),
        jit.eager_threads(),
    ):
        assert_right(model, data, "jit", num_threads=1 + seed % 2)


@pytest.mark.parametrize("kind", KINDS[:3])
@pytest.mark.parametrize("name", jit.NAMES[1:])
def test_sizes_below_at_and_above_the_edges_of_tiles(name, kind):
    lanes = jit.named(name).lanes
    for offset in (-1, 0, 1):
        net = Network(0, kind, (1, 3, 8 + offset, lanes + offset))
        x = net.conv(net.input, size=3, depthwise=True)
        x = net.conv(net.conv(x, 2 * lanes + offset), lanes // 2 + offset, size=3)
        with jit.on_target(name), jit.guard_pages("end"):
            assert_right(net.finish(net.dense(x, 4 * lanes + offset)), net.data(), "jit")


@pytest.mark.parametrize("kind", ["int8", "uint8"])
@pytest.mark.parametrize("name", jit.NAMES[1:])
def test_no_partial_sum_saturates(name, kind):
    b, limits, depth = litelower.Builder(), np.iinfo(kind), 256
    extremes = np.array([limits.min + (kind == "int8"), limits.max])
    weights = b.constant(extremes.repeat(8)[:, None].repeat(depth, 1), kind, scale=1)
    x = b.input([2, depth], kind, scale=1, zero_point=limits.min)
    y = b.output([2, 16], kind, scale=255 * depth * 1.25, zero_point=0)
    b.node(
        "FULLY_CONNECTED", [x, weights, b.constant([0] * 16, scale=1)], [y], "FullyConnectedOptions"
    )
    calls = [[extremes.astype(kind)[:, None].repeat(depth, 1)]]
    with jit.on_target(name):
        oracle.assert_runs_on(b.build(), "jit")
        ((actual,),) = oracle.run_litelower(b.build(), calls, ["jit"])
    ((expected,),) = oracle.run_litert(b.build(), calls)
    assert expected.max() > 100
    oracle.assert_matches(actual, expected, steps=1)


@pytest.mark.parametrize(
    ("name", "kind", "precision", "instruction"),
    [
        ("avx512-vnni", "int8", "float32", b"vpdpbusd"),
        ("avx512-vnni", "int16", "float32", b"vpdpwssd"),
        ("avx512-vnni", "float32", "float32", b"zmm"),
        ("avx512-bf16", "float32", "bf16", b"vdpbf16ps"),
        ("avx2-vnni", "uint8", "float32", b"{vex}\tvpdpbusd"),
        ("avx2", "int8", "float32", b"vpmaddwd"),
        ("neon-dot", "int8", "float32", b"sdot"),
        ("neon-i8mm", "int8", "float32", b"smmla"),
        ("neon", "int8", "float32", b"sadalp"),
    ],
)
def test_each_target_selects_its_instructions(name, kind, precision, instruction):
    target, net = jit.named(name), Network(0, kind, (1, 9, 9, 16))
    model = net.finish(net.excite(net.branches(net.bottleneck(net.input))))
    triple = f"{target.architecture}-unknown-linux-gnu"
    with jit.image_for(target) as images:
        litelower.load(model, ["jit"], precision=precision)
    assert instruction in compiler.assembly(images[0].module(), target, triple).encode()
    assert compiler.object_code(native.support_module(target), target, triple)


@pytest.mark.parametrize("layer", inner_loops.LAYERS)
@pytest.mark.parametrize("name", ["neon", "neon-dot"])
def test_arm_inner_loops_keep_to_registers(name, layer):
    loop = inner_loops.inner_loop(layer, jit.named(name))
    assert not inner_loops.spills(loop)
    products = inner_loops.multiplications(loop)
    assert len(products) >= 24
    if name == "neon-dot" or "int16" in layer or "int" not in layer:  # bytes need sdot for this
        assert all("[" in line for line in products)  # by lane


@pytest.mark.parametrize("kind", ["float32", "int8"])
def test_strips_and_threads_change_no_bit(kind, monkeypatch):
    net = Network(1, kind, (2, 37, 29, 16))
    model, data = net.finish(net.bottleneck(net.residual(net.bottleneck(net.input)))), net.data()
    (whole,) = litelower.load(model, ["jit"])(data)
    slides = []
    monkeypatch.setattr(strips.Carry, "__init__", lambda *fields: slides.append(fields))
    name = jit.targets.host_target().name
    for threads in (1, 2, 3, 7):
        with jit.on_target(name, cache_bytes=2**17), jit.eager_threads(8):
            run = litelower.load(model, ["jit"], num_threads=threads)
        for _ in range(5):
            np.testing.assert_array_equal(run(data)[0], whole)
    assert slides


@pytest.mark.parametrize(("size", "channels"), [(8, 16), (13, 64), (18, 160), (7, 256)])
def test_winograd_keeps_the_tolerance(size, channels):
    net = Network(size, "float32", (1, size, size, channels))
    model = net.finish(net.conv(net.input, channels, 3))
    with jit.image_for(jit.named("avx2")) as images:
        litelower.load(model, ["jit"])
    assert "_FromTiles" in (type(kernel).__name__ for kernel in images[0].names)
    assert_right(model, net.data() + np.float32(1), "jit")


@pytest.mark.parametrize("seed", range(SEEDS))
def test_byte_contractions_equal_those_on_16_bits(seed, monkeypatch):
    net = Network(seed, KINDS[1 + seed % 2], (1 + seed % 2, 7, 5 + seed % 7, 8 * (3 + seed % 4)))
    x = net.conv(net.input, 31 + seed, net.pick(1, 3, 5), 2, net.pick(1, 2))
    model, data = net.finish(x, net.conv(x, 16 + 3 * seed)), net.data()
    results = []
    for quads in (0, 1, 2):
        monkeypatch.setattr(byte_contraction, "best_quads", lambda *_, quads=quads: quads)
        with jit.on_target("avx2"), jit.guard_pages("end" if seed % 3 else "start"):
            results.append(litelower.load(model, ["jit"], fallback=False)(data))
    np.testing.assert_equal(results[1:], results[:1] * 2)


@pytest.mark.parametrize("kind", ["int8", "uint8"])
@pytest.mark.parametrize(
    ("rows", "depth", "channels"), [(1, 16, 16), (11, 300, 47), (7, 61, 23), (9, 200, 104)]
)
def test_a_few_large_weights_among_small_ones_stay_exact(rows, depth, channels, kind):
    rng, limits, b = np.random.default_rng(depth), np.iinfo(kind), litelower.Builder()
    point = 3 if kind == "uint8" else 0
    weights = (point + rng.normal(0, 10 + 25 * (rows > 10), (channels, depth)).round()).clip(
        limits.min, 127
    )
    if depth > 16:  # whole steps of the largest weights, on inputs that are the largest too
        weights[0, 8:16], weights[-1, -3:] = limits.max, max(limits.min, -127)
    inputs = [
        b.input([rows, depth], kind, scale=1, zero_point=100),
        b.constant(weights, kind, scale=1, zero_point=point),
        b.constant(rng.integers(-999, 999, channels), "int32", scale=1),
    ]
    output = b.output([rows, channels], kind, scale=3000, zero_point=limits.min + 100)
    b.node("FULLY_CONNECTED", inputs, [output], "FullyConnectedOptions")
    data = rng.choice([limits.min, limits.max, limits.max], (rows, depth)).astype(kind)
    with jit.image_for(jit.named("avx2")) as images:
        litelower.load(b.model, ["jit"])
    assert "ByteContraction" in (type(kernel).__name__ for kernel in images[0].names)
    with jit.on_target("avx2"), jit.guard_pages("end"):
        assert_right(b.model, data, "jit")


def test_bf16_is_used_only_on_request():
    net = Network(0, "float32", (1, 6, 6, 32))
    model, data = net.finish(net.conv(net.conv(net.input, 32), 24, 3)), net.data()
    ((exact,),) = oracle.run_litert(net.b.build(), [[data]])
    with jit.on_target("avx512-bf16"):
        (full,) = litelower.load(model, ["jit"])(data)
        (short,) = litelower.load(model, ["jit"], precision="bf16")(data)
    oracle.assert_matches(full, exact)
    assert 1e-4 < oracle.relative_rms(short, exact) < 2**-7


@pytest.mark.parametrize("seed", range(SEEDS))
def test_any_candidate_gives_the_right_result(seed, monkeypatch):
    def choose(kernel, target):
        candidates = kernel.candidates(target)
        return candidates[rng.integers(len(candidates))]

    rng = np.random.default_rng(seed)
    monkeypatch.setattr(choices, "choose", choose)
    with jit.guard_pages("end"):
        assert_right(*random_network(100 + seed, KINDS[seed % 4]), "jit")


@pytest.mark.parametrize(("size", "channels"), [(13, 16), (18, 64), (7, 256)])
def test_winograd_tiles_give_the_same_bits_in_any_order(size, channels, monkeypatch):
    net = Network(size, "float32", (1, size, size, channels))
    model, data = net.finish(net.conv(net.input, channels, 3)), net.data()
    (forwards,) = litelower.load(model, ["jit"])(data)
    monkeypatch.setattr(
        schedule, "_parts", lambda start, stop, _: [(i, i + 1) for i in range(start, stop)][::-1]
    )
    monkeypatch.setattr(
        schedule.Schedule,
        "_phase",
        lambda self, _, tasks: [self._work(work) for task in tasks for work in task],
    )
    np.testing.assert_array_equal(litelower.load(model, ["jit"])(data)[0], forwards)


@pytest.mark.parametrize("point", [60, 127, 129, 200])
@pytest.mark.parametrize("name", [name for name in jit.NAMES[1:] if name != "avx2"])
def test_weights_that_outgrow_a_byte_beside_their_zero_point(name, point):
    class Trained(Network):
        def weights(self, x, shape, axis):
            steps = (self.rng.normal(0, 8, shape) + point).round().clip(0, 255)
            steps.flat[[0, 5, steps.size - 1]] = (0, 255)[point < 128]
            unit = 1 / 8 / np.sqrt(steps.size / shape[axis])
            bias = self.rng.integers(-99, 99, shape[axis])
            return (
                self.b.constant(steps, "uint8", scale=unit, zero_point=point),
                self.b.constant(bias, "int32", scale=np.float32(unit) * np.float32(x.scale)),
            )

    net = Trained(point, "uint8", (1, 9, 7, 11))
    x = net.conv(net.conv(net.conv(net.input, 7, 3), 83, 3, 2), size=3, depthwise=True)
    model = net.finish(net.dense(net.conv(x, 130), 35))
    with jit.image_for(jit.named(name)) as images:
        litelower.load(model, ["jit"])
    assert "ClippedContraction" in (type(kernel).__name__ for kernel in images[0].names)
    with (
        jit.on_target(name),
        jit.guard_pages("end"),
        jit.open_sizes() if point % 2 else nullcontext(),
    ):
        assert_right(model, net.data(), "jit")
