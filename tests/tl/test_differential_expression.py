import json
from pathlib import Path

import anndata as ad
import numpy as np
import pandas as pd
import pytest
from hypothesis import given, strategies
from numpy.testing import assert_allclose
from pandas.testing import assert_frame_equal
from scipy import sparse
from scipy.special import digamma, ndtr
from scipy.stats import gamma

import sctopics as st
from sctopics._core.expression import design, folds, gene_estimates
from sctopics._core.matrix import counts as blocks
from tests.helpers.stored_fits import (
    add_batches,
    assert_raises_without_writing,
    create_fasttopics_fit,
    simulate_fitted_adata,
    write_and_read,
)

UNSHRUNK_CONDITIONAL = {"inference": "conditional", "shrink": None}
INFERENCES = ["conditional", "calibrated"]


def run_de(adata, **options):
    st.tl.differential_expression(adata, **options)
    return adata.uns["topics_de"]["table"]


def pivot_column(table, column):
    return table[column].to_numpy().reshape(table["topic"].nunique(), -1).T


def assert_tables_close(table, expected):
    """Rounding can move a draw into the next bin, and so the end of an interval."""
    bounds = ["lower", "upper", "z", "neg_log10_pvalue"]
    assert_frame_equal(
        table.drop(columns=bounds), expected.drop(columns=bounds), rtol=1e-3, atol=1e-4
    )
    assert_frame_equal(table[bounds], expected[bounds], rtol=0.01, atol=0.01)


def assert_finite(table):
    assert np.isfinite(table.select_dtypes("number")).all(axis=None)


@pytest.fixture(scope="module")
def shared_fitted():
    adata = st.datasets.simulate_lda(150, 60, 3, rng=1)
    adata.X = sparse.csr_matrix(adata.X)
    st.tl.fit_topics(adata, 3)
    st.tl.differential_expression(adata)
    return adata


@pytest.fixture
def fitted(shared_fitted):
    return shared_fitted.copy()


def integrate_posterior(counts, loadings):
    """The mean and the 68% interval of log2(f1 / f2), with the sum of the rates integrated out."""
    changes = np.linspace(-25, 25, 4001)
    for refine in (True, False):
        fraction = 1 / (1 + 2.0**-changes)
        rates = np.array([fraction, 1 - fraction])
        density = counts @ np.log(loadings @ rates) + 1.01 * np.log(rates).sum(axis=0)
        density -= (counts.sum() + 2.02) * np.log((loadings.sum(axis=0) + 1) @ rates)
        density = np.exp(density - density.max())
        if refine:
            changes = np.linspace(*changes[density > 1e-7][[0, -1]], 4001)
    density /= density.sum()
    order = np.argsort(-density)
    interval = changes[order[density[order].cumsum() <= 0.68]]
    return density @ changes, interval.min(), interval.max()


@pytest.mark.parametrize("concentration", [0.1, 3])
def test_two_topics_match_quadrature(concentration):
    rng = np.random.default_rng(0)
    proportions = rng.dirichlet([concentration] * 2, 150)
    rates = np.geomspace(0.01, 30, 24)[:, None] * rng.lognormal(0, 1.5, (24, 2))
    rates[::5, 0] = 0
    counts = rng.poisson(proportions @ rates.T)
    counts[0] += 1
    size_factors = rng.uniform(90, 110, 150)
    adata = ad.AnnData(counts)
    st.tl.add_fit(adata, proportions)
    table = run_de(adata, size_factors=size_factors, n_draws=8192, **UNSHRUNK_CONDITIONAL)[:24]
    mean, lower, upper = np.transpose(
        [integrate_posterior(x, proportions * size_factors[:, None]) for x in counts.T]
    )
    half_widths = (upper - lower) / 2
    for column, expected, limit in (
        ("lfc", mean, 0.06),
        ("lower", lower, 0.15),
        ("upper", upper, 0.15),
    ):
        assert np.max(np.abs(table[column] - expected) / half_widths) < limit


