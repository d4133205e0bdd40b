from io import BytesIO

import matplotlib.pyplot as plt
import numpy as np
import pytest
from matplotlib.colors import to_hex, to_rgb

import sctopics as st
from tests.helpers.plotting import (
    SPECIAL_LABELS,
    assert_legible,
    assert_literal_text,
    clear_first_cell,
    close_figures,  # noqa: F401
    create_fitted_adata,
    get_strings,
)


def create_sections(column="section", n_topics=3):
    """Return two overlaid grids: section A is 10 x 8 spots, and section B is 5 x 8."""
    adata = create_fitted_adata(n_topics=n_topics)
    adata.obs[column] = np.repeat(["A", "B"], [80, 40])
    adata.obsm["spatial"] = 10 + 20 * np.column_stack(np.divmod(np.arange(120) % 80, 8))
    return adata


def create_library(scale=0.5, diameter=10):
    """Return an entry of uns["spatial"] whose float image is red for y < 80 and otherwise blue."""
    image = np.zeros((int(160 * scale), int(200 * scale), 3), np.float32)
    image[: int(80 * scale), :, 0] = image[int(80 * scale) :, :, 2] = 1
    factors = {"tissue_hires_scalef": scale, "spot_diameter_fullres": diameter}
    return {"images": {"hires": image}, "scalefactors": factors}


def get_pixel_colors(ax, points):
    """Return the rendered RGB values at the data coordinates `points`."""
    ax.figure.canvas.draw()
    x, y = ax.transData.transform(points).astype(int).T
    return np.asarray(ax.figure.canvas.buffer_rgba())[::-1][y, x, :3] / 255


