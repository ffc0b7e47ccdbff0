"""The native functions that every model shares: the loop over a table of calls, and threads.

A thread hands a task to a worker through that worker's mailbox, and takes it back if the worker has
not begun by the time that it is free itself. So a worker that is asleep, busy with another model
or lost in a fork delays nothing.
"""

from __future__ import annotations

from litelower_lowering.backends.jit.codegen.ir import Function, Index, Module, Vec
from litelower_lowering.backends.jit.passes.table import (
    BRANCH,
    COUNT_DOWN,
    FORK,
    NOTHING,
    RUN,
    SERVE,
    SLIDE,
    STOP_BYTES,
    TASKS,
)
from litelower_lowering.backends.jit.targets import Target

MAILBOX_BYTES = 128  # no two share a cache line

_EMPTY, _BUSY, _DONE = 0, 1, 2  # any other content of a mailbox is a task
_IDLE_SPINS = 2**15  # about a millisecond
_SPINS_BETWEEN_YIELDS = 2**9


def support_module(target: Target) -> Module:
    module = Module(32 * target.lanes)
    _define_run(Function(module, RUN, returns="ptr"))
    for name, define in ((SERVE, _define_serve), (FORK, _define_fork)):
        code = Function(module, name)
        define(code, target)
        code.finish()
    for name, define_plain in (
        (SLIDE, _define_slide),
        (BRANCH, _define_branch),
        (COUNT_DOWN, _define_count_down),
        (NOTHING, lambda code: None),
    ):
        code = Function(module, name)
        define_plain(code)
        code.finish()
    return module


def _word(code: Function, position: int, base: Vec | None = None) -> Vec:
    return code.load(code.word(position, base), "i64", changes=True)


def _define_run(code: Function) -> None:
    with code.repeat([code.argument]) as state:
        (entry,) = state
        function = _word(code, 0, entry)
        exists = function.compare("ne", 0)
        with code.when(exists):
            code.perform(function.cast("inttoptr", "ptr"), entry)
        following = code.address(entry, Index(_word(code, 1, entry)))
        state[:] = [following, exists]
    code.finish(entry)


def _run(code: Function, task: Vec) -> None:
    code.perform(Vec(code, f"@{RUN}", "ptr"), task.cast("inttoptr", "ptr"))


def _relax(code: Function, target: Target, spins: Vec) -> None:
    if target.architecture == "x86_64":
        code.perform("llvm.x86.sse2.pause")
    else:
        code.perform("llvm.aarch64.isb", code.constant(15, "i32"))
    # Where threads outnumber free cores, the one that is awaited may need this core.
    with code.when(spins.binary("and", _SPINS_BETWEEN_YIELDS - 1).compare("eq", 0)):
        code.perform("sched_yield")


def _define_serve(code: Function, target: Target) -> None:
    """A worker takes tasks from its mailbox, and returns when none has come for a while."""
    mailbox, one = code.argument, code.constant(1, "i64")
    with code.repeat([one]) as state:
        (spins,) = state
        content = code.load_atomic(mailbox)
        is_task = content.compare("ugt", _DONE)
        with code.when(is_task), code.when(code.exchange(mailbox, content, one.like(_BUSY))):
            _run(code, content)
            code.store_atomic(mailbox, one.like(_DONE))
        _relax(code, target, spins)
        is_idle = content.compare("eq", _EMPTY).binary("or", content.compare("eq", _DONE))
        spins = is_idle.select(spins + 1, 1)
        state[:] = [spins, spins.compare("slt", _IDLE_SPINS)]


def _define_fork(code: Function, target: Target) -> None:
    mailboxes, count = code.load(code.word(2), "ptr"), _word(code, 3)
    empty = count.like(_EMPTY)

    def parts(number: Index) -> tuple[Vec, Vec, Vec]:
        slot = code.address(code.word(TASKS), number * 16)
        return (
            code.address(mailboxes, number * MAILBOX_BYTES),
            _word(code, 0, slot),
            code.word(1, slot),
        )

    with code.loop(1, count) as loop:
        mailbox, task, is_posted = parts(loop.index)
        code.store(is_posted, code.exchange(mailbox, empty, task).cast("zext", "i64"))
    _run(code, _word(code, TASKS))
    with code.loop(1, count) as loop:
        mailbox, task, is_posted = parts(loop.index)
        is_taken_back = code.exchange(mailbox, task, empty)
        is_ours = _word(code, 0, is_posted).compare("eq", 0).binary("or", is_taken_back)
        code.store(is_posted, is_ours.select(empty, 1))
        with code.when(is_ours):
            _run(code, task)
    with code.loop(1, count) as loop:
        mailbox, _, is_posted = parts(loop.index)
        with code.when(_word(code, 0, is_posted).compare("ne", 0)):
            with code.repeat([count.like(1)]) as state:
                is_working = code.load_atomic(mailbox).compare("ne", _DONE)
                with code.when(is_working):
                    _relax(code, target, state[0])
                state[:] = [state[0] + 1, is_working]
            code.store_atomic(mailbox, empty)


def _define_slide(code: Function) -> None:
    start = code.load(code.word(2), "ptr")
    kept = code.address(start, Index(_word(code, 3)))
    code.perform("llvm.memmove.p0.p0.i64", start, kept, _word(code, 4), code.constant(0, "i1"))


def _define_branch(code: Function) -> None:
    """Sets its own distance to the next entry: the usual one, or its argument if a flag is off."""
    is_off = code.load(code.load(code.word(2), "ptr"), "i8").compare("eq", 0)
    code.store(code.word(1), is_off.select(_word(code, 3), 4 * 8))


def _define_count_down(code: Function) -> None:
    """Steps over the stop that follows it, except once in every so many times."""
    left = _word(code, 3) - 1
    is_due = left.compare("eq", 0)
    code.store(code.word(3), is_due.select(_word(code, 2), left))
    code.store(code.word(1), is_due.select(left.like(4 * 8), 4 * 8 + STOP_BYTES))
