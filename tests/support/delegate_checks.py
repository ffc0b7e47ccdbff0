"""The Delegate in one host. It is also run as a script, by Pythons that have no pytest."""

import gc
import importlib
import operator
import signal
import sys

import numpy as np

import litelower
from support import small_models
from support.small_models import noise
from support.true_plan import true_plan


def attach(host, model, backends=None, **settings):
    delegate = litelower.Delegate(model, backends)
    interpreter = host(model_content=model, experimental_delegates=[delegate], **settings)
    interpreter.allocate_tensors()
    return interpreter


def plain(host, model):
    interpreter = host(model_content=model)
    interpreter.allocate_tensors()
    return interpreter


def call(interpreter, *arrays):
    for detail, array in zip(interpreter.get_input_details(), arrays, strict=True):
        interpreter.set_tensor(detail["index"], array)
    interpreter.invoke()
    return interpreter.get_tensor(interpreter.get_output_details()[0]["index"])


def assert_close(actual, expected):
    assert actual.shape == np.shape(expected)
    np.testing.assert_allclose(actual, expected, atol=1e-5)


def ours(interpreter):
    if not hasattr(interpreter, "num_subgraphs"):
        interpreter.num_subgraphs = lambda: 1
    return [nodes for name, nodes in true_plan(interpreter)[0] if name == "litelower"]


def error_of(action):
    try:
        action()
    except (RuntimeError, ValueError) as error:
        return str(error)
    raise AssertionError("nothing was raised")


def check_claims_and_runs(host):
    for backends in (None, ["xnnpack"], ["numpy"]):
        model, x = small_models.dense(), noise(2, 4)
        interpreter = attach(host, model, backends, num_threads=2)
        assert_close(call(interpreter, x), call(plain(host, model), x))
        assert ours(interpreter) == [(0, 1)]


def check_leaves_unsupported_nodes(host):
    interpreter, x = attach(host, small_models.split_by_cumsum(), ["xnnpack"]), noise(1, 5)
    assert_close(call(interpreter, x), np.abs(x.cumsum(1)))
    assert ours(interpreter) == [(0,), (2,)]


def check_leaves_dynamic_nodes_unless_the_host_is_wrong(host):
    for type, is_last, claimed in (
        ("int32", True, (0,)),
        ("int64", True, (0, 1)),
        ("int32", False, (0, 1, 2)),
    ):
        interpreter = attach(host, small_models.runtime_reshape(type, is_last))
        for target in ([2, 3], [6, 1]):
            result = call(interpreter, noise(6), np.array(target, type))
            assert_close(result, -noise(*target) if is_last else np.abs(noise(*target)))
        assert ours(interpreter) == [claimed]


def check_keeps_hazards_from_the_hosts_xnnpack(host):
    interpreter = attach(host, small_models.transpose_into_product(), ["xnnpack"])
    turned = noise(1, 4, 4, 4).transpose(0, 3, 1, 2)
    assert_close(call(interpreter, noise(1, 4, 4, 4)), turned @ turned)


def check_follows_resizes(host):
    for backends in (None, ["xnnpack"]):
        interpreter = attach(host, small_models.split_by_cumsum(), backends)
        for rows in (1, 300, 2):
            interpreter.resize_tensor_input(0, [rows, 5])
            interpreter.allocate_tensors()
            assert_close(call(interpreter, noise(rows, 5)), np.abs(noise(rows, 5).cumsum(1)))


def check_a_broken_resize_has_our_diagnostic(host):
    interpreter = attach(host, small_models.pinned_reshape())
    interpreter.resize_tensor_input(0, [2, 6])
    assert "error[reshape-target]: node 0" in error_of(interpreter.allocate_tensors)


