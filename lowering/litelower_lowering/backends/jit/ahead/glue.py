"""The functions that a C program calls. They are the same for any model, and read its records."""

from __future__ import annotations

from collections.abc import Mapping

import numpy as np

from litelower_lowering.backends.jit.ahead import records, threads
from litelower_lowering.backends.jit.ahead.guard import IS_SUPPORTED, define_guard
from litelower_lowering.backends.jit.ahead.layout import Layout
from litelower_lowering.backends.jit.ahead.native_code import (
    GlueFunction,
    GlueModule,
    Record,
    is_set,
    is_unset,
)
from litelower_lowering.backends.jit.ahead.records import (
    Base,
    CheckRecord,
    EntryRecord,
    HandleRecord,
    Place,
    PortRecord,
    StateRecord,
    UseRecord,
    VariantRecord,
)
from litelower_lowering.backends.jit.codegen.ir import Vec
from litelower_lowering.backends.jit.passes.table import RUN, STOP_BYTES
from litelower_lowering.backends.jit.rules.lowering import NO_FAULT
from litelower_lowering.backends.jit.runtime.native import MAILBOX_BYTES

OK, FAULT, BAD_ARGUMENT = 0, 1, 2
CONSTANTS, FUNCTION_LIST = "glue.constants", "glue.functions"

_CALL, _POINT = "glue.call", "glue.point"
_HUGE_PAGE, _MADV_HUGEPAGE = 2**21, 14


