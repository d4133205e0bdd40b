"""Counts with known parameters, simulated without the package's own simulators."""

import anndata as ad
import numpy as np
from scipy import sparse
from scipy.optimize import linear_sum_assignment

import sctopics as st


def simulate_gene_probabilities(n_genes, n_topics, rng):
    """Return skewed gene probabilities, in which each topic changes a fifth of the genes."""
    is_marker = rng.random((n_genes, n_topics)) < 0.2
    values = (
        rng.lognormal(0, 1.2, (n_genes, 1)) * rng.lognormal(0, 1.2, is_marker.shape) ** is_marker
    )
    return values / values.sum(axis=0)


def sample_counts(rates, rng, size=None):
    """Return an AnnData of Poisson counts, or negative binomial ones with dispersion 1 / `size`."""
    rates = rates if size is None else rates * rng.gamma(size, 1 / size, rates.shape)
    return ad.AnnData(sparse.csr_matrix(rng.poisson(rates).astype(np.float32)))


def simulate_mixtures(n_cells=200, n_genes=120, n_topics=3, *, seed=0, size=None, depth=600):
    """Return an AnnData of counts, with the true proportions in ``obsm["true"]``."""
    rng = np.random.default_rng(seed)
    proportions = rng.dirichlet(np.full(n_topics, 0.3), n_cells)
    depths = rng.lognormal(np.log(depth), 0.3, (n_cells, 1))
    adata = sample_counts(
        depths * proportions @ simulate_gene_probabilities(n_genes, n_topics, rng).T, rng, size
    )
    adata.obsm["true"] = proportions
    return adata


def match_true_topics(truth, estimate):
    """Return the column of `estimate` that matches each true topic, and their correlations."""
    n_topics = np.shape(truth)[1]
    correlations = np.corrcoef(np.transpose(truth), np.transpose(estimate))[:n_topics, n_topics:]
    rows, columns = linear_sum_assignment(correlations, maximize=True)
    return columns, correlations[rows, columns]


def fit_in_place(adata, n_topics=3, **options):
    st.tl.fit_topics(adata, n_topics, **options)
    return adata


def get_stored_loglik(adata, key="topics"):
    return adata.uns[key]["loglik"]


def has_no_results(adata):
    return not (adata.uns or adata.varm or "topics" in adata.obsm or len(adata.var.columns))
