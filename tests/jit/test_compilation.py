"""The private numba APIs that `jit.compilation` uses. Run these before changing numba's pin."""

import errno
from typing import NamedTuple

import numba
import numpy as np
import pytest

from streamens.jit import compilation


class Accumulator(NamedTuple):
    totals: np.ndarray


def add_to_total(accumulator, value):
    accumulator.totals[0] += value
    return accumulator.totals[0]


def allocate_array(size):
    return np.zeros(size)[0]


@pytest.fixture(autouse=True)
def cache_directory(tmp_path, monkeypatch):
    monkeypatch.setattr(numba.config, "CACHE_DIR", str(tmp_path))
    clear_in_memory_caches()
    yield tmp_path
    clear_in_memory_caches()


def clear_in_memory_caches():
    compilation._create_dispatcher.cache_clear()
    for key in [key for key in compilation._entry_points if key[0] is add_to_total]:
        del compilation._entry_points[key]


def test_entry_point_is_native_and_cached_under_source_hash(cache_directory):
    accumulator = Accumulator(np.ones(1))
    entry_point = compilation.compile_entry_point(add_to_total, accumulator, 2.0)
    assert entry_point(accumulator, 2.0) == 3.0
    assert not isinstance(entry_point, numba.core.dispatcher.Dispatcher)
    assert list(cache_directory.glob("kernels-*/**/*.nbi"))
    assert str(cache_directory) == numba.config.CACHE_DIR


def test_cache_hit_does_not_call_compiler(monkeypatch):
    accumulator = Accumulator(np.ones(1))
    compilation.compile_entry_point(add_to_total, accumulator, 2.0)
    clear_in_memory_caches()
    monkeypatch.setattr(
        numba.core.dispatcher.Dispatcher,
        "compile",
        lambda *_: pytest.fail("`_cache._load_overload` did not load the cached kernel"),
    )
    entry_point = compilation.compile_entry_point(add_to_total, accumulator, 2.0)
    assert entry_point(accumulator, 2.0) == 3.0


def test_nrt_flag_disables_numba_runtime():
    """Allocating an array requires the runtime, so it compiles only with numba's default flags."""
    assert numba.njit(allocate_array)(1) == 0.0
    with pytest.raises(numba.core.errors.NumbaError):
        compilation.compile_entry_point(allocate_array, 1)


def test_cache_miss_logs_one_warning(monkeypatch, caplog):
    monkeypatch.setattr(compilation._compilation_listener, "has_logged", False)
    compilation.compile_entry_point(add_to_total, Accumulator(np.ones(1)), 2.0)
    compilation.compile_entry_point(add_to_total, Accumulator(np.ones(1)), 2)
    assert sum("Compiling" in message for message in caplog.messages) == 1


@pytest.mark.parametrize("pattern", ["*.nbi", "*.nbc"])
@pytest.mark.parametrize("kept_fraction", [0, 0.5])
def test_truncated_cache_is_rebuilt(cache_directory, caplog, pattern, kept_fraction):
    compilation.compile_entry_point(add_to_total, Accumulator(np.ones(1)), 2.0)
    (path,) = cache_directory.rglob(pattern)
    content = path.read_bytes()
    path.write_bytes(content[: int(kept_fraction * len(content))])
    for _ in range(2):
        clear_in_memory_caches()
        accumulator = Accumulator(np.ones(1))
        entry_point = compilation.compile_entry_point(add_to_total, accumulator, 2.0)
        assert entry_point(accumulator, 2.0) == 3.0
    assert sum("Rebuilding" in message for message in caplog.messages) == 1
    assert path.stat().st_size > len(content) / 2


def test_kernel_runs_if_cache_cannot_be_written(monkeypatch):
    def raise_disk_full(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(numba.core.caching.IndexDataCacheFile, "save", raise_disk_full)
    accumulator = Accumulator(np.ones(1))
    assert compilation.compile_entry_point(add_to_total, accumulator, 2.0)(accumulator, 2.0) == 3.0
