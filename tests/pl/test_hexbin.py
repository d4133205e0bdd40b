import numpy as np
import pytest

import sctopics as st
from tests.helpers.plotting import clear_first_cell, close_figures, create_fitted_adata, get_strings  # noqa: F401


def test_hexagon_colors_match_count_intervals():
    adata = create_fitted_adata(123)
    cell_counts = [1, 10, 11, 101]
    adata.obsm["X_umap"] = np.repeat([[0.0, 0], [1, 3], [2, 1], [3, 2]], cell_counts, axis=0)
    ax = st.pl.hexbin(adata, "umap", show=False)
    ax.figure.draw_without_rendering()
    hexagons, legend = ax.collections[0], ax.get_legend()
    order = np.argsort(hexagons.get_offsets()[:, 0])
    assert hexagons.get_array()[order].tolist() == cell_counts
    legend_colors = [handle.get_facecolor() for handle in legend.legend_handles]
    np.testing.assert_allclose(hexagons.get_facecolor()[order], legend_colors[:4])
    names = ["1", "2 to 10", "11 to 100", "101 to 1,000", "over 1,000"]
    assert get_strings(legend.get_texts()) == names


def test_default_basis_is_topic_pca_of_nonempty_cells():
    adata = clear_first_cell(create_fitted_adata())
    with pytest.raises(ValueError, match=r"run tl\.embed\(adata, 'pca'\)"):
        st.pl.hexbin(adata)
    st.tl.embed(adata, "pca")
    ax = st.pl.hexbin(adata, bins=5, breaks=[0, np.inf], show=False)
    assert ax.collections[0].get_array().sum() == 119
    assert ax.get_ylabel() == "Topic PC 2"


@pytest.mark.parametrize("options", [{"breaks": [5, 1]}, {"breaks": [1]}, {"bins": 10**5}])
def test_invalid_arguments_raise(options):
    with pytest.raises(ValueError, match=next(iter(options))):
        st.pl.hexbin(create_fitted_adata(), "umap", **options)
