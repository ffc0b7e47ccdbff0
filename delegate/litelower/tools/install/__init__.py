"""`install`: programs that import LiteRT's, tflite_runtime's or TensorFlow's interpreter get ours.

Every Python child of such a program imports this package as it starts, so it loads nothing heavy.
"""

from __future__ import annotations

import json
import logging
import os
import sys
from collections.abc import Sequence
from pathlib import Path

from litelower.tools.install import redirection, stand_ins

_STARTUP = str(Path(__file__).with_name("startup"))
_SETTINGS = "LITELOWER_INSTALL"
_verbose_handler = logging.StreamHandler()


def install(*, verbose: bool = False, children: bool = True) -> None:
    """Make the interpreters of `ai_edge_litert`, `tflite_runtime` and `tf.lite` litelower's.

    It holds whether they are imported before or after, and whether they are installed or not.
    `verbose` writes each model's delegation log to stderr. With `children`, the Python processes
    that this one starts get the same, through the environment.
    """
    redirection.start()
    stand_ins.start()
    log = logging.getLogger("litelower")
    if verbose:
        log.setLevel(logging.DEBUG)
        log.addHandler(_verbose_handler)
        log.propagate = False  # the program's own handlers would repeat each line
    if children:
        plugins = sys.modules.get("litelower_lowering.litert.plugins")
        is_verbose = _verbose_handler in log.handlers
        os.environ.update(environment(is_verbose, plugins.imported if plugins else ()))


def environment(verbose: bool, plugins: Sequence[str]) -> dict[str, str]:
    """The variables that make Python call `resume` as it starts."""
    given = os.environ.get("PYTHONPATH")
    others = [each for each in given.split(os.pathsep) if each != _STARTUP] if given else []
    return {
        "PYTHONPATH": os.pathsep.join([_STARTUP, *others]),
        _SETTINGS: json.dumps({"verbose": verbose, "plugins": list(plugins)}),
    }


def resume() -> None:
    """Install in a child as its parent did."""
    settings = json.loads(os.environ.get(_SETTINGS, "{}"))
    install(verbose=settings.get("verbose", False), children=False)
    for plugin in settings.get("plugins", ()):
        from litelower_lowering.litert.plugins import import_plugin

        import_plugin(plugin)
