"""Subsample and order the cells of a Structure plot."""

import numpy as np

from .._core.types import Floats, Integers

_MIN_CELLS_PER_GROUP = 20
_CELLS_PER_SEGMENT = 40
_MAX_SPLITS = 24
# Above `_MAX_ORDERED` cells (more than a plot has bars), cells are assigned to `_N_LANDMARKS`
# landmarks (about the plot's width in pixels).
_MAX_ORDERED = 8000
_N_LANDMARKS = 500


def subsample_groups(
    groups: list[Integers], n_cells: int, rng: np.random.Generator
) -> list[Integers]:
    """Sample `n_cells` indices: a minimum per group, and the rest in proportion to group size."""
    group_sizes = np.array([len(cells) for cells in groups])
    if group_sizes.sum() <= n_cells:
        return groups
    quotas = np.minimum(group_sizes, np.clip(n_cells // len(groups), 1, _MIN_CELLS_PER_GROUP))
    remaining = np.cumsum(group_sizes - quotas)
    if n_cells > quotas.sum():
        quotas += np.diff(remaining * (n_cells - quotas.sum()) // remaining[-1], prepend=0)
    return [rng.choice(*arguments, replace=False) for arguments in zip(groups, quotas, strict=True)]


def order_by_similarity(proportions: Floats) -> Integers:
    """Return a permutation of the cells in which adjacent cells have similar `proportions`.

    Sort along the first principal axis. Then repeatedly split the segment with the largest sum of
    squares, sort each half along its own axis, and orient it towards the adjacent segments.
    A gradient stays monotone, and clusters and branches become contiguous.
    """
    if len(proportions) > _MAX_ORDERED:
        return _order_by_landmarks(proportions)
    segments = [_sort_along_pc1(proportions, np.arange(len(proportions)))]
    dispersions = [_sum_squares(proportions)]
    for _ in range(min(_MAX_SPLITS, 2 + len(proportions) // _CELLS_PER_SEGMENT)):
        index = int(np.argmax(dispersions))
        if dispersions[index] < 1e-12:
            break
        halves = np.split(segments[index], [_find_best_split(proportions[segments[index]])])
        segments[index : index + 1] = [_sort_along_pc1(proportions, half) for half in halves]
        dispersions[index : index + 1] = [_sum_squares(proportions[half]) for half in halves]
        _orient_segment(proportions, segments, index)
        _orient_segment(proportions, segments, index + 1)
    return np.concatenate(segments)


def _order_by_landmarks(proportions: Floats) -> Integers:
    """Order a subsample, average it into landmarks, and sort all cells by nearest landmark."""
    from scipy.cluster.vq import vq

    sample = np.random.default_rng(0).choice(proportions, _MAX_ORDERED, replace=False)
    sample = sample[order_by_similarity(sample)]
    landmarks = sample.reshape(_N_LANDMARKS, -1, sample.shape[1]).mean(axis=1)
    # Use chunks, because vq allocates a cells x landmarks distance matrix.
    chunks = np.array_split(proportions, len(proportions) // _MAX_ORDERED)
    return np.argsort(np.concatenate([vq(chunk, landmarks)[0] for chunk in chunks]), kind="stable")


def _sum_squares(values: Floats) -> float:
    return float(len(values) * values.var(axis=0).sum())


def _sort_along_pc1(proportions: Floats, cells: Integers) -> Integers:
    centered = proportions[cells] - proportions[cells].mean(axis=0)
    axis = np.linalg.eigh(centered.T @ centered).eigenvectors[:, -1]
    # The sign of an eigenvector differs between LAPACK builds.
    axis = axis * np.sign(axis[np.argmax(abs(axis) > 0.9 * abs(axis).max())])
    return cells[np.argsort(-centered @ axis, kind="stable")]


def _find_best_split(values: Floats) -> int:
    """Return the split index of sorted rows that minimises the within-part sum of squares."""
    n_left = np.arange(1, len(values))
    sums = np.cumsum(values - values.mean(axis=0), axis=0)[:-1]
    return 1 + int(np.argmax(np.square(sums).sum(axis=1) / (n_left * (len(values) - n_left))))


def _orient_segment(proportions: Floats, segments: list[Integers], index: int) -> None:
    """Reverse `segments[index]` in place if its ends are then closer to the adjacent segments."""
    segment = segments[index]
    n_end = -(-len(segment) // 4)
    end_means = [proportions[cells].mean(axis=0) for cells in (segment[:n_end], segment[-n_end:])]
    gain = 0.0
    for side in (-1, 1):
        if 0 <= index + side < len(segments):
            adjacent_mean = proportions[segments[index + side]].mean(axis=0)
            first, last = np.linalg.norm(end_means - adjacent_mean, axis=1)
            gain += side * (last - first)
    if gain > 0:
        segments[index] = segment[::-1]
