"""The cache of compiled kernels, on a small package that each test writes and imports."""

import importlib
import inspect
import logging
import shutil
import sys
from pathlib import Path

import numba
import numpy as np
import pytest
from numba.core.caching import NullCache
from numba.core.codegen import JITCPUCodegen
from numba.core.compiler import CompileResult

from sctopics._core.simd import kernel_cache, vector
from sctopics._core.simd.jit import inlined, kernel

IMPORTS = "from sctopics._core.simd.jit import inlined, kernel\n"
FILES = {
    "__init__.py": "",
    "deep/__init__.py": "",
    "deep/scale.py": "SCALE = 2\nUNUSED = 0\ndef compute_offset(): return 0",
    "deep/shift.py": "SHIFT = 100",
    "deep/bias.py": "def get_bias(): return 1000",
    "pair.py": "import collections\nPair = collections.namedtuple('Pair', 'used unused')",
    "driver.py": "def prepare_input(): return 3",
    "deep/inner.py": IMPORTS
    + """
from .scale import SCALE, compute_offset
@inlined
def scale(x): return SCALE * x + OFFSET + 0
OFFSET = compute_offset()
""",
    "deep/intrinsics.py": """
from numba.extending import intrinsic
from .bias import get_bias
@intrinsic
def add_bias(typing_context, x):
    return x(x), lambda _, builder, __, values: builder.add(values[0], values[0].type(get_bias()))
""",
    "middle.py": IMPORTS
    + """
from .deep import shift
from .deep.inner import scale
@inlined
def add_shift(x): return scale(x) + shift.SHIFT
""",
    "top.py": IMPORTS
    + """
from .deep.intrinsics import add_bias
from .driver import prepare_input
from .middle import add_shift
@kernel
def run(pair): return add_bias(add_shift(pair.used))
""",
}


class ToyPackage:
    def __init__(self, root):
        self.root = root
        for name, text in FILES.items():
            (root / "toy" / name).parent.mkdir(parents=True, exist_ok=True)
            (root / "toy" / name).write_text(text)

    def edit_file(self, name, old, new):
        path = self.root / "toy" / name
        assert old in path.read_text()
        path.write_text(path.read_text().replace(old, new))

    def import_kernel_module(self):
        """Import the package as a new process would."""
        for name in [name for name in sys.modules if name.partition(".")[0] == "toy"]:
            del sys.modules[name]
        with pytest.MonkeyPatch.context() as patch:
            patch.syspath_prepend(self.root)
            patch.setattr(sys, "dont_write_bytecode", True)
            importlib.import_module("toy.pair")
            return importlib.import_module("toy.top")

    def run_kernel(self, module=None):
        """Return the kernel's result, and whether it had to be compiled."""
        module = module or self.import_kernel_module()
        return module.run(sys.modules["toy.pair"].Pair(3, 5)), bool(module.run.stats.cache_misses)


@pytest.fixture
def cache_directory(tmp_path, monkeypatch):
    monkeypatch.setattr(numba.config, "CACHE_DIR", str(tmp_path / "cache"))
    kernel_cache._log_once.cache_clear()
    return tmp_path / "cache" / "sctopics"


@pytest.fixture
def package(tmp_path, cache_directory):
    package = ToyPackage(tmp_path / "first")
    assert package.run_kernel() == (1106, True)
    return package


def test_installation_path_and_edits_outside_kernel_modules_do_not_recompile(package, tmp_path):
    other_package = ToyPackage(tmp_path / "second")
    other_package.edit_file("driver.py", "return 3", "return 4")
    other_package.edit_file("deep/scale.py", "UNUSED = 0", "UNUSED = 1")
    assert other_package.run_kernel() == (1106, False)


def test_constant_patched_at_run_time_is_not_cached_under_the_original_key(package):
    module = package.import_kernel_module()
    sys.modules["toy.deep.inner"].SCALE = 3
    assert package.run_kernel(module) == (1109, True)
    assert package.run_kernel() == (1106, False)


def test_closures_of_one_function_do_not_share_code(cache_directory):
    def create_kernel(value):
        return kernel(lambda: value)

    assert [create_kernel(value)() for value in (1, 2)] == [1, 2]


