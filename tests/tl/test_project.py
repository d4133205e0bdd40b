import logging
from dataclasses import replace

import anndata as ad
import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pytest
from hypothesis import example, given
from hypothesis import strategies as hs
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse
from scipy.special import xlogy

import sctopics as st
from sctopics._core.matrix import counts as blocks
from sctopics._store import read_fit, write_fit
from tests.helpers.stored_fits import (
    STORAGES,
    add_batches,
    assert_raises_without_writing,
    convert_storage,
    create_fasttopics_fit,
    simulate_fitted_adata,
    write_and_read,
)


def copy_counts(adata):
    """Return a copy with only the counts and names."""
    names = {side: pd.DataFrame(index=getattr(adata, side).index) for side in ("obs", "var")}
    return ad.AnnData(adata.X.copy(), **names)


def project_counts_only(query, reference, **options):
    return st.tl.project(copy_counts(query), reference, copy=True, **options)


def assert_optimal(adata, batch_factors=1.0):
    """Assert the KKT conditions of the Poisson likelihood over the model's genes."""
    fit = read_fit(adata, "topics")
    counts, genes = adata.X.toarray() * fit.gene_mask, fit.gene_probabilities
    rates = np.maximum(fit.loadings @ genes.T, 1e-300)
    ratio = (counts / rates) @ genes / (batch_factors * np.ones(adata.shape) @ genes)
    assert ratio.max() < 1.002
    assert np.abs(np.nan_to_num(fit.proportions) * (ratio - 1)).max() < 1e-4


@pytest.fixture(scope="module")
def reference():
    adata = simulate_fitted_adata(60, 80, 3, eta=0.5, size=2000)
    adata.var_names = [f"GENE{index}" for index in range(80)]
    return adata


def test_proportions_match_fasttopics(small):
    query, reference = ad.AnnData(small["new_counts"]), create_fasttopics_fit(small)
    before = reference.copy()
    st.tl.project(query, reference)
    assert_allclose(query.obsm["topics"], small["projected"], atol=1e-5)
    assert_array_equal(query.varm["topics"], reference.varm["topics"])
    assert repr(reference) == repr(before)
    assert reference.obsm["topics"].equals(before.obsm["topics"])
    assert query.uns["topics"]["origin"] == "projected"
    assert query.uns["topics"]["loglik"] == pytest.approx(st.get.loglik(query).sum())


def test_held_out_pbmcs_fit_no_worse_than_with_fasttopics(real, shared):
    def read_table(name):
        return pd.read_csv(shared / "reference" / f"pbmc_facs_{name}", index_col=0)

    reference, query, genes = real("pbmc_facs"), real("pbmc_facs_test"), "gene_probabilities.csv.gz"
    st.tl.add_fit(reference, read_table("proportions.csv.gz"), gene_probabilities=read_table(genes))
    st.tl.add_fit(
        query, read_table("projected.csv"), gene_probabilities=read_table(genes), key_added="peer"
    )
    st.tl.project(query, reference)
    assert st.get.loglik(query).sum() >= st.get.loglik(query, key="peer").sum()
    shuffled = project_counts_only(
        query[:, np.random.default_rng(0).permutation(query.n_vars)], reference
    )
    # Sums in float32 depend on their order, by less than the solver's tolerance.
    assert_allclose(shuffled.obsm["topics"], query.obsm["topics"], atol=1e-5)


@given(hs.integers(2, 20), hs.sampled_from([1, 5, 300, 10**7]), hs.booleans(), hs.integers(0, 99))
@example(19, 300, True, 76)
def test_each_cell_satisfies_optimality_conditions(n_topics, size, fractional, seed):
    reference = simulate_fitted_adata(20, 60, n_topics, size=size, rng=seed)
    query = copy_counts(reference)
    if fractional:
        query.X.data *= np.random.default_rng(seed).uniform(0.05, 1, query.X.nnz)
    st.tl.project(query, reference, allow_fractional=True)
    assert_optimal(query)