@pytest.mark.parametrize("level", [0.68, 0.95])
def test_groups_have_gamma_posteriors(level):
    totals = np.array([[0, 3, 40, 5000], [1, 9, 0, 2e6]])
    adata = ad.AnnData(totals, obs=pd.DataFrame({"group": ["a", "b"]}, index=["1", "2"]))
    st.tl.fit_groups(adata, "group", key_added="topics")
    table = run_de(adata, contrast="null", level=level, n_draws=16384, **UNSHRUNK_CONDITIONAL)
    null = totals.sum(axis=0) / totals.sum()
    shape, exposure = totals + 1.01, totals.sum(axis=1, keepdims=True) + 1
    assert_allclose(table["rate"], ((totals + 0.01) / exposure).ravel(), rtol=3e-3)
    expected = (digamma(shape) - np.log(exposure * null)) / np.log(2)
    assert np.abs((table["lfc"] - expected.ravel()) * np.sqrt(shape.ravel())).max() < 0.1
    bounds = [2 ** pivot_column(table, end).T * null * exposure for end in ("lower", "upper")]
    assert_allclose(gamma.cdf(bounds[1], shape) - gamma.cdf(bounds[0], shape), level, atol=0.015)


@pytest.mark.parametrize("name", ["least_extreme", "null", "k1"])
def test_matches_long_chains_of_fasttopics(small, name):
    fasttopics = json.loads((Path(__file__).parents[1] / "data" / "small_de.json").read_text())[
        name
    ]
    fasttopics = {column: np.array(values, dtype=float) for column, values in fasttopics.items()}
    options = {"contrast": "topic", "reference": name} if name == "k1" else {"contrast": name}
    table = run_de(create_fasttopics_fit(small), n_draws=8192, **options, **UNSHRUNK_CONDITIONAL)
    assert_allclose(pivot_column(table, "null_rate")[:, 0], fasttopics["null_rate"], rtol=1e-5)
    # fastTopics leaves some rates stuck near 0, far below what the pseudocount allows.
    solved = fasttopics["rate"].min(axis=1) > 1e-6
    assert_allclose(
        pivot_column(table, "rate")[solved], fasttopics["rate"][solved], rtol=0.01, atol=2e-5
    )
    tested = fasttopics["upper"] > fasttopics["lower"]
    half_widths = (fasttopics["upper"] - fasttopics["lower"])[tested] / 2
    for column, limit in (("lfc", 0.06), ("lower", 0.12), ("upper", 0.12)):
        errors = np.abs(pivot_column(table, column) - fasttopics[column])[tested] / half_widths
        assert np.quantile(errors, 0.95) < limit
    errors = np.abs(pivot_column(table, "z") - fasttopics["z"]) / np.maximum(
        1, np.abs(fasttopics["z"])
    )
    assert np.quantile(errors[tested & ~np.isnan(fasttopics["z"])], 0.95) < 0.1
    assert_allclose(10 ** -table["neg_log10_pvalue"], 2 * ndtr(-table["z"].abs()), atol=1e-12)


def test_rates_maximise_the_likelihood(small):
    adata = create_fasttopics_fit(small)
    loadings = np.vstack([adata.obsm["topics"] * small["counts"].sum(axis=1)[:, None], np.eye(3)])
    counts = np.vstack([small["counts"], np.full((3, 80), 0.5)])
    rates = pivot_column(run_de(adata, pseudocount=0.5, **UNSHRUNK_CONDITIONAL), "rate")
    gradient_terms = (counts / (loadings @ rates.T)).T @ loadings
    assert_allclose(gradient_terms / loadings.sum(axis=0), 1, atol=1e-4)


def test_error_is_under_half_that_of_fasttopics_default_chain(real, shared):
    adata, directory = real("pbmc_facs"), shared / "reference"
    fasttopics = pd.read_csv(directory / "pbmc_facs_de_long.csv")
    st.tl.add_fit(adata, pd.read_csv(directory / "pbmc_facs_proportions.csv.gz", index_col=0))
    subset = adata[:, fasttopics["gene"].unique()].copy()
    table = run_de(subset, size_factors=np.ravel(adata.X.sum(axis=1)), **UNSHRUNK_CONDITIONAL)
    actual_lfc = fasttopics[["gene", "topic"]].merge(table.astype({"gene": str, "topic": str}))[
        "lfc"
    ]
    errors, fasttopics_errors = (
        np.quantile(
            (lfc - fasttopics["lfc"]).abs() / (fasttopics["upper"] - fasttopics["lower"]),
            [0.5, 0.95],
        )
        for lfc in (actual_lfc, fasttopics["lfc_default_chain"])
    )
    assert np.all(errors < fasttopics_errors / 2)


