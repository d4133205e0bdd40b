"""Poisson NMF and the topic model, with topics that resemble gene expression programs."""

import numpy as np
from anndata import AnnData
from numpy.typing import ArrayLike

from .._arguments import check_number, check_positive_values
from .._core.types import Floats, Seed
from .._docstrings import fill_docstring
from ._drawing import check_shape, draw_multinomial, draw_poisson


@fill_docstring
def simulate_poisson_genes(
    n_cells: int,
    n_genes: int,
    n_topics: int,
    *,
    size_factors: ArrayLike = 1.0,
    p: float = 1.0,
    rng: Seed = 0,
) -> AnnData:
    """Simulate Poisson counts from topics that resemble gene expression programs.

    About half of the cells have one topic, a quarter have two, and so on. Baseline rates vary
    widely between genes. Most topics' rates are close to the baseline; 5% deviate strongly.

    Parameters
    ----------
    $n_cells, $n_genes, $n_topics
    size_factors
        Multiplies a cell's rates: one number, or one per cell.
    p
        The probability that a topic's rate deviates from its gene's baseline. With 0, the topics
        are identical.
    $rng

    $returns.poisson_nmf
        A cell's loadings sum to its entry of `size_factors`.

    $examples.import
    >>> st.datasets.simulate_poisson_genes(100, 500, 3, size_factors=10, p=0.5).shape
    (100, 500)
    """
    check_shape(n_cells, n_genes, n_topics)
    totals = check_positive_values("size_factors", size_factors, n_cells, "cell")
    p = check_number("p", p, high=1, closed=True)
    rng = np.random.default_rng(rng)
    loadings = totals[:, None] * _draw_proportions(n_cells, n_topics, rng)
    return draw_poisson(loadings, _draw_rates(n_genes, n_topics, p, rng), rng)


@fill_docstring
def simulate_multinomial_genes(
    n_cells: int, n_genes: int, n_topics: int, *, size: ArrayLike | None = None, rng: Seed = 0
) -> AnnData:
    """Simulate multinomial counts from topics that resemble gene expression programs.

    Proportions and rates are drawn as in :func:`simulate_poisson_genes`, and each topic's rates
    are scaled to sum to 1.

    Parameters
    ----------
    $n_cells, $n_genes, $n_topics
    size
        A cell's total count: one number, or one per cell. By default, its log10 is normal with
        mean 3 and standard deviation 0.2.
    $rng

    $returns.topic_model

    $examples.import
    >>> st.datasets.simulate_multinomial_genes(100, 500, 3).obsm["truth"].shape
    (100, 3)
    """
    check_shape(n_cells, n_genes, n_topics)
    rng = np.random.default_rng(rng)
    proportions = _draw_proportions(n_cells, n_topics, rng)
    rates = _draw_rates(n_genes, n_topics, 1, rng)
    if size is None:
        size = np.ceil(10 ** rng.normal(3, 0.2, n_cells))
    return draw_multinomial(proportions, rates / rates.sum(axis=0), size, rng)


def _draw_proportions(n_cells: int, n_topics: int, rng: np.random.Generator) -> Floats:
    """Sample flat Dirichlet proportions over n topics per cell, with P(n) proportional to 2^-n."""
    weights = 0.5 ** np.arange(n_topics)
    n_active = 1 + rng.choice(n_topics, size=n_cells, p=weights / weights.sum())
    is_active = rng.permuted(np.arange(n_topics) < n_active[:, None], axis=1)
    loadings = rng.exponential(size=is_active.shape) * is_active
    return loadings / loadings.sum(axis=1, keepdims=True)


def _draw_rates(n_genes: int, n_topics: int, p: float, rng: np.random.Generator) -> Floats:
    """Sample genes x topics rates; each deviates from its gene's baseline with probability `p`."""
    shape = n_genes, n_topics
    baseline = np.abs(rng.normal(0, 2, (n_genes, 1))) - 5
    std = np.exp(-baseline / 8) * np.where(rng.random(shape) < 0.05, 1, 0.1)
    log_fold_change = rng.normal(0, std) * (rng.random(shape) < p)
    return np.exp(np.maximum(baseline + log_fold_change, -5))
