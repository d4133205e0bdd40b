"""Speed, accuracy and scaling of differential expression. Its error rates are in `calibration`."""

import sys
import tracemalloc
from functools import partial

import numpy as np
import pandas as pd
from anndata import AnnData
from scipy import sparse

import sctopics as st

from .common import (
    DATA,
    measure_best_time,
    measure_seconds,
    measure_yardstick,
    print_table,
    read_data,
)

#: fastTopics' de_analysis on pbmc_facs, with its defaults and two threads.
PEER_YARDSTICKS = 5200
SPEED_UPS = {"conditional": 100, "calibrated": 60}
MARKERS = {"B cell": ("CD79A", "MS4A1"), "CD14+": ("S100A8", "LYZ"), "NK cell": ("GNLY",)}

run_de = partial(st.tl.differential_expression, n_jobs=2)


def measure_speed(adata: AnnData) -> None:
    """Print the estimated speed-ups over fastTopics."""
    rows = []
    for inference, target in SPEED_UPS.items():
        elapsed = measure_best_time(partial(run_de, adata, inference=inference))
        speed_up = PEER_YARDSTICKS * measure_yardstick() / elapsed
        rows.append({"inference": inference, "s": elapsed, "speed-up": speed_up, "target": target})
    print("pbmc_facs with 6 topics, on two threads")
    print_table(rows)


def measure_markers(adata: AnnData) -> None:
    """Print the default result for known markers, in their own topics."""
    run_de(adata)
    topics = adata.obsm["topics"].groupby(adata.obs["subpop"], observed=True).mean().idxmax(axis=1)
    table = st.get.differential_expression(adata, gene_symbols="symbol")
    table = table.set_index(["topic", "symbol"]).sort_index()[["lfc", "lfsr"]]
    rows = [
        {"cells": cells, "gene": gene, **table.loc[topics[cells]].loc[gene]}
        for cells, genes in MARKERS.items()
        for gene in genes
    ]
    pbmc3k = read_data("pbmc3k")
    st.tl.fit_topics(pbmc3k, 12)
    run_de(pbmc3k)
    table = st.get.differential_expression(pbmc3k, pbmc3k.varm["topics"].loc["PPBP"].idxmax())
    platelet_row = table.set_index("gene").loc["PPBP", ["lfc", "lfsr"]]
    print("Markers (target: up, at lfsr < 0.01)")
    print_table([*rows, {"cells": "platelets in pbmc3k", "gene": "PPBP", **platelet_row}])


def measure_accuracy(adata: AnnData) -> None:
    """Print the error in lfc against fastTopics' long chains."""
    directory = DATA.parent / "reference"
    st.tl.add_fit(adata, pd.read_csv(directory / "pbmc_facs_proportions.csv.gz", index_col=0))
    run_de(adata, inference="conditional", shrink=None)
    actual = st.get.differential_expression(adata).astype({"topic": str})
    long_chains = pd.read_csv(directory / "pbmc_facs_de_long.csv")
    estimates = {"sctopics": long_chains[["gene", "topic"]].merge(actual)["lfc"]}
    estimates["fastTopics"] = long_chains["lfc_default_chain"]
    errors = pd.DataFrame(estimates).sub(long_chains["lfc"], axis=0).abs()
    errors = errors.div((long_chains["upper"] - long_chains["lower"]) / 2, axis=0).quantile(
        [0.5, 0.95]
    )
    errors["target"] = errors["fastTopics"] / 2
    print("Error in lfc at default effort, in half-widths of the interval")
    print_table(errors.reset_index(names="quantile").to_dict("records"))


def simulate_peaks(n_cells: int, n_peaks: int) -> AnnData:
    """Simulate and fit six topics in sparse peaks, about 2% of them non-zero."""
    rng = np.random.default_rng(0)
    rates = rng.lognormal(-4.9, 1, (n_peaks, 1)) * rng.lognormal(0, 1, (n_peaks, 6))
    proportions = rng.dirichlet(np.full(6, 0.2), n_cells)
    matrices = []
    for loadings, topic_rates in zip(proportions.T, rates.T, strict=True):
        size = rng.poisson(loadings.sum() * topic_rates.sum())
        coordinates = tuple(
            rng.choice(len(p), size, p=p / p.sum()) for p in (loadings, topic_rates)
        )
        matrices.append(
            sparse.csr_matrix((np.ones(size, np.float32), coordinates), (n_cells, n_peaks))
        )
    adata = AnnData(sum(matrices))
    st.tl.fit_topics(adata, 6)
    return adata


def measure_scaling() -> None:
    """Print the time as the peaks, and then the cells, grow."""
    rows = []
    for n_cells, n_peaks in (
        *((2000, n_peaks) for n_peaks in (12_500, 50_000, 200_000)),
        *((n_cells, 12_500) for n_cells in (8000, 32_000)),
    ):
        adata = simulate_peaks(n_cells, n_peaks)
        row: dict[str, object] = {"cells": n_cells, "peaks": n_peaks, "non-zeros": adata.X.nnz}
        for inference in SPEED_UPS:
            elapsed = measure_seconds(partial(run_de, adata, inference=inference))
            row |= {f"{inference} s": elapsed, f"{inference} ns each": 1e9 * elapsed / adata.X.nnz}
        rows.append(row)
    print("Scaling (target: the time for each non-zero does not rise)")
    print_table(rows)


def measure_many_topics(adata: AnnData) -> None:
    """Print the time with many groups, and with 100 fitted topics."""
    adata, rows = adata[:, ::4].copy(), []
    for n_groups in (30, 300, 1000):
        adata.obs["group"] = pd.Categorical(np.arange(adata.n_obs) % n_groups)
        st.tl.fit_groups(adata, "group", key_added="topics")
        rows.append(
            {"case": f"{n_groups} groups", "s": measure_best_time(partial(run_de, adata), 2)}
        )
    pbmc3k = read_data("pbmc3k")[:1500].copy()
    st.tl.fit_topics(pbmc3k, 100)
    print("Many topics (target: time in proportion to the groups)")
    print_table(
        [*rows, {"case": "100 topics, 1,500 cells", "s": measure_seconds(partial(run_de, pbmc3k))}]
    )


def measure_memory(adata: AnnData) -> None:
    """Print the peak of traced allocations as the draws grow."""
    rows = []
    for n_draws in (512, 8192):
        tracemalloc.start()
        run_de(adata, inference="conditional", n_draws=n_draws)
        rows.append({"draws": n_draws, "peak MiB": tracemalloc.get_traced_memory()[1] / 2**20})
        tracemalloc.stop()
    print("Memory on pbmc_facs (target: no growth with draws times genes)")
    print_table(rows)


def main() -> None:
    """Run the parts that are named, or all."""
    adata = read_data("pbmc_facs")
    st.tl.fit_topics(adata, 6)
    for measure in (
        measure_speed,
        measure_markers,
        measure_accuracy,
        measure_memory,
        measure_many_topics,
    ):
        if not sys.argv[1:] or measure.__name__.removeprefix("measure_") in sys.argv[1:]:
            measure(adata)
    if not sys.argv[1:]:
        measure_scaling()


if __name__ == "__main__":
    main()
