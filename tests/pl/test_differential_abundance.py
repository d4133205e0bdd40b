import numpy as np
import pytest
from matplotlib.colors import to_hex

import sctopics as st
from tests.helpers.plotting import assert_legible, close_figures, create_fitted_adata, get_strings  # noqa: F401


@pytest.fixture
def adata():
    adata = create_fitted_adata(360, n_groups=2)
    adata.obs["sample"] = np.arange(360) // 40
    adata.obs["dose"] = np.array(["high", "low", "none"])[adata.obs["sample"] % 3]
    return adata


def test_samples_are_drawn_in_their_condition_rows(adata):
    st.tl.differential_abundance(adata, "dose", sample_key="sample", reference="none")
    ax = st.pl.differential_abundance(adata, "k2", show=False)
    rows = get_strings(ax.get_yticklabels())
    assert rows == ["none", "high", "low"]
    means = adata.obsm["topics"]["k2"].groupby([adata.obs["dose"], adata.obs["sample"]]).mean()
    markers = ax.collections[0]
    x, y = markers.get_offsets().T
    assert len(set(y)) == 9
    colour = adata.uns["topics"]["topics"]["colour"][1]
    for row, name in enumerate(rows):
        is_in_row = y.round() == row
        np.testing.assert_allclose(np.sort(x[is_in_row]), np.sort(means[name]))
        face_colours = set(map(to_hex, markers.get_facecolor()[is_in_row]))
        assert face_colours == {"#ffffff" if name == "none" else colour}


def test_rows_are_annotated_with_their_tests(adata):
    st.tl.differential_abundance(adata, "dose", sample_key="sample", groupby="group")
    assert_legible(st.pl.differential_abundance(adata, show=False))
    ax = st.pl.differential_abundance(adata, "k3", groups="group 1", show=False)
    rows = get_strings(ax.get_yticklabels())
    assert rows == ["group 1: high", "group 1: low", "group 1: none"]
    assert len(ax.collections[0].get_offsets()) == 9
    annotations = {rows[text.get_position()[1]]: text.get_text() for text in ax.texts}
    table = st.get.differential_abundance(adata).query("topic == 'k3' and group == 'group 1'")
    assert len(annotations) == len(table) == 2
    for test in table.itertuples():
        text = annotations[f"group 1: {test.condition}"]
        assert f"{test.effect:+.2f} ({test.lower:.2f} to {test.upper:.2f})" in text
        assert text.endswith(f"padj {test.padj:.2g}")


def test_errors_name_the_remedy(adata):
    with pytest.raises(ValueError, match=r"Run tl\.differential_abundance first"):
        st.pl.differential_abundance(adata)
    st.tl.differential_abundance(adata, "dose", sample_key="sample", groupby="group")
    with pytest.raises(ValueError, match="'group 2', 'group 1'"):
        st.pl.differential_abundance(adata, groups="other")
    with pytest.raises(ValueError, match=r"Run tl\.differential_abundance again"):
        st.pl.differential_abundance(adata[:100])


def test_paired_samples_are_connected(adata):
    adata.obs["donor"] = adata.obs["sample"] // 3
    st.tl.differential_abundance(adata, "dose", sample_key="sample", covariates="donor")
    segments = st.pl.differential_abundance(adata, "k2", show=False).collections[1].get_segments()
    means = adata.obsm["topics"]["k2"].groupby(adata.obs["sample"]).mean().to_numpy()
    expected = [means[first : first + 2].tolist() for first in range(9) if first % 3 < 2]
    np.testing.assert_allclose(
        sorted(segment[:, 0].tolist() for segment in segments), sorted(expected)
    )


def test_a_trend_is_drawn_along_its_condition(adata):
    adata.obs["hours"] = adata.obs["sample"] ** 2
    st.tl.differential_abundance(adata, "hours", sample_key="sample", groupby="group")
    assert_legible(st.pl.differential_abundance(adata, ["k1", "k2"], show=False))
    ax = st.pl.differential_abundance(adata, "k2", groups="group 1", show=False)
    cells = adata[adata.obs["group"] == "group 1"]
    means = cells.obsm["topics"]["k2"].groupby(cells.obs["hours"]).mean()
    np.testing.assert_allclose(ax.collections[0].get_offsets(), means.reset_index())
    test = st.get.differential_abundance(adata).set_index(["topic", "group"]).loc["k2", "group 1"]
    x, y = ax.lines[0].get_data()
    np.testing.assert_allclose(np.diff(np.log2(y)) / np.diff(x), test["effect"])
    assert f"{test['effect']:+.2g}" in ax.texts[0].get_text()
