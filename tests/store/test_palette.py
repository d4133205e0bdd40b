import numpy as np
import pytest
from matplotlib.colors import to_rgb
from scipy.spatial.distance import pdist

from sctopics._store._palette import get_default_colors

# Viénot, Brettel and Mollon's simulation and CIELAB, independent of the palette's selection method.
VISION_MATRICES = {
    "full": np.eye(3),
    "protan": [[0.11238, 0.88762, 0], [0.11238, 0.88762, 0], [0.00401, -0.00401, 1]],
    "deutan": [[0.29275, 0.70725, 0], [0.29275, 0.70725, 0], [-0.02234, 0.02234, 1]],
}
TO_XYZ = np.array([[0.4124, 0.3576, 0.1805], [0.2126, 0.7152, 0.0722], [0.0193, 0.1192, 0.9505]])


def compute_min_distance(colours, vision):
    rgb = np.array([to_rgb(colour) for colour in colours])
    linear = np.where(rgb < 0.04045, rgb / 12.92, ((rgb + 0.055) / 1.055) ** 2.4)
    xyz = (
        np.clip(linear @ np.transpose(VISION_MATRICES[vision]), 0, 1)
        @ TO_XYZ.T
        / TO_XYZ.sum(axis=1)
    )
    x, y, z = np.where(xyz > 0.008856, np.cbrt(xyz), 7.787 * xyz + 16 / 116).T
    return pdist(np.column_stack([116 * y, 500 * (x - y), 200 * (y - z)])).min()


def test_colours_are_unique():
    assert len(set(get_default_colors(256))) == 256


@pytest.mark.parametrize("n_topics", [1, 7, 8, 30])
def test_colours_do_not_depend_on_n_topics(n_topics):
    assert get_default_colors(n_topics) == get_default_colors(50)[:n_topics]


@pytest.mark.parametrize(
    ("n_topics", "vision", "min_distance"),
    [
        (30, "full", 15),
        (12, "protan", 10),
        (12, "deutan", 10),
        (30, "protan", 5),
        (30, "deutan", 5),
    ],
)
def test_colours_are_distinguishable(n_topics, vision, min_distance):
    # The just-noticeable difference is about 2.3.
    assert compute_min_distance(get_default_colors(n_topics), vision) > min_distance


def test_colours_are_distinguishable_from_white():
    assert compute_min_distance([*get_default_colors(30), "white"], "full") > 15
