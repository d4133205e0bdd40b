"""Calibrated inference against simulated truth, and on known markers."""

import anndata as ad
import numpy as np
import pandas as pd
import pytest
from scipy import sparse

import sctopics as st

pytestmark = pytest.mark.filterwarnings("ignore:The fit did not converge", "ignore:The batches of")

N_CHANGED = 30


def draw_counts(means, size, rng):
    means = means if size is None else means * rng.gamma(size, 1 / size, means.shape)
    genes = pd.DataFrame(index=[f"gene{index:04}" for index in range(means.shape[1])])
    return ad.AnnData(sparse.csr_matrix(rng.poisson(means).astype(np.float32)), var=genes)


def fit_model(adata, model, n_topics):
    if model == "lda":
        st.tl.fit_lda(adata, n_topics)
    elif model == "projection":
        reference, adata = adata[::2].copy(), adata[1::2].copy()
        st.tl.fit_topics(reference, n_topics)
        st.tl.project(adata, reference)
    elif model == "merge":
        st.tl.fit_topics(adata, n_topics + 1)
        st.tl.merge_topics(adata, ["k3", "k4"])
    else:
        st.tl.fit_topics(
            adata,
            n_topics,
            **({"init": adata.obsm["truth"]} if "truth" in adata.obsm else {}),
            batch_key="batch" if model == "batches" else None,
            mask_var=np.arange(adata.n_vars) % 4 > 0 if model == "mask" else None,
        )
    return adata[50:].copy() if model == "subset" else adata


def run_de(adata, **options):
    st.tl.differential_expression(adata, **{"contrast": "null"} | options)
    return st.get.differential_expression(adata)


MODELS = ["plain", "lda", "batches", "mask", "merge", "projection", "subset"]


@pytest.mark.parametrize(("model", "size"), [("plain", None), *((model, 2) for model in MODELS)])
def test_noise_has_few_false_positives(model, size):
    rng = np.random.default_rng(20)
    batches = rng.integers(2, size=1000)
    factors = rng.lognormal(0, 0.5 * (model == "batches"), (2, 50))
    adata = draw_counts(2 * factors[batches], size, rng)
    adata.obs["batch"] = pd.Categorical(batches)
    adata = fit_model(adata, model, 3)
    assert np.mean(run_de(adata)["lfsr"] < 0.05) <= 0.01
    assert np.mean(run_de(adata, inference="conditional")["lfsr"] < 0.05) > 0.1


def simulate_signal(size, batch_sd=0.0, concentrations=(0.3, 0.3, 0.3)):
    """The first genes differ between three topics, and the others are exactly equal."""
    rng = np.random.default_rng(21)
    proportions = rng.dirichlet(concentrations, 800)
    rates = np.repeat(rng.lognormal(0, 0.8, (300, 1)), 3, axis=1)
    total = rates[:N_CHANGED, 0].sum()
    rates[:N_CHANGED] *= 8.0 ** np.eye(3)[np.arange(N_CHANGED) % 3]
    rates[:N_CHANGED] *= total / rates[:N_CHANGED].sum(axis=0)
    batches = (rng.random(800) < 0.3 + 0.4 * proportions[:, 0]).astype(int)
    factors = rng.lognormal(0, batch_sd, (2, 300))[batches]
    adata = draw_counts(
        rng.lognormal(0.5, 0.3, (800, 1)) * proportions @ rates.T * factors, size, rng
    )
    adata.obs["batch"], adata.obsm["truth"] = pd.Categorical(batches), proportions
    return adata


@pytest.mark.parametrize("model", MODELS)
def test_signal_is_detected_at_controlled_error_rate(model):
    table = run_de(fit_model(simulate_signal(2, 0.5 * (model == "batches")), model, 3))
    is_null, is_significant = table["gene"] >= f"gene{N_CHANGED:04}", table["svalue"] < 0.05
    assert np.mean(table.loc[is_null, "neg_log10_pvalue"] > -np.log10(0.05)) <= 0.07
    assert is_null[table["lfsr"] < 0.05].mean() <= 0.05
    assert table.loc[is_significant & ~is_null, "gene"].nunique() >= 0.8 * N_CHANGED


def test_low_count_genes_are_not_significant_in_rare_topic():
    rng = np.random.default_rng(22)
    adata = draw_counts(np.outer(np.ones(1000), np.geomspace(0.002, 2, 2000)), None, rng)
    adata.obs["group"] = np.where(np.arange(1000) < 10, "rare", "common")
    st.tl.fit_groups(adata, "group", key_added="topics")
    for inference, low, high in (("conditional", 0.2, 1), ("calibrated", 0, 0.001)):
        table = run_de(adata, inference=inference)
        assert low <= np.mean(table.loc[table["topic"] == "rare", "svalue"] < 0.05) <= high


