"""Initial gene probabilities."""

import numpy as np

from ..arrays import normalize_rows
from ..backends import get_backend
from ..matrix.counts import Counts, build_indicator_matrix
from ..model.factorization import Factorization
from ..model.model import Model
from ..solvers.loadings import solve_loadings
from ..solvers.problem import Problem
from ..types import Floats, Integers

_N_POWER_ITERATIONS, _N_KMEANS_ITERATIONS, _CLUSTERS_PER_TOPIC = 4, 6, 15
#: The weight of the mean profile in each initial topic, which makes every probability positive.
_SMOOTHING_WEIGHT = 0.1


def initialize_spectral(problem: Problem, rank: int, rng: np.random.Generator) -> Floats:
    """Return the mean profiles of the most extreme small clusters of cells, in an SVD embedding."""
    counts, weights = problem.counts, problem.model.gene_weights
    weights = np.ones(counts.shape[1]) if weights is None else weights
    cell_scales, totals = _invert_sqrt(problem.cell_totals), counts.gene_totals * weights
    # Without this regularisation, each rare gene would get a singular vector of its own.
    gene_scales = _invert_sqrt(totals + 40 + min(2 * float(totals.mean()), 0.4 * counts.shape[0]))
    embedding = _compute_singular_vectors(counts, cell_scales, gene_scales * weights, rank, rng)[0]
    embedding *= cell_scales[:, None]
    labels, centers = _run_kmeans(embedding, problem.cell_totals, _CLUSTERS_PER_TOPIC * rank, rng)
    is_member = labels[:, None] == _select_vertices(centers, rank)
    return _smooth_profiles(counts, problem.backend.rmatmat(counts, is_member), rng)


def initialize_topic_score(problem: Problem, rank: int, rng: np.random.Generator) -> Floats:
    """Fit a simplex to the genes' ratios of singular vectors (Topic-SCORE, Ke and Wang)."""
    counts = problem.counts
    cell_scales = _invert_sqrt(counts.cell_totals) ** 2
    frequencies = problem.backend.rmatmat(counts, cell_scales[:, None])[:, 0].astype(np.float64)
    right = _compute_singular_vectors(counts, cell_scales, _invert_sqrt(frequencies), rank, rng)[1]
    leading, bound = np.abs(right[:, :1]), np.log(max(counts.shape))
    ratios = np.clip(right / np.maximum(leading, 1e-30), -bound, bound)
    ratios[:, 0] = 1
    _, centers = _run_kmeans(ratios, frequencies, _CLUSTERS_PER_TOPIC * rank, rng)
    coordinates = np.maximum(ratios @ np.linalg.pinv(centers[_select_vertices(centers, rank)]), 0)
    profiles = normalize_rows(coordinates) * leading * np.sqrt(frequencies)[:, None]
    return _smooth_profiles(counts, profiles, rng)


def initialize_random(problem: Problem, rank: int, rng: np.random.Generator) -> Floats:
    """Multiply each gene's frequency by uniform random numbers."""
    totals = problem.counts.gene_totals
    return _smooth_profiles(problem.counts, totals[:, None] * rng.random((len(totals), rank)), rng)


METHODS = {
    "spectral": initialize_spectral,
    "topicscore": initialize_topic_score,
    "random": initialize_random,
}


def insert_fixed_factors(problem: Problem, candidates: Floats) -> Floats:
    """Return the model's fixed factors, followed by the `candidates` that they explain least."""
    fixed, weights = problem.model.fixed_factors, problem.model.gene_weights
    assert fixed is not None
    totals = problem.counts.gene_totals
    scales = np.sqrt((1 if weights is None else weights) / (totals + totals.mean()))[:, None]
    basis = np.linalg.qr(fixed * scales)[0]
    residuals = candidates * scales - basis @ (basis.T @ (candidates * scales))
    selected = _select_vertices(residuals.T, candidates.shape[1] - fixed.shape[1])
    return np.c_[fixed, candidates[:, selected]]


def estimate_missing_factor(
    counts: Counts, loadings: Floats | None, factors: Floats | None, rng: np.random.Generator
) -> tuple[Factorization, Floats]:
    """Estimate whichever factor is None. Return the normalised result and the factors' sums."""
    if factors is None:
        assert loadings is not None
        profiles = get_backend(counts).rmatmat(counts, normalize_rows(loadings))
        factors = _smooth_profiles(counts, profiles, rng) * (counts.total / loadings.sum())
    scales = factors.sum(axis=0)
    factors = factors / scales
    if loadings is None:
        return Factorization(solve_loadings(counts, Model(), factors, max_steps=4), factors), scales
    return Factorization(loadings * scales, factors), scales


