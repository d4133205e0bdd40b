"""Matching of gene sets to the genes of an AnnData."""

from typing import NamedTuple

import numpy as np
import pandas as pd
from anndata import AnnData

from .._arguments import format_names, warn_user
from .._core.progress import logger
from .._core.types import Floats, Integers, Mask
from .._store import get_gene_labels
from ._gene_names import explain_name_mismatch, iterate_gene_matches
from ._gene_set_tables import GeneSets as GeneSets
from ._gene_set_tables import read_gene_sets

#: Even a targeted panel matches this fraction of either its own genes or those of the sets.
_MIN_SHARED_FRACTION = 0.1


class GeneSet(NamedTuple):
    """The members of a gene set that are in `var`."""

    #: Ascending indices into `var`. May be empty.
    genes: Integers
    #: Non-zero, and 1 by default.
    weights: Floats


def match_gene_sets(
    adata: AnnData,
    gene_sets: GeneSets,
    *,
    gene_symbols: str | None = None,
    mask: Mask | None = None,
) -> dict[str, GeneSet]:
    """Return every set, in input order, with its genes that `mask` selects.

    `gene_symbols` restricts matching to that column. A repeated symbol selects all its genes.
    """
    var = adata.var if gene_symbols is None else get_gene_labels(adata, gene_symbols)
    table = read_gene_sets(gene_sets, var)
    set_genes = pd.Index(table["target"].unique(), dtype=object)
    matches = list(iterate_gene_matches(set_genes, var, mask))
    gene_indices = pd.concat(
        pd.DataFrame({"target": set_genes, "code": match.query_codes})
        .query("code >= 0")
        .merge(pd.DataFrame({"gene": np.arange(adata.n_vars), "code": match.target_codes}))
        for match in matches
    )
    n_matched = gene_indices["target"].nunique()
    if n_matched < _MIN_SHARED_FRACTION * min(len(set_genes), adata.n_vars):
        message = (
            f"adata has {n_matched:,} of the {len(set_genes):,} genes in gene_sets. "
            f"{explain_name_mismatch(var, set_genes, 'adata', 'gene_sets')}"
        )
        if not n_matched:
            raise ValueError(message)
        warn_user(message)
    if (is_ambiguous := np.any([match.is_ambiguous for match in matches], axis=0)).any():
        warn_user(
            f"The genes {format_names(set_genes[is_ambiguous])} of gene_sets match several "
            "spellings in adata, and are excluded. Spell them exactly as adata does."
        )
    if case_message := matches[0].describe_case_mismatch():
        logger.info(case_message)

    if mask is not None:
        gene_indices = gene_indices[mask[gene_indices["gene"]]]
    members = table.merge(gene_indices, on="target").drop_duplicates(["source", "gene"])
    members = members.sort_values("gene")
    rows = members.groupby("source").indices
    genes, weights = members["gene"].to_numpy(), members["weight"].to_numpy()
    return {
        name: GeneSet(genes[rows.get(name, [])], weights[rows.get(name, [])])
        for name in table["source"].unique()
    }
