"""Poisson NMF with uniform parameters."""

import numpy as np
from anndata import AnnData

from .._arguments import check_number
from .._core.types import Seed
from .._docstrings import fill_docstring
from ._drawing import check_shape, draw_poisson


@fill_docstring
def simulate_counts(
    n_cells: int,
    n_genes: int,
    n_topics: int,
    *,
    max_loading: float = 1.0,
    max_factor: float = 1.0,
    rng: Seed = 0,
) -> AnnData:
    """Simulate Poisson counts whose loadings and factors are uniformly distributed.

    The mean count is ``n_topics * max_loading * max_factor / 4``, so lower the bounds to make a
    large matrix sparse.

    Parameters
    ----------
    $n_cells, $n_genes, $n_topics
    max_loading, max_factor
        Loadings and factors are drawn between 0 and these bounds.
    $rng

    $returns.poisson_nmf

    $examples.import
    >>> st.datasets.simulate_counts(80, 100, 3).varm["truth"].shape
    (100, 3)
    """
    check_shape(n_cells, n_genes, n_topics)
    rng = np.random.default_rng(rng)
    loadings = rng.uniform(0, check_number("max_loading", max_loading), (n_cells, n_topics))
    factors = rng.uniform(0, check_number("max_factor", max_factor), (n_genes, n_topics))
    return draw_poisson(loadings, factors, rng)
