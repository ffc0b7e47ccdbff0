"""From IR to object code, by way of the cache, and from object code to callable addresses."""

from __future__ import annotations

import hashlib
from collections.abc import Callable, Hashable
from functools import cache as remembered
from pathlib import Path
from typing import Any

import llvmlite
from llvmlite import binding

from litelower_lowering.backends.jit import targets
from litelower_lowering.backends.jit.codegen.ir import Module
from litelower_lowering.backends.jit.runtime import cache
from litelower_lowering.backends.jit.targets import Target


class Library:
    """Loaded object code. It stays in memory for as long as this object does."""

    def __init__(self, target: Target, identity: Hashable, generate: Callable[[], Module]) -> None:
        """`identity` must tell the generated module from any other; a hit generates nothing."""
        key = cache_key(target, identity)
        code = cache.fetch(key)
        if code is None:
            code = object_code(generate(), target)
            cache.keep(key, code)
        empty = binding.parse_assembly("")
        self._engine = binding.create_mcjit_compiler(empty, machine_for(target))
        self._engine.add_object_file(binding.ObjectFileRef.from_data(code))
        self._engine.finalize_object()

    def address(self, function: str) -> int:
        address: int = self._engine.get_function_address(function)
        return address


def cache_key(target: Target, identity: Hashable) -> str:
    versions = (binding.llvm_version_info, llvmlite.__version__, binding.get_process_triple())
    return hashlib.sha256(repr((_generator(), versions, target, identity)).encode()).hexdigest()


def processor_name() -> str:
    return str(binding.get_host_cpu_name())


def object_code(module: Module, target: Target, triple: str | None = None) -> bytes:
    with _parse(module) as parsed, machine_for(target, triple) as machine:
        return bytes(machine.emit_object(parsed))


def assembly(module: Module, target: Target, triple: str | None = None) -> str:
    """For reading what a kernel became."""
    with _parse(module) as parsed, machine_for(target, triple) as machine:
        return str(machine.emit_assembly(parsed))


def _parse(module: Module) -> Any:
    # A context of its own, so that its types and constants are freed with it.
    return binding.parse_assembly(str(module), binding.create_context())


def machine_for(target: Target, triple: str | None = None) -> Any:
    _initialise()
    features = ",".join(f"+{feature}" for feature in target.features)
    return binding.Target.from_triple(triple or binding.get_process_triple()).create_target_machine(
        cpu=target.cpu, features=features, opt=2, reloc="pic", codemodel="small"
    )


@remembered
def _initialise() -> None:
    binding.initialize_native_target()
    binding.initialize_native_asmprinter()


@remembered
def _generator() -> str:
    """A digest of the whole back end, any part of which may shape the code."""
    sources = sorted(Path(targets.__file__).parent.rglob("*.py"))
    return hashlib.sha256(b"".join(source.read_bytes() for source in sources)).hexdigest()
