import anndata as ad
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import sparse

import sctopics as st
from tests.helpers.stored_fits import add_batches, multiply_factors, simulate_fitted_adata


@pytest.mark.parametrize(
    "genes", [["gene7", "gene2"], ["GENE7", "gene2"], [7, 2], slice(7, 1, -5), np.array([-23, 2])]
)
def test_selected_cells_and_genes_include_batch_factors(genes):
    adata = simulate_fitted_adata(eta=1, size=50)
    expected = 50 * multiply_factors(adata) * add_batches(adata)
    cells = np.arange(40) % 3 == 0
    table = st.get.expected_counts(adata, cells=cells, genes=genes)
    assert_allclose(table, expected[cells][:, [7, 2]], rtol=1e-5)
    assert list(table) == ["gene7", "gene2"]
    assert table.index.equals(adata.obs_names[cells])


def test_repeated_symbol_selects_all_its_genes():
    adata = simulate_fitted_adata(eta=1, size=50)
    adata.var["symbol"] = ["A", "B", "A", *[None] * 27]
    table = st.get.expected_counts(adata, cells="cell3", genes="A", gene_symbols="symbol")
    assert_allclose(table, 50 * multiply_factors(adata)[[3]][:, [0, 2]], rtol=1e-5)


@pytest.mark.parametrize(
    ("options", "match"),
    [
        ({"genes": ["gene1", "CD3E"]}, "no genes named 'CD3E'"),
        ({"cells": [40]}, "40 cells"),
        ({"genes": [True, False]}, "30 genes"),
    ],
)
def test_invalid_selection_raises(options, match):
    with pytest.raises(ValueError, match=match):
        st.get.expected_counts(simulate_fitted_adata(), **options)


def test_result_above_max_gib_raises():
    n = 50_000
    adata = ad.AnnData(sparse.eye(n, format="csr"))
    st.tl.add_fit(adata, np.ones((n, 1)), gene_probabilities=np.full((n, 1), 1 / n))
    with pytest.raises(ValueError, match=r"9\.31 GiB.*Select fewer"):
        st.get.expected_counts(adata)
    assert_allclose(st.get.expected_counts(adata, genes=[0]), 1 / n, rtol=1e-6)