def test_versus_names_the_topic_that_lfc_mle_compares_with():
    table = run_de(simulate_fitted_adata(n_topics=5), **UNSHRUNK_CONDITIONAL)
    log_rates = np.log2(pivot_column(table, "rate"))
    gaps = log_rates[:, :, None] - log_rates[:, None] + np.diag(np.full(5, np.inf))
    nearest = np.abs(gaps).argmin(axis=2)
    assert np.array_equal(
        pivot_column(table, "versus"), np.array(["k1", "k2", "k3", "k4", "k5"])[nearest]
    )
    assert_allclose(
        pivot_column(table, "lfc_mle"), log_rates - np.take_along_axis(log_rates, nearest, axis=1)
    )


@pytest.mark.parametrize("inference", INFERENCES)
def test_only_the_reference_has_missing_values(fitted, inference):
    st.tl.rename_topics(fitted, {"k2": "T/NK"})
    table = run_de(fitted, contrast="topic", reference="T/NK", inference=inference)
    is_reference = table["topic"] == "k2"
    assert_finite(table[~is_reference])
    assert (
        table.loc[is_reference, ["z", "lfsr", "svalue", "neg_log10_pvalue"]].isna().all(axis=None)
    )
    assert (table.loc[is_reference, ["lfc", "lfc_mle"]] == 0).all(axis=None)
    assert set(table["versus"]) == {"k2"}


@pytest.mark.parametrize(("alias", "shrink"), [("ash", True), ("none", False), (None, False)])
def test_shrink_accepts_fasttopics_aliases(fitted, alias, shrink):
    table = run_de(fitted, shrink=shrink)
    assert_frame_equal(run_de(fitted, shrink=alias), table)
    assert ("lfsr" in table) == shrink


def test_shrinkage_and_level_change_only_their_columns(fitted):
    shrunk, unshrunk, wide = run_de(fitted), run_de(fitted, shrink=None), run_de(fitted, level=0.95)
    assert_frame_equal(
        shrunk.drop(columns=["lfc", "z", "lfsr", "svalue"]), unshrunk.drop(columns=["lfc", "z"])
    )
    assert np.all(shrunk["lfc"].abs() <= unshrunk["lfc"].abs())
    assert_frame_equal(*(table.drop(columns=["lower", "upper"]) for table in (shrunk, wide)))
    assert np.all(wide["upper"] - wide["lower"] > shrunk["upper"] - shrunk["lower"])


@given(
    strategies.integers(2, 40),
    strategies.integers(2, 9),
    strategies.floats(-2, 6),
    strategies.floats(-2, 1),
    strategies.sampled_from(INFERENCES),
    strategies.integers(0, 999),
)
def test_any_counts_give_finite_results(n_cells, n_topics, depth, concentration, inference, seed):
    rng = np.random.default_rng(seed)
    counts = rng.poisson(10**depth * rng.gamma(0.2, 1, (n_cells, 12)))
    counts[:, :3] = 0
    counts[0, 1], counts[:, 2] = 1, 10 * n_topics
    adata = ad.AnnData(counts)
    proportions = rng.dirichlet(np.full(n_topics, 10**concentration), n_cells)
    proportions[0] = 1 / n_topics
    st.tl.add_fit(adata, proportions)
    if inference == "calibrated" and n_cells <= n_topics:
        assert_raises_without_writing(adata, run_de, "no replicates")
        return
    table = run_de(adata, inference=inference)
    assert_finite(table)
    assert_finite(st.get.differential_expression(adata, contrast="null"))
    assert np.all(table["lower"] <= table["upper"])
    empty = table[table["gene"] == "0"]
    assert (empty[["lfc", "z", "neg_log10_pvalue"]] == 0).all(axis=None)
    assert (empty[["lfsr", "svalue"]] == 1).all(axis=None)


@pytest.mark.parametrize("name", ["deng_smartseq", "granja_atac"])
def test_extreme_real_data_give_finite_results(real, name):
    adata = real(name)[:, :2000].copy()
    st.tl.fit_topics(adata, 4)
    for inference in INFERENCES:
        assert_finite(run_de(adata, inference=inference))