@pytest.mark.parametrize("size", [None, 2, 0.5])
def test_dispersion_is_recovered_and_intervals_cover(size):
    rng = np.random.default_rng(23)
    proportions, rates = rng.dirichlet([0.5, 0.5], 600), rng.lognormal(1, 0.5, (600, 2))
    adata = draw_counts(proportions @ rates.T, size, rng)
    st.tl.add_fit(adata, proportions)
    st.tl.differential_expression(adata, size_factors=np.ones(600), level=0.9)
    result = adata.uns["topics_de"]
    dispersion = result["diagnostics"]["dispersion"].median()
    assert dispersion == pytest.approx(1 / size if size else 0, rel=0.1, abs=0.02)
    truth, table = np.log2(rates[:, 0] / rates[:, 1]), result["table"][:600]
    assert 0.86 < np.mean((table["lower"] < truth) & (truth < table["upper"])) < 0.96


def test_topic_not_recovered_by_refit_is_untested():
    adata = simulate_signal(None)
    st.tl.fit_topics(adata, init=adata.obsm["truth"], estimator="mle")
    # Without its cells, the first topic is not identified in the refit.
    subset = adata[adata.obsm["topics"]["k1"] <= adata.obsm["topics"]["k1"].quantile(0.2)].copy()
    table = run_de(subset)
    agreement = subset.uns["topics_de"]["held_out"]["agreement"]
    assert agreement[0] < 0.5 < agreement[1:].min()
    assert set(table.loc[table["lfsr"] < 0.05, "topic"]) == {"k2", "k3"}
    reason = subset.uns["topics_de"]["notes"]["note"][0]
    assert set(table.loc[table["topic"] == "k1", "note"]) == {reason}
    assert st.get.top_genes(subset, 3, rank_by="de").notna().sum().tolist() == [0, 3, 3]
    assert not st.get.gene_scores(subset, "k1", score="lfc_mle").any(axis=None)
    (text,) = st.pl.volcano(subset, "k1", show=False).texts
    assert text.get_text().split() == f"Not tested: {reason}.".split()
    with pytest.raises(ValueError, match=reason):
        st.tl.motif_enrichment(subset, "k1", genome="hg38")


def test_known_markers_are_significant(real):
    adata = real("pbmc_facs")
    st.tl.fit_topics(adata, 6)
    st.tl.differential_expression(adata)
    topics = adata.obsm["topics"].groupby(adata.obs["subpop"], observed=True).mean().idxmax(axis=1)
    markers = {"B cell": {"CD79A", "MS4A1"}, "CD14+": {"S100A8", "LYZ"}, "NK cell": {"GNLY"}}
    for cells, genes in markers.items():
        calls = st.get.differential_expression(
            adata, topics[cells], gene_symbols="symbol", max_lfsr=0.01, min_lfc=0
        )
        assert genes <= set(calls["symbol"])


def test_rare_program_markers_are_significant(real):
    adata = real("pbmc3k")
    st.tl.fit_topics(adata, 12)
    st.tl.differential_expression(adata)
    platelets = adata.varm["topics"].loc["PPBP"].idxmax()
    calls = st.get.differential_expression(adata, platelets, max_lfsr=0.01, min_lfc=3)
    assert {"PPBP", "PF4"} <= set(calls["gene"])


def test_single_gene_noise_topic_has_few_false_positives():
    rng = np.random.default_rng(24)
    adata = draw_counts(np.outer(np.ones(8000), np.r_[25, np.full(39, 2)]), 2, rng)
    st.tl.fit_topics(adata, 2, estimator="mle")
    assert np.mean(run_de(adata)["lfsr"] < 0.05) <= 0.01
    assert adata.uns["topics_de"]["held_out"]["shift"].min() < -0.2


def test_batch_key_removes_batch_effect_from_results():
    rng = np.random.default_rng(25)
    batches = np.arange(600) % 2
    adata = draw_counts(rng.lognormal(0, 0.6, (2, 200))[batches], None, rng)
    st.tl.fit_topics(adata, 2)
    assert np.mean(run_de(adata)["lfsr"] < 0.05) > 0.5
    adata.obs["batch"] = pd.Categorical(batches)
    st.tl.fit_topics(adata, 2, batch_key="batch")
    assert np.mean(run_de(adata)["lfsr"] < 0.05) <= 0.01
