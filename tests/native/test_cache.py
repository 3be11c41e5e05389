"""The kernel cache, on a package of small kernels that is imported again for each simulated run."""

import importlib
import os
import sys
from pathlib import Path

import pytest
from numba.core import config

from gradcast.native import cache

pytestmark = pytest.mark.skipif(sys.platform == "win32", reason="the tests set POSIX permissions")
SOURCES = {
    "__init__": "",
    "constants": "OFFSET = 100",
    "inner": "from gradcast.native import kernel_inline\n@kernel_inline\ndef get_term(): return 1",
    "middle": "from gradcast.native import kernel_helper\nfrom sample_kernels.inner import get_term\n"
    "@kernel_helper\ndef double_term(): return 2 * get_term()",
    "unrelated": "from gradcast.native import kernel\n@kernel\ndef get_zero(): return 0",
    "outer": "from gradcast.native import kernel\nfrom sample_kernels import unrelated\n"
    "from sample_kernels.constants import OFFSET\nfrom sample_kernels.middle import double_term\n"
    "@kernel\ndef compute_sum(): return OFFSET + double_term()",
}


@pytest.fixture
def package_directory(tmp_path, monkeypatch):
    (directory := tmp_path / "sample_kernels").mkdir()
    for name, source in SOURCES.items():
        (directory / f"{name}.py").write_text(source)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    monkeypatch.setattr(config, "CACHE_DIR", "")
    monkeypatch.setenv("HOME", os.devnull)
    monkeypatch.delenv("XDG_CACHE_HOME", raising=False)
    return directory


def run_kernel():
    """Import the package as a new process would, and return (result, whether it was loaded from the cache)."""
    for name in [name for name in sys.modules if name.startswith("sample_kernels")]:
        del sys.modules[name]
        cache._functions_by_module.pop(name, None)
    cache._hash_source.cache_clear()
    kernel = importlib.import_module("sample_kernels.outer").compute_sum
    return kernel(), bool(kernel.stats.cache_hits)


def test_only_a_change_of_inlined_code_or_constants_recompiles(package_directory):
    assert run_kernel() == (102, False)
    os.utime(package_directory / "inner.py", (0, 0))
    (package_directory / "unrelated.py").write_text(SOURCES["unrelated"] + " + 1")
    assert run_kernel() == (102, True)
    (package_directory / "__pycache__" / f"deleted.kernel-7.{cache._PYTHON_TAG}.nbi").touch()
    (package_directory / "inner.py").write_text(SOURCES["inner"] + " + 2")
    assert run_kernel() == (106, False)
    (package_directory / "constants.py").write_text("OFFSET = 200")
    assert run_kernel() == (206, False)
    assert len(list((package_directory / "__pycache__").iterdir())) == 1


def test_read_only_cache_is_used_and_not_written(package_directory, monkeypatch):
    run_kernel()
    monkeypatch.setattr(cache, "_is_writable", lambda _: False)  # permissions do not restrict root
    assert run_kernel() == (102, True)
    (package_directory / "constants.py").write_text("OFFSET = 200")
    assert [run_kernel(), run_kernel()] == [(202, False)] * 2


def test_kernel_runs_without_any_cache_directory(package_directory):
    (package_directory / "__pycache__").touch()
    assert run_kernel() == (102, False)


@pytest.mark.parametrize(("pattern", "mode"), [("__pycache__", 0o777), ("__pycache__", 0o775), ("*/*.nbc", 0o666)])
def test_entry_that_other_users_can_write_is_not_loaded(package_directory, pattern, mode):
    run_kernel()
    next(package_directory.glob(pattern)).chmod(mode)
    assert run_kernel() == (102, False)


def test_damaged_entry_is_replaced(package_directory):
    run_kernel()
    next(package_directory.glob("*/*.nbc")).write_bytes(b"truncated")
    assert [run_kernel(), run_kernel()] == [(102, False), (102, True)]


def test_no_kernel_uses_numbas_own_cache():
    source_paths = Path(cache.__file__).parents[1].rglob("*.py")
    assert [path.name for path in source_paths if "njit(cache=True" in path.read_text(encoding="utf-8")] == []
