"""Argument validation and message helpers for the public functions."""

import os
import warnings
from collections.abc import Collection, Iterable, Mapping
from importlib import import_module
from itertools import islice
from numbers import Integral, Real
from pathlib import Path
from types import ModuleType
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

_PACKAGE_PREFIX = f"{Path(__file__).parent}{os.sep}"


def format_names(names: Iterable[object], limit: int = 8) -> str:
    """Format the first `limit` names in quotes, followed by a count of the rest."""
    remaining = iter(names)
    shown = ", ".join(repr(str(name)) for name in islice(remaining, limit))
    n_omitted = sum(1 for _ in remaining)
    return f"{shown} and {n_omitted:,} more" if n_omitted else shown or "none"


def check_choice(name: str, value: object, choices: Collection[str | None]) -> None:
    """Raise ValueError unless `value` is one of `choices`."""
    if not isinstance(value, str | None) or value not in choices:
        valid = ", ".join(map(repr, choices))
        raise ValueError(f"{name}={value!r} is not known. Choose from {valid}.")


def check_integer(name: str, value: object, *, minimum: int = 1) -> int:
    """Return `value` as an int. Raise ValueError unless it is an integer of at least `minimum`."""
    if isinstance(value, bool) or not isinstance(value, Integral) or int(value) < minimum:
        raise ValueError(f"{name} must be an integer of at least {minimum}, not {value!r}.")
    return int(value)


def check_number(
    name: str, value: object, *, low: float = 0, high: float = float("inf"), closed: bool = False
) -> float:
    """Return `value` as a float in (low, high), or in [low, high] if `closed`; else raise."""
    if isinstance(value, Real) and not isinstance(value, bool):
        number = float(value)
        if low < number < high or (closed and low <= number <= high):
            return number
    interval = f"[{low:g}, {high:g}]" if closed else f"({low:g}, {high:g})"
    raise ValueError(f"{name} must be a number in {interval}, not {value!r}.")


def check_shrink(shrink: object) -> bool:
    """Return `shrink` as a bool. fastTopics' values 'ash' and 'none' are accepted too."""
    if isinstance(shrink, bool | np.bool_):
        return bool(shrink)
    if not isinstance(shrink, str | None) or shrink not in ("ash", "none", None):
        raise ValueError(f"shrink must be True or False, not {shrink!r}.")
    return shrink == "ash"


def check_positive_values(
    name: str, value: ArrayLike, length: int, unit: str
) -> NDArray[np.float64]:
    """Broadcast `value`, a positive scalar or one positive number per `unit`, to `length`."""
    values = np.asarray(value)
    if values.shape not in ((), (length,)) or values.dtype.kind not in "iuf":
        raise ValueError(
            f"{name} must be one number, or one per {unit} ({length:,}), "
            f"not {values.dtype} values of shape {values.shape}."
        )
    if (invalid := values[~(np.isfinite(values) & (values > 0))]).size:
        raise ValueError(f"{name} must be positive and finite, but contains {invalid[0]:g}.")
    return np.broadcast_to(values, length).astype(np.float64)


def warn_user(message: str) -> None:
    """Emit a UserWarning that is attributed to the first caller outside this package."""
    warnings.warn(message, UserWarning, skip_file_prefixes=(_PACKAGE_PREFIX,))


def repeat_warnings(params: Mapping[str, Any]) -> None:
    """Emit the warnings that are stored in the `params` of a result."""
    for message in params.get("warnings", ()):
        warn_user(message)


def import_extra(module: str, extra: str) -> ModuleType:
    """Import an optional dependency, or raise ImportError with installation instructions."""
    try:
        return import_module(module)
    except ImportError as error:
        raise ImportError(
            f"This function requires {module}, which the {extra!r} extra installs. "
            f'In the sctopics source directory, run: pip install ".[{extra}]"'
        ) from error