@pytest.mark.parametrize("plot", [st.pl.spatial, st.pl.embedding])
def test_panels_share_scales_and_invert_y(plot):
    adata = create_sections()
    figure = plot(adata, basis="spatial", show=False)
    assert {"A", "B", "k1", "k2", "k3", "Proportion"} <= set(assert_legible(figure))
    assert len(figure.axes) == 6
    steps = [np.diff(ax.transData.transform([[0, 0], [1, 1]]), axis=0)[0] for ax in figure.axes]
    np.testing.assert_allclose(steps, [[steps[0][0], -steps[0][0]]] * 6, rtol=1e-3)
    assert steps[0][0] > 0
    for panel, ax in enumerate(figure.axes):
        section = adata[adata.obs["section"] == "AB"[panel // 3]]
        values = section.obsm["topics"].iloc[:, panel % 3]
        order, (spots,) = np.argsort(values.to_numpy()), ax.collections
        np.testing.assert_array_equal(spots.get_offsets(), section.obsm["spatial"][order])
        np.testing.assert_allclose(spots.get_array(), values.iloc[order])
        np.testing.assert_allclose(spots.get_widths(), 20)
        assert spots.get_clim() == (0, 1)


@pytest.mark.parametrize("column", ["Sample_ID", "orig.ident"])
def test_sections_are_detected_by_name_or_grid(column):
    figure = st.pl.spatial(create_sections(column), kind="main", show=False)
    assert [ax.get_title() for ax in figure.axes] == ["A", "B"]


def test_one_section_is_not_split_by_its_regions():
    adata = create_sections()[:80].copy()
    assert len(st.pl.spatial(adata, topics="k1", show=False).collections[0].get_offsets()) == 80


def test_overlaid_sections_without_column_warn():
    adata = create_sections()
    del adata.obs["section"], adata.obs["group"]
    with pytest.warns(UserWarning, match="several sections.*library_key"):
        st.pl.spatial(adata, topics="k1", show=False)


def test_images_align_with_spots_at_any_resolution():
    adata = create_sections("scan")
    adata.obsm["spatial"][80:] *= 3
    adata.uns["spatial"] = {"B": create_library(0.5, 30), "A": create_library(2)}
    adata.uns["spatial"]["B"]["scalefactors"]["tissue_hires_scalef"] = 0.5 / 3
    first_ax, second_ax = st.pl.spatial(adata, kind="main", show=False).axes
    gap_points = np.array([[20, 20], [80, 77], [80, 83], [20, 140]])
    for ax, zoom in ((first_ax, 1), (second_ax, 3)):
        actual = list(map(to_hex, get_pixel_colors(ax, zoom * gap_points)))
        assert actual == ["#ff0000", "#ff0000", "#0000ff", "#0000ff"]
        np.testing.assert_allclose(ax.collections[0].get_widths(), 10 * zoom)
    np.testing.assert_allclose(np.diff(second_ax.get_xlim()), 3 * np.diff(first_ax.get_xlim()))
    assert not st.pl.spatial(adata, topics="k1", sections="A", image=False, show=False).images


def test_spot_color_is_main_topic_color():
    adata = clear_first_cell(create_sections())
    ax = st.pl.spatial(adata, kind="main", topics=["k2", "k1"], sections="A", show=False)
    assert get_strings(ax.get_legend().get_texts()) == ["k2", "k1", "Other topics"]
    palette = np.array([*adata.uns["topics"]["topics"]["colour"][:2], "#c8c8c8"])
    expected = ["#ffffff", *palette[adata.obsm["topics"].to_numpy()[1:80].argmax(axis=1)]]
    assert list(map(to_hex, get_pixel_colors(ax, adata.obsm["spatial"][:80]))) == expected


def test_slice_areas_match_proportions():
    adata = create_sections()[:2].copy()
    st.tl.add_fit(adata, [[0.5, 0.25, 0.25], [0, 0.1, 0.9]])
    ax = st.pl.spatial(adata, kind="pie", show=False)
    angles = 2 * np.pi * (np.arange(200) + 0.5) / 200
    ring = 7 * np.column_stack([np.sin(angles), -np.cos(angles)])
    palette = np.array(list(map(to_rgb, adata.uns["topics"]["topics"]["colour"])))
    for center, proportions in zip(
        adata.obsm["spatial"], adata.obsm["topics"].to_numpy(), strict=True
    ):
        actual = np.linalg.norm(
            get_pixel_colors(ax, center + ring)[:, None] - palette, axis=2
        ).argmin(1)
        np.testing.assert_allclose(np.bincount(actual, minlength=3) / 200, proportions, atol=0.015)


@pytest.mark.parametrize("kind", ["proportion", "main", "pie"])
def test_many_spots_render_without_gaps_in_small_pdf(kind):
    adata = create_fitted_adata(250**2, n_topics=2, n_genes=2)
    adata.obsm["spatial"] = xy = np.column_stack(np.divmod(np.arange(250**2), 250))
    st.tl.add_fit(adata, np.eye(2)[(xy[:, 1] >= 100) * 1])
    options = {"topics": "k1", "cmap": "cool"} if kind == "proportion" else {}
    ax = st.pl.spatial(adata, kind=kind, palette=["magenta", "cyan"], show=False, **options)
    for spots, color in ((xy[:, 1] < 92, "#ff00ff"), (xy[:, 1] > 108, "#00ffff")):
        actual = get_pixel_colors(ax, xy[spots & (abs(xy - 125) < 120).all(axis=1)])
        fraction = (abs(actual - to_rgb(color)).max(axis=1) < 0.3).mean()
        assert fraction > (0.5 if kind == "pie" else 0.999)
    ax.figure.savefig(file := BytesIO(), format="pdf")
    assert file.tell() < 1e6


def test_labels_are_literal():
    adata = create_sections(n_topics=2)
    st.tl.rename_topics(adata, {"k1": SPECIAL_LABELS[0], "k2": SPECIAL_LABELS[1]})
    adata.obs["section"] = np.repeat(SPECIAL_LABELS[-2:], [80, 40])
    assert_literal_text(st.pl.spatial(adata, show=False), SPECIAL_LABELS[:2] + SPECIAL_LABELS[-2:])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"basis": "spatial_3d"}, "no positions 'spatial_3d'"),
        ({"sections": "C"}, "among 'A', 'B'"),
        ({"library_key": "slide"}, "no column 'slide'"),
        ({"image": "lowres"}, "No section has an image 'lowres'"),
        ({"kind": "pies"}, "Choose from"),
        ({"size": 0}, "size"),
    ],
)
def test_invalid_arguments_raise_before_creating_figure(options, message):
    with pytest.raises(ValueError, match=message):
        st.pl.spatial(create_sections(), **options)
    assert not plt.get_fignums()
