import numpy as np
from matplotlib.colors import to_hex

import sctopics as st
from tests.helpers.plotting import (
    assert_legible,
    clear_first_cell,
    close_figures,  # noqa: F401
    create_fitted_adata,
    create_many_groups,
    get_strings,
)


def test_boxes_match_group_quartiles():
    adata = clear_first_cell(create_fitted_adata(600))
    ax = st.pl.proportions(adata, "group", topics="k3", show=False)
    assert get_strings(ax.get_yticklabels()) == ["group 3", "group 2", "group 1"]
    assert ax.yaxis_inverted()
    for row, box in enumerate(ax.patches):
        values = adata.obsm["topics"]["k3"].iloc[row::3].dropna()
        q1, median, q3 = values.quantile([0.25, 0.5, 0.75])
        outliers = values[~values.between(2.5 * q1 - 1.5 * q3, 2.5 * q3 - 1.5 * q1)]
        extents = box.get_path().get_extents()
        np.testing.assert_allclose(extents.intervalx, [q1, q3])
        assert extents.containsy(row)
        assert to_hex(box.get_facecolor()) == adata.uns["topics"]["topics"]["colour"][2]
        *_, median_line, fliers = (line.get_xdata() for line in ax.lines[4 * row : 4 * row + 4])
        np.testing.assert_allclose(median_line, median)
        assert set(fliers) <= set(outliers)
        assert abs(outliers.to_numpy()[:, None] - fliers).min(axis=1).max() < 0.005
    assert len(ax.patches) == 3


def test_many_long_names_are_legible():
    adata = create_many_groups(5)
    figure = st.pl.proportions(adata, "group", show=False)
    assert len(figure.axes) == 5
    assert {*adata.obs["group"].cat.categories, "NA"} <= set(assert_legible(figure))


def test_x_limit_shrinks_for_small_topics():
    adata = create_fitted_adata(n_topics=50)
    figure = st.pl.proportions(adata, "group", topics=["k49", "k50"], show=False)
    ((_, limit),) = {ax.get_xlim() for ax in figure.axes}
    assert adata.obsm["topics"][["k49", "k50"]].to_numpy().max() < limit < 0.5
