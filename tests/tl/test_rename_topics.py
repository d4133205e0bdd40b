import pytest

import sctopics as st
from tests.helpers.stored_fits import assert_raises_without_writing, simulate_fitted_adata


def get_labels(adata, key="topics"):
    return adata.uns[key]["topics"]["label"].tolist()


def test_swapping_labels_keeps_results_valid():
    adata = simulate_fitted_adata()
    st.tl.check_model(adata)
    st.tl.rename_topics(adata, {"k1": "B", "k2": "T/NK"})
    st.tl.rename_topics(adata, {"B": "T/NK", "T/NK": "B"})
    assert get_labels(adata) == ["T/NK", "B", "k3", "k4"]
    assert list(adata.obsm["topics"]) == ["k1", "k2", "k3", "k4"]
    assert len(st.get.check_model(adata).cells) == 40


def test_view_copy_and_key_added_leave_original_unchanged():
    adata = simulate_fitted_adata()
    view = adata[:5]
    st.tl.rename_topics(view, {"k1": "a"})
    copy = st.tl.rename_topics(adata, {"k1": "b"}, copy=True)
    st.tl.rename_topics(adata, {"k1": "c"}, key_added="other")
    label_lists = [
        get_labels(view),
        get_labels(copy),
        get_labels(adata, "other"),
        get_labels(adata),
    ]
    assert [names[0] for names in label_lists] == ["a", "b", "c", "k1"]


@pytest.mark.parametrize(
    ("mapping", "match"),
    [
        ({"k9": "B"}, "no topic 'k9'"),
        ({"k1": "B", "k2": "B"}, "Two topics"),
        ({"k1": "k2", "k2": "B"}, "Two topics"),
        ({"k1": 1}, "must be a non-blank string"),
        (["a", "b"], "must be a dict"),
    ],
)
def test_invalid_labels_are_rejected(mapping, match):
    assert_raises_without_writing(
        simulate_fitted_adata(), lambda adata: st.tl.rename_topics(adata, mapping), match
    )
