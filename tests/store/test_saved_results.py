"""Files written by earlier releases and by the current code can be read."""

from functools import partial
from pathlib import Path
from runpy import run_path

import anndata as ad
import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy.stats import multinomial

import sctopics as st
from tests.helpers.stored_fits import multiply_factors, write_and_read

pytestmark = pytest.mark.filterwarnings("ignore:The fit's batch_key")
DATA_DIRECTORY = Path(__file__).parents[1] / "data"
MODELS = {
    "topics": "multinomial",
    "nmf": "poisson_nmf",
    "lda": "lda",
    "merged": "lda",
    "projected": "lda",
    "groups": "multinomial",
}
READERS = {
    "topics": st.get.summary,
    "topics_de": st.get.differential_expression,
    "topics_da": st.get.differential_abundance,
    "topics_check": lambda adata: st.get.check_model(adata).genes,
    "select_n_topics": partial(st.pl.select_n_topics, show=False),
}


@pytest.fixture(scope="module", params=["format_1", "format_2", "current"])
def saved(request, tmp_path_factory):
    if request.param != "current":
        return ad.read_h5ad(DATA_DIRECTORY / f"{request.param}.h5ad")
    adata, directory = (
        run_path(DATA_DIRECTORY / "make_format_2.py")["compute_all_results"](),
        tmp_path_factory.mktemp("saved"),
    )
    return write_and_read(write_and_read(adata, directory, "h5ad"), directory, "zarr")


@pytest.mark.parametrize("key", MODELS)
def test_stored_loglik_matches_closed_form(saved, key):
    genes, probabilities = saved.var[f"{key}_genes"].to_numpy(), multiply_factors(saved, key)
    if key == "topics":
        batches = list(saved.uns[key]["batches"])
        probabilities *= saved.varm["topics_batch_factors"].T[
            list(map(batches.index, saved.obs["topics_batch"]))
        ]
    counts, probabilities = saved.X.toarray()[:, genes], probabilities[:, genes]
    loglik = multinomial.logpmf(
        counts, counts.sum(axis=1), probabilities / probabilities.sum(axis=1, keepdims=True)
    )
    assert_allclose(st.get.loglik(saved, key=key, family="multinomial"), loglik, rtol=1e-5)
    assert saved.uns[key]["loglik"] == pytest.approx(loglik.sum(), rel=1e-5)
    summary = st.get.summary(saved, key=key)
    assert (summary.model, summary.n_genes) == (MODELS[key], genes.sum())
    assert summary.deviance == pytest.approx(st.get.deviance(saved, key=key).sum(), rel=1e-4)


@pytest.mark.parametrize("key", ["topics", "nmf", "lda", "merged", "projected"])
def test_projecting_fitted_cells_reproduces_proportions(saved, key):
    query = st.tl.project(saved, saved, key=key, key_added="again", copy=True)
    actual, expected = (st.get.topics_adata(query, key=name) for name in ("again", key))
    pd.testing.assert_frame_equal(actual.var, expected.var, check_dtype=False)
    assert_allclose(actual.X, expected.X, atol=0.02)


def test_labels_stability_and_groups_are_restored(saved):
    assert st.get.summary(saved).topics["stability"].loc[["k1", "T/NK", "k3"]].between(0, 1).all()
    assert_allclose(
        st.get.topics_adata(saved, key="groups")[:, "2"].X[:, 0], saved.obs["sample"] == 2
    )
    assert_allclose(st.get.topics_adata(saved, key="plain").X, saved.obsm["truth"])


def test_stored_fit_can_be_resumed(saved):
    resumed = st.tl.fit_poisson_nmf(saved, 3, init="nmf", copy=True).uns["nmf"]
    assert len(resumed["progress"]) > len(saved.uns["nmf"]["progress"])
    assert resumed["loglik"] == pytest.approx(saved.uns["nmf"]["loglik"], rel=1e-4)


def test_derived_results_match_recomputation(saved):
    recomputed = saved.copy()
    for name in ("topics_de", "topics_da", "topics_check"):
        del recomputed.uns[name]
    params = saved.uns["topics_da"]["params"]
    st.tl.differential_abundance(recomputed, params["condition"], sample_key=params["sample_key"])
    st.tl.check_model(recomputed)
    for name in ("topics_da", "topics_check"):
        tables = READERS[name](saved), READERS[name](recomputed)
        if name == "topics_da":
            tables = [table[["group", "condition", "topic", "effect"]] for table in tables]
        pd.testing.assert_frame_equal(*tables, check_dtype=False, rtol=1e-3)
    scores = st.get.gene_scores(saved)
    assert list(scores.index) == ["k1", "T/NK", "k3"]
    table = st.get.differential_expression(saved, "T/NK", max_lfsr=0.01, min_lfc=1)
    markers = saved.varm["topics"].idxmax(axis=1)[table["gene"]]
    assert set(markers) == {"k2"}


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("select_n_topics", {}),
        ("embedding", {"basis": "topics_pca"}),
        ("progress", {}),
        ("progress", {"key": "lda"}),
        ("structure", {"key": "merged"}),
        ("volcano", {"topic": "T/NK"}),
        ("differential_abundance", {}),
        ("check_model", {}),
    ],
)
def test_stored_results_can_be_plotted(saved, name, options):
    figure = getattr(st.pl, name)(saved, show=False, **options).figure
    assert figure.axes[0].has_data()
    plt.close(figure)


@pytest.mark.parametrize("name", READERS)
def test_newer_format_is_rejected(name):
    adata = ad.read_h5ad(DATA_DIRECTORY / "format_1.h5ad")
    adata.uns[name]["format"] = np.int64(3)
    with pytest.raises(ValueError, match=f"{name}.*format 3.*Upgrade"):
        READERS[name](adata)


def test_results_new_in_format_2_are_readable():
    adata = ad.read_h5ad(DATA_DIRECTORY / "format_2.h5ad")
    assert {entry["format"] for entry in adata.uns.values()} == {2}
    assert set(st.get.annotate_topics(adata)["topic"]) == {"k1", "T/NK", "k3"}
    for key, label in {"guided": "first", "mle": "k1", "extended": "k3"}.items():
        assert label in st.get.top_genes(adata, key=key)
        assert st.get.loglik(adata, key=key).sum() == pytest.approx(adata.uns[key]["loglik"])
    from_programs, from_fit = (
        st.tl.project(adata[:, 1:], reference, copy=True)
        for reference in (ad.read_h5ad(DATA_DIRECTORY / "programs_2.h5ad"), adata)
    )
    assert_allclose(from_programs.obsm["topics"], from_fit.obsm["topics"], atol=1e-4)
    assert st.get.topics_adata(from_programs).var_names.tolist() == ["k1", "T/NK", "k3"]


def test_format_1_result_stays_valid_with_format_2_fit():
    adata = ad.read_h5ad(DATA_DIRECTORY / "format_1.h5ad")
    expected, adata.raw = st.get.differential_expression(adata), adata.copy()
    st.tl.to_poisson(adata)
    assert (adata.uns["topics"]["format"], adata.uns["topics_de"]["format"]) == (2, 1)
    pd.testing.assert_frame_equal(st.get.differential_expression(adata), expected)
    with pytest.raises(ValueError, match=r"Run tl\.differential_expression again"):
        st.get.differential_expression(adata[1:])
    with pytest.raises(ValueError, match=r"raw\.to_adata"):
        st.get.top_genes(adata.raw.to_adata())
