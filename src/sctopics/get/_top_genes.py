"""Each topic's marker genes."""

from collections.abc import Iterable
from typing import Any, Literal, NamedTuple, get_args

import numpy as np
import pandas as pd
from anndata import AnnData

from .._arguments import check_choice, check_integer
from .._core.matrix.counts import build_indicator_matrix
from .._core.model.markers import compute_marker_scores
from .._core.types import Floats, Integers
from .._docstrings import fill_docstring
from .._store import Fit, get_gene_labels, read_fit
from ._differential_expression import mask_significant, read_de_table

Ranking = Literal["distinctive", "probability", "de"]


def score_fit_markers(fit: Fit, genes: Integers) -> Floats:
    """Return `genes` x topics marker scores, positive where a topic upregulates the gene."""
    exposures, factors = fit.loadings.sum(axis=0, keepdims=True), None
    if fit.batches is not None:
        exposures = build_indicator_matrix(fit.batches.codes, len(fit.batches.names)) @ fit.loadings
        factors = fit.batches.factors[genes]
    return compute_marker_scores(fit.require_gene_probabilities()[genes], exposures, factors)


class TopGenes(NamedTuple):
    """The top genes by topic label, as indices into `var`, or into `raw.var` if `raw`."""

    gene_indices: dict[str, Integers]
    fit: Fit
    raw: bool
    #: Genes x all topics: the gene probabilities, or the rates of differential expression.
    expression: Floats


def find_top_genes(
    adata: AnnData, n_genes: int, *, key: str, topics: Any, rank_by: Ranking, de_key: str | None
) -> TopGenes:
    """Rank the genes. With ``rank_by="de"``, a topic can have fewer than `n_genes`."""
    check_choice("rank_by", rank_by, get_args(Ranking))
    n_genes = check_integer("n_genes", n_genes)
    if rank_by == "de":
        result = read_de_table(adata, None, key=key, de_key=de_key, prefer_null=True)
        table, fit, raw = result.table, result.fit, result.use_raw
        levels, scores = np.full((2, (adata.raw if raw else adata).n_vars, len(fit.ids)), np.nan)
        indices = table.index, table["topic"].cat.codes
        levels[indices] = table["rate"]
        scores[indices] = table["z"].where(mask_significant(table) & (table["z"] > 0))
    else:
        fit, raw = read_fit(adata, key), False
        levels = fit.require_gene_probabilities()
        scores, expressed = np.full(levels.shape, np.nan), np.flatnonzero(levels.any(axis=1))
        scores[expressed] = (
            score_fit_markers(fit, expressed) if rank_by == "distinctive" else levels[expressed]
        )
    rows = {
        fit.labels[k]: pd.Series(scores[:, k]).dropna().nlargest(n_genes).index.to_numpy()
        for k in fit.get_topic_indices(topics)
    }
    return TopGenes(rows, fit, raw, levels)


@fill_docstring
def top_genes(
    adata: AnnData,
    n_genes: int = 10,
    *,
    key: str = "topics",
    topics: str | Iterable[str] | None = None,
    gene_symbols: str | None = None,
    rank_by: Ranking = "distinctive",
    de_key: str | None = None,
) -> pd.DataFrame:
    """Return each topic's marker genes, best first.

    Parameters
    ----------
    $adata
    n_genes
        The number of genes per topic.
    $key, $topics.table, $gene_symbols
    rank_by
        ``"distinctive"`` ranks by the fold change against the counts of all other topics, with a
        pseudocount that shrinks rarely detected genes. Related topics can share genes.
        ``"probability"`` ignores the other topics, so ribosomal genes tend to rank first.
        ``"de"`` lists the genes that :func:`~sctopics.tl.differential_expression` finds
        upregulated (``lfsr`` < 0.05), by their z-scores.
    de_key
        The differential expression result, for ``rank_by="de"``.

    Returns
    -------
    One column of genes per topic, headed by its label. With ``rank_by="de"``, missing values fill
    the column of a topic that has too few such genes, or that could not be tested.

    $examples.fit
    >>> st.get.top_genes(adata, 5).shape
    (5, 4)
    """
    top = find_top_genes(adata, n_genes, key=key, topics=topics, rank_by=rank_by, de_key=de_key)
    names = get_gene_labels(adata, gene_symbols, raw=top.raw)
    return pd.DataFrame({label: pd.Series(names[rows]) for label, rows in top.gene_indices.items()})
