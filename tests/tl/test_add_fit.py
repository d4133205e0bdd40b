import anndata as ad
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

import sctopics as st
from sctopics._store import read_fit
from tests.helpers.stored_fits import (
    assert_raises_without_writing,
    convert_storage,
    create_fasttopics_fit,
    simulate_fitted_adata,
    write_and_read,
)


def test_loglik_equals_fasttopics(small):
    stored = create_fasttopics_fit(small).uns["topics"]["loglik"]
    assert stored == pytest.approx(small["converged"]["loglik_multinomial"], rel=1e-7)


def test_tables_are_aligned_by_name():
    adata = simulate_fitted_adata()
    names = {"k1": "T/NK", "k2": "B", "k3": 3, "k4": "k1"}
    cells = adata.obsm["truth"].rename(columns=names).sample(frac=1, random_state=0)
    genes = adata.varm["truth"].rename(columns=names).iloc[::-1, ::-1]
    st.tl.add_fit(adata, cells, gene_probabilities=genes, key_added="mine")
    assert_allclose(adata.obsm["mine"], adata.obsm["truth"])
    assert_allclose(adata.varm["mine"], adata.varm["truth"])
    topics = adata.uns["mine"]["topics"]
    assert topics["label"].tolist() == ["T/NK", "B", "3", "k1"]
    assert topics["id"].tolist() == ["k2", "k3", "k4", "k1"]


def test_gene_probabilities_are_matched_through_identifier_columns():
    adata = simulate_fitted_adata()
    adata.var["symbol"] = [f"HLA-D{index}" for index in range(adata.n_vars)]
    genes = adata.varm["truth"].set_axis(adata.var["symbol"].str.replace("-", "."))
    st.tl.add_fit(adata, adata.obsm["truth"], gene_probabilities=genes[::-1])
    assert_allclose(adata.varm["topics"], adata.varm["truth"])
    adata.var["symbol"] = ["HLA-D1", *adata.var["symbol"][1:]]
    with pytest.raises(ValueError, match="share one: 'HLA-D1'"):
        st.tl.add_fit(adata, adata.obsm["truth"], gene_probabilities=genes)


@pytest.mark.parametrize("convert", [np.asarray, lambda table: table[::-1]])
def test_gene_probabilities_are_aligned_to_a_lazy_var(tmp_path, convert):
    adata = simulate_fitted_adata()
    lazy = convert_storage(adata, tmp_path, "lazy")
    probabilities = convert(adata.varm["truth"])
    st.tl.add_fit(lazy, adata.obsm["truth"], gene_probabilities=probabilities, key_added="new")
    assert_allclose(read_fit(lazy, "new").gene_probabilities, adata.varm["truth"], rtol=1e-6)


def test_genes_missing_from_table_are_excluded():
    adata = simulate_fitted_adata(eta=1)
    genes = adata.varm["truth"].iloc[5:]
    st.tl.add_fit(adata, adata.obsm["truth"], gene_probabilities=genes / genes.sum())
    assert not adata.varm["topics"].iloc[:5].any(axis=None)
    assert_allclose(st.get.expected_counts(adata).sum(axis=1), adata.X[:, 5:].sum(1).A1, rtol=1e-5)


def test_size_factors_account_for_genes_missing_from_adata():
    full = simulate_fitted_adata(eta=1)
    subset = full[:, :10].copy()
    st.tl.add_fit(subset, full.obsm["truth"], gene_probabilities=full.varm["truth"])
    assert_allclose(st.get.expected_counts(subset).sum(axis=1), subset.X.sum(1).A1, rtol=1e-5)


@pytest.mark.parametrize("values", [None, np.full((3, 2), -0.5)])
def test_proportions_alone_need_no_counts(values):
    adata = ad.AnnData(values, obs=pd.DataFrame(index=list("abc")))
    st.tl.add_fit(adata, [[1, 0], [np.nan, np.nan], [0.333, 0.666]])
    assert_allclose(adata.obsm["topics"], [[1, 0], [np.nan, np.nan], [1 / 3, 2 / 3]])
    with pytest.raises(ValueError, match="proportions only"):
        st.get.expected_counts(adata)


def test_duplicate_names_require_identical_order():
    adata = simulate_fitted_adata()
    cells = adata.obsm["truth"].copy()
    cells.index = adata.obs_names = ["a", "b"] * 20
    st.tl.add_fit(adata, cells, key_added="same")
    assert_allclose(adata.obsm["same"], cells)
    with pytest.raises(ValueError, match="share one"):
        st.tl.add_fit(adata, cells.iloc[::-1])


def test_copy_preserves_input_and_round_trips(tmp_path):
    adata = simulate_fitted_adata()
    copy = st.tl.add_fit(adata, pd.get_dummies(["a/b", "c"] * 20), key_added="new", copy=True)
    assert "new" not in adata.uns
    for kind in ("h5ad", "zarr"):
        summary = st.get.summary(write_and_read(copy, tmp_path, kind), key="new")
        assert summary.topics.index.tolist() == ["a/b", "c"]


@pytest.mark.parametrize(
    ("transform", "match"),
    [
        (lambda c, g: (c.to_numpy()[1:], None), "39 rows, but adata has 40"),
        (lambda c, g: (c.iloc[1:], None), "lacks 1 of adata's cells"),
        (lambda c, g: (c["k1"], None), "cells x topics"),
        (lambda c, g: (2 * c, None), "must sum to 1"),
        (lambda c, g: (-c, None), "negative"),
        (lambda c, g: (c.assign(k1=np.nan), None), "NaN"),
        (lambda c, g: (c.assign(k1="x"), None), "numbers only"),
        (lambda c, g: (c.set_axis(list("aabc"), axis=1), None), "Two topics"),
        (lambda c, g: (c, g.to_numpy().T), "same topics"),
        (lambda c, g: (c, g.add_prefix("x")), "same topics"),
        (lambda c, g: (c, g / 2), "Each column"),
        (lambda c, g: (c, g.add_prefix("x", axis=0)), "none of adata's genes"),
    ],
)
def test_invalid_tables_raise(transform, match):
    adata = simulate_fitted_adata()
    cells, genes = transform(adata.obsm["truth"], adata.varm["truth"])
    assert_raises_without_writing(
        adata, lambda a: st.tl.add_fit(a, cells, gene_probabilities=genes), match
    )


def test_gene_probabilities_need_counts_or_size_factors():
    adata = simulate_fitted_adata()
    adata.layers["counts"], adata.X = adata.X, adata.X.log1p()
    arguments = {"proportions": adata.obsm["truth"], "gene_probabilities": adata.varm["truth"]}
    assert_raises_without_writing(
        adata, lambda a: st.tl.add_fit(a, **arguments), "(?s)layer='counts'.*size_factors"
    )
    assert_raises_without_writing(
        adata, lambda a: st.tl.add_fit(a, **arguments, size_factors=-1), "size_factors"
    )
    st.tl.add_fit(adata, **arguments, size_factors=10)
    assert_allclose(st.get.expected_counts(adata).sum(axis=1), 10, rtol=1e-5)
    assert np.isnan(adata.uns["topics"]["loglik"])
