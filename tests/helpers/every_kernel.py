"""Run every kernel on edge-case shapes.

numba reads its settings once, so test_processes.py runs this in subprocesses.
"""

import warnings

import anndata as ad
import numpy as np
from scipy import sparse

import sctopics as st
from tests.helpers.simulated import simulate_mixtures


def simulate_edge_case_counts(n_cells, n_genes):
    """Return counts with an empty first and last cell and gene, and one large count."""
    counts = simulate_mixtures(n_cells, n_genes).X.toarray()
    counts[[0, -1]] = counts[:, [0, -1]] = 0
    counts[1, 1] = 300
    adata = ad.AnnData(sparse.csr_matrix(counts))
    adata.obs["batch"] = np.arange(n_cells) % 2
    return adata


def _iterate_results():
    """Yield values that depend on the arithmetic, but not on which local optimum is reached."""
    # Below and above the 8 and 16 lanes of a vector.
    for n_topics in (2, 8, 9, 17, 33):
        adata = simulate_edge_case_counts(67, 53)
        initial_proportions = np.random.default_rng(0).dirichlet(np.ones(n_topics), adata.n_obs)
        st.tl.fit_topics(adata, init=initial_proportions, estimator="mle", max_iter=2)
        yield f"loglik {n_topics}", st.get.loglik(adata).sum()
        query = adata[:, 3:].copy()
        st.tl.project(query, adata, batch_key="batch")
        yield f"projected {n_topics}", st.get.loglik(query).sum()
        st.tl.fit_topics(adata, n_topics, batch_key="batch", max_iter=3)
        st.tl.differential_expression(adata)
        st.tl.differential_expression(adata, inference="conditional", n_draws=64)
        st.tl.fit_lda(adata, n_topics, max_iter=3)

    adata = simulate_edge_case_counts(101, 71)
    st.tl.fit_topics(adata, 3, n_init=2)
    # Rounding decides the iteration at which a fit stops, so compare a fixed number of them.
    st.tl.fit_topics(
        adata, init=simulate_mixtures(101, 71).obsm["true"] + 0.1, estimator="mle", max_iter=6
    )
    yield "proportions", adata.obsm["topics"].to_numpy()
    yield "deviance", st.get.deviance(adata).to_numpy()
    st.tl.check_model(adata)
    yield "dispersion", st.get.check_model(adata).cells["dispersion"].to_numpy()
    st.tl.differential_expression(adata)
    st.tl.differential_expression(adata, contrast="null", inference="conditional")
    st.tl.select_n_topics(adata, [1, 3, 9], batch_key="batch")
    for method in ("em", "newton"):
        st.tl.fit_poisson_nmf(adata, init="topics", method=method, max_iter=3)
        yield method, st.get.loglik(adata, key="nmf").sum()
    for init in ("topicscore", "random"):
        st.tl.fit_topics(adata, 3, init=init, max_iter=2)
    st.tl.fit_lda(adata, 3, max_iter=5)
    yield "lda", adata.obsm["topics"].to_numpy()
    st.tl.differential_expression(adata)
    st.tl.project(adata[:, 3:].copy(), adata)
    for layout in (adata.X.toarray(), adata.X.tocsc()):
        st.tl.fit_topics(ad.AnnData(layout), 2, mask_var=np.arange(71) > 4, max_iter=2)


def run_all_kernels():
    with warnings.catch_warnings(action="ignore", category=UserWarning):
        return dict(_iterate_results())