@pytest.mark.parametrize("fit", [None, st.tl.fit_lda])
def test_missing_genes_are_unknown_rather_than_zero(fit, caplog):
    truth = simulate_fitted_adata(200, 300, 3, alpha=1, eta=0.2, size=20_000)
    reference = truth if fit is None else fit(truth, 3, alpha=1, copy=True)
    is_shared = truth.varm["truth"]["k1"].rank().to_numpy() < 270
    with caplog.at_level(logging.WARNING, "sctopics"):
        query = project_counts_only(truth[:, is_shared], reference)
    assert_allclose(query.obsm["topics"], reference.obsm["topics"], atol=0.03)
    assert query.obs["topics_size_factor"].mean() == pytest.approx(20_000, rel=0.01)
    params = query.uns["topics"]["params"]
    assert params["overlap"] == pytest.approx(
        truth.varm["truth"][is_shared].sum().mean(), abs=0.005
    )
    assert f"{params['n_shared_genes']} of the {params['n_reference_genes']} genes" in caplog.text

    zeroed = copy_counts(truth)
    zeroed.X = sparse.csr_matrix(zeroed.X.multiply(is_shared))
    assert_allclose(
        project_counts_only(zeroed, reference).obsm["topics"], query.obsm["topics"], atol=1e-3
    )
    for equivalent in (
        project_counts_only(truth, reference[:, is_shared]),
        project_counts_only(zeroed, reference, mask_var=is_shared),
    ):
        assert_allclose(equivalent.obsm["topics"], query.obsm["topics"], atol=1e-4)


@pytest.mark.parametrize("fit", [st.tl.fit_topics, st.tl.fit_lda])
def test_counts_in_unobserved_genes_are_ignored(reference, fit):
    counts = reference.X.toarray()
    counts[:, 0] = 0
    fitted = ad.AnnData(counts, var=reference.var[[]])
    fit(fitted, 3, mask_var=np.arange(80) != 1)
    noisy = ad.AnnData(np.column_stack([np.full((60, 2), 5000), counts[:, 2:], counts[:, 5]]))
    noisy.var_names = [*reference.var_names, "other"]
    st.tl.project(noisy, fitted)
    baseline = project_counts_only(fitted, fitted)
    assert_allclose(noisy.obsm["topics"], baseline.obsm["topics"], atol=1e-6)
    assert_allclose(noisy.obsm["topics"], fitted.obsm["topics"], atol=0.01)
    assert_allclose(st.get.loglik(noisy), st.get.loglik(baseline))


def test_lda_uses_its_prior_and_conditions_on_the_shared_genes():
    """If each gene belongs to one topic, the exact posterior is a one-dimensional integral."""
    reference = ad.AnnData(np.kron(np.eye(2), [[900, 100], [100, 900]]).repeat(20, axis=0))
    reference.X[:40, :2], reference.X[40:, 2:] = [800, 200], [100, 900]
    st.tl.fit_lda(reference, 2, alpha=[6, 3], eta=1e-3)
    query = ad.AnnData(np.array([[6, 0, 2, 0], [1, 0, 9, 0], [30, 0, 0, 0]]))
    genes, grid = reference.varm["topics"].to_numpy(), np.linspace(0, 1, 20_001)[1:-1]
    mixtures = np.column_stack([grid, 1 - grid])
    for is_shared in ([0, 1, 2, 3], [0, 2]):
        p = mixtures @ genes[is_shared].T
        log_density = xlogy(query.X[:, None, is_shared], p / p.sum(axis=1, keepdims=True)).sum(
            axis=2
        )
        density = np.exp(log_density + np.log(mixtures) @ [5, 2])
        actual = project_counts_only(query[:, is_shared], reference, min_overlap=0.05).obsm[
            "topics"
        ]["k1"]
        assert_allclose(actual, density @ grid / density.sum(axis=1), atol=0.015)


