from dataclasses import replace

import anndata as ad
import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy import stats

import sctopics as st
from sctopics._store import Batches, read_fit, write_fit
from tests.helpers.stored_fits import (
    assert_raises_without_writing,
    simulate_fitted_adata,
    write_and_read,
)


def simulate_study(n_cells=20, seed=0):
    """Four donors, each with a control and a treated sample, in which k1 is more abundant."""
    rng = np.random.default_rng(seed)
    abundance = np.tile(rng.lognormal(0, 0.6, (4, 4)), (2, 1)) * rng.lognormal(0, 0.05, (8, 4))
    abundance[4:, 0] *= 2
    sample = np.repeat(np.arange(8), n_cells)
    obs = {
        "sample": sample,
        "condition": np.where(sample < 4, "control", "IFN/b"),
        "donor": sample % 4,
        "type": np.tile(["B", "T/NK"], 4 * n_cells),
    }
    adata = ad.AnnData(obs=pd.DataFrame(obs).rename(index=str))
    cells = rng.gamma(50 * abundance[sample])
    st.tl.add_fit(adata, cells / cells.sum(axis=1, keepdims=True))
    return adata


def run_test(adata, **options):
    options = {"sample_key": "sample", "reference": "control"} | options
    st.tl.differential_abundance(adata, "condition", **options)
    return st.get.differential_abundance(adata)


def compute_log_means(adata):
    return np.log2(adata.obsm["topics"].groupby(adata.obs["sample"]).mean().to_numpy())


@pytest.mark.parametrize(
    ("covariates", "t_test"), [((), stats.ttest_ind), ("donor", stats.ttest_rel)]
)
def test_unshrunk_test_equals_t_test_at_equal_sample_sizes(covariates, t_test):
    adata = simulate_study()
    table, log_means = (
        run_test(adata, covariates=covariates, shrink=False, level=0.9),
        compute_log_means(adata),
    )
    expected = t_test(log_means[4:], log_means[:4])
    assert_allclose(table["effect"], log_means[4:].mean(axis=0) - log_means[:4].mean(axis=0))
    assert_allclose(table["pvalue"], expected.pvalue)
    assert_allclose(table[["lower", "upper"]].T, expected.confidence_interval(0.9))
    assert_allclose(table["padj"], stats.false_discovery_control(expected.pvalue))


def test_numeric_covariate_is_one_column_and_redundant_covariate_is_ignored():
    adata = simulate_study()
    ages = np.array([31, 45, 52, 28, 60, 39, 47, 33])
    adata.obs["age"], adata.obs["sex"] = ages[adata.obs["sample"]], adata.obs["donor"] < 2
    design = np.c_[np.arange(8) >= 4, np.ones(8), ages]
    expected = np.linalg.lstsq(design, compute_log_means(adata))[0][0]
    assert_allclose(run_test(adata, covariates="age")["effect"], expected)
    with_sex, donor = (
        run_test(adata, covariates=["donor", "sex"]),
        run_test(adata, covariates="donor"),
    )
    assert_allclose(with_sex["pvalue"], donor["pvalue"])


@pytest.mark.parametrize("dtype", [int, float, "category", str])
def test_trend_equals_linear_regression(dtype, tmp_path):
    adata, hours = simulate_study(), np.array([0, 0, 1, 1, 4, 4, 24, 24])
    adata.obs["condition"] = pd.Series(hours[adata.obs["sample"]], adata.obs_names).astype(dtype)
    assert len(run_test(adata, reference=None)) == 3 * 4
    run_test(adata, reference=None, trend=True, shrink=False)
    table = st.get.differential_abundance(write_and_read(adata, tmp_path, "h5ad"))
    regressions = [stats.linregress(hours, log_means) for log_means in compute_log_means(adata).T]
    assert_allclose(
        table[["effect", "pvalue"]], [(line.slope, line.pvalue) for line in regressions]
    )
    assert_allclose(table["share"], 2 ** compute_log_means(adata)[6:].T @ [0.5, 0.5])


def test_mostly_unique_numeric_condition_defaults_to_trend():
    adata = simulate_study()
    adata.obs["condition"] = np.array([31, 45, 52, 28, 60, 39, 45, 31])[adata.obs["sample"]]
    assert set(run_test(adata, reference=None)["condition"]) == {"per unit of condition"}


