"""The optional parts of the install."""

from importlib.util import find_spec

# For each extra, a module that shows it is there and what people call it.
_EXTRAS = {
    "convert": ("tensorflow", "TensorFlow"),
    "llm": ("litert_lm_builder", "tokenizers and LiteRT-LM's schema"),
    "draw": ("pygraphviz", "Graphviz"),
}


def require(extra: str, subject: str) -> None:
    """Raise ImportError, with the command that cures it, if the extra is not installed."""
    module, title = _EXTRAS[extra]
    if find_spec(module) is None:
        raise ImportError(f"{subject} needs {title}: pip install 'litelower[{extra}]'")
