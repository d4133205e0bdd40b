"""Differential expression as a topics x genes table."""

from collections.abc import Iterable

import numpy as np
import pandas as pd
from anndata import AnnData

from .._arguments import check_choice
from .._docstrings import fill_docstring
from .._store import get_gene_labels
from ._differential_expression import Contrast, read_de_table


@fill_docstring
def gene_scores(
    adata: AnnData,
    topic: str | Iterable[str] | None = None,
    *,
    key: str = "topics",
    de_key: str | None = None,
    contrast: Contrast | None = None,
    score: str = "z",
    gene_symbols: str | None = None,
) -> pd.DataFrame:
    """Return one signed score per topic and gene, in the form that decoupler takes.

    Pass the table as ``data`` to a method such as ``decoupler.mt.ulm``. A gene scores in
    every topic in which it is upregulated.

    Parameters
    ----------
    $adata.de
    topic
        The id or label of one topic, or several. By default, all but the reference topic of
        the contrast, if it has one.
    $key, $de_key
    contrast
        As in :func:`differential_expression`. By default ``"null"``, or ``"topic"`` if the test
        had a reference.
    score
        The column to use: ``"z"``, ``"lfc"``, ``"lfc_unshrunk"`` or ``"lfc_mle"``.
    $gene_symbols

    $returns.table
        Topics (by label) x genes, with no missing value and no repeated name. Genes with no
        counts are left out. Of genes that share a name, the one with most counts is kept.
        What could not be tested scores 0.

    $examples.groups
    >>> st.tl.differential_expression(adata)
    >>> st.get.gene_scores(adata)["CD79A"].idxmax()
    'CD19+ B'
    """
    check_choice("score", score, ("z", "lfc", "lfc_unshrunk", "lfc_mle"))
    stored = read_de_table(adata, topic, key, de_key, contrast, prefer_null=True)
    table, reference = stored.table, stored.reference
    labels = table["topic"].cat.categories
    n_genes = len(table) // len(labels)
    names = get_gene_labels(adata, gene_symbols, raw=stored.use_raw)[table.index[:n_genes]]
    expression = table["null_rate"].to_numpy()[:n_genes]
    order = np.argsort(-expression, kind="stable")
    gene_indices = np.sort(order[~names[order].duplicated() & (expression[order] > 0)])
    values = table[score].where(table["note"] == "", 0) if "note" in table else table[score]
    values = values.to_numpy().reshape(len(labels), n_genes)[:, gene_indices]
    scores = pd.DataFrame(values, labels.rename("topic"), names[gene_indices].rename("gene"))
    if topic is not None and reference in labels:
        raise ValueError(f"{reference!r} is the reference of this contrast, so it has no scores.")
    return scores.loc[labels != reference]
