"""The stored gene-set scores."""

from collections.abc import Iterable

import numpy as np
import pandas as pd
from anndata import AnnData

from .._docstrings import fill_docstring
from .._input._gene_names import find_symbol_column
from .._store import StoredResult, get_gene_labels, resolve_result


@fill_docstring
def annotate_topics(
    adata: AnnData,
    topics: str | Iterable[str] | None = None,
    *,
    key: str = "topics",
    annotation_key: str | None = None,
) -> pd.DataFrame:
    """Return the table of :func:`sctopics.tl.annotate_topics`, unless it is outdated.

    Parameters
    ----------
    $adata.result, $topics.table, $key, $annotation_key

    $returns.table
        A row per ``topic`` (its label) and ``gene_set``. A topic's clear sets come first, and
        then the others, each by descending score.

        ``score``
            The t-value of decoupler's linear model. Use it to compare sets, not as a test.
        ``pvalue``, ``padj``
            The exact test of the topic's top genes, and Bonferroni's adjustment over the sets.
        ``n_genes``, ``n_top``, ``genes``
            How many of the set's genes the fit has, how many of those are among the topic's top
            100, and their current names, best first.
        ``clear``
            Whether the set qualifies as a label: ``padj`` is under 0.005, and the set has 5 of the
            top 10 genes or 40% of the top 25, 50 or 100, or 40% of the set is among those.

    $examples.groups
    >>> st.tl.annotate_topics(adata, {"B": ["MS4A1", "CD79A", "CD79B", "BANK1", "BLK"]})
    >>> st.get.annotate_topics(adata).query("clear")["topic"].tolist()
    ['CD19+ B']
    """
    result = resolve_result(adata, "tl.annotate_topics", key=key, name=annotation_key)
    fit, table = result.fit, result.entry["table"]
    if "row" in result.gene_fields:
        table = table.assign(genes=_format_current_genes(adata, result))
    indices = fit.get_topic_indices(topics)
    table = table.astype(dict.fromkeys(["topic", "gene_set", "genes"], str))
    table["topic"] = pd.Index(fit.ids)[indices].get_indexer(table["topic"])
    table = table[table["topic"] >= 0].sort_values(
        ["topic", "clear", "score"], ascending=[True, False, False], ignore_index=True
    )
    return table.assign(topic=pd.Index(fit.labels)[indices][table["topic"]])


def _format_current_genes(adata: AnnData, result: StoredResult) -> list[str]:
    """Return the column "genes" with current names. A dropped gene keeps its stored name."""
    members, column = result.entry["members"], result.entry["params"].get("gene_symbols")
    column = column if column in adata.var.columns else find_symbol_column(adata)
    labels = dict(zip(result.gene_fields["row"], get_gene_labels(adata, column), strict=True))
    names = np.array([labels.get(row, name) for row, name in members.to_numpy()], dtype=object)
    return list(map(", ".join, np.split(names, result.entry["table"]["n_top"].cumsum()[:-1])))