def test_merges_labels_and_poisson_form_are_preserved(reference):
    changed = st.tl.merge_topics(reference, ["k1", "k3"], label="T/NK", copy=True)
    baseline, query = (
        project_counts_only(reference, reference).obsm["topics"],
        project_counts_only(reference, changed),
    )
    assert_allclose(query.obsm["topics"]["k1+k3"], baseline["k1"] + baseline["k3"], atol=1e-6)
    assert read_fit(query, "topics").labels == ["k2", "T/NK"]
    assert_array_equal(query.varm["topics"], changed.varm["topics"])

    nmf = st.datasets.simulate_counts(30, 200, 3)
    query = project_counts_only(nmf, nmf, key="truth", key_added="topics")
    assert_allclose(query.varm["topics"], nmf.varm["truth"])
    rates = query.obsm["topics"] @ query.varm["topics"].T
    assert_allclose(rates.sum(axis=1), nmf.X.toarray().sum(axis=1))
    assert_optimal(query)


@pytest.fixture(scope="module")
def batched():
    """A reference with three batches, counts in those, and counts in a fourth."""
    reference = simulate_fitted_adata(600, 200, 3, eta=0.5, size=3000)
    factors, rng = add_batches(reference), np.random.default_rng(0)
    # This batch raises the genes of one topic, and so mimics more of it.
    new_factors = rng.lognormal(0, 0.5, 200) * (
        1 + (reference.varm["truth"]["k1"] > 0.005).to_numpy()
    )
    means = st.get.expected_counts(reference).to_numpy()
    query = ad.AnnData(sparse.csr_matrix(rng.poisson([*means, *means / factors * new_factors])))
    query.var_names = reference.var_names
    query.obs["batch"] = [*reference.obs["topics_batch"], *["new"] * 600]
    return reference, query, factors, new_factors


def test_known_batches_keep_their_factors_and_new_ones_are_estimated(batched):
    reference, query, factors, new_factors = batched
    query = st.tl.project(query[:, ::-1], reference, batch_key="batch", copy=True)[:, ::-1]
    actual = read_fit(query, "topics").batches
    assert_array_equal(actual.factors.T[actual.codes[:600]], factors)
    assert_optimal(query, actual.factors.T[actual.codes])
    estimate = actual.factors[:, actual.names.index("new")]
    counts, expected = query.X[600:].sum(axis=0).A1, st.get.expected_counts(query)[600:].sum()
    assert_allclose(estimate, (counts + 10) / (expected / estimate + 10), rtol=1e-3)
    assert np.corrcoef(np.log([estimate, new_factors])[:, counts > 500])[0, 1] > 0.99
    errors = np.abs(query.obsm["topics"].to_numpy() - np.tile(reference.obsm["truth"], (2, 1)))
    ignored = project_counts_only(query[600:], reference, key="truth").obsm["truth"].to_numpy()
    assert errors[600:].mean() < 1.2 * errors[:600].mean()
    assert errors[600:].mean() < 0.3 * np.abs(ignored - reference.obsm["truth"].to_numpy()).mean()


def test_batches_default_to_the_references_column_or_one_new_batch(batched):
    reference, query = batched[0].copy(), batched[1][600:]
    named = st.tl.project(query, reference, batch_key="batch", copy=True)
    assert_array_equal(project_counts_only(query, reference).obsm["topics"], named.obsm["topics"])
    reference.uns["topics"]["params"]["batch_key"] = "batch"
    query = st.tl.project(batched[1][:600], reference, copy=True)
    assert list(query.uns["topics"]["batches"]) == ["b0", "b1", "b2"]


@pytest.mark.parametrize("fit", [st.tl.fit_topics, st.tl.fit_lda])
@pytest.mark.parametrize("storage", STORAGES)
def test_result_is_independent_of_storage_and_block_size(
    reference, tmp_path, storage, fit, monkeypatch
):
    fitted = fit(reference, 3, copy=True)
    query = convert_storage(copy_counts(reference[:, 70::-1]), tmp_path, storage)
    expected = project_counts_only(reference[:, 70::-1], fitted)
    monkeypatch.setattr(blocks, "MAX_BLOCK_CELLS", 16)
    st.tl.project(query, fitted)
    assert_allclose(query.obsm["topics"], expected.obsm["topics"], atol=1e-5)


