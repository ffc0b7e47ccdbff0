"""The C header of a compiled model. Text from the model is only ever in string literals."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence

import numpy as np

from litelower.tools.compile.names import RunFunction, macro_prefix
from litelower_lowering.backends.jit.ahead import glue
from litelower_lowering.backends.jit.targets import Target
from litelower_lowering.ir.values import Value

BANNER = "Written by `litelower compile`"

# C's type for the elements. The 16-bit floats are their bits, and a complex number is a pair.
C_TYPES = {
    **{f"{sign}int{bits}": f"{sign}int{bits}_t" for sign in ("", "u") for bits in (8, 16, 32, 64)},
    "bool": "uint8_t",
    "float16": "uint16_t",
    "bfloat16": "uint16_t",
    "float32": "float",
    "float64": "double",
    "complex64": "float",
    "complex128": "double",
}

_TEMPLATE = """\
/* {banner} for {target.architecture} {system}, with {features}.
 * Link the object file with -lm -pthread. */

#ifndef LITELOWER_{prefix}_H
#define LITELOWER_{prefix}_H

#include <stdint.h>

#ifdef __cplusplus
extern "C" {{
#endif

/* What the functions that run the model return. */
#define {macros}_OK {glue.OK}
#define {macros}_FAULT {glue.FAULT} /* such as an index out of range; the outputs are not valid */
#define {macros}_BAD_ARGUMENT {glue.BAD_ARGUMENT} /* a NULL pointer; nothing was run */

#define {macros}_CPU "{target.name}"

/* A handle with its own state and scratch memory, {handle_bytes:,} bytes for one thread. One caller
 * at a time may use it. `threads` counts the caller; -1 means every core. Returns NULL if the
 * processor lacks the instructions or memory is short. */
void *{prefix}_create(int threads);

/* Return the state to that of a new handle. */
void {prefix}_reset(void *model);

void {prefix}_destroy(void *model);

/* Why the handle's last run failed, or "". For NULL, why {prefix}_create failed. */
const char *{prefix}_error(const void *model);

/* Each function below takes one pointer for each input and output, in this order, to dense
 * row-major elements at any alignment. An output may be in an input's memory. Where there is a
 * scale, real = SCALE * (stored - ZERO_POINT). */

{functions}
#ifdef __cplusplus
}}
#endif

#endif
"""


def header_text(
    prefix: str, functions: Sequence[RunFunction], target: Target, system: str, handle_bytes: int
) -> str:
    return _TEMPLATE.format(
        banner=BANNER,
        prefix=prefix,
        macros=macro_prefix(prefix),
        target=target,
        system=system,
        features=", ".join(target.features),
        glue=glue,
        handle_bytes=handle_bytes,
        functions="\n".join(line for each in functions for line in _declaration(each)),
    )


def _declaration(function: RunFunction) -> Iterator[str]:
    name, macros, key, graph, aliases = function
    yield f"int {name}(void *model, const void *const *inputs, void *const *outputs);\n"
    if key is not None:
        yield f"#define {macros}_KEY {_string(key)}"
    yield f"#define {macros}_INPUT_COUNT {len(graph.inputs)}"
    yield f"#define {macros}_OUTPUT_COUNT {len(graph.outputs)}\n"
    for side, values in (("input", graph.inputs), ("output", graph.outputs)):
        for position, value in enumerate(values):
            facts = _facts(value, aliases.get((side, value.index), value.tensor.name))
            start = f"#define {macros}_{side.upper()}{position}"
            yield "".join(f"{start}_{fact} {text}\n" for fact, text in facts)


def _facts(value: Value, name: str) -> Iterator[tuple[str, object]]:
    yield "NAME", _string(name)
    yield "TYPE", f"{C_TYPES[value.dtype.name]} /* {value.type} */"
    yield "RANK", value.rank
    yield "SHAPE", _braces(value.shape or [1])  # C has no empty list
    yield "LENGTH", value.size * (2 if value.dtype.kind == "c" else 1)
    yield "BYTES", value.nbytes
    if (quant := value.quant) and quant.axis is None and not quant.block:
        yield "SCALE", _float(quant.scale)
        yield "ZERO_POINT", f"({quant.zero_point})"
    elif quant:
        yield ("BLOCK", quant.block) if quant.block else ("QUANTIZED_AXIS", quant.axis)
        yield "SCALES", _braces(map(_float, quant.scales.flat))
        yield "ZERO_POINTS", _braces(quant.zero_points.flat)


def _braces(items: Iterable[object]) -> str:
    return f"{{{', '.join(map(str, items))}}}"


def _float(number: float) -> str:
    return np.format_float_scientific(np.float32(number), trim="0") + "f"


def _string(text: str) -> str:
    """Question marks are escaped too, as two may begin a trigraph."""
    plain = set(range(32, 127)) - set(b'"\\?')
    stored = text.encode(errors="backslashreplace")
    return '"' + "".join(chr(b) if b in plain else f"\\{b:03o}" for b in stored) + '"'
