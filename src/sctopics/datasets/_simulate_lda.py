"""LDA's generative construction."""

import numpy as np
from anndata import AnnData
from numpy.typing import ArrayLike

from .._arguments import check_positive_values
from .._core.types import Floats, Seed
from .._docstrings import fill_docstring
from ._drawing import check_shape, draw_multinomial


@fill_docstring
def simulate_lda(
    n_cells: int,
    n_genes: int,
    n_topics: int,
    *,
    alpha: ArrayLike | None = None,
    eta: ArrayLike | None = None,
    size: ArrayLike = 1000,
    proportions: ArrayLike | None = None,
    gene_probabilities: ArrayLike | None = None,
    topic_counts: bool = False,
    rng: Seed = 0,
) -> AnnData:
    """Simulate counts from latent Dirichlet allocation.

    Each of a cell's counts gets a topic by the cell's proportions, then a gene by that topic's
    probabilities.

    Parameters
    ----------
    $n_cells, $n_genes, $n_topics
    alpha
        The Dirichlet prior of the topic proportions: one number, or one per topic.
        By default ``1 / n_topics``.
    eta
        The Dirichlet prior of the gene probabilities: one number, or one per gene.
        By default ``1 / n_topics``.
    size
        A cell's total count: one number, or one per cell.
    proportions, gene_probabilities
        Fixed values (cells x topics, genes x topics) to use instead of drawing from the priors.
    topic_counts
        Also keep the counts that came from each topic.
    $rng

    $returns.topic_model
        With `topic_counts`, ``layers["truth_k1"]``, ``layers["truth_k2"]`` and so on hold each
        topic's counts, and sum to ``X``.

    $examples.import
    >>> adata = st.datasets.simulate_lda(10, 30, 2, size=50, topic_counts=True)
    >>> int(adata.layers["truth_k1"].sum() + adata.layers["truth_k2"].sum())
    500
    """
    check_shape(n_cells, n_genes, n_topics)
    default = 1 / n_topics
    alpha = check_positive_values("alpha", default if alpha is None else alpha, n_topics, "topic")
    eta = check_positive_values("eta", default if eta is None else eta, n_genes, "gene")
    rng = np.random.default_rng(rng)
    if proportions is None:
        proportions = rng.dirichlet(alpha, n_cells)
    if gene_probabilities is None:
        gene_probabilities = rng.dirichlet(eta, n_topics).T
    proportions = _check_simplex("proportions", proportions, (n_cells, n_topics), axis=1)
    genes = _check_simplex("gene_probabilities", gene_probabilities, (n_genes, n_topics), axis=0)
    return draw_multinomial(proportions, genes, size, rng, by_topic=topic_counts)


def _check_simplex(name: str, value: ArrayLike, shape: tuple[int, int], *, axis: int) -> Floats:
    """Validate the argument `name`, and rescale it so that its sums along `axis` are 1."""
    values = np.asarray(value, dtype=np.float64)
    if values.shape != shape:
        raise ValueError(f"{name} must have the shape {shape}, not {values.shape}.")
    sums = values.sum(axis=axis, keepdims=True)
    if (values < 0).any() or not np.allclose(sums, 1, atol=1e-4):
        axis_name = "row" if axis else "column"
        raise ValueError(f"Each {axis_name} of {name} must sum to 1 and be non-negative.")
    return values / sums
