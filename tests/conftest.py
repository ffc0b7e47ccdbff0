import os
import signal
import tempfile

import pytest

# Tests never read or fill the user's own kernel cache.
os.environ.setdefault("LITELOWER_CACHE", os.path.join(tempfile.gettempdir(), "litelower-tests"))

# Tests that predict LiteRT, call into it or imitate it, and so depend on its release.
ON_THE_OLDEST_LITERT = (
    "tests/api/test_compiled_model.py",
    "tests/api/test_delegate.py::test_in_litert",
    "tests/api/test_drop_in.py",
    "tests/backends/test_xnnpack.py",
    "tests/models/test_external_weights.py",
)


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        if item.nodeid.startswith(ON_THE_OLDEST_LITERT):
            item.add_marker("oldest_litert")


def pytest_configure():
    from litelower_lowering.backends.jit.passes.verifier import Verifier
    from litelower_lowering.backends.jit.runtime.image import Image

    Image.verifier = Verifier
    # A run in the background starts with Ctrl-C ignored, and tests of interrupts would never end.
    signal.signal(signal.SIGINT, signal.default_int_handler)
