from dataclasses import replace

import anndata as ad
import numpy as np
import pandas as pd
import pytest

import sctopics as st
from sctopics._store import Batches, read_fit, write_fit
from tests.helpers.simulated import fit_in_place


@pytest.fixture
def adata():
    adata = ad.AnnData(np.ones((2, 4)))
    adata.var_names = ["everywhere", "first", "second", "trace"]
    adata.var["symbol"] = ["RPL3", "CD3E", None, "X"]
    genes = np.array([[0.7, 0.69], [0.289, 0.01], [0.01, 0.3], [0.001, 0]])
    st.tl.add_fit(adata, np.eye(2), gene_probabilities=genes)
    return adata


def test_distinctive_ranking_skips_housekeeping_and_trace_genes(adata):
    assert st.get.top_genes(adata, 1).iloc[0].tolist() == ["first", "second"]
    assert st.get.top_genes(adata, 1, rank_by="probability").iloc[0].tolist() == ["everywhere"] * 2


def test_table_uses_symbols_and_labels(adata):
    st.tl.rename_topics(adata, {"k1": "T/NK"})
    top = st.get.top_genes(adata, 1, gene_symbols="symbol")
    assert top.to_dict("list") == {"T/NK": ["CD3E"], "k2": ["second"]}
    assert st.get.top_genes(adata, 99, topics="T/NK").shape == (4, 1)


def test_known_markers_are_among_top_genes(real):
    adata = fit_in_place(real("pbmc_facs"), 6)
    top = st.get.top_genes(adata, 15, gene_symbols="symbol")
    means = adata.obsm["topics"].groupby(adata.obs["subpop"], observed=True).mean()
    for population, marker in (("B cell", "CD79A"), ("CD14+", "S100A8"), ("NK cell", "GNLY")):
        assert marker in set(top[means.loc[population].idxmax()])


def create_fit(genes, proportions=None):
    """Return a fit of deep cells, with 500 further genes that are equal in every topic."""
    genes = pd.DataFrame(genes).T
    background = pd.DataFrame(
        np.tile((1 - genes.sum()) / 500, (500, 1)), np.arange(500).astype(str)
    )
    genes = pd.concat([genes, background])
    proportions = np.eye(genes.shape[1]) if proportions is None else proportions
    adata = ad.AnnData(np.full((len(proportions), len(genes)), 1000), var=genes[[]])
    st.tl.add_fit(adata, proportions, gene_probabilities=genes.to_numpy())
    return adata


def test_shared_marker_outranks_abundant_gene_with_small_fold_change():
    adata = create_fit(
        {"B2M": [0.09, 0.05, 0.05, 0.05], "ISG15": [0.004, 0.005, 0, 0], "rare": [2e-5, 0, 0, 0]}
    )
    assert st.get.top_genes(adata, 2)["k1"].tolist() == ["ISG15", "B2M"]


def test_ranking_accounts_for_batch_factors():
    adata = create_fit({"removed": [0.1, 0.001], "shown": [0.02, 0.001]})
    factors = np.ones((502, 2))
    factors[0] = 0.01, 1.99
    batches = Batches(np.arange(2), ["a", "b"], factors)
    assert st.get.top_genes(adata, 1)["k1"].item() == "removed"
    write_fit(adata, "topics", replace(read_fit(adata, "topics"), batches=batches))
    assert st.get.top_genes(adata, 1)["k1"].item() == "shown"