@pytest.mark.parametrize("scale", [1e-6, 1, 1e9])
def test_calibrated_calls_do_not_depend_on_the_unit_of_size_factors(fitted, scale):
    expected = fitted.uns["topics_de"]["table"]
    table = run_de(fitted, size_factors=scale * np.ravel(fitted.X.sum(axis=1)))
    assert_allclose(table["lfc_unshrunk"], expected["lfc_unshrunk"], atol=1e-3)
    assert_allclose(table["null_rate"] * scale, expected["null_rate"], rtol=1e-5)


@pytest.mark.parametrize("inference", INFERENCES)
def test_table_is_independent_of_n_jobs_and_only_conditional_uses_rng(inference):
    adata = simulate_fitted_adata(100, 400, 4)
    first = run_de(adata, n_jobs=1, inference=inference)
    assert_frame_equal(first, run_de(adata, n_jobs=3, inference=inference), check_exact=True)
    assert first.equals(run_de(adata, rng=1, inference=inference)) == (inference == "calibrated")


@pytest.mark.parametrize("convert", [sparse.csc_array, lambda x: x.toarray().astype(np.uint16)])
def test_layouts_give_the_same_table(fitted, convert):
    expected = fitted.uns["topics_de"]["table"]
    fitted.X = convert(fitted.X)
    assert_frame_equal(run_de(fitted), expected, check_exact=True)


@pytest.fixture
def small_blocks(monkeypatch):
    """Split the counts into many blocks of cells and of genes, and refit on a subsample."""
    monkeypatch.setattr(blocks, "MAX_BLOCK_CELLS", 64)
    monkeypatch.setattr(blocks, "MIN_BLOCK_NONZEROS", 500)
    monkeypatch.setattr(gene_estimates, "_MAX_BLOCK_VALUES", 1)
    monkeypatch.setattr(folds, "_MAX_SAMPLE_NONZEROS", 4000)
    monkeypatch.setattr(folds, "_ITERATION_BOUNDS", (20, 20))


def test_blocks_do_not_change_the_posterior(fitted, request):
    expected = run_de(fitted, **UNSHRUNK_CONDITIONAL)
    request.getfixturevalue("small_blocks")
    assert_tables_close(run_de(fitted, **UNSHRUNK_CONDITIONAL), expected)


@pytest.mark.usefixtures("small_blocks")
@pytest.mark.parametrize("kind", ["backed", "backed_raw", "lazy", "dask"])
def test_counts_on_disk_and_in_dask_give_the_same_table(fitted, tmp_path, monkeypatch, kind):
    unsampled, expected = fitted.uns["topics_de"]["table"], run_de(fitted)
    assert np.corrcoef(unsampled["lfc"], expected["lfc"])[0, 1] > 0.9
    monkeypatch.setattr(blocks, "MEMORY_BUDGET", 0)
    fitted.raw = fitted
    fitted.write_h5ad(path := tmp_path / "counts.h5ad")
    before = path.read_bytes()
    if kind == "dask":
        fitted.X = pytest.importorskip("dask.array").from_array(fitted.X, (64, -1), asarray=False)
    elif kind == "lazy":
        pytest.importorskip("dask.array")
        pytest.importorskip("xarray")
        fitted = ad.experimental.read_lazy(path)
    else:
        fitted = ad.read_h5ad(path, backed="r")
    assert_tables_close(run_de(fitted, use_raw=kind == "backed_raw"), expected)
    assert len(st.get.differential_expression(fitted, "k1")) == 60
    assert path.read_bytes() == before


def test_masked_and_raw_genes_are_tested(fitted):
    mask = np.arange(60) % 3 > 0
    fitted.raw = fitted
    st.tl.fit_topics(fitted, 3, mask_var=mask)
    expected = run_de(fitted)
    assert (pivot_column(expected, "lfsr")[~mask] < 0.01).any(axis=1).mean() > 0.5
    subset = fitted[:, mask].copy()
    assert len(run_de(subset)) == 3 * 40
    assert_tables_close(run_de(subset, use_raw=True), expected)


