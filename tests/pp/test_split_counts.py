import anndata as ad
import numpy as np
import pytest
from scipy import stats

import sctopics as st
from tests.helpers.simulated import simulate_mixtures


def test_layers_are_binomial_and_sum_to_the_counts():
    adata = ad.AnnData(np.full((200, 100), 6, np.uint8))
    st.pp.split_counts(adata, fraction=0.3)
    train, test = (adata.layers[name].toarray() for name in ("train", "test"))
    np.testing.assert_array_equal(train + test, adata.X)
    expected = stats.binom.pmf(range(7), 6, 0.3) * train.size
    assert stats.chisquare(np.bincount(train.ravel().astype(int)), expected).pvalue > 1e-3


def test_split_is_independent_of_layout_and_does_not_modify_input():
    adata = simulate_mixtures()
    before = adata.X.toarray()
    dense = st.pp.split_counts(ad.AnnData(before), rng=3, copy=True)
    st.pp.split_counts(adata, rng=3)
    assert (dense.layers["test"] != adata.layers["test"]).nnz == 0
    np.testing.assert_array_equal(adata.X.toarray(), before)


@pytest.mark.parametrize(
    ("value", "options", "message"),
    [
        (1, {"fraction": 1}, "fraction"),
        (1, {"key_added": ("a", "a")}, "two layers"),
        (1, {"layer": "train"}, "other than the one"),
        (0.5, {}, "not integers"),
        (2**24 + 1, {}, "too large to split"),
    ],
)
def test_invalid_input_raises(value, options, message):
    with pytest.raises(ValueError, match=message):
        st.pp.split_counts(ad.AnnData(np.full((3, 3), value)), **options)
