"""Choosing the number of topics, restarts and batches: their accuracy and their cost."""

import sys
from functools import partial

import numpy as np
from scipy.spatial import KDTree

import sctopics as st
from tests.helpers.simulated import match_true_topics, simulate_mixtures

from .common import measure_best_time, measure_seconds, print_table, read_data

fit_topics = partial(st.tl.fit_topics, n_jobs=2)
RANKS_BY_DATASET = {
    "pbmc_facs": (8, 10, 12),
    "pbmc3k": (8, 10, 12),
    "kang_donors": (10, 14, 18),
    "packer_worm": (10, 14, 20),
}


def benchmark_selection() -> None:
    """Print the recommendations for known numbers of topics, and for real cells."""
    rows = []
    for noise, size in (("Poisson", None), ("negative binomial, size 2", 2)):
        errors = []
        for true_rank in range(3, 13):
            adata = simulate_mixtures(
                1500, 1000, true_rank, seed=100 + true_rank, size=size, depth=2000
            )
            st.tl.select_n_topics(adata, range(2, 17))
            errors.append(adata.uns["select_n_topics"]["recommended"] - true_rank)
        rows.append({"noise": noise, "errors": errors, "within one": sum(np.abs(errors) <= 1)})
    print("3 to 12 true topics (target: 9 within one)")
    print_table(rows)

    rows = []
    sources = {name: partial(read_data, name) for name in ("pbmc_facs", "pbmc3k", "kang_donors")}
    for strength in (1.0, 0.75):
        sources[f"programs {strength}"] = partial(
            st.datasets.simulate_programs, strength=strength, rng=100
        )
    for name, source in sources.items():
        adata = source()
        wall_seconds = measure_seconds(partial(st.tl.select_n_topics, adata, n_jobs=2))
        recommended = adata.uns["select_n_topics"]["recommended"]
        rows.append(
            {
                "data": name,
                "chosen": recommended,
                "seconds": wall_seconds,
                "fits": wall_seconds / measure_seconds(partial(fit_topics, adata, recommended)),
            }
        )
    print("Targets: 14 or 15 on the simulated programs, for at most 6 fits")
    print_table(rows)


def benchmark_costs() -> None:
    """Print what restarts and batches cost, in default fits."""
    rows = []
    for name, n_topics in (("pbmc_facs", 6), ("kang_ifnb", 10), ("pbmc3k", 20)):
        adata = read_data(name)
        adata.obs["batch"] = np.random.default_rng(0).integers(100, size=adata.n_obs)
        fit = partial(fit_topics, adata, n_topics)
        default_seconds = measure_best_time(fit)
        restart_ratio = measure_best_time(partial(fit, n_init=10), 2) / default_seconds
        batch_ratio = measure_best_time(partial(fit, batch_key="batch")) / default_seconds
        rows.append({"data": name, "n_init=10": restart_ratio, "100 batches": batch_ratio})
    print("Cost in default fits (targets: clearly under 10, and at most 1.5)")
    print_table(rows)


def benchmark_batches() -> None:
    """Print how well real batches are removed, for several seeds."""
    mixology, kang, rows = read_data("mixology_rnamix"), read_data("kang_ifnb"), []
    condition = kang.obs["condition"].cat.codes.to_numpy()
    protocol = mixology.obs["protocol"].cat.codes
    for seed in range(100, 110):
        fit_topics(mixology, 3, batch_key="protocol", rng=seed)
        fit_topics(kang, 10, batch_key="condition", rng=seed)
        proportions = mixology.obsm["topics"]
        neighbours = KDTree(kang.obsm["topics"]).query(kang.obsm["topics"], 31)[1][:, 1:]
        rows.append(
            {
                "rng": seed,
                "with protocol": proportions.corrwith(protocol).abs().max(),
                "with truth": match_true_topics(mixology.obs.filter(like="_prop"), proportions)[
                    1
                ].min(),
                "kang mixing": (condition[neighbours] != condition[:, None]).mean(),
            }
        )
    print("Targets: at most 0.1, at least 0.955, at least 0.3")
    print_table(rows)


def benchmark_seeds() -> None:
    """Print the fraction of topics that other seeds reproduce."""
    rows = []
    for name, ranks in RANKS_BY_DATASET.items():
        adata = read_data(name)
        for rank in ranks:
            first, *others = (
                fit_topics(adata, rank, rng=seed, copy=True).obsm["X_topics"]
                for seed in range(100, 104)
            )
            matched_fraction = np.mean(
                [match_true_topics(first, other)[1] > 0.9 for other in others]
            )
            rows.append({"data": name, "topics": rank, "matched": matched_fraction})
    print("Topics that match at r > 0.9 (target 0.9)")
    print_table(rows)


if __name__ == "__main__":
    for benchmark in (benchmark_selection, benchmark_costs, benchmark_batches, benchmark_seeds):
        if not sys.argv[1:] or benchmark.__name__.removeprefix("benchmark_") in sys.argv[1:]:
            benchmark()
