import tracemalloc

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as hs
from numpy.testing import assert_allclose
from scipy.special import xlogy

import sctopics as st
from tests.helpers.stored_fits import (
    add_batches,
    multiply_factors,
    simulate_fitted_adata,
    write_and_read,
)


@given(hs.integers(0, 99), hs.integers(1, 4), hs.booleans(), hs.booleans())
def test_statistics_equal_dense_formulas(seed, n_topics, batches, subset):
    adata = simulate_fitted_adata(n_topics=n_topics, eta=1, size=np.arange(20, 60), rng=seed)
    p = multiply_factors(adata) * (add_batches(adata) if batches else 1)
    if subset:
        adata, p = adata[:, 3:].copy(), p[:, 3:]
    x = adata.X.toarray().astype(float)
    p, totals = p / p.sum(axis=1, keepdims=True), x.sum(axis=1, keepdims=True)
    means, variances = totals * p, totals * p * (1 - p)
    weights = 1 / (x.sum(axis=0) / x.sum() + 1 / x.shape[1])
    st.tl.check_model(adata)
    genes, cells = st.get.check_model(adata)
    expected = {
        "mean": x.mean(axis=0),
        "expected_mean": means.mean(axis=0),
        "variance": x.var(axis=0),
        "expected_variance": means.var(axis=0) + variances.mean(axis=0) * 39 / 40,
        "zeros": (x == 0).mean(axis=0),
        "expected_zeros": ((1 - p) ** totals).mean(axis=0),
        "dispersion": ((x - means) ** 2).sum(axis=0) / variances.sum(axis=0),
    }
    for name, values in expected.items():
        assert_allclose(genes[name], values, rtol=1e-5, atol=1e-6, err_msg=name)
    assert_allclose(cells["deviance"], 2 * xlogy(x, x / means).sum(axis=1), rtol=1e-5)
    assert_allclose(
        cells["dispersion"], (x - means) ** 2 @ weights / (variances @ weights), rtol=1e-5
    )


def test_deep_overfitted_cell_does_not_bias_dispersion():
    adata = simulate_fitted_adata(200, 100, 3, eta=1, size=1000)
    counts = adata.X.toarray()
    counts[0] = np.round(1e7 * multiply_factors(adata)[0])
    adata.X = counts
    st.tl.add_fit(adata, adata.obsm["truth"], gene_probabilities=adata.varm["truth"])
    st.tl.check_model(adata)
    assert st.get.check_model(adata).genes["dispersion"].mean() == pytest.approx(1, abs=0.05)


def test_overdispersed_gene_and_outlier_cell_rank_first():
    adata = simulate_fitted_adata(500, 200, 3, eta=1, size=np.geomspace(200, 5000, 500).round())
    st.tl.check_model(adata)
    genes, cells = st.get.check_model(adata)
    assert genes["dispersion"].mean() == pytest.approx(1, abs=0.03)
    for half in (cells[:250], cells[250:]):
        assert half["dispersion"].mean() == pytest.approx(1, abs=0.03)

    counts, gene = adata.X.toarray(), genes["mean"].argmax()
    counts[:, gene] *= np.tile([0, 2], 250)
    counts[400] = counts[400, ::-1]
    adata.X = counts
    st.tl.check_model(adata)
    genes, cells = st.get.check_model(adata)
    assert (genes["dispersion"].argmax(), cells["dispersion"].argmax()) == (gene, 400)
    assert (genes["zeros"] - genes["expected_zeros"]).argmax() == gene


def test_sampled_zero_rates_are_accurate_for_rare_topic_markers():
    rng, n = np.random.default_rng(0), 40_000
    proportions = np.c_[rng.dirichlet([0.2] * 4, n), np.zeros(n)]
    proportions[rng.choice(n, 5, replace=False)] = np.eye(5)[4]
    genes = rng.dirichlet(np.full(200, 0.3), 5).T
    genes[0] = [0, 0, 0, 0, 0.5]
    genes, size_factors = genes / genes.sum(axis=0), np.ceil(rng.lognormal(4, 0.8, n))
    adata = simulate_fitted_adata(
        n, 200, 5, size=size_factors, proportions=proportions, gene_probabilities=genes
    )
    st.tl.check_model(adata)
    detected = 1 - st.get.check_model(adata).genes["expected_zeros"]
    exact = 1 - ((1 - proportions @ genes.T) ** size_factors[:, None]).mean(axis=0)
    assert_allclose(detected, exact, atol=0.005)
    assert_allclose(detected, exact, rtol=0.05)


def test_peak_memory_is_below_dense_matrix_size():
    adata = simulate_fitted_adata(10_000, 5_000, 2, size=20)
    tracemalloc.start()
    st.tl.check_model(adata)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 10_000 * 5_000 / 2


@pytest.mark.parametrize(("table", "match"), [("obsm", "proportions"), ("varm", "probabilities")])
def test_unnormalized_probabilities_warn(table, match):
    adata = simulate_fitted_adata()
    getattr(adata, table)["topics"] *= 1.5
    with pytest.warns(UserWarning, match=f"{match} of the .* do not sum to 1"):
        st.tl.check_model(adata)


@pytest.mark.parametrize("kind", ["h5ad", "zarr"])
def test_masked_genes_and_symbols_round_trip(tmp_path, kind):
    adata = simulate_fitted_adata(eta=1)
    adata.var["symbol"] = adata.var_names.str.upper()
    st.tl.fit_topics(adata, 2, mask_var=np.arange(30) >= 10)
    saved = write_and_read(st.tl.check_model(adata, key_added="check", copy=True), tmp_path, kind)
    genes, _ = st.get.check_model(saved[:, ::-1], check_key="check", gene_symbols="symbol")
    assert genes.index.tolist() == [f"GENE{n}" for n in range(29, 9, -1)]
    assert_allclose(genes["mean"], adata.X[:, :9:-1].toarray().mean(axis=0), rtol=1e-6)
    assert "check" not in adata.uns
