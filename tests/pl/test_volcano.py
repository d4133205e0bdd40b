import numpy as np
import pytest
from matplotlib.markers import MarkerStyle

import sctopics as st
from tests.helpers.plotting import (
    SPECIAL_LABELS,
    add_de_result,
    assert_legible,
    assert_literal_text,
    close_figures,  # noqa: F401
    create_fitted_adata,
    get_face_color,
    get_strings,
)


def get_point_styles(ax):
    """Return each point's colour and marker."""

    def get_marker(layer):
        for name in "o^v<>":
            style = MarkerStyle(name)
            shape = style.get_path().transformed(style.get_transform())
            if np.array_equal(shape.vertices, layer.get_paths()[0].vertices):
                return name

    return {
        tuple(point): (get_face_color(layer), get_marker(layer))
        for layer in ax.collections
        for point in layer.get_offsets().tolist()
    }


def get_legend_handles(ax):
    artist = ax.get_legend()
    return dict(zip(get_strings(artist.get_texts()), artist.legend_handles, strict=True))


@pytest.mark.parametrize("y", ["z", "null_rate"])
def test_points_match_table(y):
    adata = add_de_result(create_fitted_adata())
    table = adata.uns["topics_de"]["table"].query("topic == 'k2'")
    ax = st.pl.volcano(adata, "k2", y=y, show=False)
    assert set(get_point_styles(ax)) == set(zip(table["lfc"], table[y].abs(), strict=True))
    assert ax.get_title() == "k2"


def test_colors_encode_lfsr_classes():
    lfsr = [0.0009, 0.001, 0.049, 0.05, np.nan]
    ax = st.pl.volcano(
        add_de_result(create_fitted_adata(n_genes=5), lfc=range(5), z=1, lfsr=lfsr),
        "k1",
        show=False,
    )
    handles = get_legend_handles(ax)
    assert list(handles) == ["lfsr < 0.001", "lfsr < 0.01", "lfsr < 0.05", "lfsr ≥ 0.05", "no lfsr"]
    assert [get_point_styles(ax)[x, 1][0] for x in range(5)] == [
        handle.get_color() for handle in handles.values()
    ]
    assert len({handle.get_color() for handle in handles.values()}) == 5


def test_unshrunk_result_has_one_color():
    ax = st.pl.volcano(add_de_result(create_fitted_adata(), shrunk=False), "k1", show=False)
    assert len(set(get_point_styles(ax).values())) == 1
    assert ax.get_legend() is None


def test_capped_genes_are_marked():
    adata = add_de_result(
        create_fitted_adata(n_genes=6), lfc=[1, 2, 0, -9, 9, 3], z=[50, -80, 0.1, 5, 5, np.nan]
    )
    ax = st.pl.volcano(adata, "k1", ymin=1, ymax=50, xmax=4, show=False)
    markers = {point: marker for point, (_, marker) in get_point_styles(ax).items()}
    assert markers == {(1, 50): "o", (2, 50): "^", (0, 1): "v", (-4, 5): "<", (4, 5): ">"}
    assert {
        name: handle.get_marker()
        for name, handle in get_legend_handles(ax).items()
        if "capped" in name
    } == {
        "capped: |z| > 50": "^",
        "capped: |z| < 1": "v",
        "capped: lfc < -4": "<",
        "capped: lfc > 4": ">",
    }


def test_infinite_scores_and_zero_rates_are_capped():
    adata = add_de_result(
        create_fitted_adata(n_genes=2), lfc=[1, 2], z=[7, np.inf], null_rate=[0, 0.1]
    )
    assert get_point_styles(st.pl.volcano(adata, "k1", show=False))[2, 7][1] == "^"
    assert (
        get_point_styles(st.pl.volcano(adata, "k1", y="null_rate", show=False))[1, 1e-6][1] == "v"
    )


def test_result_with_all_zero_z_is_drawn():
    ax = st.pl.volcano(
        add_de_result(create_fitted_adata(), lfc=0.0, z=0.0, lfsr=1.0), "k1", show=False
    )
    assert set(get_point_styles(ax)) == {(0, 0)}
    assert_legible(ax.figure)


