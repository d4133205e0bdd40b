"""Both estimators on six real data sets, against fastTopics and scikit-learn."""

import argparse
import subprocess
import sys
import tempfile
import warnings
from functools import partial
from os import environ

import numpy as np
from scipy.stats import gmean
from sklearn.decomposition import NMF
from threadpoolctl import threadpool_limits

import sctopics as st

from .common import (
    measure_best_time,
    measure_extra_memory,
    measure_seconds,
    measure_yardstick,
    print_table,
    read_data,
)

#: fastTopics 0.7-44, fit_topic_model with its defaults: topics, yardsticks and log-likelihood.
PEER = {
    "granja_atac": (6, 266, -260427.68),
    "pbmc_facs": (6, 9125, -8677485.91),
    "kang_ifnb": (10, 5500, -3830667.85),
    "mixology_rnamix": (3, 7609, -11155381.06),
    "deng_smartseq": (6, 2281, -149033161.84),
    "pbmc3k": (20, 21234, -7432886.48),
}
THREADS = 2


def compare_with_fasttopics(estimator: str, seeds: range) -> None:
    """Print the mean time over the seeds, and the likelihood in units of 1e-4 of the peer's."""
    rows = []
    for name, (n_topics, yardsticks, peer_loglik) in PEER.items():
        adata, times, gains = read_data(name), [], []
        fit = partial(st.tl.fit_topics, adata, n_topics, estimator=estimator, n_jobs=THREADS)
        fit()
        yardstick_seconds = measure_yardstick()
        for seed in seeds:
            times.append(measure_seconds(partial(fit, rng=seed)))
            loglik = adata.uns["topics"]["loglik"]
            gains.append(1e4 * (1 - loglik / peer_loglik))
        fit(init="topics", max_iter=100, tol=0)
        further_gain = 1 - adata.uns["topics"]["loglik"] / loglik
        rows.append(
            {
                "data": name,
                "topics": n_topics,
                "seconds": np.mean(times),
                "speed-up": yardsticks * yardstick_seconds / np.mean(times),
                "worst loglik": min(gains),
                "mean loglik": np.mean(gains),
                "seeds under -1": sum(gain < -1 for gain in gains),
                "100 more iterations": further_gain,
                "extra MiB": measure_extra_memory(fit) / 2**20,
                "CSR MiB": 8 * adata.X.nnz / 2**20,
                "yardstick": yardstick_seconds,
            }
        )
    print_table(rows)
    speed_up, target = gmean([row["speed-up"] for row in rows]), 200 if estimator == "mle" else 120
    print(f"{estimator}: geometric mean {speed_up:.0f}x (target {target})\n")


def compare_with_scikit_learn(name: str) -> None:
    """Print the time and likelihood of its NMF with the Kullback-Leibler loss."""
    adata, (n_topics, _, peer_loglik) = read_data(name), PEER[name]
    sctopics_seconds = measure_best_time(
        partial(st.tl.fit_topics, adata, n_topics, estimator="mle", n_jobs=THREADS)
    )
    model, loadings = NMF(n_topics, beta_loss="kullback-leibler", solver="mu", random_state=0), []
    with threadpool_limits(THREADS), warnings.catch_warnings(action="ignore"):
        peer_seconds = measure_seconds(lambda: loadings.append(model.fit_transform(adata.X)))
    st.tl.fit_poisson_nmf(adata, loadings=loadings[0], factors=model.components_.T, max_iter=0)
    print(f"On {name}")
    print_table(
        [
            {
                "program": program,
                "seconds": elapsed,
                "loglik": 1e4 * (1 - adata.uns[key]["loglik"] / peer_loglik),
            }
            for program, elapsed, key in (
                ("sctopics", sctopics_seconds, "topics"),
                ("scikit-learn", peer_seconds, "nmf"),
            )
        ]
    )


def measure_start_up() -> None:
    """Print the time of importing, and of the first fit with and without compiled kernels."""

    def run_python(code: str, **variables: str) -> None:
        subprocess.run([sys.executable, "-c", code], check=True, env=environ | variables)

    first_fit = (
        "import sctopics as st; st.tl.fit_topics(st.datasets.simulate_counts(300, 200, 3), 3)"
    )
    rows = [
        {"step": code, "seconds": measure_best_time(partial(run_python, code), 5)}
        for code in ("import anndata, numba", "import sctopics")
    ]
    with tempfile.TemporaryDirectory() as cache:
        for step in ("first fit ever", "first fit of the next process"):
            rows.append(
                {
                    "step": step,
                    "seconds": measure_seconds(
                        partial(run_python, first_fit, NUMBA_CACHE_DIR=cache)
                    ),
                }
            )
    print("Whole processes (targets: importing 1.5 times the first row, first fit 30 s)")
    print_table(rows)


def main() -> None:
    """Run all parts."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=10, help="how many")
    parser.add_argument("--first-seed", type=int, default=200)
    parser.add_argument("--only-fasttopics", action="store_true")
    arguments = parser.parse_args()
    for estimator in ("mle", "robust"):
        compare_with_fasttopics(
            estimator, range(arguments.first_seed, arguments.first_seed + arguments.seeds)
        )
    if not arguments.only_fasttopics:
        compare_with_scikit_learn("pbmc_facs")
        measure_start_up()


if __name__ == "__main__":
    main()
