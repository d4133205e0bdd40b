"""Whether the topics are the true programs: sctopics beside cNMF and scikit-learn's NMF.

cNMF is installed into an environment of its own, and its 100 restarts take minutes on two cores.
"""

import argparse
import subprocess
import sys
import tempfile
import warnings
from functools import partial
from pathlib import Path
from time import perf_counter

import anndata as ad
import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
from sklearn.decomposition import NMF
from threadpoolctl import threadpool_limits

import sctopics as st
from scripts.environment import ROOT, install_packages
from tests.helpers.simulated import match_true_topics

from .common import print_table

THREADS = 2
#: Shallower cells are fitted, but not scored.
MIN_COUNTS = 1000


def fit_sctopics(adata: ad.AnnData, rank: int, estimator: str) -> np.ndarray:
    """Return the proportions of a fit with the defaults."""
    st.tl.fit_topics(adata, rank, estimator=estimator, n_jobs=THREADS)
    return adata.obsm["X_topics"]


def fit_scikit_learn(adata: ad.AnnData, rank: int) -> np.ndarray:
    """Return the counts per topic from scikit-learn's NMF with the Kullback-Leibler loss."""
    model = NMF(rank, beta_loss="kullback-leibler", solver="mu", random_state=0)
    with threadpool_limits(THREADS), warnings.catch_warnings(action="ignore"):
        return model.fit_transform(adata.X) * model.components_.sum(axis=1)


def fit_cnmf(adata: ad.AnnData, rank: int, executable: Path, n_restarts: int) -> np.ndarray:
    """Return cNMF's usages, from 2,000 variable genes and a worker on each core."""
    environment = {"OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1", "MPLBACKEND": "agg"}
    with tempfile.TemporaryDirectory() as directory:
        counts_path = Path(directory, "counts.h5ad")
        ad.AnnData(adata.X[:, adata.X.getnnz(axis=0) > 0]).write_h5ad(counts_path)

        def run_commands(*commands: list[object]) -> None:
            common = ["--output-dir", directory, "--name", "run"]
            workers = [
                subprocess.Popen(
                    [executable, *map(str, command), *common],
                    stdout=subprocess.DEVNULL,
                    env=environment,
                )
                for command in commands
            ]
            if max(abs(worker.wait()) for worker in workers):
                sys.exit(f"cnmf {commands[0][0]} failed.")

        options = ["-k", rank, "--n-iter", n_restarts, "--numgenes", 2000, "--seed", 1]
        run_commands(["prepare", "-c", counts_path, *options])
        factorize = ["factorize", "--total-workers", THREADS, "--worker-index"]
        run_commands(*([*factorize, index] for index in range(THREADS)))
        run_commands(["combine"])
        run_commands(["consensus", "--components", rank, "--local-density-threshold", 0.1])
        usages = next(Path(directory, "run").glob("*.usages.*.consensus.txt"))
        return pd.read_csv(usages, sep="\t", index_col=0).to_numpy()


def score_loadings(adata: ad.AnnData, loadings: np.ndarray) -> dict[str, float]:
    """Compare with the truth, whose last program is the activity."""
    is_scored = adata.X.sum(axis=1).A1 >= MIN_COUNTS
    truth = adata.obsm["X_truth"][is_scored]
    proportions = loadings[is_scored] / loadings[is_scored].sum(axis=1, keepdims=True)
    columns, correlations = match_true_topics(truth, proportions)
    return {
        "activity": correlations[-1],
        "worst type": correlations[:-1].min(),
        "misplaced": np.abs(proportions[:, columns] - truth).sum(axis=1).mean() / 2,
    }


def draw_summary(table: pd.DataFrame, path: Path) -> None:
    """Draw each method's mean over the simulations."""
    means = table.groupby(["method", "strength"], sort=False).mean()
    titles = {
        "activity": "Correlation with the true activity",
        "misplaced": "Share of a cell in wrong topics",
        "seconds": "Seconds on two cores",
    }
    figure, axes = plt.subplots(1, 3, figsize=(10, 3.1), layout="constrained")
    colours = ["#0072b2", "#56b4e9", "#e69f00", "#999999"]
    for ax, (column, title) in zip(axes, titles.items(), strict=True):
        values = means[column].unstack("method", sort=False)
        values.plot.bar(ax=ax, rot=0, legend=False, color=colours, width=0.8)
        ax.set(title=title, xlabel="Strength of the programs")
        ax.spines[["top", "right"]].set_visible(False)
    figure.legend(
        *axes[0].get_legend_handles_labels(), loc="outside lower center", ncols=4, frameon=False
    )
    figure.savefig(path, dpi=110)


def main() -> None:
    """Run each method on each simulation."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, nargs="+", default=[100])
    parser.add_argument("--strengths", type=float, nargs="+", default=[1.0, 0.75, 0.5])
    parser.add_argument("--restarts", type=int, default=100, help="of cNMF")
    parser.add_argument("--without", nargs="+", default=[], choices=["cNMF", "scikit-learn"])
    parser.add_argument("--figure", type=Path)
    arguments = parser.parse_args()
    methods = {
        "sctopics, robust": partial(fit_sctopics, estimator="robust"),
        "sctopics, mle": partial(fit_sctopics, estimator="mle"),
    }
    if "cNMF" not in arguments.without:
        executable = install_packages(ROOT / ".venv-cnmf", "cnmf").with_stem("cnmf")
        methods["cNMF"] = partial(fit_cnmf, executable=executable, n_restarts=arguments.restarts)
    if "scikit-learn" not in arguments.without:
        methods["scikit-learn"] = fit_scikit_learn
    fit_sctopics(st.datasets.simulate_programs(300, 500), 14, "robust")
    rows = []
    for strength in arguments.strengths:
        for seed in arguments.seeds:
            adata = st.datasets.simulate_programs(strength=strength, rng=seed)
            for name, method in methods.items():
                start_time, loadings = perf_counter(), method(adata, 14)
                elapsed = perf_counter() - start_time
                row = {"method": name, "strength": strength, "seed": seed, "seconds": elapsed}
                rows.append(row | score_loadings(adata, loadings))
            print_table(rows[-len(methods) :])
    print("Targets for the robust fit: activity 0.92, 0.88, 0.80; misplaced 0.16; 30 times cNMF")
    if arguments.figure:
        draw_summary(pd.DataFrame(rows), arguments.figure)


if __name__ == "__main__":
    main()
