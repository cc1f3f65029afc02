"""The key of the on-disk kernel cache.

numba invalidates a cached kernel only when the kernel's own file changes, although it inlines
functions and constants from other modules. This key covers those modules too.
"""

import functools
import hashlib
import re
import sys
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

# The project's formatter writes every import of a streamens module in this form.
_IMPORT = re.compile(r"^from (streamens[\w.]*) import (\([^)]*\)|.*)", re.MULTILINE)


def hash_kernel_sources(function: Callable[..., Any], arguments: Iterable[Any]) -> str:
    """Hash the modules of `function` and of the named tuples in `arguments`, with their imports."""
    pending = [function.__module__, *_iter_tuple_modules(arguments)]
    sources: dict[str, str] = {}
    while pending:
        if (module_name := pending.pop()) not in sources:
            sources[module_name], imported_names = _read_module(module_name)
            pending += imported_names
    return hashlib.sha256(repr(sorted(sources.items())).encode()).hexdigest()[:16]


def _iter_tuple_modules(values: Iterable[Any]) -> Iterator[str]:
    for value in values:
        if isinstance(value, tuple):
            yield type(value).__module__
            yield from _iter_tuple_modules(value)


@functools.cache
def _read_module(module_name: str) -> tuple[str, list[str]]:
    """Return a loaded module's source hash, and the names of the streamens modules it imports."""
    path = getattr(sys.modules.get(module_name), "__file__", None)
    source = Path(path).read_text("utf-8") if path and Path(path).is_file() else ""
    imported_names = [
        submodule if (submodule := f"{parent}.{name}") in sys.modules else parent
        for parent, names in _IMPORT.findall(source)
        for name in re.findall(r"\w+", re.sub(r" as \w+", "", names))
    ]
    return hashlib.sha256(source.encode()).hexdigest(), imported_names
