"""Calibrated tests against closed forms, and with few cells or samples."""

import anndata as ad
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy import stats

import sctopics as st
from sctopics._core.expression.dispersion import ResidualMoments, shrink_dispersions


def compare_groups(counts, groups, **options):
    """Return the stored table of groups in cells of one size, indexed by topic and gene."""
    adata = ad.AnnData(counts, pd.DataFrame({"group": groups}, np.arange(len(groups)).astype(str)))
    st.tl.fit_groups(adata, "group", key_added="topics")
    st.tl.differential_expression(adata, size_factors=np.ones(len(groups)), **options)
    table = st.get.differential_expression(adata).astype({"gene": int})
    return table.set_index(["topic", "gene"]).sort_index()


def test_binary_counts_match_poisson_likelihood_ratio():
    totals = np.array([[30, 12, 50, 9], [40, 150, 20, 5]])
    group_sizes = np.array([[1000], [4000]])
    counts = np.vstack(
        [np.arange(n)[:, None] < row for (n,), row in zip(group_sizes, totals, strict=True)]
    )
    counts = np.column_stack([counts, np.ones(5000, int)])
    table = compare_groups(counts, np.repeat(["a", "b"], group_sizes.ravel()), shrink=None)
    expected = totals.sum(axis=0) * group_sizes / group_sizes.sum()
    z = np.sqrt(stats.power_divergence(totals, expected, lambda_="log-likelihood").statistic)
    # The tolerance allows for the prior of one count, in a gene of 14 counts.
    assert_allclose(table.loc["a", "z"][:4], np.sign(totals - expected)[0] * z, rtol=0.07)


def test_group_design_matches_loadings_design():
    rng = np.random.default_rng(0)
    groups = np.repeat(np.arange(4), [60, 30, 8, 3])
    means = rng.lognormal(0, 0.4, (101, 1)) * rng.lognormal(1, 1, (4, 300))[groups]
    adata, tables = ad.AnnData(rng.poisson(means * rng.gamma(4, 0.25, means.shape))), []
    for impurity in (0, 1e-9):
        st.tl.add_fit(adata, np.abs(np.eye(4)[groups] - impurity))
        st.tl.differential_expression(adata, contrast="null", shrink=None)
        tables.append(adata.uns["topics_de"]["table"])
    pd.testing.assert_frame_equal(*tables, rtol=0.02, atol=0.02)


@pytest.fixture(scope="module")
def rare_types():
    """Gene 0 marks 14 cells, 1 is one outlier, 2 marks a large type, 3 is shared."""
    rng = np.random.default_rng(1)
    groups = np.repeat(["large", "other", "rare", "tiny"], [600, 600, 14, 3])
    counts = rng.poisson(rng.lognormal(-1.5, 1, 400), (len(groups), 400))
    counts[:, :4] = rng.poisson(0.005, (len(groups), 4))
    counts[1200:1208, 0], counts[1200, 1] = [1, 1, 2, 2, 3, 5, 9, 30], 50
    counts[:600, 2], counts[:600, 3] = rng.poisson(0.4, (2, 600))
    counts[-3:, 3] = 9, 12, 10
    return compare_groups(counts, groups)


def test_overdispersed_rare_marker_is_significant_and_single_outlier_is_not(rare_types):
    assert rare_types.loc[("rare", 0), "lfsr"] < 0.001
    assert rare_types.loc[("rare", 1), "neg_log10_pvalue"] < 3
    assert rare_types.query("gene > 3")["lfsr"].min() > 0.05


def test_least_extreme_skips_small_topic_unless_it_expresses_the_gene(rare_types):
    assert rare_types.loc[("large", 2), "lfc"] > 3
    assert rare_types.loc[("large", 2), "versus"] == "other"
    assert rare_types.loc[("large", 3), "lfc"] < 1


def test_shared_genes_are_not_topic_specific():
    rng = np.random.default_rng(5)
    groups, rates = np.repeat(np.arange(4), [300, 300, 100, 20]), np.ones((4, 6000))
    rates[0, :300] = 4
    rates[rng.integers(1, 4, 150), np.arange(150)] = 4
    means = rates[groups] * rng.lognormal(-2, 1, 6000)
    table = compare_groups(rng.poisson(means * rng.gamma(2, 0.5, means.shape)), groups.astype(str))
    is_significant = table.loc["0", "lfsr"] < 0.05
    assert is_significant[150:300].mean() > 0.7
    assert is_significant[:150].sum() + is_significant[300:].sum() <= 0.05 * is_significant.sum()


@pytest.mark.parametrize("n_samples", [4, 6, 8])
def test_few_samples_are_calibrated_and_detect_large_changes(n_samples):
    rng = np.random.default_rng(n_samples)
    groups, means = np.arange(n_samples) % 2, np.tile(rng.lognormal(5, 1, 20_000), (n_samples, 1))
    means[groups == 1, :1000] *= 20
    gamma_shapes = 10 / rng.lognormal(0, 0.5, 20_000)
    counts = rng.poisson(means * rng.gamma(gamma_shapes, 1 / gamma_shapes, means.shape))
    table = compare_groups(counts, groups.astype(str)).loc["1"]
    assert 0.03 < np.mean(table["neg_log10_pvalue"][1000:] > -np.log10(0.05)) < 0.056
    is_significant = table["svalue"] < 0.05
    assert is_significant[:1000].mean() > 0.9
    # Three standard errors above the level.
    assert is_significant[1000:].sum() <= 0.07 * is_significant.sum()


@pytest.mark.parametrize("prior_df", [4, 20])
def test_dispersion_shrinkage_recovers_prior_df(prior_df):
    rng = np.random.default_rng(2)
    truth = 0.1 * prior_df / rng.chisquare(prior_df, 20_000)
    observed, df = truth * rng.chisquare(3, 20_000) / 3, np.full(20_000, 3.0)
    shrunk = shrink_dispersions(ResidualMoments(observed, rng.uniform(1e-5, 2e-5, 20_000), df))
    assert np.median(shrunk.df) - 3 == pytest.approx(prior_df, rel=0.25)
    errors = [np.mean(np.log(values / truth) ** 2) for values in (shrunk.values, observed)]
    assert errors[0] < errors[1] / 3


@pytest.mark.parametrize("stage", ["4cell", "mid2cell", "zy"])
def test_halves_of_real_replicates_do_not_differ(real, stage):
    adata = real("deng_smartseq")
    adata = adata[adata.obs["stage"] == stage].copy()
    adata.obs["half"] = pd.Categorical(np.random.default_rng(3).permutation(adata.n_obs) % 2)
    st.tl.fit_groups(adata, "half", key_added="topics")
    st.tl.differential_expression(adata)
    assert (
        st.get.differential_expression(adata, max_lfsr=0.05)["gene"].nunique()
        <= adata.n_vars / 1000
    )
