import numpy as np
import pytest

import sctopics as st
from tests.helpers.plotting import (  # noqa: F401
    assert_legible,
    clear_first_cell,
    close_figures,
    create_fitted_adata,
    get_strings,
)


def test_points_are_observed_against_expected_and_most_overdispersed_gene_is_labeled():
    adata = clear_first_cell(create_fitted_adata())
    adata.X[1::2, 7] += 30
    st.tl.check_model(adata)
    figure = st.pl.check_model(adata, gene_symbols="symbol", n_labels=1, show=False)
    variances, zeros, cells = (np.asarray(ax.collections[0].get_offsets()) for ax in figure.axes)
    genes = st.get.check_model(adata).genes
    counts = adata.X[1:].astype(float)
    np.testing.assert_allclose(variances, genes[["expected_variance", "variance"]])
    np.testing.assert_allclose(zeros[:, 0], genes["expected_zeros"])
    np.testing.assert_allclose(zeros[:, 1], (counts == 0).mean(axis=0))
    np.testing.assert_allclose(cells[:, 0], counts.sum(axis=1))
    assert get_strings(figure.axes[0].texts) == ["GENE7"]
    assert_legible(figure)


def test_missing_or_stale_result_error_names_check_model():
    adata = create_fitted_adata()
    with pytest.raises(ValueError, match=r"Run tl\.check_model first"):
        st.pl.check_model(adata)
    st.tl.check_model(adata)
    with pytest.raises(ValueError, match=r"Run tl\.check_model again"):
        st.pl.check_model(adata[:50])
