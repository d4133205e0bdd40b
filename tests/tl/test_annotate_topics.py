import sys

import numpy as np
import pandas as pd
import pytest
from scipy import sparse, stats

import sctopics as st
from sctopics._core.evaluate.enrichment import compute_enrichment
from sctopics._store import read_fit, write_topics
from tests.helpers.plotting import assert_legible, close_figures, get_strings  # noqa: F401
from tests.helpers.programs import N_GENES, get_markers, index_by_ensembl_ids, simulate_study
from tests.helpers.stored_fits import assert_raises_without_writing, write_and_read

pytest.importorskip("decoupler")

SETS = {
    "T/NK $1": get_markers(0),
    "B": get_markers(1)[:8] + get_markers(20)[:4],
    "absent": get_markers(9),
}
EXPECTED_LABELS = ["T/NK $1", "B", "k3", "k4"]


@pytest.fixture
def adata():
    return simulate_study([0, 1, 2, 3])


def assign_labels(adata, gene_sets=SETS, **options):
    st.tl.annotate_topics(adata, gene_sets, **options)
    return adata.uns["topics"]["topics"]["label"].tolist()


@pytest.mark.parametrize("kind", ["h5ad", "zarr"])
def test_labels_are_assigned_and_table_round_trips(adata, tmp_path, kind):
    assert assign_labels(adata) == EXPECTED_LABELS
    table = st.get.annotate_topics(write_and_read(adata, tmp_path, kind)[:10])
    pd.testing.assert_frame_equal(table, st.get.annotate_topics(adata))
    clear = table.query("clear").set_index("topic")
    assert clear["gene_set"].to_dict() == {"T/NK $1": "T/NK $1", "B": "B"}
    assert set(clear.loc["B", "genes"].split(", ")) >= set(get_markers(1)[:8])
    assert clear.loc["B", ["n_genes", "n_top"]].tolist() == [12, clear.loc["B", "genes"].count("G")]


def test_shared_set_appends_ids_and_custom_labels_are_kept():
    adata = simulate_study([0, 0, 1, 2, 3, 4, 5])
    st.tl.rename_topics(adata, {"k4": "B"})
    sets = SETS | {"other": get_markers(2), "k7": get_markers(3)}
    assert assign_labels(adata, sets)[:5] == [
        "T/NK $1 (k1)",
        "T/NK $1 (k2)",
        "B (k3)",
        "B",
        "k7 (k5)",
    ]
    st.tl.rename_topics(adata, {"k1": "mine"})
    assert assign_labels(adata, rename=False)[:2] == ["mine", "T/NK $1 (k2)"]
    assert assign_labels(adata, {"new": get_markers(4)}) == [
        "mine",
        "k2",
        "k3",
        "B",
        "k5",
        "new",
        "k7",
    ]


def test_seeded_topic_is_not_labelled_by_its_own_gene_set(adata):
    seeded = {"gene_set": ["T/NK $1", "", "", ""]}
    write_topics(adata, "topics", read_fit(adata, "topics").topics.assign(**seeded))
    assert assign_labels(adata) == ["k1", *EXPECTED_LABELS[1:]]


@pytest.mark.parametrize("form", ["gmt", "table", "mouse", "ensembl data", "ensembl sets"])
def test_result_is_independent_of_input_format(adata, tmp_path, form):
    expected = st.get.annotate_topics(st.tl.annotate_topics(adata, SETS, copy=True))
    sets = SETS
    if form == "gmt":
        lines = ["\t".join([name, '"a, b"', *genes, "", " "]) for name, genes in SETS.items()]
        (sets := tmp_path / "sets.gmt").write_bytes("\r\n\t\t\r\n".join(lines).encode("utf-8-sig"))
    elif form == "table":
        sets = pd.Series(SETS, name="target").explode().rename_axis("source").reset_index()
        sets = pd.concat([sets, sets]).astype("category")
    elif form == "mouse":
        sets = {name: [gene.capitalize() for gene in genes] for name, genes in SETS.items()}
    else:
        adata = index_by_ensembl_ids(adata)
        if form == "ensembl sets":
            sets = {name: [f"ENSG{x[4:]:0>11}" for x in genes] for name, genes in SETS.items()}
    assert assign_labels(adata, sets) == EXPECTED_LABELS
    pd.testing.assert_frame_equal(st.get.annotate_topics(adata), expected)