def test_counts_default_to_the_fit_source(fitted):
    expected = fitted.uns["topics_de"]["table"]
    fitted.layers["counts"] = fitted.X.copy()
    fitted.X = fitted.X.log1p()
    assert_raises_without_writing(fitted, st.tl.differential_expression, "layer='counts'")
    assert_frame_equal(run_de(fitted, layer="counts"), expected)
    st.tl.fit_topics(fitted, 3, layer="counts")
    assert_frame_equal(run_de(fitted), expected)


@pytest.mark.parametrize("use_raw", [False, True])
def test_antibodies_are_neither_tested_nor_in_the_size_factors(fitted, use_raw):
    tags = np.random.default_rng(0).poisson(3000 * fitted.obsm["topics"].to_numpy()[:, :2])
    multimodal = ad.AnnData(sparse.hstack([sparse.csr_matrix(tags), fitted.X], "csr"))
    multimodal.var_names = ["CD3", "CD19", *fitted.var_names]
    multimodal.var["feature_types"] = ["Antibody Capture"] * 2 + ["Gene Expression"] * 60
    multimodal.raw = multimodal
    st.tl.fit_topics(multimodal, 3)
    assert_tables_close(run_de(multimodal, use_raw=use_raw), fitted.uns["topics_de"]["table"])
    tables = [
        st.get.differential_expression(adata, "k1")["gene"][:5] for adata in (multimodal, fitted)
    ]
    assert tables[0].tolist() == tables[1].tolist()


def test_fold_refits_keep_fixed_genes(fitted, monkeypatch):
    free, factors = np.arange(60) % 2 > 0, fitted.varm["truth"].to_numpy() + 1e-4
    st.tl.fit_poisson_nmf(fitted, 3, factors=factors, update_var=free)
    refits, refit = [], folds._refit_topics
    monkeypatch.setattr(
        folds, "_refit_topics", lambda *args: refits.append(refit(*args)) or refits[-1]
    )
    st.tl.differential_expression(fitted, key="nmf")
    assert len(refits) == 5
    for _, refitted in refits:
        kept, ratios = refitted.any(axis=1), refitted / factors
        assert_allclose(ratios[kept & ~free] / ratios[kept & ~free][0], 1, rtol=1e-4)
        assert ratios[kept & free].std() > 0.05


def test_the_poisson_form_gives_the_same_table(fitted):
    expected = run_de(fitted, **UNSHRUNK_CONDITIONAL)
    st.tl.to_poisson(fitted, key_added="topics")
    assert_tables_close(run_de(fitted, **UNSHRUNK_CONDITIONAL), expected)


def test_rates_are_adjusted_for_batch_factors():
    adata = simulate_fitted_adata(400, 30, 3)
    factors = add_batches(adata)
    truth = adata.varm["topics"].to_numpy()
    adata.X = np.random.default_rng(0).poisson(1e5 * factors * (adata.obsm["topics"] @ truth.T))
    assert_allclose(
        pivot_column(run_de(adata, **UNSHRUNK_CONDITIONAL), "rate"), truth, rtol=0.02, atol=3e-4
    )


def test_size_factors_are_a_column_an_array_or_a_series(fitted):
    fitted.obs["size"] = np.random.default_rng(0).uniform(500, 2000, 150)
    expected = run_de(fitted, size_factors="size", **UNSHRUNK_CONDITIONAL)
    totals = np.ravel(fitted.X.sum(axis=0))
    assert_allclose(pivot_column(expected, "null_rate")[:, 0], totals / fitted.obs["size"].sum())
    for size_factors in (fitted.obs["size"].tolist(), fitted.obs["size"][::-1]):
        assert_frame_equal(
            run_de(fitted, size_factors=size_factors, **UNSHRUNK_CONDITIONAL), expected
        )


def test_empty_cells_are_ignored(fitted):
    padded = ad.AnnData(sparse.vstack([fitted.X, sparse.csr_matrix((2, 60))], "csr"))
    with pytest.warns(UserWarning, match="no counts"):
        st.tl.fit_topics(padded, 3)
    assert_finite(run_de(padded))
    assert_frame_equal(
        run_de(padded, **UNSHRUNK_CONDITIONAL), run_de(padded[:150].copy(), **UNSHRUNK_CONDITIONAL)
    )


