"""tl.fit_lda against scikit-learn and tomotopy, on four fifths of the counts of pbmc_facs.

Needs ``pip install scikit-learn tomotopy``. Each peer takes a minute or two.
"""

from collections.abc import Callable
from time import perf_counter

import anndata as ad
import numpy as np
from scipy import sparse

import sctopics as st

from .common import measure_best_time, print_table, read_data

N_TOPICS, THREADS, TARGET = 6, 2, 30
PRIOR = 1 / N_TOPICS
#: A peer has converged when its perplexity falls by less than this fraction between checks.
TOLERANCE = 1e-3

#: Seconds, cells x topics, genes x topics.
TimedFit = tuple[float, np.ndarray, np.ndarray]


def fit_sctopics(counts: sparse.csr_matrix) -> TimedFit:
    """Fit with the defaults."""
    adata = ad.AnnData(counts)
    seconds = measure_best_time(lambda: st.tl.fit_lda(adata, N_TOPICS, n_jobs=THREADS))
    return seconds, adata.obsm["topics"].to_numpy(), adata.varm["topics"].to_numpy()


def fit_scikit_learn(counts: sparse.csr_matrix) -> TimedFit:
    """Run batch variational inference, with a check every ten iterations."""
    from sklearn.decomposition import LatentDirichletAllocation

    frequencies = np.asarray(counts.sum(axis=0, dtype=np.float64)).ravel() / counts.sum()
    perplexity = np.prod(frequencies**-frequencies)
    model = LatentDirichletAllocation(
        N_TOPICS,
        doc_topic_prior=PRIOR,
        topic_word_prior=PRIOR,
        learning_method="batch",
        max_iter=200,
        evaluate_every=10,
        perp_tol=TOLERANCE * perplexity,
        n_jobs=THREADS,
        random_state=0,
    )
    start_time = perf_counter()
    model.fit(counts.astype(np.float64))
    seconds, genes = perf_counter() - start_time, model.components_.T
    return seconds, model.transform(counts.astype(np.float64)), genes / genes.sum(axis=0)


def fit_tomotopy(counts: sparse.csr_matrix) -> TimedFit:
    """Run collapsed Gibbs sampling, with a check every hundred sweeps. Loading is not timed."""
    from tomotopy import LDAModel

    model = LDAModel(k=N_TOPICS, alpha=PRIOR, eta=PRIOR, seed=0)
    model.optim_interval = 0
    for cell in counts:
        model.add_doc(np.repeat(cell.indices, cell.data.astype(int)).astype(str).tolist())
    start_time, previous_loglik = perf_counter(), -np.inf
    while True:
        model.train(100, workers=THREADS)
        if model.ll_per_word - previous_loglik < TOLERANCE:
            break
        previous_loglik = model.ll_per_word
    seconds = perf_counter() - start_time
    genes = np.zeros((counts.shape[1], N_TOPICS))
    detected_genes = np.array(list(model.used_vocabs), dtype=int)
    genes[detected_genes] = np.transpose(
        [model.get_topic_word_dist(topic) for topic in range(N_TOPICS)]
    )
    return seconds, np.array([cell.get_topic_dist() for cell in model.docs]), genes


def measure_fit(
    fit: Callable[[sparse.csr_matrix], TimedFit], train: sparse.csr_matrix, test: sparse.csr_matrix
) -> tuple[float, float]:
    """Return the seconds, and the log-likelihood of the held-out counts."""
    seconds, cells, genes = fit(train)
    scored = ad.AnnData(test)
    st.tl.add_fit(scored, cells, gene_probabilities=genes)
    return seconds, st.get.loglik(scored).sum()


def split_counts() -> tuple[sparse.csr_matrix, sparse.csr_matrix]:
    """Hold out a fifth of the counts, in the genes that the training counts have."""
    counts = read_data("pbmc_facs").X
    test = counts.copy()
    test.data[:] = np.random.default_rng(0).binomial(counts.data.astype(int), 0.2)
    train = counts - test
    detected_genes = np.unique(train.indices)
    return train[:, detected_genes], test[:, detected_genes]


def main() -> None:
    """Print each peer's time and held-out likelihood beside ours."""
    train, test = split_counts()
    sctopics_seconds, sctopics_loglik = measure_fit(fit_sctopics, train, test)
    rows: list[dict[str, object]] = [
        {
            "method": "sctopics",
            "seconds": sctopics_seconds,
            "held-out loglik": f"{sctopics_loglik:,.0f}",
        }
    ]
    for name, peer in (("scikit-learn", fit_scikit_learn), ("tomotopy", fit_tomotopy)):
        seconds, loglik = measure_fit(peer, train, test)
        rows.append(
            {
                "method": name,
                "seconds": seconds,
                "held-out loglik": f"{loglik:,.0f}",
                "our speed-up": seconds / sctopics_seconds,
                "target": TARGET,
                "met": seconds / sctopics_seconds >= TARGET and sctopics_loglik >= loglik,
            }
        )
    print_table(rows)


if __name__ == "__main__":
    main()