def test_only_donors_with_both_conditions_are_compared():
    """Donor 0 has a private topic, and lacks the region. The others have traces of that topic."""
    rng = np.random.default_rng(0)
    obs = pd.DataFrame({"donor": np.repeat(range(5), 3), "condition": ["control", "a", "b"] * 5})
    obs = obs.drop(2).rename_axis("sample").reset_index()
    private_abundance = np.where(obs["donor"] == 0, 0.5, 0.004) * np.where(
        obs["condition"] == "b", 3, 1
    )
    proportions = np.c_[private_abundance, np.full((14, 3), 0.3)] * rng.lognormal(0, 0.05, (14, 4))
    adata = ad.AnnData(obs=obs.rename(index=str))
    st.tl.add_fit(adata, proportions := proportions / proportions.sum(axis=1, keepdims=True))
    table = run_test(adata, covariates="donor", min_cells=1).query("condition == 'b'")
    assert table["tested"].tolist() == [False, True, True, True]
    assert table.iloc[0][["effect", "padj"]].tolist() == [0, 1]
    assert (table[["n_samples", "n_reference"]] == 4).all(axis=None)
    assert_allclose(table["share"], proportions[4::3].mean(axis=0))
    assert_allclose(table["reference_share"], proportions[2::3].mean(axis=0))


def test_rare_cell_type_is_tested():
    sample = np.repeat(np.arange(8), 1000)
    is_rare = np.arange(8000) % 1000 < np.array([1, 2, 1, 0, 8, 10, 9, 12])[sample]
    obs = pd.DataFrame({"sample": sample, "condition": np.where(sample < 4, "control", "ill")})
    adata = ad.AnnData(obs=obs.rename(index=str))
    st.tl.add_fit(adata, np.where(is_rare[:, None], [0.9, 0.1], [0.001, 0.999]))
    assert run_test(adata).loc[0, "padj"] < 0.01


def test_conditions_without_common_batch_are_linked_by_third_condition():
    adata, conditions = simulate_study(), np.array([0, 0, 1, 1, 1, 1, 2, 2])
    adata.obs["condition"] = conditions[adata.obs["sample"]]
    adata.obs["batch"] = adata.obs["sample"] >= 4
    matrix = np.c_[conditions == 2, conditions == 1, np.ones(8), np.arange(8) >= 4]
    table = run_test(adata, reference=0, covariates="batch").query("condition == '2'")
    assert_allclose(table["effect"], np.linalg.lstsq(matrix, compute_log_means(adata))[0][0])


@pytest.mark.parametrize("kind", ["h5ad", "zarr"])
def test_groups_are_tested_separately_and_round_trip(tmp_path, kind):
    adata = simulate_study()
    adata.obs.loc[adata.obs_names[:2], "type"] = None
    run_test(adata, groupby="type")
    saved = write_and_read(adata, tmp_path, kind)
    st.tl.rename_topics(saved, {"k1": "ISG"})
    table = st.get.differential_abundance(saved).query("group == 'T/NK'")
    single_group = run_test(adata[adata.obs["type"] == "T/NK"].copy())
    assert_allclose(table[["effect", "pvalue"]], single_group[["effect", "pvalue"]])
    assert table["topic"].tolist() == ["ISG", "k2", "k3", "k4"]
    samples = saved.uns["topics_da"]["samples"].set_index(["group", "sample", "topic"])
    cells = adata.obsm["topics"][(adata.obs["type"] == "B") & (adata.obs["sample"] == 5)]
    assert samples.loc[("B", "5", "k2")].tolist() == ["IFN/b", pytest.approx(cells["k2"].mean())]


def test_each_condition_is_compared_with_the_reference():
    adata = simulate_study()
    adata.obs["condition"] = np.array([0, 0, 0, 1, 1, 2, 2, 2])[adata.obs["sample"]]
    table, log_means = run_test(adata, reference=1), compute_log_means(adata)
    assert table["condition"].tolist() == ["0"] * 4 + ["2"] * 4
    expected = np.array([log_means[:3].mean(axis=0), log_means[5:].mean(axis=0)]) - log_means[
        3:5
    ].mean(axis=0)
    assert_allclose(table["effect"], expected.ravel())


