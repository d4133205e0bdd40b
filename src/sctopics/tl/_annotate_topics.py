"""Labelling of topics from gene sets."""

from collections.abc import Mapping
from types import ModuleType
from typing import Any

import numpy as np
import pandas as pd
from anndata import AnnData
from scipy import sparse

from .._arguments import check_integer, format_names, import_extra
from .._core.evaluate.enrichment import compute_enrichment
from .._core.progress import logger
from .._core.types import Floats, Integers
from .._docstrings import fill_docstring
from .._input._gene_names import find_symbol_column
from .._input._gene_sets import GeneSet, GeneSets, match_gene_sets
from .._store import (
    Fit,
    get_gene_labels,
    read_fit,
    resolve_result,
    store_result,
    validate_result_key,
)
from ..get._top_genes import score_fit_markers

#: Sets per call of decoupler, which allocates a dense genes x sets matrix.
_CHUNK_SIZE = 500


@fill_docstring
def annotate_topics(
    adata: AnnData,
    gene_sets: GeneSets,
    *,
    gene_symbols: str | None = None,
    min_genes: int = 3,
    rename: bool = True,
    key: str = "topics",
    key_added: str | None = None,
    copy: bool = False,
) -> AnnData | None:
    """Score each topic against gene sets, and label the topics where the evidence is clear.

    decoupler's linear model scores the sets on the ranking of :func:`sctopics.get.top_genes`, and
    the hypergeometric test checks their over-representation among the top genes. A topic gets the
    name of its best significant set. This needs the ``annotate`` extra, and no counts.

    Topics that share a set get their ids appended, as in ``"T cell (k2)"``. Custom labels are
    kept. Those from a previous call with the same `key_added` are replaced or removed.

    Parameters
    ----------
    $adata
    gene_sets
        A dict of gene lists, the path of a GMT file, or a table (DataFrame or path) with either
        one column per set or the columns ``source``, ``target`` and optionally ``weight`` or
        ``mor``. Genes may be symbols in any letter case, Ensembl ids or Entrez ids.
    gene_symbols
        The column of ``var`` that names genes as the sets do. By default detected.
    min_genes
        A set with fewer genes in the fit is excluded.
    rename
        Whether to label the topics, or only to store the scores.
    $key
    key_added
        Where to store the result. By default ``f"{key}_annotation"``.
    $copy

    $returns.copy
        Sets ``label`` in ``uns[key]["topics"]``, and ``uns[key_added]`` and
        ``var[f"{key_added}_row"]``, which :func:`sctopics.get.annotate_topics` reads.

    $examples.counts
    >>> st.tl.fit_topics(adata, 6)
    >>> st.tl.annotate_topics(adata, {"Cytotoxic": ["GNLY", "NKG7", "GZMB", "GZMA", "PRF1"]})
    >>> adata.uns["topics"]["topics"]["label"].str.startswith("Cytotoxic").any().item()
    True
    """
    result_key = validate_result_key(adata, "tl.annotate_topics", key, key_added, copy=copy)
    min_genes = check_integer("min_genes", min_genes)
    fit = read_fit(adata, key)
    is_expressed = fit.gene_mask & fit.require_gene_probabilities().any(axis=1)
    if len(fit.ids) < 2:
        raise ValueError(f"Labelling needs at least two topics, but key={key!r} has only one.")
    sets = match_gene_sets(adata, gene_sets, gene_symbols=gene_symbols, mask=is_expressed)
    sets = _filter_by_size(sets, min_genes, int(is_expressed.sum()))
    decoupler = import_extra("decoupler", "annotate")

    genes = np.flatnonzero(is_expressed)
    scores, weights = score_fit_markers(fit, genes), _stack_weights(sets, adata.n_vars)[genes]
    expression = fit.require_gene_probabilities()[genes].max(axis=1)
    tests = compute_enrichment(scores, expression, (weights > 0).astype(int))
    symbols = get_gene_labels(adata, gene_symbols or find_symbol_column(adata)).to_numpy(object)
    members = [genes[rows] for rows in _list_members(tests.top_genes, weights)]
    indices = np.concatenate(members)
    table = pd.DataFrame(
        {
            "topic": np.repeat(fit.ids, len(sets)),
            "gene_set": list(sets) * len(fit.ids),
            "score": _run_ulm(decoupler, scores, weights).ravel(),
            "pvalue": tests.pvalue.ravel(),
            "padj": tests.padj.ravel(),
            "n_genes": [len(gene_set.genes) for gene_set in sets.values()] * len(fit.ids),
            "n_top": tests.n_top.ravel(),
            "genes": [", ".join(symbols[rows]) for rows in members],
        }
    )
    table["clear"] = tests.is_clear.ravel() & (table["score"] > 0)

    topics, labels = fit.topics, _read_previous_labels(adata, key, result_key)
    if rename:
        topics, labels = _assign_labels(fit, table, labels)
    entry = {
        "params": {"gene_symbols": gene_symbols, "min_genes": min_genes, "rename": bool(rename)},
        "table": table.astype(dict.fromkeys(["topic", "gene_set", "genes"], "category")),
        "labels": pd.DataFrame(labels.items(), columns=["topic", "label"]),
        # The `n_top` genes of each table row in turn. "row" identifies a gene after renaming.
        "members": pd.DataFrame({"row": indices, "name": pd.Categorical(symbols[indices])}),
    }
    adata = adata.copy() if copy else adata
    fields: Any = {"topics": topics, "gene_fields": {"row": np.arange(adata.n_vars)}}
    store_result(adata, "tl.annotate_topics", entry, key=key, name=result_key, **fields)
    return adata if copy else None


