"""A fit on two Dask workers of one thread each, against the same fit on two threads."""

import argparse
import tempfile
from functools import partial
from pathlib import Path
from time import process_time

import anndata as ad
from distributed import Client

import sctopics as st

from . import simulation
from .common import measure_seconds, print_table

N_THREADS = 2


def measure_fit(
    adata: ad.AnnData, n_topics: int, client: Client | None = None
) -> dict[str, object]:
    """Fit once. The client's CPU time includes that of the scheduler, which shares its process."""

    def get_usage() -> tuple[float, float, int]:
        if client is None:
            return process_time(), 0, 0
        workers = client.run(lambda dask_worker: (process_time(), dask_worker.state.executed_count))
        return process_time(), *map(sum, zip(*workers.values(), strict=True))

    before = get_usage()
    wall_seconds = measure_seconds(partial(st.tl.fit_topics, adata, n_topics, n_jobs=N_THREADS))
    client_seconds, worker_seconds, n_tasks = (
        end - start for start, end in zip(before, get_usage(), strict=True)
    )
    return {
        "backend": "threads" if client is None else "workers",
        "seconds": wall_seconds,
        "client CPU": client_seconds,
        "worker CPU": worker_seconds,
        "tasks": n_tasks,
        "iterations": len(adata.uns["topics"]["progress"]),
        "loglik": f"{adata.uns['topics']['loglik']:.1f}",
    }


def compare_backends(path: Path, n_topics: int) -> None:
    """Print a row for threads and one for workers, after kernels are loaded."""
    warmup_adata = simulation.simulate_adata(300, 200, 3)
    st.tl.fit_topics(warmup_adata, 3)
    rows = [measure_fit(ad.read_h5ad(path), n_topics)]
    options = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0"}
    with Client(n_workers=N_THREADS, threads_per_worker=1, **options) as client:
        client.run(st.tl.fit_topics, warmup_adata, 3)
        rows.append(measure_fit(ad.experimental.read_lazy(path), n_topics, client))
    print_table([row | {"ratio": row["seconds"] / rows[0]["seconds"]} for row in rows])


def main() -> None:
    """Compare threads and workers on simulated cells."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cells", type=int, nargs="?", default=40_000)
    parser.add_argument("--topics", type=int, default=20)
    parser.add_argument("--depth", type=int, default=1400, help="the counts in a typical cell")
    options = parser.parse_args()
    print("Target: the workers take at most 1.5 times as long as the threads\n")
    with tempfile.TemporaryDirectory() as directory:
        chunks = simulation.iterate_chunks(
            options.cells, n_topics=options.topics, depth=options.depth
        )
        simulation.write_h5ad(path := Path(directory, "counts.h5ad"), options.cells, chunks)
        compare_backends(path, options.topics)


if __name__ == "__main__":
    main()
