"""Link a model's kernels and glue into one ELF object, and put its constants in."""

from __future__ import annotations

import hashlib
from collections.abc import Mapping

from llvmlite import binding

from litelower_lowering.backends.jit import targets
from litelower_lowering.backends.jit.ahead.glue import CONSTANTS, FUNCTION_LIST, Glue
from litelower_lowering.backends.jit.ahead.layout import Layout, kernel_name
from litelower_lowering.backends.jit.ahead.native_code import GlueModule
from litelower_lowering.backends.jit.runtime import compiler, native
from litelower_lowering.backends.jit.targets import Target
from litelower_lowering.execution.alignment import ALIGNMENT
from litelower_lowering.ir.limits import LIMIT_EXCEEDED
from litelower_models.diagnostics import ModelError

# Android 5 is the first with 64 bits. On AArch64, LLVM then leaves it the register x18.
SYSTEMS = {"linux": "{}-unknown-linux-gnu", "android": "{}-unknown-linux-android21"}

# Code finds data by 32-bit distances, and the rest of the user's program needs some of them.
_MOST_CONSTANT_BYTES = 2**31 - 2**28


def target_for(cpu: str | None) -> Target:
    """The row that has this name or this core. Raises ValueError."""
    rows = {name: row for row in targets.TARGETS for name in (row.name, *row.cores)}
    if (name := (cpu or "native").lower()) == "native" and targets.runnable_targets():
        return targets.runnable_targets()[0]
    if name not in rows:
        raise ValueError(f"there is no code for the CPU {name!r}; choose from {', '.join(rows)}")
    return rows[name]


def object_file(layout: Layout, system: str, prefix: str, runs: Mapping[str, int]) -> bytearray:
    target, constants = layout.target, layout.constants
    module = GlueModule(target.architecture)
    exported = Glue(module, layout, prefix, runs).exported
    if constants.nbytes > _MOST_CONSTANT_BYTES:
        message = (
            f"its packed weights take {constants.nbytes:,} bytes, and an object file holds "
            f"{_MOST_CONSTANT_BYTES:,}"
        )
        raise ModelError([LIMIT_EXCEEDED(message, fix="quantize the model's weights")])
    # LLVM only leaves room for the constants, which as IR text would take seconds a megabyte.
    marker = hashlib.sha512(b"".join(constants.pieces)).digest()
    module.functions += [_room(marker, constants.nbytes), _function_list(module, layout)]

    binding.initialize_all_targets()
    binding.initialize_all_asmprinters()
    context = binding.create_context()
    with binding.parse_assembly(str(module), context) as whole:
        whole.name, whole.triple = prefix, SYSTEMS[system].format(target.architecture)
        whole.link_in(binding.parse_assembly(str(native.support_module(target)), context))
        for number, image in enumerate(layout.images):
            kernels = binding.parse_assembly(str(image.module()), context)
            for function in (each for each in kernels.functions if not each.is_declaration):
                function.name = kernel_name(number, function.name)
            whole.link_in(kernels)
        for value in (*whole.functions, *whole.global_variables):
            if not value.is_declaration and value.name not in exported:
                value.linkage = "internal"
        with compiler.machine_for(target, whole.triple) as machine:
            content = bytearray(machine.emit_object(whole))

    start = content.index(marker)
    content[start : start + len(marker)] = bytes(len(marker))
    for place, piece in constants.pieces.values():
        content[start + place.offset : start + place.offset + piece.size] = piece.data
    return content


def _room(marker: bytes, nbytes: int) -> str:
    head, rest = f"[{len(marker)} x i8]", f"[{nbytes - len(marker)} x i8]"
    text = "".join(f"\\{byte:02X}" for byte in marker)
    # Being "externally initialized" keeps LLVM from using what it holds for now.
    return (
        f"@{CONSTANTS} = externally_initialized constant {{{head}, {rest}}} "
        f'{{{head} c"{text}", {rest} zeroinitializer}}, align {ALIGNMENT}'
    )


def _function_list(module: GlueModule, layout: Layout) -> str:
    for name in layout.functions:
        module.signatures[name] = f"declare void @{name}(ptr)"
    items = ", ".join(f"ptr @{name}" for name in layout.functions)
    return f"@{FUNCTION_LIST} = constant [{len(layout.functions)} x ptr] [{items}]"