def check_state_stays_with_the_host(host):
    for model, x in (
        (small_models.recurrent(), noise(1, 4)),
        (small_models.accumulator(), noise(1)),
    ):
        pair = attach(host, model), plain(host, model)
        for turn in range(4):
            assert_close(*(call(interpreter, x) for interpreter in pair))
            for interpreter in pair if turn == 1 else ():
                interpreter.reset_all_variables()
    assert_close(*(interpreter.get_signature_runner("read")()["total"] for interpreter in pair))


def check_another_model_is_refused(host):
    delegate = litelower.Delegate(small_models.dense())
    others = (
        small_models.dense(seed=1),
        small_models.dense(activation="NONE"),
        small_models.tangled(),
    )
    for other in (*others, small_models.accumulator()):
        message = error_of(lambda m=other: host(model_content=m, experimental_delegates=[delegate]))
        assert "a different model" in message, message


def check_one_delegate_serves_several_interpreters(host):
    model, x = small_models.recurrent(), noise(1, 4)
    delegates = [litelower.Delegate(model)]
    pair = [host(model_content=model, experimental_delegates=delegates) for _ in range(2)]
    for interpreter in pair:
        interpreter.allocate_tensors()
    assert_close(*(call(interpreter, x) for interpreter in pair))


def check_a_view_outlives_the_delegate(host):
    interpreter = attach(host, small_models.dense())
    expected = call(interpreter, noise(2, 4))
    VIEWS_HELD_UNTIL_EXIT.append(interpreter.tensor(4)())
    del interpreter
    gc.collect()
    assert_close(VIEWS_HELD_UNTIL_EXIT[-1], expected)


def check_a_freed_delegate_says_so(host):
    model = small_models.dense()
    delegates = [litelower.Delegate(model)]
    interpreter = host(model_content=model, experimental_delegates=delegates)
    interpreter.allocate_tensors()
    delegates.clear()
    gc.collect()
    assert "the Delegate was freed" in error_of(interpreter.invoke)


def check_no_interrupt_is_swallowed(host):
    if not hasattr(signal, "setitimer"):
        return
    interpreter, raised = attach(host, small_models.dense()), []
    expected = call(interpreter, noise(2, 4))

    def interrupt(*_):
        raised.append(True)
        raise KeyboardInterrupt

    previous = signal.signal(signal.SIGALRM, interrupt)
    try:
        for delay in np.linspace(2e-5, 2e-4, 2000).tolist():
            raised.clear()
            try:
                signal.setitimer(signal.ITIMER_REAL, delay)
                while not raised:
                    interpreter.invoke()
            except KeyboardInterrupt:
                continue
            except RuntimeError as error:
                assert "KeyboardInterrupt" in str(error), error
            else:
                raise AssertionError("an interrupt was swallowed")
    finally:
        signal.signal(signal.SIGALRM, previous)
    assert_close(call(interpreter, noise(2, 4)), expected)


def check_a_fault_blocks_only_its_own_signature(host):
    for faulty in ("first", "second"):
        model = two_signatures(faulty)
        interpreter = host(model_content=model, experimental_delegates=[litelower.Delegate(model)])
        sound = interpreter.get_signature_runner("second" if faulty == "first" else "first")
        assert_close(sound(x=noise(6))["y"], -noise(6))
        runner = interpreter.get_signature_runner(faulty)
        assert "error[output-shape]" in error_of(lambda run=runner: run(x=noise(6)))


def two_signatures(faulty):
    """Both negate, but the one that is `faulty` declares a wrong shape."""
    first = litelower.Builder()
    for key, b in (("first", first), ("second", first.subgraph())):
        b.node("NEG", [b.input([6], name="x")], [b.output([5 if key == faulty else 6], name="y")])
        b.signature(key)
    return first.build()


VIEWS_HELD_UNTIL_EXIT = []
CHECKS = [check for name, check in list(globals().items()) if name.startswith("check_")]

if __name__ == "__main__":
    host = operator.attrgetter(sys.argv[2])(importlib.import_module(sys.argv[1]))
    for check in CHECKS:
        check(host)
    print(len(CHECKS), "checks passed")
