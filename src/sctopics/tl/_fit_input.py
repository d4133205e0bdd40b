"""The validated counts and batches that the fitting functions share."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
from anndata import AnnData

from .._arguments import check_integer, format_names
from .._core.matrix.counts import Counts
from .._core.screening.batch_overlap import are_batches_disjoint
from .._core.types import Floats, Mask
from .._input import read_screened_counts
from .._store import CountsSource, read_obs_groups

#: A Newton step's cost per non-zero is quadratic in the number of topics.
MAX_TOPICS = 256
#: Batch factors are a dense genes x batches array.
MAX_BATCH_FACTORS = 10**8
#: Genes with this multiple of a typical gene's total must leave this fraction of the counts to the
#: others. Otherwise single precision cannot resolve the others' terms of the loss.
_DOMINANT_GENE_RATIO, _MIN_OTHER_FRACTION = 1e3, 1e-3

type BatchKey = str | Sequence[str] | None


def check_n_topics(n_topics: object, minimum: int) -> int:
    """Return `n_topics` as an int from `minimum` to `MAX_TOPICS`, or raise."""
    n_topics = check_integer("n_topics", n_topics, minimum=minimum)
    if n_topics > MAX_TOPICS:
        raise ValueError(f"n_topics={n_topics} is above the limit of {MAX_TOPICS}.")
    return n_topics


def serialize_batch_key(batch_key: BatchKey) -> str | list[str] | None:
    """Return `batch_key` as a type that anndata can write."""
    if batch_key is None or isinstance(batch_key, str):
        return batch_key
    return [str(column) for column in np.ravel(np.array(batch_key, object))]


def read_batches(adata: AnnData, batch_key: str | Sequence[str]) -> pd.Categorical:
    """Return each cell's batch: its value in one column of obs, or its combination of several."""
    names = serialize_batch_key(batch_key) or []
    columns = [
        read_obs_groups(adata, name) for name in ([names] if isinstance(names, str) else names)
    ]
    if not columns:
        raise ValueError("batch_key names no column. Pass None for no batches.")
    batches = columns[0]
    if len(columns) > 1:
        combinations, codes = np.unique([x.codes for x in columns], axis=1, return_inverse=True)
        values = (x.categories[indices] for x, indices in zip(columns, combinations, strict=True))
        # The repr of a tuple keeps labels distinct even if they contain a separator.
        labels = pd.Index(map(repr, zip(*values, strict=True)), dtype=object)
        batches = pd.Categorical.from_codes(codes.ravel(), labels)
    if len(batches.categories) * adata.n_vars > MAX_BATCH_FACTORS:
        raise ValueError(
            f"batch_key={batch_key!r} has {len(batches.categories):,} different values, but genes "
            f"x batches must be at most {MAX_BATCH_FACTORS:,}. Pass a column of samples or runs."
        )
    return batches


@dataclass(frozen=True)
class FitInput:
    """The counts of the genes in `gene_mask`, the cells' batches, and warnings about both."""

    counts: Counts
    source: CountsSource
    gene_mask: Mask
    batch_key: str | list[str] | None
    batches: pd.Categorical | None
    warnings: list[str]

    @classmethod
    def from_anndata(
        cls,
        adata: AnnData,
        source: CountsSource,
        mask_var: Any,
        batch_key: BatchKey,
        estimator: str,
    ) -> FitInput:
        """Read and validate the input of a fit by `estimator`."""
        batches = None if batch_key is None else read_batches(adata, batch_key)
        if batches is not None and len(batches.categories) > max(1, adata.n_obs // 2):
            raise ValueError(
                f"batch_key={batch_key!r} has {len(batches.categories):,} different values, but "
                "batches need two cells each on average. Pass a column of samples or runs."
            )
        source = CountsSource(source.layer, bool(source.use_raw), bool(source.allow_fractional))
        counts, gene_mask, warnings = read_screened_counts(adata, source, mask_var)
        if estimator == "mle":
            _check_no_dominant_genes(counts, adata.var_names, gene_mask)
        if batches is not None and are_batches_disjoint(counts, batches.codes):
            warnings.append(
                f"The batches of batch_key={batch_key!r} have almost no cell types in common, so "
                "their batch factors absorb differences between cell types, and topics may merge "
                "unrelated populations. Omit batch_key unless those differences are technical."
            )
        return cls(counts, source, gene_mask, serialize_batch_key(batch_key), batches, warnings)

    def check_capacity(self, n_topics: int) -> None:
        """Raise if fewer than `n_topics` cells or genes have counts."""
        n_cells, n_genes = map(np.count_nonzero, (self.counts.cell_totals, self.counts.gene_totals))
        if n_topics > min(n_cells, n_genes):
            raise ValueError(
                f"n_topics={n_topics} is more than the data can hold: {n_cells:,} cells and "
                f"{n_genes:,} genes have counts. Choose at most {min(n_cells, n_genes)}."
            )

    def expand_to_all_genes(self, values: Floats, fill_value: float = 0.0) -> Floats:
        """Return `values` in float64, with rows of `fill_value` for the excluded genes."""
        if self.gene_mask.all():
            return values.astype(np.float64, copy=False)
        expanded = np.full((len(self.gene_mask), *values.shape[1:]), fill_value, np.float64)
        expanded[self.gene_mask] = values
        return expanded


def _check_no_dominant_genes(counts: Counts, var_names: pd.Index, gene_mask: Mask) -> None:
    totals = counts.gene_totals
    typical_total = max(float(np.median(totals[totals > 0])), counts.shape[0])
    is_dominant = totals > _DOMINANT_GENE_RATIO * typical_total
    if is_dominant.any() and totals[~is_dominant].sum() < _MIN_OTHER_FRACTION * counts.total:
        raise ValueError(
            f"The genes {format_names(var_names[gene_mask][is_dominant])} hold over "
            f"{1 - _MIN_OTHER_FRACTION:.1%} of the counts, so rounding would hide all others from "
            "this fit. Exclude them with mask_var, or use tl.fit_topics with estimator='robust'."
        )
