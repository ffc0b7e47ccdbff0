import os
import tempfile

# Tests never read or fill the user's own kernel cache.
os.environ.setdefault("LITELOWER_CACHE", os.path.join(tempfile.gettempdir(), "litelower-tests"))
