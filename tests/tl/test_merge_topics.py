import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as hs
from numpy.testing import assert_allclose

import sctopics as st
from sctopics._store import read_fit
from tests.helpers.stored_fits import (
    assert_raises_without_writing,
    create_fasttopics_fit,
    simulate_fitted_adata,
    write_and_read,
)


def test_equal_weights_match_fasttopics(small):
    adata, expected = create_fasttopics_fit(small), small["merged_k1_k3"]
    st.tl.merge_topics(adata, ["k3", "k1"], weights="equal")
    assert list(adata.obsm["topics"]) == list(expected["topics"])
    assert_allclose(adata.obsm["topics"], expected["proportions"], rtol=1e-6)
    assert_allclose(adata.varm["topics"], expected["gene_probabilities"], rtol=1e-6)


@given(
    hs.sets(hs.sampled_from(["k1", "k2", "k3", "k4"]), min_size=2),
    hs.booleans(),
    hs.integers(0, 99),
)
def test_merge_preserves_expected_gene_totals(topics, is_poisson, seed):
    adata = simulate_fitted_adata(size=np.arange(1, 41) * 10, rng=seed)
    if is_poisson:
        st.tl.to_poisson(adata)
    merged = st.tl.merge_topics(adata, topics, copy=True)
    totals = [st.get.expected_counts(fitted).sum() for fitted in (adata, merged)]
    assert_allclose(*totals, rtol=1e-5, atol=1e-6)
    assert merged.uns["topics"]["model"] == adata.uns["topics"]["model"]
    assert merged.uns["topics"]["loglik"] == pytest.approx(
        st.get.loglik(merged, family="multinomial").sum()
    )


@pytest.mark.parametrize("file_format", ["h5ad", "zarr"])
def test_repeated_merges_keep_the_original_lda_fit(tmp_path, file_format):
    adata = simulate_fitted_adata()
    st.tl.fit_lda(adata, 4)
    original = read_fit(adata, "topics")
    st.tl.rename_topics(adata, {"k4": "T/NK"})
    st.tl.merge_topics(adata, ["T/NK", "k1"])
    st.tl.merge_topics(adata, ["k1+k4", "k2"])
    fit = read_fit(write_and_read(adata, tmp_path, file_format), "topics")
    assert (fit.ids, fit.labels) == (["k3", "k1+k2+k4"], ["k3", "k2+k1+T/NK"])
    assert fit.unmerged.ids == original.ids
    assert_allclose(fit.unmerged.gene_probabilities, original.gene_probabilities)
    assert_allclose(fit.posterior.cell_concentrations, original.posterior.cell_concentrations)
    assert_allclose(fit.proportions[:, 1], 1 - original.proportions[:, 2], atol=1e-6)


def test_merge_of_proportions_only_fit_keeps_empty_cell():
    adata = simulate_fitted_adata(2)
    st.tl.add_fit(adata, [[0.2, 0.3, 0.5], [np.nan] * 3])
    st.tl.merge_topics(adata, ["k1", "k2"], label="both", key_added="merged")
    assert_allclose(adata.obsm["merged"], [[0.5, 0.5], [np.nan] * 2])
    assert adata.obsm["topics"].shape[1] == 3
    assert read_fit(adata, "merged").labels == ["k3", "both"]


@pytest.mark.parametrize(
    ("topics", "options", "match"),
    [
        ("k1", {}, "at least two"),
        (["k1", "k1"], {}, "only once"),
        ([0, 1], {}, "'k1', 'k2', 'k3', 'k4'"),
        (["k1", "k2"], {"weights": "median"}, "'counts', 'equal'"),
        (["k1", "k2"], {"label": "k3"}, "Two topics"),
    ],
)
def test_invalid_merges_are_rejected(topics, options, match):
    assert_raises_without_writing(
        simulate_fitted_adata(), lambda adata: st.tl.merge_topics(adata, topics, **options), match
    )
