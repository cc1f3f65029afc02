"""The kernel cache key covers exactly the source files that a kernel is compiled from."""

import importlib
import re
import sys
from pathlib import Path

import pytest

import streamens
from streamens.jit import cache_key

PACKAGE_NAME = "streamens.cache_key_fixture"
POOL_SOURCE = """\
from typing import NamedTuple
class Pool(NamedTuple):
    inner: tuple
"""
SOURCES = {
    "__init__": "",
    "kernel": f"""\
from {PACKAGE_NAME} import submodule as alias
from {PACKAGE_NAME}.direct import (
    DIRECT,
    TRANSITIVE,
)
def run_kernel(pool): ...
""",
    "submodule": "",
    "direct": f"from {PACKAGE_NAME}.transitive import TRANSITIVE\nDIRECT = 1\n",
    "transitive": "TRANSITIVE = 1\n",
    "pool": f"from {PACKAGE_NAME}.pool_dependency import SIZE\n{POOL_SOURCE}",
    "pool_dependency": "SIZE = 1\n",
    "nested_pool": POOL_SOURCE,
    "unrelated": "",
}


@pytest.fixture
def modules(tmp_path, monkeypatch):
    """Import `SOURCES` from a temporary subpackage of streamens, and yield the modules by name."""
    package_directory = tmp_path / PACKAGE_NAME.removeprefix("streamens.")
    package_directory.mkdir()
    for name, source in SOURCES.items():
        (package_directory / f"{name}.py").write_text(source)
    monkeypatch.setattr(streamens, "__path__", [*streamens.__path__, str(tmp_path)])
    yield {
        name: importlib.import_module(f"{PACKAGE_NAME}.{name}")
        for name in SOURCES.keys() - {"__init__"}
    }
    for name in [name for name in sys.modules if name.startswith(PACKAGE_NAME)]:
        del sys.modules[name]
    delattr(streamens, package_directory.name)


def compute_key(modules):
    """Compute the key as a new process would, without the memoized file hashes."""
    cache_key._read_module.cache_clear()
    pool = modules["pool"].Pool(modules["nested_pool"].Pool(()))
    return cache_key.hash_kernel_sources(modules["kernel"].run_kernel, [pool, 1])


def edit_module(module):
    with Path(module.__file__).open("a") as file:
        file.write("EDITED = True\n")


@pytest.mark.parametrize(
    "module_name",
    ["kernel", "submodule", "direct", "transitive", "pool", "pool_dependency", "nested_pool"],
)
def test_editing_dependency_changes_key(modules, module_name):
    original_key = compute_key(modules)
    edit_module(modules[module_name])
    assert compute_key(modules) != original_key


def test_editing_unrelated_module_preserves_key(modules):
    original_key = compute_key(modules)
    edit_module(modules["unrelated"])
    assert compute_key(modules) == original_key


def test_kernel_packages_use_only_the_import_form_that_the_key_parses():
    package_directory = Path(streamens.__file__).parent
    unparsed_import = re.compile(r"^(import streamens|from \.)", re.MULTILINE)
    paths = [
        path
        for package in ("jit", "data", "members", "models", "evaluation")
        for path in (package_directory / package).rglob("*.py")
    ]
    assert paths
    assert [path for path in paths if unparsed_import.search(path.read_text("utf-8"))] == []
