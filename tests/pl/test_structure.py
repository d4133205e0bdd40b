import numpy as np
import pandas as pd
import pytest
from hypothesis import given, strategies
from matplotlib import pyplot as plt

import sctopics as st
from sctopics.pl._cell_order import order_by_similarity, subsample_groups
from tests.helpers.plotting import (
    assert_legible,
    clear_first_cell,
    close_figures,  # noqa: F401
    create_fitted_adata,
    create_many_groups,
    get_face_color,
    get_strings,
)


def get_bar_heights(ax):
    """Return the visible bars x topics heights of each group, with the top topic first."""
    outlines = [
        [path.vertices[1:-2:2, 1] for path in layer.get_paths()] for layer in ax.collections
    ]
    return [-np.diff(np.column_stack(tops), append=0) for tops in zip(*outlines, strict=True)]


def get_group_extents(ax):
    return np.array([path.get_extents().intervalx for path in ax.collections[0].get_paths()])


def test_bar_heights_order_and_colors_match_fit():
    adata = create_fitted_adata()
    ax = st.pl.structure(adata, topics=["k2", "k1", "k3"], cell_order=[5, 2, 9], show=False)
    expected = adata.obsm["topics"].iloc[[5, 2, 9]][["k2", "k1", "k3"]]
    np.testing.assert_allclose(get_bar_heights(ax)[0], expected, atol=1e-12)
    stored = adata.uns["topics"]["topics"].set_index("id")["colour"]
    assert [get_face_color(layer) for layer in ax.collections] == list(stored[["k2", "k1", "k3"]])
    assert get_strings(ax.get_legend().get_texts()) == ["k2", "k1", "k3"]


def test_largest_topic_is_at_bottom():
    adata = create_fitted_adata()
    st.tl.add_fit(adata, np.tile([0.3, 0.1, 0.6], (adata.n_obs, 1)))
    ax = st.pl.structure(adata, show=False)
    assert get_strings(ax.get_legend().get_texts()) == ["k2", "k1", "k3"]
    np.testing.assert_allclose(get_bar_heights(ax)[0][0], [0.1, 0.3, 0.6])


def test_topic_subset_is_not_renormalized():
    adata = create_fitted_adata()
    ax = st.pl.structure(adata, topics="k2", palette={"k2": "red"}, show=False)
    np.testing.assert_allclose(
        np.sort(get_bar_heights(ax)[0][:, 0]), np.sort(adata.obsm["topics"]["k2"])
    )
    assert get_face_color(ax.collections[0]) == "#ff0000"


def test_groups_are_in_category_order_with_gaps():
    adata = create_fitted_adata()
    names = adata.obs_names[::-1]
    ax = st.pl.structure(
        adata, "group", topics=["k1", "k2", "k3"], cell_order=names, gap=7, show=False
    )
    assert get_strings(ax.get_xticklabels()) == ["group 3", "group 2", "group 1"]
    np.testing.assert_allclose(get_group_extents(ax), [[0, 40], [47, 87], [94, 134]])
    np.testing.assert_allclose(ax.get_xticks(), [20, 67, 114])
    for code, actual in enumerate(get_bar_heights(ax)):
        np.testing.assert_allclose(actual, adata.obsm["topics"].iloc[code::3][::-1], atol=1e-12)


def test_along_sorts_cells_and_sets_ticks_at_ranks():
    adata = create_fitted_adata(300)
    adata.obs["time"] = time = np.random.default_rng(0).permutation(300) ** 2 / 900.0
    adata.obs.loc["cell0", "time"] = np.nan
    ax = st.pl.structure(adata, topics=["k1", "k2", "k3"], along="time", show=False)
    expected = adata.obsm["topics"].iloc[1:].iloc[np.argsort(time[1:])]
    np.testing.assert_allclose(get_bar_heights(ax)[0], expected, atol=1e-12)
    ticks = np.array(get_strings(ax.get_xticklabels()), float)
    assert len(ticks) >= 4
    np.testing.assert_allclose(ax.get_xticks(), 30 * np.sqrt(ticks), atol=1.5)
    assert ax.get_xlabel() == "time"


def test_along_sets_ticks_per_group_and_accepts_numeric_strings():
    adata = create_fitted_adata()
    adata.obs["dose"] = np.repeat(["10", "2"], 60)
    ax = st.pl.structure(adata, "group", along="dose", gap=0, title="Title", show=False)
    assert get_strings(ax.get_xticklabels()) == ["2", "10"] * 3
    np.testing.assert_allclose(ax.get_xticks(), range(10, 120, 20))
    assert {"group 1", "Title"} <= set(assert_legible(ax.figure))


def test_many_topics_are_labeled_on_their_bands():
    adata = create_fitted_adata(160, 16)
    st.tl.add_fit(adata, np.repeat(np.eye(16), 10, axis=0))
    ax = st.pl.structure(adata, cell_order=range(160), show=False)
    assert {text.get_text(): text.get_position()[0] // 10 for text in ax.texts} == {
        f"k{topic + 1}": topic for topic in range(16)
    }


