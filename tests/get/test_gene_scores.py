import numpy as np
import pandas as pd
import pytest

import sctopics as st
from tests.helpers.plotting import add_de_result, close_figures, create_fitted_adata  # noqa: F401
from tests.helpers.stored_fits import simulate_fitted_adata


@pytest.fixture
def adata():
    adata = simulate_fitted_adata(100, 60, 3)
    adata.X = adata.X.toarray() * (np.arange(60) > 0)
    st.tl.rename_topics(adata, {"k1": "T/NK"})
    st.tl.differential_expression(adata, contrast="null")
    return adata


@pytest.mark.parametrize("score", ["z", "lfc_mle"])
def test_scores_are_the_table_without_its_empty_genes(adata, score):
    scores = st.get.gene_scores(adata, score=score)
    assert scores.index.tolist() == ["T/NK", "k2", "k3"]
    assert scores.columns.tolist() == adata.var_names[adata.X.any(axis=0)].tolist()
    table = st.get.differential_expression(adata).pivot(index="topic", columns="gene", values=score)
    assert np.array_equal(scores, table.loc[scores.index, scores.columns])


def test_duplicate_symbol_keeps_gene_with_most_counts(adata):
    adata.var["symbol"] = "same"
    scores = st.get.gene_scores(adata, gene_symbols="symbol")
    assert scores.columns.tolist() == ["same"]
    assert np.array_equal(scores["same"], st.get.gene_scores(adata)[adata.to_df().sum().idxmax()])


def test_the_reference_has_no_row(adata):
    st.tl.differential_expression(adata, contrast="topic", reference="k1")
    scores = st.get.gene_scores(adata)
    assert scores.index.tolist() == ["k2", "k3"]
    assert np.isfinite(scores).all(axis=None)
    with pytest.raises(ValueError, match="is the reference"):
        st.get.gene_scores(adata, "T/NK")
    with pytest.raises(ValueError, match="score='lfsr'"):
        st.get.gene_scores(adata, score="lfsr")


@pytest.mark.filterwarnings("ignore")
def test_decoupler_recovers_topic_gene_sets(adata):
    decoupler = pytest.importorskip("decoupler")
    truth = adata.varm["topics"][1:]
    truth = truth.div(truth.sum(axis=1), axis=0)
    sets = [(topic, gene) for topic in truth for gene in truth[topic].nlargest(8).index]
    net = pd.DataFrame(sets, columns=["source", "target"])
    scores, _ = decoupler.mt.ulm(st.get.gene_scores(adata), net)
    assert scores.idxmax(axis=1).to_dict() == {"T/NK": "k1", "k2": "k2", "k3": "k3"}


@pytest.mark.parametrize(
    "read",
    [
        st.get.gene_scores,
        lambda adata: st.get.top_genes(adata, rank_by="de"),
        lambda adata: st.pl.volcano(adata, "k1", n_labels=0, show=False),
    ],
    ids=["gene_scores", "top_genes", "volcano"],
)
def test_readers_repeat_the_stored_warning_once(read):
    adata = add_de_result(create_fitted_adata())
    adata.uns["topics_de"]["params"]["warnings"] = ["The batches determine k1."]
    with pytest.warns(UserWarning, match="The batches determine k1") as record:
        read(adata)
    assert len(record) == 1
