"""What a pickle of a loaded model holds: versioned plain data, which names none of our classes."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from litelower.planning.plan import Plan
from litelower.planning.registry import listed
from litelower.runtime.executor import Executor
from litelower.runtime.trial import settle_default_order
from litelower_lowering.analysis.entries import Resizes
from litelower_lowering.backends.base import Backend
from litelower_lowering.runtime import Runtime
from litelower_models.format.reader import read_model
from litelower_models.format.storage import dtype_of
from litelower_models.format.writer import file_content
from litelower_models.graph import Array, Signature

FORMAT_VERSION = 1


def save(executor: Executor, signature: str | None) -> dict[str, Any]:
    plan = executor.plan
    content = file_content(plan.model)
    backends = None if plan.backends is None else list(map(_storable, listed(plan.backends)))
    return _saved(content, backends, plan.resizes, plan.fallback, executor.runtime, signature)


def from_unversioned(
    content: bytes,
    backends: Sequence[str] | None,
    resizes: Resizes,
    fallback: bool,
    runtime: Runtime,
    signature: Signature | None,
) -> dict[str, Any]:
    """Release 0.1.0 stored these objects as they were."""
    key = signature.key if signature else None
    return _saved(content, backends, resizes, fallback, runtime, key)


def restore(saved: dict[str, Any]) -> Executor:
    if (version := saved["format_version"]) > FORMAT_VERSION:
        raise ValueError(
            f"this model was pickled in format {version}, but this litelower reads only up to "
            f"{FORMAT_VERSION}; upgrade it"
        )
    backends = saved["backends"]
    settle_default_order(backends)
    plan = Plan(read_model(saved["model"]), backends, saved["resizes"], fallback=saved["fallback"])
    state = {key: _array(*stored) for key, stored in saved["state"].items()}
    runtime = Runtime(state=state, _resets=dict(saved["initial_fills"]))
    return Executor(plan, saved["threads"], saved["precision"], state_of=runtime)


def _saved(
    content: bytes,
    backends: Sequence[str | Backend] | None,
    resizes: Resizes,
    fallback: bool,
    runtime: Runtime,
    signature: str | None,
) -> dict[str, Any]:
    return {
        "format_version": FORMAT_VERSION,
        "model": content,
        "backends": backends,
        "resizes": {subgraph: dict(shapes) for subgraph, shapes in resizes.items()},
        "fallback": bool(fallback),
        "threads": int(runtime.threads),
        "precision": str(runtime.precision),
        "signature": signature,
        "state": {key: _plain(array) for key, array in runtime.state.items()},
        "initial_fills": {key: int(fill) for key, fill in runtime._resets.items()},
    }


def _storable(choice: str | Backend) -> str | Backend:
    """Ours go by name. A user's instance may hold settings, so it is pickled as itself."""
    if isinstance(choice, Backend) and type(choice).__module__.startswith("litelower_lowering."):
        return choice.name
    return choice


def _plain(array: Array) -> tuple[str, tuple[int, ...], bytes | list[bytes]]:
    if array.dtype.hasobject:
        return "string", array.shape, array.ravel().tolist()
    return array.dtype.name, array.shape, array.tobytes()


def _array(type_name: str, shape: tuple[int, ...], elements: bytes | list[bytes]) -> Array:
    if isinstance(elements, list):
        return np.array(elements, object).reshape(shape)
    return np.frombuffer(elements, dtype_of(type_name)).reshape(shape).copy()
