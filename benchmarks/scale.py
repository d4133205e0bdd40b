"""Time and memory from 10,000 cells up: in memory, from a file and on a Dask cluster.

A million cells need about 25 GB in the temporary directory. Each case runs in a subprocess.
"""

import argparse
import tempfile
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack
from functools import partial
from multiprocessing import get_context
from pathlib import Path

import anndata as ad

import sctopics as st

from .common import measure_seconds, measure_yardstick, print_table, read_resident_bytes
from .simulation import (
    compute_min_correlation,
    iterate_chunks,
    simulate_adata,
    simulate_gene_probabilities,
    write_h5ad,
)

N_TOPICS, N_THREADS = 20, 2
#: Above this many cells, only the file is read.
MAX_IN_MEMORY_CELLS = 100_000


def measure_fit(path: Path, source: str, with_de: bool) -> dict[str, object]:
    """Fit the counts at `path`, opened as `source`: memory, file, lazy or cluster."""
    warmup_adata = simulate_adata(300, 200, 3)
    st.tl.fit_topics(warmup_adata, 3)
    yardstick_seconds = measure_yardstick()
    with ExitStack() as stack:
        if source == "cluster":
            from distributed import Client

            options = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0"}
            client = stack.enter_context(
                Client(n_workers=N_THREADS, threads_per_worker=1, **options)
            )
            client.run(st.tl.fit_topics, warmup_adata, 3)
        if source in ("lazy", "cluster"):
            adata = ad.experimental.read_lazy(path)
        else:
            adata = ad.read_h5ad(path, backed="r" if source == "file" else None)
        initial_bytes = read_resident_bytes("VmRSS")
        wall_seconds = measure_seconds(partial(st.tl.fit_topics, adata, N_TOPICS, n_jobs=N_THREADS))
    peak_bytes, fit_metadata = read_resident_bytes(), adata.uns["topics"]
    backed = ad.read_h5ad(path, backed="r")
    nnz = len(backed.X.group["data"])
    row = {
        "cells": adata.n_obs,
        "non-zeros": float(nnz),
        "source": source,
        "seconds": wall_seconds,
        "yardsticks": round(wall_seconds / yardstick_seconds),
        "ns per non-zero": 1e9 * wall_seconds / nnz,
        "iterations": len(fit_metadata["progress"]),
        "peak GiB": peak_bytes / 2**30,
        "extra GiB": (peak_bytes - initial_bytes) / 2**30,
        "loglik": f"{fit_metadata['loglik']:.1f}",
    }
    if with_de:
        row["DE seconds"] = measure_seconds(
            partial(st.tl.differential_expression, adata, n_jobs=N_THREADS)
        )
        row["DE peak GiB"] = read_resident_bytes() / 2**30
    return row | {
        "worst r, cells": compute_min_correlation(backed.obsm["truth"], adata.obsm["topics"]),
        "worst r, genes": compute_min_correlation(
            simulate_gene_probabilities(), adata.varm["topics"]
        ),
    }


def check_int64_pointers() -> None:
    """Fit over 2^31 non-zeros, made of copies of the same cells. Needs 50 GB of disk."""
    counts, truth = next(iterate_chunks(5000, n_topics=2, depth=12_000))
    n_copies = 2**31 // counts.nnz + 2
    with tempfile.TemporaryDirectory() as directory:
        path = Path(directory, "counts.h5ad")
        write_h5ad(path, 5000 * n_copies, [(counts.astype("uint16"), truth)] * n_copies)
        adata = ad.read_h5ad(path, backed="r")
        st.tl.fit_topics(adata, 2, max_iter=1, tol=0)
    proportions = adata.obsm["topics"].to_numpy()
    row = {
        "non-zeros": n_copies * counts.nnz,
        "first against last copy": abs(proportions[:5000] - proportions[-5000:]).max(),
        "r of the last copy": compute_min_correlation(truth, proportions[-5000:]),
        "peak GiB": read_resident_bytes() / 2**30,
    }
    print_table([row])


def main() -> None:
    """Print one row for each size and source."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cells", type=int, nargs="*", default=[10_000, 100_000, 1_000_000])
    parser.add_argument("--no-de", action="store_true")
    parser.add_argument("--past-32-bits", action="store_true", help="run only that check")
    arguments = parser.parse_args()
    if arguments.past_32_bits:
        return check_int64_pointers()
    print(
        "Targets: a million cells in 15,000 yardsticks and 4 GiB, correlation 0.95, DE in the same"
        " time;\nat 100,000, a file in 1.5 times and a cluster in 2 times the time in memory\n"
    )
    for n_cells in arguments.cells:
        sources = (
            ["memory", "file", "lazy", "cluster"] if n_cells <= MAX_IN_MEMORY_CELLS else ["file"]
        )
        rows = []
        with tempfile.TemporaryDirectory() as directory:
            write_h5ad(path := Path(directory, "counts.h5ad"), n_cells, iterate_chunks(n_cells))
            for source in sources:
                with ProcessPoolExecutor(1, get_context("spawn")) as executor:
                    with_de = source == "file" and not arguments.no_de
                    rows.append(executor.submit(measure_fit, path, source, with_de).result())
        print_table(rows)


if __name__ == "__main__":
    main()
