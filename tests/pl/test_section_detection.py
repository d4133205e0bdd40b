import anndata as ad
import numpy as np
import pandas as pd
import pytest

from sctopics.pl._tissue import read_sections


def get_sections(points, uns=None, **columns):
    obs = pd.DataFrame(columns, index=np.arange(len(points)).astype(str))
    return read_sections(ad.AnnData(obs=obs, uns=uns), np.asarray(points, float))


def get_section_sizes(points, uns=None, **columns):
    return {section.name: len(section.cells) for section in get_sections(points, uns, **columns)}


def sample_uniform_points(n_points, seed=0):
    return np.random.default_rng(seed).uniform(0, 1000, (n_points, 2))


def sample_cell_centroids(n_cells, seed=0):
    """Return random points with a minimum distance, as the cells of one section have."""
    candidates = sample_uniform_points(4 * n_cells, seed)
    accepted = candidates[:1]
    for point in candidates:
        if np.linalg.norm(accepted - point, axis=1).min() > 500 / np.sqrt(n_cells):
            accepted = np.vstack([accepted, point])
    return accepted[:n_cells]


def create_grid(side=20):
    return 20.0 * np.column_stack(np.divmod(np.arange(side**2), side))


@pytest.mark.parametrize("column", ["region", "orig.ident", "fov", "TMA_core", "Replicate"])
@pytest.mark.parametrize("shift", [0, 400])
def test_overlapping_groups_with_section_like_name_are_split(column, shift):
    points = sample_uniform_points(600)
    points[400:, 0] += shift
    columns = {column: np.repeat(["a", "b"], [400, 200])}
    assert get_section_sizes(points, **columns) == {"a": 400, "b": 200}


@pytest.mark.parametrize("column", ["region", "fov", "tissue"])
def test_adjacent_regions_are_not_split(column):
    points = sample_uniform_points(600)
    assert get_section_sizes(points, **{column: (points[:, 0] // 150).astype(int)}) == {"": 600}


@pytest.mark.parametrize(
    ("points", "column"),
    [
        (sample_uniform_points(900), "cell_type"),
        (sample_uniform_points(900), "score_bin"),
        (sample_uniform_points(900), "sample_cluster"),
        (sample_cell_centroids(900), "region"),
        (create_grid(30), "region"),
        (np.random.default_rng(0).permutation(create_grid())[:120], "region"),
    ],
)
def test_intermixed_labels_of_one_section_are_not_split(points, column):
    labels = np.random.default_rng(1).choice(list("abcd"), len(points))
    assert get_section_sizes(points, **{column: labels}) == {"": len(points)}


def test_minimum_cell_distance_identifies_sections_under_any_column_name():
    points = np.vstack([sample_cell_centroids(500, seed) for seed in range(4)])
    columns = {"region": (points[:, 0] // 250).astype(int), "z": np.repeat(list("abcd"), 500)}
    assert get_section_sizes(points, **columns) == dict.fromkeys("abcd", 500)


def test_sections_can_be_combinations_of_two_columns():
    points = np.vstack([sample_cell_centroids(500, seed) for seed in range(4)])
    sizes = get_section_sizes(
        points, slide=np.repeat(list("AB"), 1000), fov=np.repeat([1, 2, 1, 2], 500)
    )
    assert sizes == dict.fromkeys(["A, 1", "A, 2", "B, 1", "B, 2"], 500)


def test_nested_section_column_replaces_coarser_column():
    columns = {"batch": np.repeat(list("AB"), 400), "orig.ident": np.repeat(list("abcd"), 200)}
    assert get_section_sizes(sample_uniform_points(800), **columns) == dict.fromkeys("abcd", 200)


@pytest.mark.parametrize("shift", [0, 5, (303, 305)])
def test_overlaid_grids_are_split_under_any_column_name(shift):
    points = np.vstack([create_grid(), create_grid() + shift])
    assert get_section_sizes(points, z=np.repeat(["a", "b"], 400)) == {"a": 400, "b": 400}


def test_spatialdata_region_key_names_sections():
    uns = {"spatialdata_attrs": {"region": ["a", "b"], "region_key": "element"}}
    sizes = get_section_sizes(sample_uniform_points(300), uns, element=["a", "b", "b"] * 100)
    assert sizes == {"a": 100, "b": 200}


@pytest.mark.parametrize("points", [[[0, 0]], [[0, 0], [3, 4]]])
def test_sections_of_one_spot_have_finite_windows(points):
    sections = get_sections(points, section=list("ab")[: len(points)])
    assert len(sections) == len(points)
    assert all(section.width > 0 for section in sections)


@pytest.mark.parametrize(
    ("stored", "expected"),
    [(11, 11), (20, 20), *((value, 20) for value in (1, 0, -1, 500, np.nan, np.inf, None, "NA"))],
)
def test_implausible_diameter_is_replaced_by_spacing(stored, expected):
    uns = {"spatial": {"a": {"scalefactors": {"spot_diameter_fullres": stored}}}}
    (section,) = get_sections(create_grid(), uns)
    assert section.diameter == pytest.approx(expected)


def test_sparse_subset_of_spots_keeps_stored_diameter():
    uns = {"spatial": {"a": {"scalefactors": {"spot_diameter_fullres": 11}}}}
    assert get_sections(create_grid()[[0, 19, 399]], uns)[0].diameter == 11
