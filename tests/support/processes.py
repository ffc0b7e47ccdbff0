"""Run a script in another Python, for what a process can do only once or may not survive."""

import os
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

_PACKAGES = ("litelower", "litelower_lowering", "litelower_models")
TESTS = Path(__file__).parent.parent


def run_python(*arguments, python=sys.executable, timeout=120):
    """The finished process, which must have succeeded. It sees our sources and `support`."""
    folders = [str(Path(find_spec(name).origin).parent.parent) for name in _PACKAGES]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join([*folders, str(TESTS)])}
    done = subprocess.run(
        [python, *map(str, arguments)],
        env=environment,
        capture_output=True,
        text=True,
        timeout=timeout,
    )
    assert done.returncode == 0, done.stdout + done.stderr
    return done
