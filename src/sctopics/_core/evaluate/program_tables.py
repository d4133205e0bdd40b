"""Genes x programs tables with unknown values, such as each program's top genes."""

import numpy as np

from ..types import Floats

#: A gene's value in a program that does not list it, relative to the programs that do: for the
#: rarest and for the most abundant genes. A rare gene needs a high fold change to be listed.
_RARE_GENE_RATIO, _ABUNDANT_GENE_RATIO = 0.1, 0.8


def is_mostly_known(table: Floats) -> bool:
    """Test whether fewer than half of the values of `table` are NaN."""
    return bool(np.isnan(table).mean() < 0.5)


def impute_unknown_values(table: Floats) -> Floats:
    """Replace each NaN of `table`, and return gene probabilities. Each row needs a known value.

    The estimate is the mean of the gene's known values, times a ratio to the power of its fraction
    of unknown values. So an isolated NaN gets about that mean, and a marker stays a marker.
    """
    is_unknown = np.isnan(table)
    # Lists of top genes hold different fractions of their programs, so they keep their common
    # scale. Otherwise the scale of each column is arbitrary.
    if has_free_scales := is_mostly_known(table):
        table = table / np.nanmean(table, axis=0)
    means = np.nanmean(table, axis=1, keepdims=True)
    abundances = means / (means + 2 * means.mean())
    ratios = _RARE_GENE_RATIO + (_ABUNDANT_GENE_RATIO - _RARE_GENE_RATIO) * abundances
    table = np.where(is_unknown, means * ratios ** is_unknown.mean(axis=1, keepdims=True), table)
    return table / (table.sum(axis=0) if has_free_scales else table.sum(axis=0).max())


def is_truncated(table: Floats) -> bool:
    """Test whether the zeros of `table` may stand for genes that a program does not list.

    Either all programs list equally many genes, or even abundant genes are mostly 0. A
    factorization has zeros mainly in rare genes, and in different numbers per program.
    """
    is_zero = table == 0
    if np.isnan(table).any() or not is_zero.any():
        return False
    n_listed = (~is_zero).sum(axis=0)
    if n_listed.min() >= 0.98 * n_listed.max() and is_zero[table.any(axis=1)].mean() > 0.2:
        return True
    return bool(np.average(is_zero.mean(axis=1), weights=table.max(axis=1)) > 0.5)