@pytest.mark.parametrize(
    ("name", "old", "new", "expected"),
    [
        ("deep/inner.py", "+ 0", "+ 1", 1107),
        ("deep/scale.py", "SCALE = 2", "SCALE = 3", 1109),
        ("deep/shift.py", "SHIFT = 100", "SHIFT = 200", 1206),
        ("deep/scale.py", "return 0", "return 4", 1110),
        ("deep/bias.py", "1000", "2000", 2106),
        ("deep/intrinsics.py", "builder.add", "builder.sub", -894),
        ("pair.py", "used unused", "unused used", 1110),
    ],
)
def test_change_in_any_dependency_recompiles(package, name, old, new, expected):
    package.edit_file(name, old, new)
    assert package.run_kernel() == (expected, True)


def test_process_running_during_upgrade_saves_under_the_old_key(cache_directory, tmp_path):
    package = ToyPackage(tmp_path)
    old_module = package.import_kernel_module()
    package.edit_file("deep/intrinsics.py", "builder.add", "builder.sub")
    assert package.run_kernel(old_module) == (1106, True)
    assert package.run_kernel() == (-894, True)


@pytest.mark.parametrize(
    "corrupt",
    [lambda _: b"", lambda data: data[:-9], lambda data: data[:999] + bytes(50) + data[1049:]],
    ids=["empty", "truncated", "zeroed"],
)
def test_corrupt_cache_file_is_replaced(package, cache_directory, corrupt):
    (path,) = cache_directory.iterdir()
    path.write_bytes(corrupt(path.read_bytes()))
    assert package.run_kernel() == (1106, True)
    assert package.run_kernel() == (1106, False)


def test_cache_key_includes_processor_and_compiler_settings(package, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(JITCPUCodegen, "magic_tuple", lambda _: ("other", "processor", ""))
        assert package.run_kernel() == (1106, True)
    with monkeypatch.context() as patch:
        patch.setattr(numba.config, "BOUNDSCHECK", not numba.config.BOUNDSCHECK)
        assert package.run_kernel() == (1106, True)
    assert package.run_kernel() == (1106, False)


def test_full_disk_is_logged_and_leaves_no_file(package, cache_directory, monkeypatch, caplog):
    def write_partially(path, content):
        path.write_text("part")
        raise OSError(28, "No space left on device")

    shutil.rmtree(cache_directory)
    monkeypatch.setattr(Path, "write_bytes", write_partially)
    with caplog.at_level(logging.INFO, "sctopics"):
        assert package.run_kernel() == (1106, True)
    assert "NUMBA_CACHE_DIR" in caplog.text
    assert not list(cache_directory.iterdir())


def test_read_only_installation_uses_the_user_cache_directory(tmp_path, monkeypatch):
    # Unlike permissions, a file at the directory's path also blocks root.
    (tmp_path / "__pycache__").touch()
    monkeypatch.setattr(kernel_cache, "_PACKAGE_CACHE_DIRECTORY", tmp_path / "__pycache__")
    monkeypatch.setattr(kernel_cache, "user_cache_path", lambda *_, **__: tmp_path / "home")
    monkeypatch.setattr(numba.config, "CACHE_DIR", "")
    package = ToyPackage(tmp_path)
    assert [package.run_kernel(), package.run_kernel()] == [(1106, True), (1106, False)]
    assert len(list(tmp_path.glob("home/*"))) == 1


def test_private_numba_interfaces_are_unchanged():
    """pyproject.toml caps numba's version because of these. The tests above cover their use."""
    assert isinstance(numba.njit(lambda: 0)._cache, NullCache)
    assert list(inspect.signature(NullCache.load_overload).parameters)[1:] == [
        "sig",
        "target_context",
    ]
    assert list(inspect.signature(NullCache.save_overload).parameters)[1:] == ["sig", "cres"]
    assert callable(CompileResult._reduce)
    assert callable(CompileResult._rebuild)
    _, _, cpu_features = numba.njit(lambda: 0).targetctx.codegen().magic_tuple()
    assert cpu_features == vector._CPU_FEATURES


def test_inlined_functions_have_no_reference_counting():
    allocate_array = inlined(lambda: len(np.empty(1)))
    with pytest.raises((RuntimeError, numba.TypingError), match="NRT"):
        numba.njit(lambda: allocate_array())()
