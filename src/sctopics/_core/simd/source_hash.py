"""Hashing the source code that a kernel is compiled from.

numba compiles into a kernel every function and constant that it references, from any module. So
the hash covers the kernel's module and, transitively, the modules with compiled code that it
imports. It includes the values of their constants, since those may come from any other module.
"""

import ast
import sys
from enum import Enum, EnumType
from functools import cache
from hashlib import sha256
from importlib.util import resolve_name
from numbers import Number
from pathlib import Path
from types import ModuleType
from typing import Any

import numpy as np
from numba import types

_SCALAR_TYPES = (Number, str, bytes, slice, range, Enum, np.generic, np.dtype, types.Type)


def _get_package(value: Any) -> str:
    name = value.__name__ if isinstance(value, ModuleType) else getattr(value, "__module__", "")
    return str(name).partition(".")[0]


@cache
def _uses_numba(module: ModuleType) -> bool:
    values = vars(module).values()
    return any("numba" in (_get_package(value), _get_package(type(value))) for value in values)


@cache
def _read_module(module: ModuleType) -> tuple[str, list[ModuleType]]:
    """Return the hash of the module's file, and the modules that its compiled code depends on."""
    source = Path(str(module.__file__)).read_bytes()
    dependencies = [value for value in vars(module).values() if isinstance(value, ModuleType)]
    for node in ast.parse(source).body:
        if isinstance(node, ast.ImportFrom):
            name = resolve_name("." * node.level + (node.module or ""), module.__package__)
            # An intrinsic can call any Python function while it generates code.
            if "intrinsic" in vars(module) or _uses_numba(sys.modules[name]):
                dependencies.append(sys.modules[name])
    packages = _get_package(module), __name__.partition(".")[0]
    return sha256(source).hexdigest(), [x for x in dependencies if _get_package(x) in packages]


def hash_source_files(root: ModuleType) -> dict[ModuleType, str]:
    """Return the file hash of `root` and of each of its transitive dependencies."""
    hashes, pending = {}, [root]
    while pending:
        if (module := pending.pop()) not in hashes:
            hashes[module], dependencies = _read_module(module)
            pending += dependencies
    return hashes


def compute_cache_key(file_hashes: dict[ModuleType, str], *settings: Any) -> str:
    """Hash the files, the current values of their modules' constants, and `settings`."""
    constants = [
        (name, description)
        for module in file_hashes
        for name, value in vars(module).items()
        if not name.startswith("__") and (description := _describe_constant(value)) is not None
    ]
    content = list(file_hashes.values()), constants, _describe_constant(settings)
    return sha256(repr(content).encode()).hexdigest()


def _describe_constant(value: Any) -> Any:
    """Return an object whose repr identifies the value in any process; None for non-constants."""
    if isinstance(value, tuple | types.BaseTuple):
        tuple_class = getattr(value, "instance_class", type(value))
        return _describe_constant(tuple_class), list(map(_describe_constant, value))
    if isinstance(value, np.ndarray):
        return value.dtype, value.shape, value.tobytes()
    if isinstance(value, EnumType):
        return list(value.__members__.values())
    if isinstance(value, type):
        return value, getattr(value, "_fields", None)
    return value if isinstance(value, _SCALAR_TYPES) else None
