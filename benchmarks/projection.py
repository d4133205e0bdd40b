"""Projection on real cells: across studies, with a cell type left out, and with new topics.

Run `python -m benchmarks.projection`. Costs are CPU times relative to a fit of the query.
"""

import logging
from collections.abc import Callable
from time import process_time

import numpy as np
import pandas as pd
from anndata import AnnData
from sklearn.metrics import roc_auc_score

import sctopics as st

from .common import print_table, read_data

#: A data set, its column of cell types, and patterns for those to leave out in turn.
EXCLUDED_TYPES = [
    ("pbmc3k", "celltype", ["^B", "NK", "Mono", "FCGR3A", "DC", "CD8"]),
    ("kang_donors", "cell_type", ["^B", "NK", "Mono", "CD16", "^DC"]),
    ("pbmc_facs", "celltype", ["B", "NK", "CD14", "CD34"]),
]
#: Kang's cell types, as pbmc3k names them.
PBMC3K_TYPE_NAMES = {
    "B": "B", "CD14 Mono": "CD14+ Mono", "CD16 Mono": "FCGR3A+ Mono",
    "CD4 Memory T": "Memory CD4 T",
    "CD4 Naive T": "Naive CD4 T", "CD8 T": "CD8 T", "DC": "DC", "NK": "NK",
}  # fmt: skip


def measure_cpu_time(call: Callable[[], object]) -> float:
    """Return the CPU time of one call."""
    started = process_time()
    call()
    return process_time() - started


def read_cells(name: str, column: str) -> AnnData:
    """Read the untreated cells that have a type."""
    adata = read_data(name)
    untreated = adata.obs.get("condition", "ctrl") == "ctrl"
    return adata[adata.obs[column].notna() & untreated].copy()


def measure_transfer() -> list[dict[str, object]]:
    """Return the accuracy of the nearest pbmc3k centroid for each of Kang's cell types."""
    reference, query = read_data("pbmc3k"), read_cells("kang_donors", "cell_type")
    query = query[query.obs["cell_type"].isin(PBMC3K_TYPE_NAMES)].copy()
    labels, rows = query.obs["cell_type"].astype(str).map(PBMC3K_TYPE_NAMES), []
    for n_topics in (8, 10, 12):
        st.tl.fit_topics(reference, n_topics)
        st.tl.project(query, st.get.programs(reference))
        groups = reference.obsm["topics"].groupby(reference.obs["celltype"], observed=True)
        centroids = groups.mean()
        nearest = (np.sqrt(query.obsm["topics"]) @ np.sqrt(centroids).T).idxmax(axis=1)
        accuracies = (nearest.astype(str) == labels).groupby(labels).mean()
        rows.append({"n_topics": n_topics, "mean": accuracies.mean(), **accuracies})
    return rows


def measure_composition_dependence() -> list[dict[str, object]]:
    """Return the total variation between each type projected alone and with all other types."""
    reference, rows = read_data("pbmc3k"), []
    st.tl.fit_topics(reference, 8)
    table, top_genes = reference.varm["topics"], st.get.top_genes(reference, 100)
    deviations = reference.X.toarray().std(axis=0)
    references = {
        "fit": reference,
        "table": table,
        "standardized": table[deviations > 0].div(deviations[deviations > 0], axis=0),
        "top genes": pd.concat({k: table.loc[top_genes[k], k] for k in table}, axis=1),
    }
    for name, column in (("pbmc3k", "celltype"), ("kang_donors", "cell_type")):
        query = read_cells(name, column)
        for kind, programs in references.items():
            st.tl.project(query, programs)
            distances = []
            for cells in query.obs.groupby(column, observed=True).indices.values():
                alone = st.tl.project(query[cells], programs, copy=True).obsm["topics"]
                differences = (alone - query.obsm["topics"].iloc[cells]).abs()
                distances.append(differences.sum(axis=1).mean() / 2)
            rows.append(
                {
                    "query": name,
                    "reference": kind,
                    "mean": np.mean(distances),
                    "max": max(distances),
                }
            )
    return rows


def measure_novelty_detection() -> list[dict[str, object]]:
    """Fit half of the cells without one type, and detect that type in the other half."""
    rows = []
    for name, column, patterns in EXCLUDED_TYPES:
        adata = read_cells(name, column)
        is_reference = np.random.default_rng(1).random(adata.n_obs) < 0.5
        for pattern in patterns:
            is_new = adata.obs[column].str.contains(pattern).to_numpy(dtype=bool)
            reference, query = adata[is_reference & ~is_new].copy(), adata[~is_reference].copy()
            st.tl.fit_topics(reference, 8)
            st.tl.project(query, reference, n_new_topics=1)
            rows.append(
                {
                    "data": name,
                    "type": pattern,
                    "cells": is_new[~is_reference].sum(),
                    "misfit AUC": roc_auc_score(is_new[~is_reference], query.obs["topics_misfit"]),
                    "new topic AUC": roc_auc_score(
                        is_new[~is_reference], query.obsm["X_topics"][:, -1]
                    ),
                    "genes": " ".join(st.get.top_genes(query, 4)["k9"]),
                }
            )
    return rows


def measure_extension() -> list[dict[str, object]]:
    """Extend the controls' topics by two for the stimulated cells."""
    adata, rows = read_data("kang_donors"), []
    is_control = adata.obs["condition"] == "ctrl"
    reference, query = adata[is_control].copy(), adata[~is_control].copy()
    for batch_key in (None, "donor"):
        st.tl.fit_topics(reference, 10, batch_key=batch_key)
        fit_time = measure_cpu_time(lambda: st.tl.fit_topics(query, 12, key_added="plain"))
        projection_time = measure_cpu_time(lambda: st.tl.project(query, reference))
        extension_time = measure_cpu_time(lambda: st.tl.project(query, reference, n_new_topics=2))
        genes: pd.DataFrame = st.get.top_genes(query, 6, topics=["k11", "k12"])
        rows.append(
            {
                "reference's batches": batch_key,
                "projection's cost": projection_time / fit_time,
                "with new topics": extension_time / fit_time,
                **{label: " ".join(names) for label, names in genes.items()},
            }
        )
    return rows


if __name__ == "__main__":
    logging.getLogger("sctopics").setLevel("ERROR")
    for measure in (
        measure_transfer,
        measure_composition_dependence,
        measure_novelty_detection,
        measure_extension,
    ):
        print_table(measure())
