"""A selection of n_topics applies only to a fit with the same inputs."""

import numpy as np
import pytest

import sctopics as st
from sctopics._store import find_selection, read_fit
from tests.helpers.stored_fits import write_and_read

pytestmark = pytest.mark.filterwarnings("ignore:The fit did not converge")


def find_candidates(adata):
    selection = find_selection(adata, read_fit(adata, "topics"))
    return selection and selection["table"]["n_topics"].tolist()


@pytest.fixture(scope="module")
def selected():
    adata = st.datasets.simulate_lda(80, 60, 2, size=300)
    adata.layers["doubled"] = 2 * adata.X
    adata.obs["lane"], adata.obs["day"] = np.arange(80) % 2, np.arange(80) // 40
    adata.obs["renamed_lane"] = np.where(adata.obs["lane"], "a", "b")
    st.tl.select_n_topics(adata, [2, 4], batch_key="lane", key_added="candidates")
    return adata


@pytest.mark.parametrize(
    ("options", "applies"),
    [
        ({}, True),
        ({"batch_key": "renamed_lane"}, True),
        ({"batch_key": "day"}, False),
        ({"batch_key": None}, False),
        ({"layer": "doubled"}, False),
        ({"mask_var": np.arange(60) > 9}, False),
        ({"estimator": "mle"}, False),
    ],
)
def test_selection_requires_the_same_inputs(selected, options, applies):
    adata = st.tl.fit_topics(selected, 2, copy=True, **{"batch_key": "lane"} | options)
    assert find_candidates(adata) == ([2, 4] if applies else None)


def test_selection_survives_reordering_but_not_subsetting(selected):
    adata = st.tl.fit_topics(selected[::-1, ::-1], 2, batch_key="lane", copy=True)
    assert find_candidates(adata) == [2, 4]
    assert find_candidates(adata[1:]) is None
    assert find_candidates(adata[:, 10:]) is None


def test_fit_keeps_its_selection_when_the_default_key_is_overwritten(selected, tmp_path):
    adata = st.tl.fit_topics(selected, copy=True)
    expected = adata.uns["select_n_topics"]["table"]["n_topics"].tolist()
    st.tl.select_n_topics(adata, [3, 4], layer="doubled")
    assert find_candidates(write_and_read(adata, tmp_path, "zarr")) == expected