def test_negative_weights_lower_the_score(adata):
    sets = {"down": dict.fromkeys(get_markers(0), -1) | dict.fromkeys(get_markers(1), 2)}
    assert assign_labels(adata, sets) == ["k1", "down", "k3", "k4"]
    assert st.get.annotate_topics(adata, "k1").loc[0, "score"] < -5


def test_pvalues_equal_fishers_exact_test_and_are_calibrated():
    rng = np.random.default_rng(0)
    members = rng.random((300, 20)) < np.geomspace(0.02, 0.5, 20)
    scores = rng.pareto(1, (300, 400))
    actual = compute_enrichment(scores, np.ones(300), sparse.csr_array(members.astype(int)))
    assert actual.is_clear.any(axis=1).mean() <= 0.01
    assert (actual.pvalue < 0.05).mean() < 0.05
    ranks = stats.rankdata(-scores[:, 0])
    for column in (3, 19):
        tables = [pd.crosstab(ranks <= n, members[:, column]) for n in (10, 25, 50, 100)]
        min_pvalue = min(stats.fisher_exact(table, "greater").pvalue for table in tables)
        assert actual.pvalue[0, column] == pytest.approx(min(1, 4 * min_pvalue))


@pytest.mark.parametrize(
    ("sets", "match"),
    [
        ({"a": ["ENSG00000000003"] * 3}, "0 of the 1 genes.*'GENE0'.*Ensembl"),
        ({"a": "GENE1"}, "must be a list of genes"),
        ({"T": {"a": ["GENE1"]}}, "cannot be nested"),
        ({"a": ["GENE1", "GENE2"]}, "min_genes=3"),
        ({"a": [f"GENE{index}" for index in range(N_GENES)]}, "or all"),
        ({}, "no set"),
    ],
)
def test_invalid_gene_sets_error_names_the_cause(adata, sets, match):
    assert_raises_without_writing(adata, lambda adata: assign_labels(adata, sets), match)


def test_empty_sets_and_low_overlap_warn(adata):
    with pytest.warns(UserWarning, match="'none' are empty"):
        assert assign_labels(adata, SETS | {"none": []}) == EXPECTED_LABELS
    with pytest.warns(UserWarning, match="40 of the 1,040 genes"):
        assign_labels(adata, {"a": get_markers(0) + [f"unc-{index}" for index in range(1000)]})


def test_missing_decoupler_error_names_the_extra(adata, monkeypatch):
    monkeypatch.setitem(sys.modules, "decoupler", None)
    with pytest.raises(ImportError, match="annotate"):
        assign_labels(adata)


def test_plot_shows_scores_and_marks_clear_sets(adata):
    assign_labels(adata)
    ax = st.pl.annotate_topics(adata, show=False)
    assert_legible(ax.figure)
    rows, columns = get_strings(ax.get_yticklabels()), get_strings(ax.get_xticklabels())
    assert rows == EXPECTED_LABELS
    scores = st.get.annotate_topics(adata).pivot(index="topic", columns="gene_set", values="score")
    np.testing.assert_allclose(ax.images[0].get_array(), scores.loc[rows, columns])
    assert ax.collections[0].get_offsets().tolist() == [[0, 0], [1, 1]]


def test_genes_follow_renaming_and_a_dropped_gene_keeps_its_name(adata, tmp_path):
    assign_labels(adata)
    expected = st.get.annotate_topics(adata)
    dropped = get_markers(1)[0]
    assert dropped in expected.query("topic == 'B'")["genes"].iloc[0].split(", ")
    adata = adata[:, adata.var_names != dropped][:, ::-1].copy()
    adata.var_names = adata.var_names.str.lower()
    expected["genes"] = [
        ", ".join(name if name == dropped else name.lower() for name in genes.split(", "))
        for genes in expected["genes"]
    ]
    table = st.get.annotate_topics(write_and_read(adata, tmp_path, "h5ad"))
    pd.testing.assert_frame_equal(table, expected)


def test_result_without_any_top_gene_round_trips(adata, tmp_path):
    assign_labels(adata, pd.DataFrame({"source": "down", "target": get_markers(0), "weight": -1}))
    table = st.get.annotate_topics(write_and_read(adata, tmp_path, "h5ad"))
    assert table["genes"].tolist() == [""] * 4
