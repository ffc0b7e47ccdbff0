"""Check the arrays that users pass to a model."""

from __future__ import annotations

import numpy as np
from numpy.typing import ArrayLike

from litelower_lowering.ir.values import Value
from litelower_models.diagnostics import brackets, printable
from litelower_models.graph import Array, fits


def conform(given: ArrayLike, value: Value, subject: str, how_to_resize: str) -> Array:
    """`given` as a plain, aligned array for `value`. Raises ValueError if it does not fit.

    An array must have the tensor's type. Python numbers and lists have none of their own, so they
    are converted where that loses nothing but float precision.
    """

    def refusal(found: Array | str, advice: str = "") -> ValueError:
        expects = printable(f"{subject} expects {value.type} {brackets(value.shape)}")
        got = found if isinstance(found, str) else f"{found.dtype.name} {brackets(found.shape)}"
        return ValueError(f"{expects}, but got {got}{advice}")

    is_bytes = isinstance(given, np.ndarray) and given.dtype.kind == "S"
    if is_bytes and value.type == "string" and np.shape(given) == value.shape != ():
        return np.asarray(given, object, order="C")
    try:
        array = np.asarray(given, object if value.type == "string" else None)
        if is_bytes and not array.ndim:  # as in LiteRT, its trailing zeros count
            array = np.asarray(np.asarray(given).tobytes(), object)
    except (TypeError, ValueError) as error:
        raise refusal(f"{type(given).__name__}: {error}") from None
    if value.type == "string":
        array = _as_bytes(array)
    elif isinstance(given, list | tuple | int | float | complex) and not hasattr(given, "dtype"):
        array = _convert_losslessly(array, value)
    if array.dtype.newbyteorder("=") != value.dtype or (
        value.type == "string" and not all(isinstance(text, bytes) for text in array.flat)
    ):
        raise refusal(array, _how_to_convert(array, value))
    if array.shape != value.shape:
        if (1, *array.shape) == value.shape:
            raise refusal(array, "; add the batch dimension with x[None]")
        is_open = fits(array.shape, value.tensor.shape_signature or ())
        raise refusal(array, f"; {how_to_resize}" if is_open else "")
    if array.dtype.isnative and (flags := array.flags).c_contiguous and flags.aligned:
        return array
    return np.require(array, value.dtype, ("C", "A"))


def in_litert_words(given: ArrayLike, value: Value) -> str:
    """Why `given` does not fit, as LiteRT's `set_tensor` puts it. Programs match on these words."""
    array = given if isinstance(given, np.ndarray | np.generic) else np.asarray(given, object)
    type_name = "string" if array.dtype.kind in "OSU" else array.dtype.name
    where = f"input {value.index}"
    if array is given and type_name != value.type:
        name = printable(value.tensor.name)
        got = f"Got value of type {type_name.upper()} but expected type {value.type.upper()}"
        return f"{got} for {where}, name: {name} "
    if array.ndim != value.rank:
        return f"Dimension mismatch. Got {array.ndim} but expected {value.rank} for {where}."
    for axis, (got_size, size) in enumerate(zip(array.shape, value.shape, strict=True)):
        if got_size != size:
            sizes = f"Got {got_size} but expected {size}"
            return f"Dimension mismatch. {sizes} for dimension {axis} of {where}."
    return "Failed to convert value into readable tensor."


def _as_bytes(array: Array) -> Array:
    texts = np.empty(array.shape, object)
    texts.flat[:] = [text.encode() if isinstance(text, str) else text for text in array.flat]
    return texts


def _convert_losslessly(array: Array, value: Value) -> Array:
    if array.dtype.kind not in "biufc" or (array.dtype.kind == "c" != value.dtype.kind):
        return array
    with np.errstate(all="ignore"):
        converted = array.astype(value.dtype)
    return converted if value.dtype.kind in "fc" or (converted == array).all() else array


def _how_to_convert(array: Array, value: Value) -> str:
    if array.dtype.kind not in "biuf" or value.type == "string":
        return ""
    if value.quant is not None and array.dtype.kind == "f":
        formula = f"round(x / {value.quant.scale:.9g}) + {value.quant.zero_point}"
        return f"; quantize it as {formula}"
    return f"; convert it with x.astype(np.{value.dtype.name})"