@pytest.mark.parametrize("kind", ["h5ad", "zarr"])
def test_projected_cells_work_with_the_readers_after_saving(reference, tmp_path, kind):
    query = copy_counts(reference[:, 70::-1])
    query.X = sparse.csr_matrix(query.X.multiply(np.arange(60)[:, None] > 0))
    with pytest.warns(UserWarning, match="no counts"):
        st.tl.project(query, st.tl.fit_lda(reference, 3, copy=True))
    query = write_and_read(query, tmp_path, kind)
    assert query.obsm["topics"].iloc[0].isna().all()
    assert_allclose(st.get.expected_counts(query).sum(axis=1), query.X.sum(axis=1).A1, rtol=1e-5)
    assert st.get.summary(query).deviance == pytest.approx(st.get.deviance(query).sum())
    assert st.get.compare_fits(query)["loglik"].item() == pytest.approx(
        query.uns["topics"]["loglik"]
    )
    assert st.get.topics_adata(query).shape == (60, 3)
    assert len(st.get.top_genes(query))
    st.tl.check_model(query)
    assert st.get.check_model(query).cells["dispersion"].mean() == pytest.approx(1, abs=0.15)


def test_projected_cells_support_tests_and_plots(reference):
    query = project_counts_only(reference[:, 70::-1], reference)
    query.obs["sample"] = np.arange(60) % 4
    query.obs["treated"] = query.obs["sample"] > 1
    st.tl.differential_expression(query)
    st.tl.differential_abundance(query, "treated", sample_key="sample")
    st.tl.check_model(query)
    st.tl.embed(query, "pca")
    assert st.get.gene_scores(query).shape == (3, 71)
    for name, arguments in {
        "structure": ["sample"],
        "proportions": ["sample"],
        "embedding": ["pca"],
        "hexbin": [],
        "top_genes": [],
        "volcano": ["k1"],
        "check_model": [],
        "differential_abundance": [],
    }.items():
        figure = getattr(st.pl, name)(query, *arguments, show=False).figure
        assert figure.axes[0].has_data(), name
        plt.close(figure)


def test_repeated_gene_names_are_excluded(reference):
    query = copy_counts(reference)
    query.var.index = ["GENE1", *reference.var_names[1:]]
    with pytest.warns(UserWarning, match="repeated.*'GENE1'"):
        st.tl.project(query, reference)
    assert_allclose(
        query.obsm["topics"], project_counts_only(reference[:, 2:], reference).obsm["topics"]
    )


def test_topic_without_shared_genes_warns():
    reference = ad.AnnData(np.array([[5, 5, 0], [0, 0, 9]]))
    st.tl.add_fit(reference, np.eye(2), gene_probabilities=[[0.5, 0], [0.5, 0], [0, 1]])
    with pytest.warns(UserWarning, match="'k2'.*unreliable"):
        assert project_counts_only(reference[:1, :2], reference).obsm["topics"].values.tolist() == [
            [1, 0]
        ]


