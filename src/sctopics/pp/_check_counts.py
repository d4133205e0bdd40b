"""Checking counts without fitting."""

from dataclasses import dataclass
from typing import Any

from anndata import AnnData

from .._arguments import format_names
from .._input import read_screened_counts, resolve_mask
from .._store import CountsSource


@dataclass(frozen=True, repr=False)
class CountsReport:
    """The result of `check_counts`."""

    #: The error that a fit would raise, or None.
    problem: str | None
    shape: tuple[int, int]
    n_nonzero: int = 0
    total: float = 0
    empty_cells: tuple[str, ...] = ()
    empty_genes: tuple[str, ...] = ()
    warnings: tuple[str, ...] = ()

    @property
    def ok(self) -> bool:
        """Whether a fit would accept the values."""
        return self.problem is None

    def __bool__(self) -> bool:
        return self.ok

    def __repr__(self) -> str:
        if not self.ok:
            return f"Not ready to fit: {self.problem}"
        lines = [
            f"Ready to fit: {self.shape[0]:,} cells x {self.shape[1]:,} genes, "
            f"{self.total:,.0f} counts in {self.n_nonzero:,} non-zeros."
        ]
        for names, kind, effect in (
            (self.empty_cells, "cells", "get NaN proportions (pp.filter_empty removes them)"),
            (self.empty_genes, "genes", "get probability 0"),
        ):
            if names:
                examples = format_names(names, 5)
                lines.append(f"{len(names):,} empty {kind} will {effect}: {examples}.")
        return "\n".join([*lines, *self.warnings])


def check_counts(
    adata: AnnData,
    *,
    layer: str | None = None,
    use_raw: bool = False,
    mask_var: Any = None,
    allow_fractional: bool = False,
) -> CountsReport:
    """Report whether the values are counts that a topic model can use.

    Every fit runs the same checks, and raises the report's ``problem`` as a `ValueError`.

    Parameters
    ----------
    adata
        Cells x genes.
    layer, use_raw, mask_var, allow_fractional
        As in :func:`~sctopics.tl.fit_topics`.

    Returns
    -------
    A report that prints as text, with the attributes ``ok``, ``problem``, ``shape``,
    ``n_nonzero``, ``total``, ``empty_cells``, ``empty_genes`` and ``warnings``.

    Examples
    --------
    >>> import sctopics as st
    >>> st.pp.check_counts(st.datasets.pbmc68k_counts()).ok
    True
    """
    gene_mask = resolve_mask(adata, mask_var)
    try:
        source = CountsSource(layer, bool(use_raw), bool(allow_fractional))
        counts, gene_mask, warnings = read_screened_counts(adata, source, mask_var)
    except ValueError as error:
        return CountsReport(str(error), (adata.n_obs, int(gene_mask.sum())))
    return CountsReport(
        None,
        counts.shape,
        counts.nnz,
        counts.total,
        tuple(adata.obs_names[counts.cell_totals == 0]),
        tuple(adata.var_names[gene_mask][counts.gene_totals == 0]),
        tuple(warnings),
    )
