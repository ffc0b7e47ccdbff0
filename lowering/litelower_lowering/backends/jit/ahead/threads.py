"""A handle's workers. They sleep on semaphores, whose posting cannot block, even after a fork."""

from __future__ import annotations

from litelower_lowering.backends.jit.ahead.native_code import (
    GlueFunction,
    GlueModule,
    Record,
    is_set,
    is_unset,
)
from litelower_lowering.backends.jit.ahead.records import HandleRecord, WorkerRecord
from litelower_lowering.backends.jit.codegen.ir import Vec
from litelower_lowering.backends.jit.passes.table import SERVE

_WORK = "glue.work"
_STACK_BYTES = 2**20  # musl's default is less than a kernel may take
_ATTRIBUTE_BYTES = 128  # more than the pthread_attr_t of any C library
_MASK_WORDS = 16


def define_worker(module: GlueModule) -> None:
    code = GlueFunction(module, _WORK, "ptr", returns="ptr")
    worker = Record(code, WorkerRecord, code.parameters[0])
    handle = Record(code, HandleRecord, worker.pointer("handle"))
    with code.repeat() as waiting:
        code.invoke("sem_wait", worker.pointer("alarm"), returns="i32")
        is_open = is_unset(code.load_atomic(handle.place("is_closing")))
        with code.when(is_open), code.repeat() as serving:
            code.invoke(SERVE, worker.pointer("mailbox"))
            serving.append(is_set(code.load_atomic(handle.place("is_running"))))
        code.store_atomic(worker.place("is_awake"), code.number(0))
        waiting.append(is_open)
    code.finish(code.symbol("null"))


def usable_threads(code: GlueFunction, asked: Vec) -> Vec:
    """No more than the cores that the process may use, and all of those for a negative number."""
    mask, size = code.reserve(8 * _MASK_WORDS), code.number(8 * _MASK_WORDS)
    with code.when(asked.compare("ugt", 1), [code.number(1)]) as count:
        code.invoke("memset", mask, code.number(0, "i32"), size, returns="ptr")
        code.invoke("sched_getaffinity", code.number(0, "i32"), size, mask, returns="i32")
        with code.loop(0, _MASK_WORDS, carried=[code.number(0)]) as loop:
            loop.carried[0] += code.read(mask, loop.index.value(code)).intrinsic("ctpop")
        cores = loop.carried[0]
        count[0] = is_set(cores).select(asked.intrinsic("umin", cores), asked)
    return count[0]


def start_workers(handle: Record) -> None:
    """One that the system refuses is done without, as callers take back what nobody begins."""
    code, zero = handle.code, handle.code.number(0, "i32")
    handle["process"] = _process(code)
    attributes = code.reserve(_ATTRIBUTE_BYTES)
    with handle.each("workers", WorkerRecord) as (_, worker):
        code.invoke("sem_init", worker.pointer("alarm"), zero, zero, returns="i32")
        code.invoke("pthread_attr_init", attributes, returns="i32")
        stack = code.number(_STACK_BYTES)
        code.invoke("pthread_attr_setstacksize", attributes, stack, returns="i32")
        arguments = worker.place("thread"), attributes, code.symbol(_WORK), worker.start
        failure = code.invoke("pthread_create", *arguments, returns="i32")
        worker["is_started"] = is_unset(failure).cast("zext", "i64")
        code.invoke("pthread_attr_destroy", attributes, returns="i32")


def wake_workers(handle: Record, count: Vec) -> None:
    code = handle.code
    with code.count_to(count) as position:
        worker = handle.item("workers", WorkerRecord, position)
        with code.when(code.exchange(worker.place("is_awake"), code.number(0), code.number(1))):
            code.invoke("sem_post", worker.pointer("alarm"), returns="i32")


def stop_workers(handle: Record) -> None:
    code = handle.code
    code.store_atomic(handle.place("is_closing"), code.number(1))
    with code.when(handle["process"].compare("eq", _process(code))):  # a fork's child has none
        with handle.each("workers", WorkerRecord) as (_, worker):
            code.invoke("sem_post", worker.pointer("alarm"), returns="i32")
        with handle.each("workers", WorkerRecord) as (_, worker):
            with code.when(is_set(worker["is_started"])):
                code.invoke("pthread_join", worker["thread"], code.symbol("null"), returns="i32")
            code.invoke("sem_destroy", worker.pointer("alarm"), returns="i32")


def _process(code: GlueFunction) -> Vec:
    return code.invoke("getpid", returns="i32").resize("i64")
