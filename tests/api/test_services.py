"""Loaded models under threads, fork, pickling and long use."""

import os
import pickle
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import litelower
from support import oracle, small_models
from support.processes import TESTS, run_python
from support.small_models import noise

each_way = pytest.mark.parametrize("backends", [None, ["xnnpack"], ["numpy"]], ids=str)


@pytest.fixture
def pool():
    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    with ThreadPoolExecutor(6) as executor:
        yield executor
    sys.setswitchinterval(interval)


@each_way
def test_threads_do_not_share_scratch_memory(backends, pool):
    model = small_models.dense(16, width=64, units=64)
    inputs, run = noise(300, 16, 64), litelower.load(model, backends)
    expected = oracle.run_litert(model, inputs[:, None], "builtin")
    oracle.assert_matches(np.array(list(pool.map(run, inputs))), np.array(expected))


@each_way
def test_a_stateful_model_loses_no_update(backends, pool):
    model = litelower.load(small_models.accumulator(), backends)
    adders = [model, model.signature("add")] * 150
    totals = pool.map(lambda add: add([1.0])[0].item(), adders)
    assert sorted(totals) == list(range(11, 311))


@each_way
def test_a_pickle_carries_the_model_its_settings_and_its_state(backends, tmp_path):
    (path := tmp_path / "model.tflite").write_bytes(small_models.dense(open_batch=True))
    loaded = [
        (litelower.load(path, backends, [[3, 4]], num_threads=2), noise(3, 4)),
        (litelower.load(small_models.recurrent(), backends), noise(1, 4)),
        (litelower.load(small_models.accumulator(), backends).signature("add"), noise(1)),
        (litelower.load(small_models.vocabulary(), backends), ["dog"]),
    ]
    path.unlink()
    for run, x in loaded:
        run(x)
        twin = pickle.loads(pickle.dumps(run))
        assert twin.report == run.report
        for _ in range(2):
            np.testing.assert_array_equal(twin(x)[0], run(x)[0])
        twin.reset()
        run.reset()
        np.testing.assert_array_equal(twin(x)[0], run(x)[0])


FORKING = """
import gc, os, signal, sys, threading
import numpy as np
import litelower
from support.small_models import *

model, x = dense(64, width=256, units=256), noise(64, 256)
runs = [litelower.load(model, backends, num_threads=2) for backends in (None, ["xnnpack"], [])]
expected = [run(x)[0] for run in runs]
counter, stop = litelower.load(accumulator()), threading.Event()

def keep_busy():
    while not stop.is_set():
        counter([1.0])
        runs[1](x)

def check_in_child(depth):
    if pid := os.fork():
        assert os.waitpid(pid, 0)[1] == 0
        return
    signal.alarm(30)
    for run, wanted in zip(runs, expected):
        np.testing.assert_array_equal(run(x)[0], wanted)
    counter([1.0])
    if depth:
        check_in_child(depth - 1)
    del run
    runs.clear()
    gc.collect()
    sys.exit()

(busy := threading.Thread(target=keep_busy, daemon=True)).start()
for _ in range(3):
    check_in_child(1)
stop.set()
busy.join()
"""


@pytest.mark.skipif(not hasattr(os, "fork"), reason="there is no fork here")
def test_a_forked_child_can_call_and_drop_models_that_have_threads():
    run_python("-c", FORKING)


@pytest.mark.skipif(sys.platform == "win32", reason="it counts file descriptors")
def test_long_use_stays_flat():
    done = run_python(TESTS.parent / "benchmarks" / "soak.py", "--calls", 500, "--cycles", 40)
    assert len(done.stdout.splitlines()) == 3


def test_a_dataset_spreads_over_dask_processes():
    import dask

    def score(model, batch):
        return [model(sample) for sample in batch]

    content, inputs = small_models.dense(), noise(8, 2, 4)
    model = dask.delayed(litelower.load(content), traverse=False)
    tasks = [dask.delayed(score)(model, batch) for batch in np.array_split(inputs, 2)]
    results = dask.compute(*tasks, scheduler="processes", num_workers=2)
    expected = oracle.run_litert(content, inputs[:, None])
    oracle.assert_matches(np.concatenate(results), np.array(expected))
