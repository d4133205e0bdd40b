"""The genes that a query shares with a reference, and validation of that overlap."""

from typing import Any, NamedTuple

import numpy as np
from anndata import AnnData

from .._arguments import format_names, warn_user
from .._core.evaluate.agreement import is_shuffled
from .._core.progress import logger
from .._core.types import Floats, Integers, Mask
from .._input import is_numbered
from .._input._gene_names import explain_name_mismatch, match_gene_names
from .._store import Programs

#: A reference with fewer numbered genes is a toy example, whose row numbers serve as names.
_MIN_NUMBERED_GENES = 10
_ROW_NUMBER_ERROR = (
    "The genes have numbers for names, and adata and the reference number them differently: {}. "
    "Set var_names on both sides to gene symbols or ids."
)


class GeneOverlap(NamedTuple):
    """The genes that a query shares with a reference's model."""

    #: The query's genes in use, and the reference's row index for each.
    query_mask: Mask
    reference_indices: Integers
    is_by_row_number: bool = False

    def align_to_query(self, values: np.ndarray, fill: float = 0.0) -> Any:
        """Return the reference's per-gene `values` in the query's order, `fill` elsewhere."""
        aligned = np.full((len(self.query_mask), *values.shape[1:]), fill, values.dtype)
        aligned[self.query_mask] = values[self.reference_indices]
        return aligned

    def select_genes(self, genes: Mask) -> GeneOverlap:
        """Return the overlap restricted to `genes`, a mask over the shared genes."""
        mask = self.query_mask.copy()
        mask[self.query_mask] = genes
        return self._replace(query_mask=mask, reference_indices=self.reference_indices[genes])

    def compute_coverage(self, programs: Programs) -> Floats:
        """Return the fraction of each topic's probability mass in the shared genes."""
        probabilities, seen = programs.fit.require_gene_probabilities(), programs.is_observed
        shared_mass = (
            np.bincount(self.reference_indices, minlength=len(seen)) * seen
        ) @ probabilities
        return np.minimum(shared_mass / np.maximum(seen @ probabilities, 1e-300), 1)


def find_gene_overlap(
    adata: AnnData, programs: Programs, gene_mask: Mask, min_overlap: float
) -> GeneOverlap:
    """Match the `allowed` genes of `adata` to the model's. Raise below `min_overlap`."""
    matches = match_gene_names(
        adata.var, programs.var, query_mask=gene_mask, target_mask=programs.is_observed
    )
    n_query, n_reference = adata.n_vars, len(programs.var)
    are_numbered = is_numbered(matches.query_names), is_numbered(matches.target_names)
    if all(are_numbered) and n_query != n_reference >= _MIN_NUMBERED_GENES:
        raise ValueError(_ROW_NUMBER_ERROR.format(f"{n_query:,} genes against {n_reference:,}"))
    rows = matches.get_unique_indices()
    mask = gene_mask & np.append(programs.fit.gene_mask, False)[rows]
    overlap = GeneOverlap(mask, rows[mask], any(are_numbered))
    is_in_model = np.append(programs.is_observed, False)[matches.query_codes]
    if error := _describe_low_overlap(programs, overlap, min_overlap):
        if is_in_model.sum() > 2 * (is_in_model & gene_mask).sum():
            raise ValueError(f"{error} mask_var leaves out most of the shared genes.")
        if (matches.query_codes >= 0).mean() > 0.5:
            raise ValueError(
                f"{error} The names agree, as after selecting variable genes. Project all genes "
                "(see adata.raw), or lower min_overlap for a panel."
            )
        cause = explain_name_mismatch(adata.var, programs.var, "adata", "the reference")
        raise ValueError(f"{error} {cause}")
    if (is_excluded := gene_mask & ((is_in_model & (rows < 0)) | matches.is_ambiguous)).any():
        warn_user(
            "Genes whose name is repeated or ambiguous in adata or the reference are excluded: "
            f"{format_names(matches.query_names[is_excluded].unique())}. Add gene ids to var."
        )
    if message := matches.describe_case_mismatch():
        logger.warning(message)
    return overlap


def check_numbered_genes(
    adata: AnnData, programs: Programs, overlap: GeneOverlap, gene_totals: Floats
) -> None:
    """Raise if genes were matched by row number, and `gene_totals` contradict that match."""
    probabilities = programs.fit.require_gene_probabilities()[overlap.reference_indices]
    if overlap.is_by_row_number and is_shuffled(gene_totals, probabilities):
        raise ValueError(_ROW_NUMBER_ERROR.format("the abundant genes differ"))


def report_overlap(programs: Programs, overlap: GeneOverlap, min_overlap: float) -> dict[str, Any]:
    """Validate and log the final overlap, and return its entries for ``params``."""
    if error := _describe_low_overlap(programs, overlap, min_overlap):
        raise ValueError(f"{error} The other genes are all 0. Lower min_overlap for a panel.")
    coverage, n_genes = overlap.compute_coverage(programs), int(programs.is_observed.sum())
    if len(overlap.reference_indices) < n_genes:
        logger.warning(_describe_overlap(programs, overlap))
    if (is_low := coverage < min_overlap).any():
        warn_user(
            f"The shared genes cover under {min_overlap:.0%} of the topics "
            f"{format_names(np.array(programs.fit.labels)[is_low])}. Their proportions are "
            "unreliable."
        )
    gene_counts = {"n_shared_genes": len(overlap.reference_indices), "n_reference_genes": n_genes}
    return gene_counts | {"overlap": float(coverage.mean())}


def _describe_overlap(programs: Programs, overlap: GeneOverlap) -> str:
    seen = programs.is_observed
    return (
        f"adata has {seen[overlap.reference_indices].sum():,} of the {seen.sum():,} genes of the "
        f"reference's model, which cover {overlap.compute_coverage(programs).mean():.1%} of its "
        "gene probabilities."
    )


def _describe_low_overlap(
    programs: Programs, overlap: GeneOverlap, min_overlap: float
) -> str | None:
    if (coverage := overlap.compute_coverage(programs).mean()) >= min_overlap and coverage > 0:
        return None
    return f"{_describe_overlap(programs, overlap)} That is below min_overlap={min_overlap:g}."
