"""A user's modules that register operators or back ends, which child processes import too."""

from __future__ import annotations

import hashlib
import os
import sys
from importlib import import_module, invalidate_caches, util
from pathlib import Path

imported: list[str] = []  # module names and absolute paths, in order


def import_plugin(plugin: str | os.PathLike[str]) -> None:
    """Import a module, a .py file or a package's folder, here and in every later child.

    A bare name is looked for in the current folder first.
    """
    name = os.fspath(plugin)
    local = (Path(name, "__init__.py"), Path(name if name.endswith(".py") else f"{name}.py"))
    invalidate_caches()
    if path := next((each.resolve() for each in local if each.is_file()), None):
        _import_file(path)
        name = str(path)
    elif name.endswith(".py") or os.sep in name:
        raise FileNotFoundError("there is no such file")
    else:
        _make_importable(Path.cwd())
        import_module(name)
    if name not in imported:
        imported.append(name)


def _import_file(path: Path) -> None:
    module = path.parent if path.name == "__init__.py" else path.with_suffix("")
    _make_importable(module.parent)
    found = util.find_spec(module.name) if module.name.isidentifier() else None
    if found and found.origin and Path(found.origin).resolve() == path:
        import_module(module.name)
        return
    # Its own name is another module's, or none at all.
    name = f"litelower_plugin_{hashlib.sha256(bytes(path)).hexdigest()[:12]}"
    if name not in sys.modules:
        spec = util.spec_from_file_location(name, path)
        assert spec is not None and spec.loader is not None
        sys.modules[name] = util.module_from_spec(spec)
        try:
            spec.loader.exec_module(sys.modules[name])
        except BaseException:
            del sys.modules[name]
            raise


def _make_importable(folder: Path) -> None:
    """It goes last, so that a user's files hide none of the modules that we need."""
    if str(folder) not in sys.path:
        sys.path.append(str(folder))
