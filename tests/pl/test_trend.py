import numpy as np
import pytest
from hypothesis import given, strategies
from matplotlib.colors import to_hex
from scipy import stats

import sctopics as st
from sctopics.pl._smoothing import compute_running_mean
from tests.helpers.plotting import (
    SPECIAL_LABELS,
    assert_legible,
    assert_literal_text,
    clear_first_cell,
    close_figures,  # noqa: F401
    create_fitted_adata,
    get_strings,
)


def compute_true_mean(time):
    return 0.1 + 0.7 * np.exp(-0.5 * ((time - 40) / 15) ** 2)


def test_curves_recover_known_mean_in_topic_colors():
    adata, rng = create_fitted_adata(3000, 2, n_genes=2), np.random.default_rng(0)
    adata.obs["time"] = time = 100 * rng.beta(1, 2, 3000)
    proportion = rng.beta(20 * compute_true_mean(time), 20 - 20 * compute_true_mean(time))
    st.tl.add_fit(adata, np.column_stack([proportion, 1 - proportion]))
    ax = st.pl.trend(adata, "time", show=False)
    x, y = ax.lines[0].get_data()
    np.testing.assert_allclose(y, compute_true_mean(x), atol=0.04)
    assert x[0] < 3 < 85 < x[-1]
    assert [to_hex(line.get_color()) for line in ax.lines] == ["#0072b2", "#e69f00"]
    assert get_strings(ax.get_legend().get_texts()) == ["k1", "k2"]


def test_discrete_values_show_group_means():
    adata = clear_first_cell(create_fitted_adata())
    adata.obs["dose"] = np.tile([0, 1, 30, np.nan], 30)
    figure = st.pl.trend(adata, "dose", groupby="group", show=False)
    means = adata.obsm["topics"].groupby([adata.obs["group"], adata.obs["dose"]], observed=True)
    for ax in figure.axes:
        assert [list(line.get_xdata()) for line in ax.lines] == [[0, 1, 30]] * 3
        actual = np.concatenate([line.get_ydata() for line in ax.lines])
        np.testing.assert_allclose(actual, means.mean()[ax.get_title()])
    assert "group 2" in assert_legible(figure)


def test_band_equals_t_interval_of_cells_or_samples():
    proportions = np.random.default_rng(0).uniform(0.4, 0.6, (2, 6, 10))
    dose, sample = np.repeat([0.0, 1], 60), np.repeat(np.arange(12), 10)
    for samples, replicates in (
        (None, proportions[0].ravel()),
        (sample, proportions[0].mean(axis=1)),
    ):
        curve = compute_running_mean(dose, proportions.reshape(-1, 1), 0, samples)
        expected = stats.ttest_1samp(replicates, 0).confidence_interval()
        np.testing.assert_allclose([curve.lower[0, 0], curve.upper[0, 0]], expected)
    assert np.isnan(
        compute_running_mean(dose, proportions.reshape(-1, 1), 0, dose.astype(int)).upper
    ).all()


@pytest.mark.parametrize("by_sample", [False, True])
def test_band_has_nominal_coverage(by_sample):
    rng, sample = np.random.default_rng(0), np.arange(400) % 8
    proportions = 0.5 + rng.normal(0, 0.05, (400, 300))
    proportions += by_sample * rng.normal(0, 0.05, (8, 300))[sample]
    curve = compute_running_mean(rng.random(400), proportions, 0.05, sample if by_sample else None)
    assert 0.92 < ((curve.lower < 0.5) & (curve.upper > 0.5)).mean() < 0.98


@given(strategies.integers(1, 200), strategies.floats(1e-4, 10), strategies.integers(0, 99))
def test_curve_x_increases_within_data_range_and_means_sum_to_one(n_cells, bandwidth, seed):
    rng = np.random.default_rng(seed)
    values = rng.lognormal(0, 2, n_cells).round(1)
    curve = compute_running_mean(values, rng.dirichlet([0.2] * 3, n_cells), bandwidth)
    assert (np.diff(curve.x) > 0).all()
    assert values.min() - 1e-9 <= curve.x[0] <= curve.x[-1] <= values.max() + 1e-9
    np.testing.assert_allclose(curve.mean.sum(axis=1), 1)


def test_group_panels_have_literal_labels():
    adata = create_fitted_adata(n_groups=2, labels=SPECIAL_LABELS[:3])
    adata.obs["$t_$"] = np.arange(120)
    figure = st.pl.trend(adata, "$t_$", groupby="group", panels="groups", show=False)
    assert [(ax.get_title(), len(ax.lines)) for ax in figure.axes] == [
        ("group 2", 3),
        ("group 1", 3),
    ]
    assert_literal_text(figure, [*SPECIAL_LABELS[:3], "$t_$"])


@pytest.mark.parametrize(("along", "message"), [("group", "hold numbers"), ("same", "is constant")])
def test_non_numeric_or_constant_column_raises(along, message):
    adata = create_fitted_adata()
    adata.obs["same"] = 1
    with pytest.raises(ValueError, match=message):
        st.pl.trend(adata, along)


def test_many_topics_are_sorted_by_peak():
    adata, peaks = create_fitted_adata(390, 13), np.random.default_rng(0).permutation(13)
    adata.obs["time"] = np.repeat(peaks, 30)
    st.tl.add_fit(adata, np.repeat(np.eye(13), 30, axis=0))
    axes = st.pl.trend(adata, "time", show=False).axes
    assert [ax.get_title() for ax in axes] == [f"k{topic + 1}" for topic in np.argsort(peaks)]
    actual_peaks = [ax.lines[0].get_xdata()[ax.lines[0].get_ydata().argmax()] for ax in axes]
    np.testing.assert_allclose(actual_peaks, range(13), atol=0.3)
