import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

import sctopics as st


@pytest.fixture
def adata():
    adata = st.datasets.pbmc68k_counts()
    st.tl.fit_groups(adata, "phase")
    st.tl.rename_topics(adata, {"G1": "T/NK"})
    st.tl.to_poisson(adata)
    adata.uns["phase_colors"] = ["red", "green", "blue"]
    return adata


def test_topics_adata_copies_proportions_and_annotations(adata):
    topics = st.get.topics_adata(adata)
    assert_allclose(topics.X, pd.get_dummies(adata.obs["phase"]))
    assert topics.var["id"].to_dict() == {"T/NK": "k1", "G2M": "k2", "S": "k3"}
    assert topics.uns["phase_colors"] == ["red", "green", "blue"]
    topics.obsm["X_umap"][:] = 0
    topics.obs["new"] = 1
    assert adata.obsm["X_umap"].any()
    assert "new" not in adata.obs


@pytest.mark.filterwarnings("ignore:::scanpy")
def test_scanpy_plots_a_topic_like_a_gene(adata):
    import scanpy as sc

    ax = sc.pl.umap(st.get.topics_adata(adata), color="T/NK", show=False)
    assert np.sum(ax.collections[0].get_array()) == (adata.obs["phase"] == "G1").sum()
    plt.close(ax.figure)


def test_embeddings_without_prefix_are_copied(adata):
    adata.obsm["umap"] = adata.obsm.pop("X_umap")
    assert set(st.get.topics_adata(adata).obsm) == {"umap", "X_topics"}
