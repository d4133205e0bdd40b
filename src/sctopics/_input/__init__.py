"""Finding an AnnData's counts, validating them, and describing invalid ones."""

# ruff: noqa: F401

from ._artifacts import read_screened_counts
from ._counts import (
    check_counts_unchanged,
    check_mask,
    find_gene_features,
    read_counts,
    read_counts_and_factorization,
    resolve_mask,
    warn_empty_cells,
)
from ._names import is_numbered
from ._sources import locate_matrix
