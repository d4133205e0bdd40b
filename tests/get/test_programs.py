"""A result of get.programs, or a table, is equivalent to its fit as a reference."""

from functools import partial

import anndata as ad
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import sctopics as st
from sctopics._store import read_fit
from tests.helpers.stored_fits import (
    assert_raises_without_writing,
    convert_storage,
    simulate_fitted_adata,
    write_and_read,
)


def fit_and_merge(fit, adata):
    fit(adata, 4)
    st.tl.merge_topics(adata, ["k1", "k3"], label="T/NK")


FITS = {
    "default": partial(st.tl.fit_topics, n_topics=3),
    "batches": partial(st.tl.fit_topics, n_topics=3, batch_key="donor"),
    "masked": partial(st.tl.fit_topics, n_topics=3, mask_var=np.arange(60) > 9),
    "nmf": partial(st.tl.fit_poisson_nmf, n_topics=3, key_added="topics"),
    "lda": partial(st.tl.fit_lda, n_topics=3, alpha=[1, 0.5, 0.2]),
    "merged": partial(fit_and_merge, st.tl.fit_topics),
    "merged_lda": partial(fit_and_merge, st.tl.fit_lda),
}


@pytest.fixture
def cells():
    adata = simulate_fitted_adata(80, 60, 3, eta=0.5, size=500)
    adata.X = adata.X.multiply(np.arange(60) != 20).tocsr()
    adata.obs["donor"] = ["Ann", "Bea"] * 40
    return adata


@pytest.mark.parametrize("name", FITS)
def test_saved_programs_project_like_fit_and_omit_cells_and_donors(cells, name, tmp_path):
    FITS[name](cells)
    programs = write_and_read(st.get.programs(cells), tmp_path, "h5ad")
    saved = (tmp_path / "saved.h5ad").read_bytes()
    assert not any(word in saved for word in (b"Ann", b"Bea", b"cell1"))
    expected, actual = (
        read_fit(st.tl.project(cells[:40, :8:-1], reference, copy=True), "topics")
        for reference in (cells, programs)
    )
    assert_allclose(actual.proportions, expected.proportions, atol=1e-4)
    assert_allclose(actual.cell_fields["misfit"], expected.cell_fields["misfit"], atol=1e-4)
    assert_array_equal(actual.gene_mask, expected.gene_mask)
    assert (actual.model, actual.params.keys()) == (expected.model, expected.params.keys())
    pd.testing.assert_frame_equal(actual.topics, expected.topics, check_dtype=False)


def test_twenty_programs_over_twenty_thousand_genes_take_under_3_mb(tmp_path):
    adata = simulate_fitted_adata(20, 20_000, 20, eta=1)
    adata.var["id"] = [f"ENSG{index:011}" for index in range(20_000)]
    programs = st.get.programs(adata, gene_symbols="id")
    assert_allclose(programs.X, adata.varm["topics"].T, rtol=1e-6)
    assert programs.var_names.tolist() == adata.var["id"].tolist()
    programs.write_h5ad(tmp_path / "programs.h5ad")
    assert (tmp_path / "programs.h5ad").stat().st_size < 3e6


def test_subset_of_programs_is_valid_reference(cells):
    programs = st.get.programs(cells)
    actual = st.tl.project(cells, programs[["k3", "k1"]], copy=True).obsm["topics"]
    reference_subset = cells[:2].copy()
    st.tl.add_fit(
        reference_subset, np.eye(2), gene_probabilities=cells.varm["topics"][["k3", "k1"]]
    )
    assert list(actual) == ["k3", "k1"]
    assert_allclose(
        actual, st.tl.project(cells, reference_subset, copy=True).obsm["topics"], atol=1e-4
    )
    assert_raises_without_writing(
        cells, lambda adata: st.tl.project(adata, programs.T), "no longer the topics x"
    )


@pytest.mark.parametrize("units", ["tpm", "standard deviations"])
def test_cnmf_and_starcat_units_recover_true_proportions(units):
    rng = np.random.default_rng(0)
    genes = rng.lognormal(0, 1.5, (300, 1)) * rng.gamma(1, 1, (300, 3))
    genes, truth = genes / genes.sum(axis=0), rng.dirichlet([0.5] * 3, 200)
    adata = ad.AnnData(rng.poisson(5000 * truth @ genes.T))
    adata.var_names = [f"gene{index}" for index in range(300)]
    values = 1e6 * genes if units == "tpm" else genes / (adata.X.std(axis=0)[:, None] + 0.01)
    st.tl.project(adata, pd.DataFrame(values, adata.var_names, [1, 2, 3])[::-1])
    assert read_fit(adata, "topics").labels == ["1", "2", "3"]
    assert np.abs(adata.obsm["topics"].to_numpy() - truth).mean() < 0.015


@pytest.mark.parametrize("n_genes", [2, 3, 60])
def test_table_orientation_is_determined_by_gene_names(cells, n_genes):
    table = cells.varm["topics"].loc[cells.to_df().sum().nlargest(n_genes).index]
    query = cells[cells[:, table.index].X.sum(axis=1).A1 > 0]
    expected, actual = (st.tl.project(query, each, copy=True) for each in (table, table.T))
    assert list(actual.obsm["topics"]) == ["k1", "k2", "k3"]
    assert_array_equal(actual.obsm["topics"], expected.obsm["topics"])


@pytest.mark.parametrize(
    ("change", "match"),
    [
        (lambda table: table - table.mean(), "negative.*gene_spectra_tpm"),
        (lambda table: table.reset_index(), "index_col=0"),
        (lambda table: table.mask(table > 0.05, np.inf), "non-finite"),
        (lambda table: table.assign(k2=0.0), "'k2' are all 0"),
        (lambda table: table.assign(k2=np.nan), "'k2' are all 0 or NaN"),
        (lambda table: table.assign(note="text"), "numbers only"),
    ],
)
def test_invalid_table_error_names_cause(cells, change, match):
    assert_raises_without_writing(
        cells, lambda adata: st.tl.project(adata, change(cells.varm["topics"])), match
    )


@pytest.mark.parametrize("storage", ["backed", "lazy"])
def test_results_without_counts_are_in_memory_and_can_be_saved(cells, storage, tmp_path):
    st.tl.check_model(cells)
    cells.obs_names = cells.obs_names.astype("string")
    adata = convert_storage(cells, tmp_path, storage)
    st.tl.fit_groups(adata, "donor", key_added="donors")
    saved = write_and_read(st.get.without_counts(adata), tmp_path, "h5ad")
    assert saved.X is None
    assert_allclose(st.get.check_model(saved).genes, st.get.check_model(cells).genes)
    assert st.get.top_genes(saved, key="donors").equals(st.get.top_genes(adata, key="donors"))