def test_invalid_arguments_raise(reference):
    query, baseline = (
        copy_counts(reference),
        st.tl.add_fit(reference, reference.obsm["truth"], copy=True),
    )
    query.layers["log"], query.obs["batch"] = query.X.log1p(), "a"
    for fitted, options, match in [
        (baseline, {}, "proportions only"),
        (reference, {"layer": "log"}, "not integers"),
        (reference, {"batch_key": "donor"}, "no column 'donor'"),
        (reference, {"n_new_topics": -1}, "n_new_topics must be"),
        (reference, {"n_new_topics": 70}, "Lower n_new_topics"),
        (reference, {"min_overlap": 2}, "min_overlap"),
        (reference, {"mask_var": np.arange(80) < 2}, "mask_var leaves out"),
        (st.tl.fit_lda(reference, 2, copy=True), {"batch_key": "batch"}, "LDA has no batch"),
    ]:
        assert_raises_without_writing(
            query, lambda a, f=fitted, o=options: st.tl.project(a, f, **o), match
        )
    assert_raises_without_writing(
        query[:, :2].copy(), lambda a: st.tl.project(a, reference), "lower min_overlap"
    )
    assert_raises_without_writing(reference.copy(), lambda a: st.tl.project(a, a), "key_added")
    with pytest.raises(TypeError, match="reference must be an AnnData"):
        st.tl.project(query, reference.varm["topics"].to_numpy())


def simulate_reference(n_cells=400, n_topics=4, seed=0):
    """Simulate topics that have markers and share housekeeping genes."""
    rng = np.random.default_rng(seed)
    is_marker = rng.random((400, n_topics)) < 0.1
    genes = rng.lognormal(0, 1, (400, 1)) * np.where(is_marker, 8, 1)
    genes /= genes.sum(axis=0)
    truth = 0.9 * np.eye(n_topics)[np.arange(n_cells) % n_topics]
    truth += 0.1 * rng.dirichlet([1] * n_topics, n_cells)
    adata = ad.AnnData(sparse.csr_matrix(rng.poisson(1000 * truth @ genes.T), dtype=np.float32))
    adata.var_names = [f"gene{index}" for index in range(400)]
    st.tl.add_fit(adata, truth, gene_probabilities=genes)
    return adata


@pytest.mark.parametrize("scope", ["all", "last", "batch"])
def test_zero_filled_genes_are_excluded(scope, caplog):
    reference = simulate_reference()
    is_unmeasured = reference.varm["topics"]["k1"].rank().to_numpy() > 340
    assert project_counts_only(reference, reference).var["topics_genes"].all()
    query, cells = copy_counts(reference), np.arange(400)
    query.obs["lab"] = cells % 3 == 0
    options = {"batch_key": "lab"} if scope == "batch" else {}
    expected = st.tl.project(query, reference, mask_var=~is_unmeasured, copy=True, **options)
    is_affected = {"all": cells >= 0, "last": cells >= 290, "batch": cells % 3 == 0}[scope]
    query.X = query.X.multiply(~np.outer(is_affected, is_unmeasured)).tocsr()
    with caplog.at_level(logging.WARNING, "sctopics"):
        st.tl.project(query, reference, **options)
    assert "outer join" in caplog.text
    assert_array_equal(query.var["topics_genes"], ~is_unmeasured)
    assert_allclose(query.obsm["topics"], expected.obsm["topics"], atol=1e-4)


@pytest.mark.parametrize("genes", [np.s_[10:], np.s_[:-10], np.s_[::-1]])
def test_renumbered_genes_raise(genes):
    reference = simulate_reference(40)
    reference.var_names = np.arange(400).astype(str)
    assert project_counts_only(reference[:, ::2], reference).var["topics_genes"].all()
    assert_raises_without_writing(
        ad.AnnData(reference.X[:, genes]),
        lambda a: st.tl.project(a, reference),
        "numbers for names",
    )


@pytest.mark.parametrize("options", [{}, {"batch_key": "batch"}])
def test_coinciding_batch_names_do_not_transfer_factors(batched, options):
    reference, query = batched[0].copy(), batched[1][:600].copy()
    reference.uns["topics"]["params"]["batch_key"] = "batch"
    names = query.obs["batch"]
    results = []
    for renamed in ({"b0": "b1", "b1": "b2", "b2": "b0"}, {"b0": "x", "b1": "y", "b2": "z"}):
        query.obs["batch"] = names.map(renamed)
        results.append(st.tl.project(query, reference, copy=True, **options).obsm["topics"])
    assert_allclose(*results, atol=1e-3)


