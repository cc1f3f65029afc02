"""Kernel compilation: compiler flags, the on-disk cache, and entry points that skip dispatch.

This module uses private numba APIs. numba is pinned to one minor version, and
`tests/jit/test_compilation.py` fails if they change.
"""

import functools
import logging
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numba
import platformdirs
from numba.core import event
from numba.extending import overload_method, register_jitable

from streamens.jit.cache_key import hash_kernel_sources

logger = logging.getLogger(__name__)


# Fast-math stays off, because reassociated sums would depend on array padding. The numba runtime
# (`_nrt`) is disabled, because reference counting of array arguments costs more than a tree
# traversal. Kernels therefore cannot allocate arrays.
_COMPILER_FLAGS: dict[str, Any] = {"_nrt": False, "error_model": "numpy", "no_cfunc_wrapper": True}


def jit_inline[Function: Callable[..., Any]](function: Function) -> Function:
    """Register `function` for inlining into kernels. Calls from Python run it uncompiled."""
    register_jitable(forceinline=True, **_COMPILER_FLAGS)(function)
    return function


def jit_noinline[Function: Callable[..., Any]](function: Function) -> Function:
    """Register `function` like `jit_inline`, but compile it once and do not force inlining."""
    register_jitable(forceinline=False, **_COMPILER_FLAGS)(function)
    return function


def jit_reassociated[Function: Callable[..., Any]](function: Function) -> Function:
    """Register `function` like `jit_inline`, and vectorize its sums, of fixed length only."""
    register_jitable(forceinline=True, fastmath={"reassoc"}, **_COMPILER_FLAGS)(function)
    return function


def jit_method[Function: Callable[..., Any]](prototype: Function) -> Function:
    """Let kernels call the method named like `prototype` on any named tuple that defines it."""
    name, options = prototype.__name__, {"forceinline": True, **_COMPILER_FLAGS}

    @overload_method(numba.types.BaseNamedTuple, name, strict=False, jit_options=options)
    @functools.wraps(prototype)
    def find_method(arrays: Any, *arguments: Any) -> Any:
        return getattr(arrays.instance_class, name, None)

    return prototype


@functools.cache
def _create_dispatcher(function: Callable[..., Any], source_hash: str) -> Any:
    """Create a numba dispatcher that releases the GIL and has a cache directory per hash."""
    default_directory = numba.config.CACHE_DIR
    cache_root = default_directory or platformdirs.user_cache_dir("streamens")
    numba.config.CACHE_DIR = str(Path(cache_root, f"kernels-{source_hash}"))
    try:
        return numba.njit(cache=True, nogil=True, **_COMPILER_FLAGS)(function)
    except RuntimeError:
        logger.warning(
            "The kernel cache is not writable; set NUMBA_CACHE_DIR to a writable directory."
        )
        return numba.njit(nogil=True, **_COMPILER_FLAGS)(function)
    finally:
        numba.config.CACHE_DIR = default_directory


class _CompilationListener(event.Listener):
    """Logs one warning per process when a cache miss starts a compilation."""

    has_logged = False

    def on_start(self, _: event.Event) -> None:
        if not self.has_logged:
            self.has_logged = True
            logger.warning("Compiling this model's kernels. Later runs load them from the cache.")

    def on_end(self, _: event.Event) -> None:
        pass


_compilation_listener = _CompilationListener()
_entry_points: dict[tuple[Any, ...], Callable[..., Any]] = {}


def get_layout(argument: Any) -> Any:
    """Return a hashable key for the numba type of `argument`.

    The key is its class. A named tuple whose field classes vary provides a `layout` property.
    """
    return getattr(argument, "layout", type(argument))


def _load_cached_kernel(dispatcher: Any, signature: tuple[Any, ...]) -> Any:
    """Return the cached compilation result or None. Delete the function's files if damaged."""
    cache = dispatcher._cache
    try:
        return cache._load_overload(signature, dispatcher.targetctx)
    except Exception as error:  # Unpickling a damaged file can raise any exception.
        logger.warning("Rebuilding the damaged kernel cache in %s: %r", cache.cache_path, error)
    # numba does not sync these files, so a power loss can truncate the index and the data alike.
    for path in Path(cache.cache_path).iterdir():
        if path.name.startswith(cache._impl.filename_base) and path.suffix in (".nbi", ".nbc"):
            path.unlink(missing_ok=True)
    return None


def _load_or_compile(dispatcher: Any, signature: tuple[Any, ...]) -> Any:
    # The public `Dispatcher.compile` initializes the compiler before it reads the cache, which
    # takes about a second. The private `_load_overload` skips that.
    if signature not in dispatcher.overloads and hasattr(dispatcher._cache, "_load_overload"):
        cached = _load_cached_kernel(dispatcher, signature)
        if cached is not None:
            dispatcher.add_overload(cached)
            return cached.entry_point
    with event.install_listener("numba:compile", _compilation_listener):
        try:
            return dispatcher.compile(signature)
        except OSError as error:
            if signature not in dispatcher.overloads:
                raise
            logger.warning("The compiled kernel cannot be cached: %s", error)
            return dispatcher.overloads[signature].entry_point


def compile_entry_point(function: Callable[..., Any], *arguments: Any) -> Callable[..., Any]:
    """Compile `function` for the types of `arguments`, and return its native entry point.

    The entry point skips dispatch and does not check types. Arguments with equal `get_layout` keys
    must therefore have the same dtypes, dimension counts and memory order.
    """
    key = (function, *map(get_layout, arguments))
    if key not in _entry_points:
        dispatcher = _create_dispatcher(function, hash_kernel_sources(function, arguments))
        _entry_points[key] = _load_or_compile(dispatcher, tuple(map(numba.typeof, arguments)))
    return _entry_points[key]


def bind_arrays(entry_point: Callable[..., Any], *arrays: Any) -> Callable[..., Any]:
    """Return `entry_point` with `arrays` as its first arguments.

    A `functools.partial` would lead river's `_memory_usage` through the entry point into every
    loaded module. It does not look inside a function.
    """
    return lambda *arguments: entry_point(*arrays, *arguments)


def compile_for_pool(
    function: Callable[..., Any], pool: object, *other_arguments: Any
) -> Callable[..., Any]:
    """Return `function` compiled if `pool` is a named tuple, and unchanged otherwise."""
    return (
        compile_entry_point(function, pool, *other_arguments)
        if isinstance(pool, tuple)
        else function
    )


def run_on_pool(function: Callable[..., Any], *arguments: Any) -> Any:
    """Call `function`, compiled if possible. The first of `arguments` is the pool."""
    return compile_for_pool(function, *arguments)(*arguments)
