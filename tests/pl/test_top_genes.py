import matplotlib.pyplot as plt
import numpy as np
import pytest
from matplotlib.colors import to_hex

import sctopics as st
from tests.helpers.plotting import (
    SPECIAL_LABELS,
    add_de_result,
    assert_legible,
    assert_literal_text,
    close_figures,  # noqa: F401
    create_fitted_adata,
    create_many_groups,
    get_strings,
)


def test_rows_are_top_genes_colored_by_relative_probability():
    adata = create_fitted_adata()
    ax = st.pl.top_genes(adata, 3, topics=["k3", "k1"], show=False)
    ranking = st.get.top_genes(adata, 3)
    genes = [*ranking["k3"], *ranking["k1"]]
    assert get_strings(ax.get_yticklabels()) == genes
    assert get_strings(ax.get_xticklabels()) == ["k3", "k1"]
    levels = adata.varm["topics"].loc[genes]
    relative = levels.div(levels.max(axis=1), axis=0)
    np.testing.assert_allclose(ax.collections[0].get_array(), relative[["k3", "k1"]])

    colors = adata.uns["topics"]["topics"]["colour"][[2, 0]].tolist()
    column_strip, row_strip = ax.containers
    for strip in (column_strip, row_strip):
        assert [to_hex(bar.get_facecolor()) for bar in strip] == colors
    assert [(bar.get_y(), bar.get_height()) for bar in row_strip] == [(-0.5, 3), (2.5, 3)]


def test_gene_of_several_topics_is_shown_once():
    ax = st.pl.top_genes(create_fitted_adata(n_genes=6), 6, rank_by="probability", show=False)
    assert sorted(get_strings(ax.get_yticklabels())) == [f"gene{gene}" for gene in range(6)]


def test_ranking_by_de_shows_its_rates():
    z, rate = [[1, 5, 0], [0, 1, 7]], [[1, 8, 2], [3, 2, 4]]
    adata = add_de_result(create_fitted_adata(n_topics=2, n_genes=3), z=z, rate=rate, lfsr=0)
    ax = st.pl.top_genes(adata, 1, rank_by="de", show=False)
    assert get_strings(ax.get_yticklabels()) == ["gene1", "gene2"]
    np.testing.assert_allclose(ax.collections[0].get_array(), [[1, 0.25], [0.5, 1]])


@pytest.mark.parametrize("n_topics", [2, 50])
def test_long_names_are_legible(n_topics):
    adata = create_many_groups(n_topics)
    texts = assert_legible(st.pl.top_genes(adata, show=False).figure)
    assert set(adata.uns["topics"]["topics"]["label"]) <= set(texts)


def test_labels_are_literal_in_given_ax():
    adata = create_fitted_adata(n_genes=len(SPECIAL_LABELS), labels=["$a$", "_b"])
    adata.var["symbol"] = SPECIAL_LABELS
    figure, ax = plt.subplots(layout="constrained")
    assert st.pl.top_genes(adata, gene_symbols="symbol", ax=ax, show=False) is ax
    assert_literal_text(figure, [*SPECIAL_LABELS, "$a$", "_b"])
    assert_legible(figure)


def test_invalid_arguments_raise_before_creating_figure():
    with pytest.raises(ValueError, match="Lower n_genes"):
        st.pl.top_genes(create_fitted_adata(n_genes=500), 500)
    with pytest.raises(ValueError, match=r"Run tl\.differential_expression"):
        st.pl.top_genes(create_fitted_adata(), rank_by="de")
    assert not plt.get_fignums()