@pytest.mark.parametrize("seed", range(2))
def test_misfit_detects_missing_topic(seed):
    cells = simulate_reference(seed=seed)
    is_new = cells.obsm["topics"]["k4"].to_numpy() > 0.5
    misfit = project_counts_only(cells, st.get.programs(cells)[:3]).obs["topics_misfit"]
    assert misfit[is_new].min() > 3 * misfit[~is_new].max()
    assert project_counts_only(cells, cells).obs["topics_misfit"].max() < 0.1 * misfit[is_new].min()
    # A single such cell shares its residuals with no other.
    alone = project_counts_only(cells[~is_new | (np.arange(400) == 3)], st.get.programs(cells)[:3])
    assert alone.obs["topics_misfit"].idxmax() == "3"


@pytest.mark.parametrize("form", ["plain", "merged", "poisson", "some genes", "batches"])
def test_new_topic_is_fitted_with_reference_topics_fixed(form):
    cells = simulate_reference()
    truth, genes = cells.obsm["topics"].to_numpy(), cells.varm["topics"]
    reference, options = copy_counts(cells[:3]), {}
    st.tl.add_fit(reference, np.eye(3), gene_probabilities=genes.iloc[:, :3])
    if form == "merged":
        st.tl.merge_topics(reference, ["k1", "k3"])
    elif form == "poisson":
        st.tl.to_poisson(reference)
    query = copy_counts(cells[:, ::-2] if form == "some genes" else cells)
    if form == "batches":
        query.obs["lab"], options = np.arange(400) % 3, {"batch_key": "lab"}
    st.tl.project(query, reference, n_new_topics=1, **options)
    fit = read_fit(query, "topics")
    assert (fit.ids[-1], fit.labels[-1], fit.topics["colour"].is_unique) == ("k4", "k4", True)
    assert query.varm["topics"].iloc[:, :-1].equals(reference.varm["topics"].loc[query.var_names])
    assert np.corrcoef(fit.gene_probabilities[:, -1], genes["k4"][query.var_names])[0, 1] > 0.98
    assert np.abs(fit.proportions[:, -1] - truth[:, -1]).mean() < 0.04
    assert fit.loglik == pytest.approx(st.get.loglik(query, family="multinomial").sum())
    reprojected = st.tl.project(query, st.get.programs(query), copy=True, **options)
    assert_allclose(reprojected.obsm["X_topics"], fit.proportions, atol=1e-3)


def test_new_topic_uses_genes_unobserved_in_reference():
    counts = np.random.default_rng(0).poisson(np.kron(np.eye(3), np.full((30, 20), 5)))
    query, reference = ad.AnnData(counts), ad.AnnData(counts[:60])
    st.tl.fit_topics(reference, 2)
    st.tl.project(query, st.get.programs(reference), n_new_topics=1)
    assert_allclose(query.obsm["topics"]["k3"], np.arange(90) >= 60, atol=0.01)
    misfit = query.obs["topics_misfit"].to_numpy()
    assert misfit[60:].min() > misfit[:60].max()


def test_another_protocol_lowers_the_weights_of_abundant_genes():
    reference, rng = simulate_reference(), np.random.default_rng(1)
    fit = read_fit(reference, "topics")
    write_fit(reference, "topics", replace(fit, gene_fields={"weight": np.ones(400)}))
    assert (project_counts_only(reference, reference).var["topics_weight"] == 1).all()
    query = copy_counts(reference)
    query.X = rng.poisson(fit.loadings @ fit.gene_probabilities.T * rng.lognormal(0, 0.7, 400))
    weights = project_counts_only(query, reference).var["topics_weight"]
    topic_means = 1000 * fit.gene_probabilities.mean(axis=1) * query.X.sum() / reference.X.sum()
    means = np.maximum(np.sqrt(query.X.mean(axis=0) * topic_means), topic_means / 2)
    assert_allclose((1 / weights - 1) / means, 0.7**2, rtol=0.3)