class Glue:
    def __init__(
        self, module: GlueModule, layout: Layout, prefix: str, runs: Mapping[str, int]
    ) -> None:
        """`runs` has the name of each function that runs a subgraph, and that one's position."""
        self._module, self._layout = module, layout
        define_guard(module, layout.target)
        threads.define_worker(module)
        self._define_point()
        self._define_call()
        for name, entry in runs.items():
            code = GlueFunction(module, name, "ptr", "ptr", "ptr", returns="i32")
            code.finish(code.invoke(_CALL, *code.parameters, code.number(entry), returns="i32"))
        self._define_create(f"{prefix}_create")
        self._define_reset(f"{prefix}_reset")
        self._define_destroy(f"{prefix}_destroy")
        self._define_error(f"{prefix}_error")
        self.exported = {*runs, *(f"{prefix}_{n}" for n in ("create", "reset", "destroy", "error"))}

    def _define_create(self, name: str) -> None:
        code = GlueFunction(self._module, name, "i32", returns="ptr")
        with code.when(code.invoke(IS_SUPPORTED, returns="i1"), [code.symbol("null")]) as result:
            variant = self._choose(code, code.parameters[0].resize("i64"))
            nbytes = variant["nbytes"]
            allocation = code.invoke(
                "calloc", nbytes + MAILBOX_BYTES, code.number(1), returns="ptr"
            )
            with code.when(is_set(allocation), result) as made:
                made[0] = _aligned(allocation, MAILBOX_BYTES)
                handle = Record(code, HandleRecord, made[0])
                _ask_for_huge_pages(code, handle.start, nbytes)
                _unpack(variant, handle.start)
                handle["allocation"] = allocation
                _reset(handle)
                threads.start_workers(handle)
            result[0] = made[0]
        code.finish(result[0])

    def _choose(self, code: GlueFunction, asked: Vec) -> Record:
        count, chosen = threads.usable_threads(code, asked), code.symbol("null")
        for variant in self._layout.variants:
            start = _constant(code, self._layout.constants.add(np.array(variant, "<i8")))
            chosen = count.compare("uge", variant.threads).select(start, chosen)
        return Record(code, VariantRecord, chosen)

    def _define_reset(self, name: str) -> None:
        code = GlueFunction(self._module, name, "ptr")
        with code.when(is_set(code.parameters[0])):
            _reset(Record(code, HandleRecord, code.parameters[0]))
        code.finish()

    def _define_destroy(self, name: str) -> None:
        code = GlueFunction(self._module, name, "ptr")
        handle = Record(code, HandleRecord, code.parameters[0])
        with code.when(is_set(handle.start)):
            threads.stop_workers(handle)
            code.invoke("free", handle.pointer("allocation"))
        code.finish()

    def _define_error(self, name: str) -> None:
        code, target = GlueFunction(self._module, name, "ptr", returns="ptr"), self._layout.target
        lacking = (
            f"the model was compiled for {target.name} ({', '.join(target.features)}), which this "
            "processor lacks; compile it again with another --cpu"
        )
        scarce = "there is no model: there was not enough memory to create it, or NULL was passed"
        handle = Record(code, HandleRecord, code.parameters[0])
        with code.when(is_unset(handle.start), [code.symbol("null")]) as cause:
            is_supported = code.invoke(IS_SUPPORTED, returns="i1")
            cause[0] = is_supported.select(self._text(code, scarce), self._text(code, lacking))
        with code.when(is_set(handle.start), cause) as message:
            message[0] = handle.pointer("message")
        code.finish(message[0])

    def _define_point(self) -> None:
        """Have the table find a port at another address."""
        code = GlueFunction(self._module, _POINT, "ptr", "i64")
        port, address = Record(code, PortRecord, code.parameters[0]), code.parameters[1]
        distance = address - port["current"]
        with code.when(is_set(distance)), port.each("uses", UseRecord) as (_, use):
            word = use.pointer("word")
            code.store(word, code.read(word) + distance)
        port["current"] = address
        code.finish()

    def _define_call(self) -> None:
        code = GlueFunction(self._module, _CALL, "ptr", "ptr", "ptr", "i64", returns="i32")
        model, inputs, outputs, number = code.parameters
        handle, status = Record(code, HandleRecord, model), code.variable(BAD_ARGUMENT)
        with code.when(is_set(model)):
            entry = handle.item("entries", EntryRecord, number)
            code.store(handle.pointer("message"), code.number(0, "i8"))
            status["value"] = OK

            def fail(kind: int, template: Vec, number: Vec) -> None:
                with code.when(is_unset(status["value"])):
                    status["value"] = kind
                    room = handle.pointer("message"), code.number(records.MESSAGE_BYTES)
                    code.invoke("snprintf", *room, template, number, returns="i32", fixed=3)

            for side, given in (("inputs", inputs), ("outputs", outputs)):
                with (
                    entry.each(side, PortRecord) as (position, port),
                    code.when(is_set(port["nbytes"])),
                ):
                    with code.when(is_set(given), [code.number(0)]) as address:
                        address[0] = code.read(given, position)
                    with code.when(is_unset(address[0])):
                        fail(BAD_ARGUMENT, self._text(code, f"{side}[%lld] is NULL"), position)
            with code.when(is_unset(status["value"])):
                code.store_atomic(handle.place("is_running"), code.number(1))
                threads.wake_workers(handle, entry["helper_count"])
                _take_inputs(entry, inputs)
                _bind_outputs(entry, outputs)
                _run_table(entry)
                code.store_atomic(handle.place("is_running"), code.number(0))
                with entry.each("checks", CheckRecord) as (_, check):
                    found = code.read(check.pointer("flag"))
                    with code.when(found.compare("ne", NO_FAULT)):
                        fail(FAULT, check.pointer("template"), found)
                _give_outputs(entry, outputs)
        code.finish(status["value"].resize("i32"))

    def _text(self, code: GlueFunction, text: str) -> Vec:
        return _constant(code, self._layout.constants.add_text(text))


def _constant(code: GlueFunction, place: Place) -> Vec:
    return code.after(code.symbol(CONSTANTS), place.offset)


def _aligned(start: Vec, alignment: int) -> Vec:
    address = start.cast("ptrtoint", "i64") + (alignment - 1)
    return address.binary("and", -alignment).cast("inttoptr", "ptr")


def _ask_for_huge_pages(code: GlueFunction, start: Vec, nbytes: Vec) -> None:
    """As NumPy does for the memory that jit works in."""
    with code.when(nbytes.compare("uge", 2 * _HUGE_PAGE)):
        first = _aligned(start, _HUGE_PAGE)
        length = (nbytes + start.cast("ptrtoint", "i64") - first.cast("ptrtoint", "i64")).binary(
            "and", -_HUGE_PAGE
        )
        code.invoke("madvise", first, length, code.number(_MADV_HUGEPAGE, "i32"), returns="i32")


