"""Dense array helpers used by several layers."""

import numpy as np

from .types import Floats


def normalize_rows(values: Floats) -> Floats:
    """Scale each row to sum to 1, unless it is all 0."""
    return values / np.maximum(values.sum(axis=1, keepdims=True), 1e-300)
