"""Parameters with the same name accept the same values in every function."""

import inspect

import numpy as np
import pytest

import sctopics as st
from tests.helpers.simulated import fit_in_place, simulate_mixtures


@pytest.fixture(scope="module")
def adata_with_de():
    adata = fit_in_place(simulate_mixtures())
    adata.obs["sample"] = (np.arange(200) % 8).astype(str)
    adata.obs["condition"] = np.where(np.arange(200) % 2, "a", "b")
    st.tl.differential_expression(adata)
    return adata


@pytest.mark.parametrize(
    ("shrink", "expected"),
    [(True, True), ("ash", True), (False, False), ("none", False), (None, False)],
)
def test_shrink_means_the_same_for_expression_and_abundance(adata_with_de, shrink, expected):
    adata = st.tl.differential_expression(adata_with_de, shrink=shrink, copy=True)
    assert ("lfsr" in st.get.differential_expression(adata)) == expected
    st.tl.differential_abundance(adata, "condition", sample_key="sample", shrink=shrink)
    assert adata.uns["topics_da"]["params"]["shrink"] == expected


def test_unknown_shrink_value_raises(adata_with_de):
    with pytest.raises(ValueError, match="shrink must be True or False, not 'no'"):
        st.tl.differential_abundance(adata_with_de, "condition", sample_key="sample", shrink="no")


def test_single_topic_equals_list_of_one_topic(adata_with_de):
    for getter in (st.get.differential_expression, st.get.gene_scores):
        assert getter(adata_with_de, topic="k2").equals(getter(adata_with_de, topic=["k2"]))
    assert st.get.top_genes(adata_with_de, topics="k2").equals(
        st.get.top_genes(adata_with_de, topics=["k2"])
    )


def test_each_writer_takes_key_added_and_copy():
    for name in set(st.tl.__all__) - {"motif_enrichment"}:
        assert {"key_added", "copy"} <= inspect.signature(getattr(st.tl, name)).parameters.keys()


def test_key_added_stores_separate_selections():
    adata = simulate_mixtures()
    st.tl.select_n_topics(adata, [3, 5], key_added="other")
    st.tl.select_n_topics(adata, [3, 4])
    figure = st.pl.select_n_topics(adata, key="other", show=False)
    assert figure.axes[1].lines[0].get_xdata().tolist() == [3, 5]
    assert adata.uns["select_n_topics"]["table"]["n_topics"].tolist() == [3, 4]


@pytest.mark.parametrize(
    ("name", "argument"),
    [("fit_groups", "sample"), ("merge_topics", ["k1", "k2"]), ("embed", "pca")],
)
def test_invalid_n_jobs_raises(adata_with_de, name, argument):
    with pytest.raises(ValueError, match="n_jobs must be"):
        getattr(st.tl, name)(adata_with_de, argument, n_jobs=0, copy=True)
