from pathlib import Path

import anndata as ad
import numpy as np
import pytest
from pandas.testing import assert_frame_equal

import sctopics as st
from tests.helpers.stored_fits import simulate_fitted_adata


@pytest.fixture
def adata():
    adata = simulate_fitted_adata(100, 40, 3)
    adata.var["symbol"] = [f"S{n // 2}" for n in range(39)] + [None]
    st.tl.differential_expression(adata)
    return adata


def test_rows_are_sorted_by_topic_and_decreasing_z(adata):
    table = st.get.differential_expression(adata, ["k3", "k1"])
    assert table["topic"].tolist() == ["k3"] * 40 + ["k1"] * 40
    stored = adata.uns["topics_de"]["table"].query("topic == 'k3'")
    stored = stored.sort_values("z", ascending=False, kind="stable")
    assert table["gene"][:40].tolist() == stored["gene"].tolist()
    assert table["lfc"][:40].tolist() == stored["lfc"].tolist()


@pytest.mark.parametrize(
    ("options", "query"),
    [
        ({"max_lfsr": 0.01}, "lfsr < 0.01"),
        ({"max_svalue": 0.01, "min_lfc": 1}, "svalue < 0.01 and lfc > 1"),
        ({"max_pvalue": 0.001, "max_lfc": -1}, "neg_log10_pvalue > 3 and lfc < -1"),
    ],
)
def test_filters(adata, options, query):
    expected = st.get.differential_expression(adata).query(query).reset_index(drop=True)
    assert 0 < len(expected) < 120
    assert_frame_equal(st.get.differential_expression(adata, **options), expected)


def test_labels_and_symbols_are_current(adata):
    st.tl.rename_topics(adata, {"k1": "T/NK", "k2": "null"})
    table = st.get.differential_expression(adata, gene_symbols="symbol")
    assert set(table["topic"]) == set(table["versus"]) == {"T/NK", "null", "k3"}
    expected = adata.var["symbol"].fillna(adata.var_names[-1])
    assert table["symbol"].tolist() == expected[table["gene"]].tolist()


def test_the_table_follows_genes_that_are_dropped_reordered_or_renamed(adata):
    before = st.get.differential_expression(adata, "k1").set_index("gene")["lfc"]
    subset = adata[:, 30:10:-1].copy()
    expected = before[subset.var_names].to_numpy()
    subset.var_names = [str(n) for n in range(20)]
    after = st.get.differential_expression(subset, "k1").set_index("gene")["lfc"]
    assert np.array_equal(after[subset.var_names], expected)


@pytest.mark.parametrize("inference", ["calibrated", "conditional"])
def test_stored_contrasts_equal_separate_calls(adata, inference):
    st.tl.differential_expression(adata, contrast="topic", reference="k2", inference=inference)
    for contrast in ("least_extreme", "null"):
        st.tl.differential_expression(
            adata, contrast=contrast, inference=inference, key_added="single"
        )
        table = st.get.differential_expression(adata, contrast=contrast)
        assert_frame_equal(table, st.get.differential_expression(adata, de_key="single"))
        assert (set(table["versus"]) == {"null"}) == (contrast == "null")
    assert set(st.get.differential_expression(adata)["versus"]) == {"k2"}
    with pytest.raises(ValueError, match="again with a reference"):
        st.get.differential_expression(adata, de_key="single", contrast="topic")


def test_scores_and_top_genes_use_null_contrast(adata):
    upregulated = st.get.differential_expression(
        adata, "k3", contrast="null", max_lfsr=0.05, min_lfc=0
    )
    top = st.get.top_genes(adata, 40, rank_by="de")["k3"].dropna()
    assert top.tolist() == upregulated["gene"].tolist()
    assert st.get.gene_scores(adata).loc["k3", top].tolist() == upregulated["z"].tolist()


def test_a_result_of_format_1_gives_its_one_contrast():
    saved = ad.read_h5ad(Path(__file__).parents[1] / "data" / "format_1.h5ad")
    table = st.get.differential_expression(saved, "k1", contrast="least_extreme")
    assert st.get.top_genes(saved, 1, rank_by="de")["k1"].item() == table["gene"][0]
    with pytest.raises(ValueError, match="does not hold the contrast 'null'"):
        st.get.differential_expression(saved, contrast="null")


def test_returned_table_is_a_copy(adata):
    table = st.get.differential_expression(adata)
    table["lfc"] *= 0
    assert st.get.differential_expression(adata)["lfc"].any()


def test_errors_name_the_remedy(adata):
    with pytest.raises(ValueError, match="no topic 'k9'"):
        st.get.differential_expression(adata, "k9")
    with pytest.raises(ValueError, match="max_lfsr"):
        st.get.differential_expression(adata, max_lfsr=5)
    with pytest.raises(ValueError, match=r"Run tl\.differential_expression first"):
        st.get.differential_expression(adata, de_key="other")
    adata.raw = adata
    st.tl.differential_expression(adata, shrink=None, use_raw=True)
    with pytest.raises(ValueError, match="not shrunk"):
        st.get.differential_expression(adata, max_lfsr=0.05)
    del adata.raw
    with pytest.raises(ValueError, match="no longer holds the genes"):
        st.get.differential_expression(adata)


@pytest.mark.parametrize(
    "edit",
    [
        lambda table: table[table["z"] > 0],
        lambda table: table[table["gene"] != "gene3"],
        lambda table: table.sort_values("z", ignore_index=True),
        lambda table: table.sort_values("topic", ascending=False, kind="stable", ignore_index=True),
    ],
    ids=["filtered", "gene removed", "sorted by z", "topics reversed"],
)
def test_edited_stored_table_is_rejected(edit):
    adata = st.datasets.simulate_toy(60, 10, 2)
    st.tl.differential_expression(adata, key="truth")
    adata.uns["truth_de"]["table"] = edit(adata.uns["truth_de"]["table"])
    with pytest.raises(ValueError, match="filtered or reordered"):
        st.get.differential_expression(adata, key="truth")