def test_empty_topic_is_not_tested(fitted):
    fitted.obs["group"] = np.array(list("abc"))[fitted.obsm["topics"].to_numpy().argmax(axis=1)]
    st.tl.fit_groups(fitted, "group", key_added="topics")
    subset = fitted[fitted.obs["group"] != "a"].copy()
    with pytest.warns(UserWarning, match="no counts from the topics 'a'"):
        st.tl.differential_expression(subset)
    calls = st.get.differential_expression(subset, max_lfsr=0.05)
    assert set(calls["topic"]) == set(calls["versus"]) == {"b", "c"}
    with pytest.raises(ValueError, match="reference must have counts"):
        run_de(subset, contrast="topic", reference="a")
    assert_raises_without_writing(fitted[fitted.obs["group"] == "a"].copy(), run_de, "two topics")


def test_params_record_whether_proportions_were_held_out(fitted):
    assert fitted.uns["topics_de"]["params"]["proportions"] == "held_out"
    assert fitted.uns["topics_de"]["held_out"]["agreement"].min() > 0.9
    run_de(fitted, inference="conditional")
    assert fitted.uns["topics_de"]["params"]["proportions"] == "given"
    st.tl.add_fit(fitted, fitted.obsm["topics"])
    run_de(fitted)
    assert fitted.uns["topics_de"]["params"]["proportions"] == "given"


def test_fixed_loadings_are_taken_as_given(fitted):
    loadings = fitted.obsm["truth"].to_numpy() + 0.01
    st.tl.fit_poisson_nmf(fitted, 3, loadings=loadings, update_obs=False)
    st.tl.differential_expression(fitted, key="nmf")
    assert fitted.uns["nmf_de"]["params"]["proportions"] == "given"


@pytest.mark.parametrize("kind", ["h5ad", "zarr"])
def test_result_round_trips(fitted, tmp_path, kind):
    loaded = write_and_read(fitted, tmp_path, kind)
    assert_frame_equal(*map(st.get.differential_expression, (loaded, fitted)))


def test_copy_does_not_modify_input(fitted):
    changed = st.tl.differential_expression(fitted, key_added="other", copy=True)
    assert "other" in changed.uns
    assert "other" not in fitted.uns


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"key": "nmf"}, "no fit under"),
        ({"contrast": "le"}, "least_extreme"),
        ({"contrast": "topic"}, "does not go with"),
        ({"reference": "k1"}, "does not go with"),
        ({"contrast": "topic", "reference": "k9"}, "no topic 'k9'"),
        ({"shrink": "normal"}, "True or False, not 'normal'"),
        ({"inference": "exact"}, "'calibrated'"),
        ({"pseudocount": 0}, "pseudocount"),
        ({"level": 95}, "level"),
        ({"n_draws": 10**9}, "at most"),
        ({"use_raw": True}, "raw is not set"),
        ({"use_raw": True, "layer": "counts"}, "not both"),
        ({"size_factors": "size"}, "no column"),
        ({"size_factors": np.ones(3)}, "each of 150 cells"),
        ({"size_factors": np.arange(150)}, "positive and finite"),
        ({"size_factors": ["x"] * 150}, "must be numbers"),
        ({"key_added": "topics"}, "overwrite a fit"),
    ],
)
def test_invalid_arguments_raise(fitted, options, message):
    assert_raises_without_writing(fitted, lambda adata: run_de(adata, **options), message)


def test_topic_limit_does_not_apply_to_groups():
    adata = ad.AnnData(np.random.default_rng(0).poisson(5, (900, 20)))
    adata.obs["group"] = pd.Categorical(np.arange(900) // 3)
    adata.X[:3, 0] = 500
    st.tl.fit_groups(adata, "group", key_added="topics")
    assert_raises_without_writing(
        adata, lambda adata: run_de(adata, **UNSHRUNK_CONDITIONAL), "at most 256 topics"
    )
    calls = run_de(adata).query("lfsr < 0.05 and lfc > 0")
    assert calls[["gene", "topic"]].to_numpy().tolist() == [["0", "k1"]]


def test_too_many_cells_raise(fitted, monkeypatch):
    monkeypatch.setattr(design, "_MAX_LOADINGS", 1000)
    assert_raises_without_writing(fitted, run_de, "takes at most 49 cells")