def _unpack(variant: Record, handle: Vec) -> None:
    """Write a handle's records from what `Words.stored` made of them."""
    code, constants = variant.code, variant.code.symbol(CONSTANTS)
    memory, zero = code.after(handle, variant["memory_at"]), code.number(0)
    starts = {Base.HANDLE: handle, Base.MEMORY: memory, Base.CONSTANTS: constants}
    stored = code.after(constants, variant["stored_at"])
    with code.loop(0, variant["word_count"], carried=[stored]) as loop:
        with code.repeat([*loop.carried, zero, zero]) as state:
            at, bits, shift = state
            byte = code.load(at, "i8", changes=True)
            group = byte.binary("and", 0x7F).resize("i64").binary("shl", shift)
            state[:] = [
                code.after(at, 1),
                bits.binary("or", group),
                shift + 7,
                byte.compare("slt", 0),
            ]
        loop.carried[0], bits, shift = state
        unused = code.number(64) - shift
        tagged = bits.binary("shl", unused).binary("ashr", unused)
        base = tagged.binary("and", 2**records.BASE_BITS - 1)
        word = value = tagged.binary("ashr", records.BASE_BITS)
        for kind, start in starts.items():
            word = base.compare("eq", kind).select(start.cast("ptrtoint", "i64") + value, word)
        with code.when(base.compare("eq", Base.FUNCTION), [word]) as linked:
            linked[0] = code.read(code.symbol(FUNCTION_LIST), value)
        code.store(code.address(handle, loop.index * 8), linked[0])


def _reset(handle: Record) -> None:
    code = handle.code
    with handle.each("states", StateRecord) as (_, state):
        start, initial = state.pointer("start"), state.pointer("initial")
        with code.when(is_set(initial)):
            _copy(code, start, initial, state["nbytes"])
        with code.when(is_unset(initial)):
            fill = state["fill"].resize("i32")
            code.invoke("memset", start, fill, state["nbytes"], returns="ptr")


def _take_inputs(entry: Record, inputs: Vec) -> None:
    code = entry.code
    with entry.each("inputs", PortRecord) as (position, port), code.when(is_set(port["nbytes"])):
        given, is_bindable = code.read(inputs, position, "ptr"), port["is_bindable"]
        with code.when(is_set(is_bindable)):
            code.invoke(_POINT, port.start, given.cast("ptrtoint", "i64"))
        with code.when(is_unset(is_bindable)):
            _copy(code, port.pointer("home"), given, port["nbytes"])


def _bind_outputs(entry: Record, outputs: Vec) -> None:
    """An output that would spoil an input is made in the handle's memory, and copied afterwards."""
    code = entry.code
    with (
        entry.each("outputs", PortRecord) as (position, port),
        code.when(is_set(port["is_bindable"])),
    ):
        start = code.read(outputs, position)
        end, chosen = start + port["nbytes"], code.variable(start)
        with entry.each("inputs", PortRecord) as (other, read):
            first = read["current"]
            overlaps = first.compare("ult", end).binary(
                "and", start.compare("ult", first + read["nbytes"])
            )
            is_foreign = first.compare("ne", start).binary("or", port["twin"].compare("ne", other))
            with code.when(overlaps.binary("and", is_foreign)):
                chosen["value"] = port["home"]
        code.invoke(_POINT, port.start, chosen["value"])


def _run_table(entry: Record) -> None:
    code = entry.code
    with entry.each("checks", CheckRecord) as (_, check):
        code.store(check.pointer("flag"), code.number(NO_FAULT))
    with code.repeat([entry.pointer("table")]) as state:  # a loop pauses now and then
        following = code.after(code.invoke(RUN, state[0], returns="ptr"), STOP_BYTES)
        state[:] = [following, following.compare("ult", entry.pointer("table_end"))]


def _give_outputs(entry: Record, outputs: Vec) -> None:
    code = entry.code
    with entry.each("outputs", PortRecord) as (position, port), code.when(is_set(port["nbytes"])):
        wanted, made = code.read(outputs, position, "ptr"), port.pointer("current")
        with code.when(wanted.compare("ne", made)):
            _copy(code, wanted, made, port["nbytes"])


def _copy(code: GlueFunction, target: Vec, source: Vec, nbytes: Vec) -> None:
    code.invoke("memcpy", target, source, nbytes, returns="ptr")
