import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as hs

import sctopics as st
from sctopics._core.evaluate.matching import TopicProfiles, compute_signatures, match_profiles
from tests.helpers.plotting import assert_legible, close_figures, get_strings  # noqa: F401
from tests.helpers.programs import index_by_ensembl_ids, simulate_profiles, simulate_study

PROGRAMS_BY_STUDY = {"a": [0, 1, 2, 3], "b": [2, 0, 4], "c": [5, 4, 6, 0]}
PROGRAMS = hs.lists(hs.integers(0, 9), min_size=2, max_size=6, unique=True)


def get_matched_pairs(fits):
    return set(st.get.match_topics(fits)[["topic", "other_topic"]].itertuples(False, None))


def simulate_three_studies():
    return {
        name: simulate_profiles(programs, seed)
        for seed, (name, programs) in enumerate(PROGRAMS_BY_STUDY.items())
    }


@given(PROGRAMS, PROGRAMS)
def test_topics_match_iff_they_have_the_same_program(first, second):
    expected = {(f"k{first.index(x) + 1}", f"k{second.index(x) + 1}") for x in first if x in second}
    assert (
        get_matched_pairs(
            {"first": simulate_profiles(first, 1), "second": simulate_profiles(second, 2)[::-1]}
        )
        == expected
    )


def test_table_reports_program_and_n_fits():
    table = st.get.match_topics(simulate_three_studies())
    assert table.drop(columns="similarity").to_numpy().tolist() == [
        ["a", "k1", "b", "k2", 1, 3],
        ["a", "k1", "c", "k4", 1, 3],
        ["b", "k2", "c", "k4", 1, 3],
        ["a", "k3", "b", "k1", 2, 2],
        ["b", "k3", "c", "k2", 3, 2],
    ]


def test_similarity_is_the_correlation_over_shared_genes():
    left, right = (
        simulate_profiles([0, 1, 2], 1).to_numpy(),
        simulate_profiles([1, 0], 2).to_numpy(),
    )
    fits = [
        TopicProfiles(left[:900], np.arange(900)),
        TopicProfiles(right[20:], np.arange(20, 1500)),
    ]
    expected = np.corrcoef(*(compute_signatures(fit, 1500).toarray()[:, 20:900] for fit in fits))
    np.testing.assert_allclose(match_profiles(fits, 0.4).similarity[:3, 3:], expected[:3, 3:])


def test_false_match_rate_is_low_with_few_genes():
    rng = np.random.default_rng(0)
    fits = [TopicProfiles(rng.dirichlet(np.ones(30), 5).T, np.arange(30)) for _ in range(20)]
    assert len(match_profiles(fits, 0.4).pairs) < 0.02 * 5 * 190


def test_result_is_independent_of_input_format():
    first, second = simulate_study([0, 1, 2]), simulate_study([2, 0, 5], 1)
    expected, table = st.get.match_topics({"a": first, "b": second}), second.varm["topics"]
    assert len(expected) == 2
    for reference in (
        st.get.programs(second),
        index_by_ensembl_ids(second),
        table.rename(index=str.capitalize) * 1e6,
        pd.concat([table, table]),
    ):
        pd.testing.assert_frame_equal(
            st.get.match_topics({"a": first, "b": reference}), expected, rtol=1e-5
        )
    assert get_matched_pairs({"a": index_by_ensembl_ids(first), "b": table}) == {
        ("k1", "k2"),
        ("k3", "k1"),
    }
    st.tl.rename_topics(first, {"k1": "T"}, key_added="named")
    assert st.get.match_topics({"a": first, "b": second}, key={"a": "named"}).loc[0, "topic"] == "T"


def test_fit_with_ids_and_symbols_links_fits_that_have_only_one_kind():
    linking = index_by_ensembl_ids(simulate_study([0, 1], 2))
    by_id = simulate_profiles([1, 0], 1).set_axis(linking.var_names)
    table = st.get.match_topics({"a": simulate_profiles([0, 1]), "b": by_id, "c": linking})
    assert table["n_fits"].tolist() == [3] * 6


def test_invalid_fits_error_names_the_cause():
    table = simulate_profiles([0, 1])
    for right, message in (
        (table.rename(index=lambda name: f"ENSG{name[4:]}"), "share only 0 genes.*Ensembl"),
        (table[["k1"]], "'b' has one topic"),
    ):
        with pytest.raises(ValueError, match=message):
            st.get.match_topics({"a": table, "b": right})
    with pytest.raises(ValueError, match="two or more"):
        st.get.match_topics([table, table])


def test_plot_of_two_fits_has_matches_on_the_diagonal():
    fits = simulate_three_studies()
    del fits["c"]
    ax = st.pl.match_topics(fits, show=False)
    assert_legible(ax.figure)
    assert get_strings(ax.get_yticklabels()) == ["k1", "k3", "k2", "k4"]
    assert get_strings(ax.get_xticklabels()) == ["k2", "k1", "k3"]
    diagonal = ax.images[0].get_array().diagonal()[:2]
    np.testing.assert_allclose(diagonal, st.get.match_topics(fits)["similarity"])


def test_plot_of_three_fits_has_a_row_per_program():
    ax = st.pl.match_topics(simulate_three_studies(), show=False)
    assert_legible(ax.figure)
    cell_labels = {text.get_position(): text.get_text() for text in ax.texts}
    assert [cell_labels[fit, 0] for fit in range(3)] == ["k1", "k2", "k4"]
    assert len(cell_labels) == ax.images[0].get_array().count() == 7
