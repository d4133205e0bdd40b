"""Translate entries of uns from format 1 (sctopics 0.2) on reading."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from ._fit import Fit

#: Format 1 stored no kind, so it is inferred from these keys. The first match applies.
_REQUIRED_KEYS = {
    "fit": {"model", "topics"},
    "tl.select_n_topics": {"recommended"},
    "tl.check_model": {"fit", "n_genes"},
    "tl.differential_abundance": {"fit", "samples"},
    "tl.differential_expression": {"fit"},
}
#: Format 1 listed the parts of fits only.
_PARTS = {"tl.check_model": ["obsm:", "varm:"], "tl.differential_expression": ["var:_row"]}


def upgrade_entry(entry: Mapping[str, Any]) -> Mapping[str, Any]:
    """Add the ``kind`` and ``parts`` of format 2."""
    for kind, required_keys in _REQUIRED_KEYS.items():
        if required_keys <= entry.keys():
            return {"kind": kind, "parts": _PARTS.get(kind, ()), **entry}
    return {}


def upgrade_row_hashes(entry: Mapping[str, Any], fit: Fit) -> dict[str, str]:
    """Return `fit.hash_rows()` for the axes that are unchanged since `entry` was stored."""
    bits = np.nan_to_num(fit.size_factors).view(np.uint64)
    is_unchanged = {
        "cells": entry.get("fit", entry)["cells"] == f"{len(bits)}-{bits.sum():x}",
        "genes": entry.get("n_genes") == fit.gene_mask.sum(),
    }
    return {axis: value for axis, value in fit.hash_rows().items() if is_unchanged[axis]}
