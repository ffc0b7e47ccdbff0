"""The optional parts of the install."""

from importlib.util import find_spec

# For each extra, a module that shows it is there and what people call it.
_EXTRAS = {
    "convert": ("tensorflow", "TensorFlow"),
    "llm": ("litert_lm_builder", "tokenizers and LiteRT-LM's schema"),
    "quantize": ("litert_quantizer", "litert-quantizer"),
    "draw": ("pygraphviz", "Graphviz"),
}


def is_installed(extra: str) -> bool:
    return find_spec(_EXTRAS[extra][0]) is not None


def require(extra: str, subject: str) -> None:
    """Raise ImportError, with the command that cures it, if the extra is not installed."""
    if not is_installed(extra):
        title = _EXTRAS[extra][1]
        raise ImportError(f"{subject} needs {title}: pip install 'litelower[{extra}]'")