def _smooth_profiles(counts: Counts, profiles: Floats, rng: np.random.Generator) -> Floats:
    """Normalise the columns, and mix in the mean profile with jitter, so that no two are equal."""
    mean_profile = counts.gene_totals[:, None] / counts.total
    weights = rng.uniform(0.9 * _SMOOTHING_WEIGHT, 1.1 * _SMOOTHING_WEIGHT, profiles.shape)
    normalized = profiles / np.maximum(profiles.sum(axis=0), 1e-300)
    smoothed = normalized * (1 - _SMOOTHING_WEIGHT) + weights * mean_profile
    return smoothed / smoothed.sum(axis=0)


def _invert_sqrt(totals: Floats) -> Floats:
    return np.divide(1, np.sqrt(totals), out=np.zeros_like(totals), where=totals > 0)


def _compute_singular_vectors(
    counts: Counts, cell_scales: Floats, gene_scales: Floats, rank: int, rng: np.random.Generator
) -> tuple[Floats, Floats]:
    """Return the leading left and right vectors of the scaled counts, by subspace iteration."""
    backend = get_backend(counts)
    cell_scales = cell_scales.astype(np.float32)[:, None]
    gene_scales = gene_scales.astype(np.float32)[:, None]
    # At least 6 vectors of oversampling, rounded up to whole SIMD vectors.
    width = min(-(-(rank + 6) // 16) * 16, counts.shape[0])
    left: Floats = rng.standard_normal((counts.shape[0], width))
    left[:, 0] = np.sqrt(counts.cell_totals)
    for _ in range(_N_POWER_ITERATIONS + 1):
        basis = _orthonormalize(left.astype(np.float64))
        right = backend.rmatmat(counts, basis * cell_scales) * gene_scales
        left = backend.matmat(counts, right * gene_scales) * cell_scales
    eigenvalues, eigenvectors = np.linalg.eigh(basis.T @ left)
    # Beyond the matrix's rank the vectors are rounding errors, which this bound keeps small.
    eigenvalues = np.maximum(eigenvalues, 1e-6 * eigenvalues[-1])[::-1][:rank]
    rotation = eigenvectors[:, ::-1][:, :rank] / np.sqrt(eigenvalues)
    return left @ rotation, right @ rotation


def _orthonormalize(columns: Floats) -> Floats:
    """Return a basis of the columns' span, from their Gram matrix. Null directions stay small."""
    eigenvalues, eigenvectors = np.linalg.eigh(columns.T @ columns)
    return columns @ (eigenvectors / np.sqrt(np.maximum(eigenvalues, 1e-12 * eigenvalues[-1])))


def _run_kmeans(
    points: Floats, weights: Floats, n_clusters: int, rng: np.random.Generator
) -> tuple[Integers, Floats]:
    """Return each point's label, and the weighted centres of the non-empty clusters."""
    candidates = np.flatnonzero(weights)
    centers = points[rng.choice(candidates, min(n_clusters, len(candidates)), replace=False)]
    weighted_points = points * weights[:, None]
    # With a column of ones, one product gives x.c - c.c / 2, which the nearest centre maximises.
    augmented = np.c_[points.astype(np.float32), np.ones(len(points), np.float32)]
    chunks = np.array_split(augmented, len(points) // 512 + 1)
    for _ in range(_N_KMEANS_ITERATIONS):
        hyperplanes = np.c_[centers, (centers**2).sum(axis=1) / -2].T.astype(np.float32)
        labels = np.concatenate([(chunk @ hyperplanes).argmax(axis=1) for chunk in chunks])
        cluster_weights = np.bincount(labels, weights, len(centers))
        is_used = cluster_weights > 0
        sums = build_indicator_matrix(labels, len(centers)) @ weighted_points
        centers = sums[is_used] / cluster_weights[is_used, None]
    return np.where(is_used[labels], np.cumsum(is_used)[labels] - 1, -1), centers


def _select_vertices(points: Floats, n_vertices: int) -> Integers:
    """Select the points that span the most volume, by successive projection. They may repeat."""
    residuals, vertices = points.copy(), []
    for _ in range(n_vertices):
        norms = np.linalg.norm(residuals, axis=1)
        vertices.append(norms.argmax())
        direction = residuals[vertices[-1]] / max(norms.max(), 1e-300)
        residuals -= np.outer(residuals @ direction, direction)
    return np.array(vertices)