def test_top_genes_are_labelled_at_their_points():
    adata = add_de_result(
        create_fitted_adata(n_genes=5),
        lfc=[1, 9, 5, -1, 0.5],
        z=[30, 1, 4, -20, 6],
        lfsr=[0, 0.3, 0, 0, 0],
    )
    ax = st.pl.volcano(adata, "k1", n_labels=3, gene_symbols="symbol", show=False)
    labels = {text.get_text(): text.xy for text in ax.texts}
    assert labels == {"GENE0": (1, 30), "GENE2": (5, 4), "GENE3": (-1, 20)}
    assert not st.pl.volcano(adata, "k1", n_labels=0, show=False).texts


def test_genes_are_matched_by_name_or_duplicate_symbol():
    adata = create_fitted_adata()
    adata.var["symbol"] = ["TWICE", "TWICE", *adata.var["symbol"].iloc[2:]]
    ax = st.pl.volcano(
        add_de_result(adata), "k1", genes=["TWICE", "gene7"], gene_symbols="symbol", show=False
    )
    assert sorted(get_strings(ax.texts)) == ["GENE7", "TWICE", "TWICE"]


def test_genes_are_matched_by_any_identifier_column_and_case():
    adata = create_fitted_adata()
    adata.var["gene_ids"] = [f"ENSG{index:011d}" for index in range(adata.n_vars)]
    add_de_result(adata)
    for genes in (["gene2", "ENSG00000000007.3"], ["Gene2", "Gene7"]):
        ax = st.pl.volcano(adata, "k1", genes=genes, show=False)
        assert sorted(get_strings(ax.texts)) == ["gene2", "gene7"]


def test_gene_labels_are_literal():
    adata = create_fitted_adata(n_genes=len(SPECIAL_LABELS))
    adata.var_names = SPECIAL_LABELS
    assert_literal_text(
        st.pl.volcano(add_de_result(adata, lfsr=0), "k1", show=False).figure, SPECIAL_LABELS
    )


def test_labels_of_close_genes_do_not_overlap():
    ax = st.pl.volcano(
        add_de_result(create_fitted_adata(n_genes=3000)), "k1", n_labels=40, ymax=10, show=False
    )
    assert len(ax.texts) >= 30
    assert_legible(ax.figure)


def test_requested_labels_that_do_not_fit_warn():
    adata = add_de_result(create_fitted_adata(n_genes=150), lfc=1.0, z=3.0)
    with pytest.warns(UserWarning, match="The labels 'gene.*do not fit"):
        ax = st.pl.volcano(adata, "k1", genes=adata.var_names, show=False)
    assert_legible(ax.figure)


def test_grid_omits_reference_topic():
    adata = add_de_result(create_fitted_adata(n_genes=2), z=[1, 2, np.nan, np.nan, 3, 4])
    figure = st.pl.volcano(adata, show=False)
    assert [ax.get_title() for ax in figure.axes] == ["k1", "k3"]
    with pytest.raises(ValueError, match="reference"):
        st.pl.volcano(adata, "k2")


def test_missing_or_stale_result_error_names_differential_expression():
    adata = create_fitted_adata()
    with pytest.raises(ValueError, match=r"Run tl\.differential_expression first"):
        st.pl.volcano(adata, "k1")
    with pytest.raises(ValueError, match=r"Run tl\.differential_expression again"):
        st.pl.volcano(add_de_result(adata)[:50], "k1")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"y": "f0"}, "'z', 'null_rate'"),
        ({"genes": ["gene1", "absent"]}, "result: 'absent'.*gene_symbols"),
        ({"ymin": 5, "ymax": 2}, "ymax"),
        ({"y": "null_rate", "ymin": 0}, "ymin"),
        ({"n_labels": 250}, "250 labels"),
        ({"title": ["a", "b"]}, "title must have 1 entries"),
    ],
)
def test_invalid_arguments_raise(options, message):
    with pytest.raises(ValueError, match=message):
        st.pl.volcano(add_de_result(create_fitted_adata(n_genes=300), lfsr=0), "k1", **options)


def test_nonsignificant_genes_are_not_labeled():
    adata = add_de_result(create_fitted_adata(n_genes=3), z=[9, 3, 1], lfsr=[0.2, 0.01, 0.4])
    assert get_strings(st.pl.volcano(adata, "k1", show=False).texts) == ["gene1"]
    ax = st.pl.volcano(add_de_result(adata, lfsr=0.3), "k1", show=False)
    assert [text.get_text() for text in ax.texts] == ["No gene is called."]
