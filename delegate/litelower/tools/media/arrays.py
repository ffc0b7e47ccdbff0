"""Read and write a model's tensors as .npy and .npz files."""

from __future__ import annotations

import io
import logging
import re
import zipfile
import zlib
from collections.abc import Iterable, Mapping
from pathlib import Path

import numpy as np

from litelower.tools.media.encoding import badly_clipped, to_stored
from litelower_lowering.ir.values import Value
from litelower_models.diagnostics import brackets, printable
from litelower_models.files import write_atomically
from litelower_models.graph import Array

log = logging.getLogger("litelower")

_LONGEST_NAME = 4096  # in characters, of which a ZIP member may have 65,535 bytes


def read_arrays(
    path: Path, inputs: Mapping[str, Value], signature: str | None = None
) -> list[Array]:
    """One array for each of `inputs`. An archive holds them by name, or as input0 or arr_0.

    One that has names such as `decode/tokens` gives each signature its own.
    """
    try:
        with path.open("rb") as file:
            stored = np.load(file)
            members = stored if isinstance(stored, Mapping) else {"arr_0": stored}
            prefix = f"{signature}/"
            own = [key for key in members if signature and key.startswith(prefix)]
            arrays = {key.removeprefix(prefix): members[key] for key in own} or dict(members)
    except (ValueError, EOFError, zipfile.BadZipFile, zlib.error):
        raise ValueError("this is not a whole .npy or .npz file of numbers or text") from None
    found, unused = [], dict.fromkeys(arrays)
    for position, (name, value) in enumerate(inputs.items()):
        keys = input_keys(name, value, position)
        keys += arrays if len(arrays) == len(inputs) == 1 else ()
        key = next((key for key in keys if key in arrays), "")
        unused.pop(key, None)
        if not isinstance(array := arrays.get(key), np.ndarray):
            message = f"it has no array for the input {name!r}; it has {list(arrays)}"
            raise ValueError(f"{message}, and the model takes {list(inputs)}")
        found.append(_fitted(array, name, value))
    if unused:
        log.warning("%s: the model has no input for %s", printable(str(path)), list(unused))
    return found


def input_keys(name: str, value: Value, position: int) -> list[str]:
    """What an archive may call an input, the surest first."""
    plain = re.sub(r"^serving_default_|:\d+$", "", value.tensor.name)
    numbered = [f"input{position}", f"arr_{position}"]
    return [name, value.tensor.name, member_name(name), plain, *numbered]


def squeezed(shape: tuple[int, ...]) -> tuple[int, ...]:
    return tuple(size for size in shape if size != 1)


def _fitted(array: Array, name: str, value: Value) -> Array:
    """NumPy's default types, float64 and int64, are narrowed, and floats are quantized."""
    given, wanted = array.dtype, value.dtype
    if array.ndim != value.rank and squeezed(array.shape) == squeezed(value.shape):
        array = array.reshape(value.shape)
    if array.shape == value.shape and value.quant and given.kind == "f" and wanted.kind in "iu":
        if np.isnan(array).any():
            raise ValueError(f'it holds NaN, which the quantized input "{name}" cannot')
        if problem := badly_clipped(array, value):
            raise ValueError(f"it {problem}; give real values, or what it stores as {value.type}")
        return to_stored(array, value)
    kind = "f" if value.type == "bfloat16" else wanted.kind
    is_same_kind = given.kind == kind and (kind in "fc" or given.name == wanted.name)
    is_text = given.kind in "SU" and value.type == "string"
    are_small_integers = (
        given.name in ("int32", "int64")
        and wanted.kind in "iu"
        and np.array_equal(array.astype(wanted), array)
    )
    if array.shape == value.shape and is_text:
        return (np.char.encode(array) if given.kind == "U" else array).astype(object)
    if array.shape == value.shape and (is_same_kind or are_small_integers):
        return array.astype(wanted, copy=False)
    message = f'the input "{name}" takes {value.type} {brackets(value.shape)}, '
    message += f"but this is {given.name} {brackets(array.shape)}"
    if array.shape != value.shape and array.ndim == value.rank:
        sizes = ",".join(map(str, array.shape))
        message += f"; --input-shape {name}={sizes} resizes the model"
    raise ValueError(message)


def member_name(tensor_name: str) -> str:
    """A name from a model, as one that cannot lead out of the folder that an archive unpacks to."""
    name = re.sub(r"[\\\x00-\x1f]", "_", tensor_name[:_LONGEST_NAME])
    return re.sub(r"^/|^(?=[A-Za-z]:/)|(?<![^/])\.\.(?![^/])", "_", name)


def write_arrays(
    path: Path,
    arrays: Mapping[str, Array] | Mapping[tuple[str, str], Array],
    inputs: Iterable[Path] = (),
) -> None:
    """An .npy file holds the only array, and an .npz file each one by name.

    A key is a tensor's name, or the user's name for a sample and a tensor's.
    """
    content, plain = io.BytesIO(), dict[str, Array]()
    for key, array in arrays.items():
        name = member_name(key) if isinstance(key, str) else f"{key[0]}:{member_name(key[1])}"
        # A file's name may hold bytes that are not UTF-8.
        name = re.sub("[\udc80-\udcff]", lambda byte: f"%{ord(byte[0]) & 0xFF:02X}", name)
        while name in plain:
            name += "_"
        # NumPy's format has no bfloat16, and strings as objects would need a pickle.
        plain[name] = np.asarray(array, {"object": "S", "bfloat16": "f4"}.get(array.dtype.name))
    if path.suffix.lower() == ".npz":
        with zipfile.ZipFile(content, "w") as archive:  # `savez` reserves some names
            for name, array in plain.items():
                with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                    np.save(member, array)
    elif len(plain) == 1:
        np.save(content, next(iter(plain.values())))
    else:
        raise ValueError(
            f"{path} can hold one array, but there are {len(plain)}; write an .npz file"
        )
    write_atomically(path, content.getvalue(), inputs=inputs)
