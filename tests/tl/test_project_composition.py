"""A cell's projection does not depend on the other cells of the query, for any reference."""

import logging

import anndata as ad
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import sctopics as st

N_CELLS, N_GENES, N_TYPES = 400, 1000, 4
CELL_TYPES = np.arange(N_CELLS) % N_TYPES


def simulate_table():
    """Return gene probabilities in which rarer markers have higher fold changes."""
    rng = np.random.default_rng(0)
    levels = rng.lognormal(0, 1.8, (N_GENES, 1))
    is_marker = rng.integers(0, 5 * N_TYPES, (N_GENES, 1)) == np.arange(N_TYPES)
    rates = (
        levels * rng.lognormal(0, 0.2, is_marker.shape) * (1 + is_marker * (1 + 30 / (1 + levels)))
    )
    genes = [f"gene{index}" for index in range(N_GENES)]
    return pd.DataFrame(rates / rates.sum(axis=0), genes, ["k1", "k2", "k3", "k4"])


def simulate_cells(table, *, protocol_sd=0.0, seed=1):
    """Return cells with 90% of one topic. A protocol shifts genes in all types, and in each."""
    rng = np.random.default_rng(seed)
    truth = 0.9 * np.eye(N_TYPES)[CELL_TYPES] + 0.1 * rng.dirichlet(np.ones(N_TYPES), N_CELLS)
    shifts = rng.normal(0, protocol_sd, (1, N_GENES)) + rng.normal(
        0, protocol_sd / 2, table.T.shape
    )
    counts = rng.poisson(1500 * truth @ table.to_numpy().T * np.exp(shifts)[CELL_TYPES])
    return ad.AnnData(counts, var=table[[]], obsm={"truth": truth})


def project_cells(query, reference):
    return st.tl.project(query, reference, copy=True).obsm["topics"].to_numpy()


def compute_distance(first, second):
    """Return the mean total variation distance between two sets of proportions."""
    return np.abs(first - second).sum(axis=1).mean() / 2


def keep_top_genes(table, n_genes=50):
    return table.where(table.div(table.mean(axis=1), axis=0).rank(ascending=False) <= n_genes)


@pytest.fixture(scope="module")
def table():
    return simulate_table()


@pytest.fixture(scope="module")
def references(table):
    cells = simulate_cells(table, seed=2)
    cells.obs["donor"] = np.arange(N_CELLS) // 200
    fitted = st.tl.fit_topics(cells, N_TYPES, batch_key="donor", copy=True)
    order = fitted.obsm["topics"].groupby(CELL_TYPES).mean().idxmax(axis=1).tolist()
    return {
        "table": table,
        "standardized": table.div(cells.X.std(axis=0) + 0.01, axis=0),
        "top_genes": keep_top_genes(table),
        "batches": st.get.programs(fitted)[order].copy(),
    }


@pytest.mark.parametrize("protocol_sd", [0, 0.6])
@pytest.mark.parametrize("kind", ["table", "standardized", "top_genes", "batches"])
def test_sorted_population_projects_as_in_the_mixture(table, references, kind, protocol_sd):
    query = simulate_cells(table, protocol_sd=protocol_sd)
    in_mixture = project_cells(query, references[kind])
    assert compute_distance(in_mixture, query.obsm["truth"]) < 0.12
    # A standardized table lacks the genes' scales, which one cell type determines only in part.
    limit = 0.12 if kind == "standardized" else 0.06
    for is_selected in (CELL_TYPES == 0, CELL_TYPES == 3):
        alone = st.tl.project(query[is_selected], references[kind], copy=True)
        assert compute_distance(alone.obsm["topics"].to_numpy(), in_mixture[is_selected]) < limit
        assert "warnings" not in alone.uns["topics"]["params"]


def test_absent_markers_of_a_subtype_are_not_an_outer_join(table):
    """The subtype lacks 15 exclusive markers of its topic, and has other genes at any level."""
    table = table.copy()
    markers = table["k1"].between(0.001, 0.002).to_numpy().nonzero()[0][:15]
    table.iloc[markers, 1:] = 0
    query = simulate_cells(table, protocol_sd=1.2)[CELL_TYPES == 0][:20].copy()
    query.X[:, markers] = 0
    reference = query[:N_TYPES].copy()
    st.tl.add_fit(reference, np.eye(N_TYPES), gene_probabilities=table / table.sum())
    assert st.tl.project(query, reference, copy=True).var["topics_genes"].all()


def test_whole_cells_on_topics_of_nuclei_are_not_an_outer_join(real):
    adata = real("heart_atlas")
    is_nucleus = adata.obs["cell_source"].str.contains("Nuclei")
    reference = st.tl.fit_groups(adata[is_nucleus], "cell_type", key_added="topics", copy=True)
    query = st.tl.project(adata[~is_nucleus][::2], reference, copy=True)
    assert "warnings" not in query.uns["topics"]["params"]


def test_inherited_batch_does_not_absorb_sorted_monocytes(real):
    reference, query = real("kang_donors"), real("pbmc3k")[::4].copy()
    reference = reference[
        (reference.obs["condition"] == "ctrl") & reference.obs["cell_type"].notna()
    ]
    reference = st.tl.fit_topics(reference, 8, batch_key="donor", copy=True)
    is_monocyte = (query.obs["celltype"] == "CD14+ Mono").to_numpy()
    alone = project_cells(query[is_monocyte], reference)
    assert compute_distance(alone, project_cells(query, reference)[is_monocyte]) < 0.1


def test_outer_join_is_detected_in_a_sorted_population(table):
    query = simulate_cells(table)[CELL_TYPES == 0].copy()
    is_measured = np.arange(N_GENES) % 5 > 0
    expected = project_cells(query[:, is_measured], table)
    query.X[:, ~is_measured] = 0
    st.tl.project(query, table)
    assert "outer join" in query.uns["topics"]["params"]["warnings"][0]
    assert compute_distance(query.obsm["topics"].to_numpy(), expected) < 0.01


def test_scattered_unknown_values_are_not_zeros(table):
    query = simulate_cells(table)
    incomplete = table.mask(np.random.default_rng(0).random(table.shape) < 0.1)
    assert compute_distance(project_cells(query, incomplete), query.obsm["truth"]) < 0.08


@pytest.mark.parametrize("cells", [np.s_[:], np.s_[::N_TYPES], np.s_[:1]])
def test_zero_filled_top_genes_are_unknown(table, cells, caplog):
    query, top_genes = simulate_cells(table)[cells].copy(), keep_top_genes(table).dropna(how="all")
    with caplog.at_level(logging.WARNING, "sctopics"):
        actual = project_cells(query, top_genes.fillna(0))
    assert "truncated" in caplog.text
    assert_array_equal(actual, project_cells(query, top_genes))


def test_zeros_that_fit_the_counts_are_kept(table):
    disjoint = keep_top_genes(table).fillna(0)
    query = simulate_cells(disjoint / disjoint.sum())
    assert_allclose(project_cells(query, disjoint), query.obsm["truth"], atol=0.04)


def test_top_genes_match_their_topics(table):
    matches = st.get.match_topics({"full": table, "top": keep_top_genes(table).T})
    assert sorted(matches["topic"]) == list(table.columns)
    assert_array_equal(matches["topic"], matches["other_topic"])