def _filter_by_size(sets: dict[str, GeneSet], min_genes: int, n_genes: int) -> dict[str, GeneSet]:
    # A set of all genes cannot discriminate between topics.
    valid = {name: sets[name] for name in sets if min_genes <= len(sets[name].genes) < n_genes}
    excluded = format_names(name for name in sets if name not in valid)
    message = f"The sets {excluded} have under min_genes={min_genes} of the fit's genes, or all."
    if not valid:
        raise ValueError(f"{message} Give larger sets, with genes that these cells express.")
    if len(valid) < len(sets):
        logger.info(f"{message} They are excluded.")
    return valid


def _stack_weights(sets: Mapping[str, GeneSet], n_genes: int) -> sparse.csr_array:
    genes, weights = map(np.concatenate, zip(*sets.values(), strict=True))
    indptr = np.cumsum([0, *(len(gene_set.genes) for gene_set in sets.values())])
    return sparse.csc_array((weights, genes, indptr), (n_genes, len(sets))).tocsr()


def _run_ulm(decoupler: ModuleType, scores: Floats, weights: sparse.csr_array) -> Floats:
    """Return the topics x sets t-values of decoupler's univariate linear model."""
    # Indices serve as names, since names may repeat. Only positive marker scores count.
    data = pd.DataFrame(np.maximum(scores.T, 0)).rename(index=str, columns=str)
    nonconstant = data[data.std(axis=1) > 0]
    values = pd.DataFrame(0.0, data.index, np.arange(weights.shape[1]).astype(str))
    for start in range(0, weights.shape[1] if len(nonconstant) else 0, _CHUNK_SIZE):
        chunk = weights[:, start : start + _CHUNK_SIZE].tocoo()
        net = pd.DataFrame({"source": start + chunk.col, "target": chunk.row}).astype(str)
        t_values, _ = decoupler.mt.ulm(
            nonconstant, net.assign(weight=chunk.data), tmin=0, empty=False
        )
        values.loc[t_values.index, t_values.columns] = t_values
    return values.to_numpy()


def _list_members(top_genes: list[Integers], weights: sparse.csr_array) -> list[Integers]:
    """Return, per topic and set, the top genes that have a positive weight."""
    members = [(genes, (weights[genes] > 0).tocsc()) for genes in top_genes]
    return [
        genes[rows]
        for genes, matrix in members
        for rows in np.split(matrix.indices, matrix.indptr[1:-1])
    ]


def _read_previous_labels(adata: AnnData, key: str, result_key: str) -> dict[str, str]:
    """Return {topic id: label} as assigned to this fit by the previous call."""
    try:
        previous = resolve_result(adata, "tl.annotate_topics", key=key, name=result_key)
    except ValueError:
        return {}
    return dict(previous.entry["labels"].to_numpy()) if previous.key == key else {}


def _assign_labels(
    fit: Fit, table: pd.DataFrame, previous: Mapping[str, str]
) -> tuple[pd.DataFrame, dict[str, str]]:
    """Return the relabelled table of topics, and {topic id: label} for the new labels."""
    current = pd.Series(fit.labels, fit.ids, dtype=object)
    is_unlabelled = (current == current.index) | (current == current.index.map(previous))
    if "gene_set" in fit.topics:
        # Testing a topic that was seeded with a gene set would be circular.
        is_unlabelled &= fit.topics["gene_set"].fillna("").eq("").to_numpy()
    clear = table[table["clear"] & table["topic"].isin(current.index[is_unlabelled])]
    best_sets = clear.sort_values("score", kind="stable").groupby("topic")["gene_set"].last()
    used_labels = {*fit.ids, *current[~is_unlabelled], *best_sets[best_sets.duplicated()]}
    labels = {}
    for topic, label in best_sets.items():
        while label in used_labels:
            label = f"{label} ({topic})"
        used_labels.add(label)
        labels[str(topic)] = label
    current.update({topic: labels.get(topic, topic) for topic in current.index[is_unlabelled]})
    logger.info(f"{len(labels)} of {len(fit.ids)} topics are named after a gene set.")
    return fit.topics.assign(label=current.tolist()), labels
