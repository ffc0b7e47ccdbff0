"""A loaded model's code. Its signatures and sizes share each kernel that they have in common."""

from __future__ import annotations

from collections import Counter, deque
from collections.abc import Hashable
from functools import partial
from weakref import WeakValueDictionary

from litelower_lowering.backends.jit.runtime.compiler import Library
from litelower_lowering.backends.jit.runtime.image import Image

_EXACT_SIZES = 2  # for which a partition gets kernels of their own
_KEPT_LIBRARIES = 32  # beyond those that some size still uses


class Compiled:
    def __init__(self, library: Library, name: str) -> None:
        self.address = library.address(name)
        self._library = library


class Libraries:
    def __init__(self) -> None:
        self._kernels: WeakValueDictionary[Hashable, Compiled] = WeakValueDictionary()
        self._recent: deque[list[Compiled]] = deque(maxlen=_KEPT_LIBRARIES)
        self._compilations: Counter[Hashable] = Counter()

    def is_resized_often(self, partition: Hashable) -> bool:
        """Count one more size of a partition, and tell whether more are to be expected."""
        self._compilations[partition] += 1
        return self._compilations[partition] > _EXACT_SIZES

    def load(self, image: Image) -> dict[str, Compiled]:
        """Each of an image's kernels by its name. Those that are new are compiled together."""
        found = {name: self._kernels.get(each) for name, each in image.signatures.items()}
        new = {name: image.signatures[name] for name, known in found.items() if known is None}
        if new:
            library = Library(image.target, tuple(new.items()), partial(image.module, new))
            for name, signature in new.items():
                found[name] = self._kernels[signature] = Compiled(library, name)
            self._recent.append([kernel for name in new if (kernel := found[name])])
        return {name: kernel for name, kernel in found.items() if kernel}
