"""Tensor names as people can read them. Converters write a node's whole history into its name."""

from __future__ import annotations

import re

# One level of a PyTorch export: the module's class, then the attribute that its parent holds it in.
_MODULE = re.compile(r"(?:[\w<>]+\.)+(_*[A-Z][A-Za-z0-9]*)(?:_([\w.]+))?")
_LONGEST_QUOTED = 80
_QUOTED = re.compile(r'"([^"]*)"')


def short_name(name: str, most: int = 60) -> str:
    """At most `most` long. A PyTorch name becomes its module's path, as in
    "LlamaDecoderLayer_5/self_attn/q_proj;2". Any other is cut in the middle if it is too long.
    """
    name = _module_path(name, most) or name
    head = (most - 3) // 2
    return name if len(name) <= most else f"{name[:head]}...{name[head + 3 - most :]}"


def with_short_names(message: str) -> str:
    """Shorten each long name that a message quotes."""

    def shorten(quoted: re.Match[str]) -> str:
        is_long = len(quoted[1]) > _LONGEST_QUOTED
        return f'"{short_name(quoted[1], _LONGEST_QUOTED)}"' if is_long else quoted[0]

    return _QUOTED.sub(shorten, message)


def _module_path(name: str, most: int) -> str | None:
    """Fused nodes join their names with semicolons. The last is the one that the node came from."""
    paths, semicolon, serial = name.rpartition(";")
    if not semicolon or (serial and not serial.isdecimal()):
        paths, serial = name, ""
    last = paths.rstrip(";").rpartition(";")[2]
    modules = [_MODULE.fullmatch(level) for level in last.split("/")]
    if not modules[0] or not (semicolon or any(modules[1:])):
        return None
    levels = list(map(_level, modules, last.split("/")))
    suffix = f";{serial}" if serial else ""
    levels = levels[1:] or levels  # the root is the same for every node
    while len(levels) > 1 and (levels[0] == "model" or len("/".join(levels) + suffix) > most):
        if levels[0][-1:].isdecimal():  # a layer's number tells more than what follows it
            break
        del levels[0]
    return "/".join(levels) + suffix


def _level(module: re.Match[str] | None, text: str) -> str:
    if module is None:
        return text
    kind, attribute = module.groups()
    return f"{kind}_{attribute}" if attribute and attribute.isdecimal() else attribute or kind