def test_small_and_unlabeled_groups_are_kept_and_empty_cells_dropped():
    adata = clear_first_cell(create_fitted_adata(5000))
    adata.obs["group"] = ["empty", "NA", None, None] + ["large"] * 4996
    ax = st.pl.structure(adata, "group", n_cells=100, show=False)
    assert get_strings(ax.get_xticklabels()) == ["NA", "large", "(NA)"]
    assert [len(group) for group in get_bar_heights(ax)] == [1, 97, 2]
    assert np.diff(get_group_extents(ax)[0]) / ax.get_xlim()[1] * ax.bbox.width > 3


def test_subsample_is_deterministic_in_rng():
    adata = create_fitted_adata(500)
    first, repeated, other = (
        get_bar_heights(st.pl.structure(adata, n_cells=50, rng=seed, show=False))[0]
        for seed in (1, 1, 2)
    )
    np.testing.assert_array_equal(first, repeated)
    assert not np.allclose(first, other)


def test_cells_above_bar_limit_are_averaged():
    adata = create_fitted_adata(12_000, n_genes=5)
    ax = st.pl.structure(adata, topics="k1", cell_order=np.arange(12_000), show=False)
    means = adata.obsm["topics"]["k1"].to_numpy().reshape(-1, 3).mean(axis=1)
    np.testing.assert_allclose(get_bar_heights(ax)[0][:, 0], means)


@given(
    strategies.lists(strategies.integers(1, 500), min_size=1, max_size=30),
    strategies.integers(1, 600),
)
def test_subsampling_keeps_every_group_within_the_limit(group_sizes, n_cells):
    groups = np.split(np.arange(sum(group_sizes)), np.cumsum(group_sizes)[:-1])
    sampled = subsample_groups(groups, n_cells, np.random.default_rng(0))
    assert sum(map(len, sampled)) == min(sum(group_sizes), max(n_cells, len(group_sizes)))
    for sampled_cells, all_cells in zip(sampled, groups, strict=True):
        assert 0 < len(sampled_cells) == len(set(sampled_cells) & set(all_cells))


@given(strategies.integers(1, 300), strategies.integers(1, 6), strategies.integers(0, 99))
def test_order_is_permutation(n_cells, n_topics, seed):
    proportions = np.random.default_rng(seed).dirichlet(np.full(n_topics, 0.2), n_cells)
    assert sorted(order_by_similarity(proportions)) == list(range(n_cells))


@pytest.mark.parametrize(("n_topics", "n_cells"), [(2, 1000), (3, 1000), (5, 1000), (5, 20_000)])
def test_order_recovers_trajectory(n_topics, n_cells):
    time = np.random.default_rng(0).uniform(0, n_topics - 1, n_cells)
    proportions = np.clip(1 - abs(time[:, None] - np.arange(n_topics)), 0, 1)
    actual = time[order_by_similarity(proportions)]
    assert abs(pd.Series(actual).corr(pd.Series(range(n_cells)), method="spearman")) > 0.999


@pytest.mark.parametrize("dpi", [72, 211])
def test_no_background_shows_between_bars(dpi):
    ax = st.pl.structure(create_fitted_adata(3000, 8), palette=["black"] * 8, show=False)
    ax.figure.set_dpi(dpi)
    ax.figure.canvas.draw()
    left, bottom, right, top = ax.bbox.padded(-2).extents.astype(int)
    assert np.asarray(ax.figure.canvas.buffer_rgba())[::-1][bottom:top, left:right, :3].max() == 0


@pytest.mark.parametrize("n_topics", [2, 50])
def test_many_long_labels_are_legible(n_topics):
    adata = create_many_groups(n_topics)
    texts = assert_legible(st.pl.structure(adata, "group", show=False).figure)
    assert {*adata.obs["group"].cat.categories, "NA"} <= set(texts)
    assert set(adata.uns["topics"]["topics"]["label"]) <= set(texts)


def test_labels_shrink_to_fit_ax():
    figure, ax = plt.subplots(figsize=(6, 3), layout="constrained")
    assert st.pl.structure(create_fitted_adata(n_groups=40), "group", ax=ax, show=False) is ax
    assert_legible(figure)
    assert tuple(figure.get_size_inches()) == (6, 3)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"groupby": "nothing"}, "no column 'nothing'.*'group'"),
        ({"groupby": "value"}, "300 different values"),
        ({"topics": [1]}, "no topic 1.*'k1'"),
        ({"cell_order": ["cell1", "other"]}, "not in adata: 'other'"),
        ({"cell_order": [0, 300]}, "not in adata: '300'"),
        ({"cell_order": [0.5, 0.1]}, "argsort"),
        ({"palette": ["red"]}, "each of the 3 topics"),
        ({"palette": {"k1": "reddish"}}, "invalid colours 'reddish'"),
        ({"n_cells": 0}, "n_cells"),
        ({"gap": -1}, "gap"),
        ({"along": "group"}, "must hold numbers, but holds 'group 3'"),
        ({"along": "value", "cell_order": [1]}, "only one"),
    ],
)
def test_invalid_arguments_raise_before_creating_figure(options, message):
    adata = create_fitted_adata(300)
    adata.obs["value"] = np.arange(300) / 7
    with pytest.raises(ValueError, match=message):
        st.pl.structure(adata, **options)
    assert not plt.get_fignums()
