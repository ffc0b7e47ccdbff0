"""Python imports this as it starts, where `install` has put this folder on PYTHONPATH."""

import os
import sys
from importlib import import_module, util


def _start():  # type: ignore[no-untyped-def]  # it must parse in any Python that a program starts
    folder, this = os.path.dirname(__file__), sys.modules.pop(__name__)
    sys.path[:] = [each for each in sys.path if os.path.abspath(each) != folder]
    try:
        if util.find_spec(__name__):  # the one that this hides
            import_module(__name__)
    finally:
        sys.modules.setdefault(__name__, this)
        if sys.version_info >= (3, 11) and util.find_spec("litelower"):
            import_module("litelower.tools.install").resume()


_start()  # type: ignore[no-untyped-call]