def test_absent_topic_has_no_effect_with_empty_cells_and_unequal_samples():
    adata = simulate_study()
    cells = adata.obsm["topics"].assign(k5=0)
    cells.iloc[:80:2] = np.nan
    st.tl.add_fit(adata, cells)
    table = run_test(adata)
    assert np.isfinite(table.select_dtypes("number")).all(axis=None)
    assert table.loc[4, ["effect", "pvalue"]].tolist() == [0, 1]


def test_a_group_without_replicates_is_skipped_with_a_warning():
    adata = simulate_study()
    adata.obs.loc[adata.obs["sample"] == 0, "type"] = "rare"
    with pytest.warns(UserWarning, match="Nothing is tested in 'rare'"):
        assert set(run_test(adata, groupby="type")["group"]) == {"B", "T/NK"}


@pytest.mark.parametrize(
    ("options", "match"),
    [
        ({"sample_key": "condition"}, "no replicates"),
        ({"sample_key": "donor"}, "more than one value of 'condition'.*covariates"),
        ({"covariates": ["donor", "lane"]}, "'lane' is confounded"),
        ({"covariates": "condition"}, "'condition' is confounded.*add donors"),
        ({"covariates": "type"}, "more than one value of 'type'"),
        ({"covariates": "all_but_one"}, "use up all 8 samples"),
        ({"reference": "ctrl"}, "'IFN/b', 'control'"),
        ({"trend": True}, "A trend has no reference"),
        ({"trend": True, "reference": None}, "finite number.*'control', 'IFN/b'"),
        ({"min_cells": 50}, "min_cells=50"),
        ({"groupby": "cluster"}, "no column 'cluster'"),
    ],
)
def test_untestable_design_error_names_the_cause(options, match):
    adata = simulate_study()
    adata.obs["lane"] = adata.obs["sample"] // 2
    adata.obs["all_but_one"] = (adata.obs["sample"] % 7).astype(str)
    assert_raises_without_writing(adata, lambda adata: run_test(adata, **options), match)


def simulate_donors(conditions, *, response_sd=0.0, seed=0):
    """One sample per entry of the donors x samples `conditions`, of 20 cells."""
    rng = np.random.default_rng(seed)
    conditions = np.array(conditions)
    donors = np.repeat(np.arange(len(conditions)), conditions.shape[1])
    log_abundances = rng.normal(0, 0.5, (len(conditions), 5))[donors]
    log_abundances += (
        rng.normal(0, response_sd, (len(conditions), 5))[donors] * conditions.ravel()[:, None]
    )
    log_abundances += rng.normal(0, 0.05, log_abundances.shape)
    samples = np.repeat(np.arange(len(donors)), 20)
    obs = {"sample": samples, "donor": donors[samples], "condition": conditions.ravel()[samples]}
    adata = ad.AnnData(obs=pd.DataFrame(obs).rename(index=str))
    cells = rng.gamma(20 * np.exp(log_abundances)[samples])
    st.tl.add_fit(adata, cells / cells.sum(axis=1, keepdims=True))
    return adata


@pytest.mark.parametrize("trend", [False, True])
@pytest.mark.parametrize("dtype", [int, str])
def test_donors_nested_in_the_condition_are_the_replicates(dtype, trend):
    adata = simulate_donors([[0] * 3] * 4 + [[1] * 3] * 4)[40:].copy()
    adata.obs["age"] = np.array([31, 45, 52, 45, 60, 39, 47, 33])[adata.obs["donor"]]
    adata.obs["donor"] = adata.obs["donor"].astype(dtype)
    options = {"reference": None, "trend": trend}
    expected = run_test(adata, sample_key="donor", covariates="age", **options)
    assert "replicate_keys" not in adata.uns["topics_da"]["params"]
    adata.obs["age"] = adata.obs["age"].astype(float)
    pd.testing.assert_frame_equal(run_test(adata, covariates=["age", "donor"], **options), expected)
    assert list(adata.uns["topics_da"]["params"]["replicate_keys"]) == ["donor"]


def test_integer_age_is_numeric_once_samples_are_pooled_by_donor():
    adata = simulate_donors([[0] * 2] * 4 + [[1] * 2] * 4)
    adata.obs["age"] = np.array([31, 45, 52, 45, 60, 39, 47, 33])[adata.obs["donor"]]
    adata.obs["tissue"] = np.array(["blood", "skin"])[adata.obs["sample"] % 2]
    expected = run_test(adata, sample_key="donor", covariates="age", reference=0)
    actual = run_test(adata, covariates=["age", "tissue", "donor"], reference=0)
    pd.testing.assert_frame_equal(actual, expected)


