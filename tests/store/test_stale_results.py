"""After adata changes, each function returns correct values or names the step to rerun."""

import anndata as ad
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy.stats import multinomial

import sctopics as st
from tests.helpers.stored_fits import (
    assert_raises_without_writing,
    multiply_factors,
    simulate_fitted_adata,
)


def run_abundance(adata, **options):
    st.tl.differential_abundance(adata, "treated", sample_key="sample", **options)


FIT_CONSUMERS = [
    st.get.loglik,
    st.get.deviance,
    st.get.expected_counts,
    st.get.summary,
    st.get.topics_adata,
    st.get.top_genes,
    st.tl.check_model,
    st.tl.to_poisson,
    st.tl.to_multinomial,
    run_abundance,
    lambda adata, key: st.get.compare_fits(adata, [key]),
    lambda adata, key: st.tl.merge_topics(adata, ["k1", "k2"], key=key),
    lambda adata, key: st.tl.rename_topics(adata, {"k1": "B"}, key=key),
    lambda adata, key: st.tl.project(adata.copy(), adata, key=key),
]
READERS = {
    "tl.check_model": st.get.check_model,
    "tl.differential_abundance": st.get.differential_abundance,
    "tl.differential_expression": st.get.differential_expression,
}


def subset_cells(adata):
    return adata[10:]


def subset_genes(adata):
    return adata[:, 5:]


def reverse_axes(adata):
    return adata[::-1, ::-1]


def concat_subsets(adata):
    return ad.concat([adata[50:], adata[:30]], merge="same", uns_merge="first")


def refit_topics(adata):
    return st.tl.fit_topics(adata, 2, copy=True)


def merge_topics(adata):
    return st.tl.merge_topics(adata, ["k1", "k3"], copy=True)


def subset_and_convert(adata):
    return st.tl.to_multinomial(adata[10:, 5:], copy=True)


@pytest.fixture(scope="module")
def analysed():
    adata = simulate_fitted_adata(80, 40, 3, eta=1, size=np.arange(200, 280))
    adata.obs["sample"] = np.arange(80) % 4
    adata.obs["treated"] = adata.obs["sample"] > 1
    st.tl.fit_topics(adata, 3)
    st.tl.check_model(adata)
    st.tl.differential_expression(adata, inference="conditional")
    run_abundance(adata)
    return adata


@pytest.mark.parametrize("call", FIT_CONSUMERS)
def test_unknown_key_error_lists_stored_fits(analysed, call):
    assert_raises_without_writing(
        analysed.copy(), lambda adata: call(adata, key="other"), "'truth', 'topics'"
    )


@pytest.mark.parametrize("call", FIT_CONSUMERS)
def test_concat_error_names_the_step_to_rerun(analysed, call):
    dropped = ad.concat([analysed[:40], analysed[40:]])
    assert_raises_without_writing(
        dropped, lambda adata: call(adata, key="topics"), "after concat.*fit_topics"
    )
    other = st.tl.fit_topics(analysed[40:], 3, copy=True)
    mixed = ad.concat([analysed[:40], other], merge="first", uns_merge="first")
    assert_raises_without_writing(
        mixed, lambda adata: call(adata, key="topics"), "one fit.*fit_topics"
    )


@pytest.mark.parametrize(
    "change",
    [
        subset_cells,
        subset_genes,
        reverse_axes,
        concat_subsets,
        refit_topics,
        merge_topics,
        subset_and_convert,
    ],
)
def test_readers_use_current_cells_and_genes(analysed, change):
    adata = change(analysed)
    counts, probabilities = adata.X.toarray(), multiply_factors(adata)
    loglik = multinomial.logpmf(
        counts, counts.sum(axis=1), probabilities / probabilities.sum(axis=1, keepdims=True)
    )
    summary = st.get.summary(adata)
    assert_allclose(st.get.loglik(adata), loglik, rtol=1e-5)
    assert summary.loglik_multinomial == pytest.approx(loglik.sum(), rel=1e-5)
    assert summary.deviance == pytest.approx(st.get.deviance(adata).sum(), rel=1e-5)
    assert (summary.n_cells, summary.n_genes) == adata.shape
    assert np.isnan(summary.kkt_residual) == (change not in (reverse_axes, refit_topics))
    assert st.get.compare_fits(adata, "topics")["loglik"].item() == summary.loglik_multinomial
    size_factors = adata.obs[["topics_size_factor"]].to_numpy()
    assert_allclose(st.get.expected_counts(adata), size_factors * probabilities, rtol=1e-5)


@pytest.mark.parametrize("kind", READERS)
@pytest.mark.parametrize(
    "change", [subset_cells, concat_subsets, refit_topics, merge_topics, subset_and_convert]
)
def test_outdated_result_error_names_the_step_to_rerun(analysed, change, kind):
    with pytest.raises(ValueError, match=f"Run {kind} again"):
        READERS[kind](change(analysed))


def test_gene_subset_invalidates_only_sums_over_genes(analysed):
    adata = subset_genes(analysed)
    with pytest.raises(ValueError, match=r"Run tl\.check_model again"):
        st.get.check_model(adata)
    assert st.get.differential_abundance(adata).equals(st.get.differential_abundance(analysed))


def test_reordering_keeps_results_valid(analysed):
    for actual, expected in zip(
        *map(st.get.check_model, (reverse_axes(analysed), analysed)), strict=True
    ):
        assert actual.equals(expected.iloc[::-1])


@pytest.mark.parametrize("call", [st.get.loglik, st.get.deviance, st.tl.check_model])
def test_counts_normalised_after_the_fit_are_rejected(analysed, call):
    adata = analysed.copy()
    adata.X = adata.X.log1p()
    assert_raises_without_writing(adata, call, "not integers")


@pytest.mark.parametrize(
    ("call", "match"),
    [
        (lambda adata: st.tl.fit_poisson_nmf(adata, 2, method="sgd"), "'scd'.*'em'"),
        (lambda adata: st.tl.fit_poisson_nmf(adata, 2, loadings=np.ones((7, 2))), "loadings"),
        (lambda adata: st.tl.fit_poisson_nmf(adata, 2, factors=-np.ones((40, 2))), "negative"),
        (lambda adata: st.tl.fit_lda(adata, 2, alpha=-1), "alpha"),
        (lambda adata: st.tl.fit_lda(adata, 2, eta=[1, 1]), "eta"),
        (lambda adata: st.get.loglik(adata, family="normal"), "'poisson'"),
    ],
)
def test_invalid_arguments_leave_adata_unchanged(analysed, call, match):
    assert_raises_without_writing(analysed.copy(), call, match)
