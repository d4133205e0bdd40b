import numpy as np
import pandas as pd
import pytest
import scanpy as sc
from matplotlib.colors import to_hex

import sctopics as st
from tests.helpers.plotting import (
    SPECIAL_LABELS,
    assert_legible,
    assert_literal_text,
    clear_first_cell,
    close_figures,  # noqa: F401
    create_fitted_adata,
    create_many_groups,
    get_strings,
)


def get_values_and_colors(ax, coordinates):
    """Return the drawn values and colours, in the row order of `coordinates`."""
    collection = ax.collections[0]
    collection.update_scalarmappable()
    order = pd.Index(collection.get_offsets()[:, 0]).get_indexer(coordinates[:, 0])
    np.testing.assert_array_equal(collection.get_offsets()[order], coordinates)
    values = collection.get_array()
    return None if values is None else values[order], collection.get_facecolor()[order]


@pytest.mark.parametrize("options", [{}, {"marker": "s"}], ids=["native", "scanpy"])
def test_topics_share_color_scale(options):
    adata = create_fitted_adata(labels=["B"])
    figure = st.pl.embedding(adata, "umap", show=False, **options)
    assert [ax.get_title() for ax in figure.axes] == ["B", "k2", "k3"]
    for ax, topic in zip(figure.axes, ["k1", "k2", "k3"], strict=True):
        values, _ = get_values_and_colors(ax, adata.obsm["X_umap"])
        np.testing.assert_allclose(values, adata.obsm["topics"][topic])
        assert ax.collections[0].get_clim() == (0, 1)
    assert [len(ax.child_axes) for ax in figure.axes] == [0, 0, 1]


@pytest.mark.parametrize("vmax", ["p50", np.median], ids=["native", "scanpy"])
def test_different_limits_give_separate_color_bars(vmax):
    adata = create_fitted_adata()
    figure = st.pl.embedding(adata, vmax=vmax, show=False)
    upper_limits = [ax.child_axes[0].get_ylim()[1] for ax in figure.axes]
    np.testing.assert_allclose(upper_limits, adata.obsm["topics"].median())


def test_empty_cell_is_omitted():
    adata = clear_first_cell(create_fitted_adata())
    offsets = st.pl.embedding(adata, topics="k1", show=False).collections[0].get_offsets()
    assert set(offsets[:, 0]) == set(adata.obsm["X_umap"][1:, 0])


def test_many_cells_are_rasterized_as_means():
    adata = create_fitted_adata(33_000, n_genes=2)
    corners = np.array([[0.0, 0], [5, 1], [2, 3]])
    adata.obsm["X_umap"] = corners[adata.obs["group"].cat.codes]
    topic, group = st.pl.embedding(adata, topics="k1", color="group", show=False).axes
    means = adata.obsm["topics"]["k1"].groupby(adata.obs["group"], observed=True).mean()
    for ax, expected in ((topic, means), (group, [0, 1, 2])):
        (image,) = ax.images
        pixels, (low, high) = image.get_array(), np.reshape(image.get_extent(), (2, 2)).T
        x, y = ((corners - low) / (high - low) * pixels.shape[::-1]).astype(int).T
        np.testing.assert_allclose(pixels.filled(np.nan)[y, x], expected, rtol=1e-4)
        assert image.origin == "lower"
        assert pixels.mask.mean() > 0.99


@pytest.mark.parametrize("scanpy_first", [True, False])
def test_group_colors_match_scanpy(scanpy_first):
    adata = create_fitted_adata(n_groups=15)
    if scanpy_first:
        sc.pl.umap(adata, color="group", palette="viridis", show=False)
    ax = st.pl.embedding(adata, color="group", show=False)
    assert ("group_colors" in adata.uns) == scanpy_first
    sc.pl.umap(adata, color="group", show=False)
    expected = [to_hex(color) for color in adata.uns["group_colors"]]
    _, colors = get_values_and_colors(ax, adata.obsm["X_umap"])
    assert list(map(to_hex, colors)) == expected * 8
    assert [to_hex(handle.get_color()) for handle in ax.get_legend().legend_handles] == expected
    assert get_strings(ax.get_legend().get_texts()) == list(adata.obs["group"].cat.categories)


def test_topics_and_columns_share_a_grid():
    adata = create_fitted_adata()
    adata.obs["depth"] = pd.array([None, *range(119)], dtype="Int64")
    figure = st.pl.embedding(adata, topics="k2", color=["depth", "group"], vmax=50, show=False)
    assert [ax.get_title() for ax in figure.axes] == ["k2", "depth", "group"]
    np.testing.assert_array_equal(
        get_values_and_colors(figure.axes[1], adata.obsm["X_umap"][1:])[0], range(119)
    )
    assert figure.axes[1].collections[0].norm.vmax == 50
    assert_legible(figure)


def test_any_obsm_table_is_valid_basis():
    adata = create_fitted_adata()
    ax = st.pl.embedding(adata, "topics", color=[], dimensions=(2, 0), show=False)
    np.testing.assert_array_equal(
        ax.collections[0].get_offsets(), adata.obsm["topics"][["k3", "k1"]]
    )
    assert (ax.get_xlabel(), ax.get_ylabel()) == ("k3", "k1")


def test_scanpy_basis_takes_precedence_over_topic_basis():
    adata = create_fitted_adata()
    st.tl.embed(adata, "pca")
    assert st.pl.embedding(adata, "pca", topics="k1", show=False).get_xlabel() == "Topic PC 1"
    adata.obsm["X_pca"] = adata.obsm["X_umap"]
    assert st.pl.embedding(adata, "pca", topics="k1", show=False).get_xlabel() == "PC 1"


@pytest.mark.parametrize("legend_loc", ["right margin", "on data"])
def test_group_labels_are_literal(legend_loc):
    adata = create_fitted_adata(n_groups=len(SPECIAL_LABELS))
    adata.obs["$a_$"] = adata.obs["group"].cat.rename_categories(SPECIAL_LABELS)
    ax = st.pl.embedding(adata, color="$a_$", legend_loc=legend_loc, show=False)
    assert_literal_text(ax.figure, [*SPECIAL_LABELS, "$a_$"])


def test_many_long_group_names_are_legible():
    assert "NA" in assert_legible(
        st.pl.embedding(create_many_groups(2), color="group", show=False).figure
    )


def test_invalid_arguments_raise():
    with pytest.raises(ValueError, match=r"'X_umap'.*run tl\.embed\(adata, 'tsne'\)"):
        st.pl.embedding(create_fitted_adata(), "topics_tsne")
    with pytest.raises(ValueError, match="two of the 2 columns"):
        st.pl.embedding(create_fitted_adata(), dimensions=(1, 2))
    with pytest.raises(ValueError, match="no column 'k1'"):
        st.pl.embedding(create_fitted_adata(), color="k1")
