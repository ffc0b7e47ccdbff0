import os
import signal
import tempfile

# Tests never read or fill the user's own kernel cache.
os.environ.setdefault("LITELOWER_CACHE", os.path.join(tempfile.gettempdir(), "litelower-tests"))


def pytest_configure():
    from litelower_lowering.backends.jit.passes.verifier import Verifier
    from litelower_lowering.backends.jit.runtime.image import Image

    Image.verifier = Verifier
    # A run in the background starts with Ctrl-C ignored, and tests of interrupts would never end.
    signal.signal(signal.SIGINT, signal.default_int_handler)
