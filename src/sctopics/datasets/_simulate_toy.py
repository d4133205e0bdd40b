"""A topic model in which most cells are nearly pure."""

import numpy as np
from anndata import AnnData
from numpy.typing import ArrayLike

from .._core.types import Seed
from .._docstrings import fill_docstring
from ._drawing import check_shape, draw_multinomial


@fill_docstring
def simulate_toy(
    n_cells: int, n_genes: int, n_topics: int, *, size: ArrayLike = 1000, rng: Seed = 0
) -> AnnData:
    """Simulate multinomial counts in which 90% of the cells are dominated by one topic.

    The other cells mix all topics about equally. A topic's gene probabilities are uniform
    random numbers, scaled to sum to 1.

    Parameters
    ----------
    $n_cells, $n_genes, $n_topics
    size
        A cell's total count: one number, or one per cell.
    $rng

    $returns.topic_model

    $examples.import
    >>> int(st.datasets.simulate_toy(100, 40, 2, size=500).X[0].sum())
    500
    """
    check_shape(n_cells, n_genes, n_topics)
    rng = np.random.default_rng(rng)
    is_main_topic = rng.integers(n_topics, size=(n_cells, 1)) == np.arange(n_topics)
    is_nearly_pure = rng.random((n_cells, 1)) < 0.9
    loadings = rng.gamma(np.where(is_nearly_pure, 100 * is_main_topic + 1 / n_topics, 50))
    rates = rng.random((n_genes, n_topics))
    proportions = loadings / loadings.sum(axis=1, keepdims=True)
    return draw_multinomial(proportions, rates / rates.sum(axis=0), size, rng)