def test_coarsest_nested_covariate_is_the_replicate():
    adata = simulate_donors([[0] * 2] * 6 + [[1] * 2] * 6)
    adata.obs["cage"] = adata.obs["donor"] // 2
    expected = run_test(adata, sample_key="cage", reference=0)
    actual = run_test(adata, covariates=["cage", "donor"], reference=0)
    pd.testing.assert_frame_equal(actual, expected)


def test_each_comparison_is_paired_or_pooled_as_its_samples_require():
    """Healthy donors have condition 2, and patients have 0 and 1."""
    adata = simulate_donors([[0, 1]] * 4 + [[2, 2]] * 3)
    table = run_test(adata, covariates="donor", reference=0).set_index("condition")
    assert set(table.loc["1", "n_samples"]) == {4}
    unpaired = adata[adata.obs["condition"] != 1].copy()
    expected = run_test(unpaired, sample_key="donor", reference=0)
    assert_allclose(table.loc["2", "pvalue"], expected["pvalue"])


def test_repeated_samples_of_a_donor_and_condition_are_pooled_if_donors_respond_differently():
    adata = simulate_donors([[0, 0, 0, 1, 1, 1]] * 5, response_sd=0.3)
    adata.obs["visit"] = adata.obs["sample"] // 3
    expected = run_test(adata, sample_key="visit", covariates="donor", reference=0)
    pd.testing.assert_frame_equal(run_test(adata, covariates="donor", reference=0), expected)


def test_samples_are_not_pooled_by_sex_or_by_batches_with_a_common_response():
    sexes = simulate_donors([[0, 0, 0, 1, 1, 1]] * 2, response_sd=0.3)
    assert set(run_test(sexes, covariates="donor", reference=0)["n_samples"]) == {6}
    studies = (simulate_donors([[0, 0, 1, 1]] * 4, seed=seed) for seed in range(20))
    sample_counts = [run_test(x, covariates="donor", reference=0)["n_samples"][0] for x in studies]
    assert sample_counts.count(8) >= 13


def assign_batches(adata, codes):
    codes = np.asarray(codes)
    names = [str(code) for code in range(codes.max() + 1)]
    batches = Batches(codes, names, np.ones((adata.n_vars, len(names))))
    write_fit(adata, "topics", replace(read_fit(adata, "topics"), batches=batches))


@pytest.mark.parametrize("trend", [False, True])
def test_batches_that_determine_the_condition_warn_and_store_the_warning(trend, tmp_path):
    adata = simulate_fitted_adata(160)
    adata.obs["sample"] = np.arange(160) // 20
    adata.obs["condition"] = adata.obs["sample"] // 4
    options = {"reference": None, "trend": trend}
    assign_batches(adata, adata.obs["sample"] % 4)
    run_test(adata, **options)
    assert "warnings" not in adata.uns["topics_da"]["params"]

    # One cell of 80 is in the other condition's batch: R^2 = 1 - 2 * (79 / 80) / 40.
    assign_batches(adata, np.r_[1, [0] * 79, 0, [1] * 79])
    message = "batch_key.* explains 95% of the variance of condition='condition'"
    with pytest.warns(UserWarning, match=message):
        st.tl.differential_abundance(adata, "condition", sample_key="sample", **options)
    saved = write_and_read(adata, tmp_path, "h5ad")
    with pytest.warns(UserWarning, match=message):
        st.get.differential_abundance(saved)
    with pytest.warns(UserWarning, match=message):
        ax = st.pl.differential_abundance(saved, "k1", show=False)
    assert "batch_key" in ax.get_title()
    plt.close(ax.figure)


def test_batches_that_determine_a_topic_warn_in_differential_expression():
    adata = simulate_fitted_adata(200, n_topics=2, alpha=0.1)
    assign_batches(adata, (adata.obsm["topics"]["k1"] > 0.5).astype(int))
    with pytest.warns(UserWarning, match="batch_key.*topics 'k1', 'k2'"):
        st.tl.differential_expression(adata)
    with pytest.warns(UserWarning, match="batch_key.*topics 'k1', 'k2'"):
        st.get.differential_expression(adata)
