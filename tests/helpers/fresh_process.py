"""Checks that need a new process. They share one, since each start costs seconds.

test_processes.py runs this file, and asserts on its output: JSON, with one result per check.
"""

import json
import multiprocessing
import os
import signal
import sys
import threading
from contextlib import redirect_stderr
from io import StringIO
from pathlib import Path


def list_imported_modules():
    # anndata itself loads Dask where that is installed, so here it is hidden.
    sys.modules["dask"] = None
    import sctopics  # noqa: F401

    return list(sys.modules)


def capture_kernel_log():
    from tests.helpers import every_kernel

    with redirect_stderr(StringIO()) as stderr:
        every_kernel.run_all_kernels()
    return stderr.getvalue()


def compute_fit_id():
    from tests.helpers.simulated import fit_in_place, simulate_mixtures

    return fit_in_place(simulate_mixtures(600, 300), n_jobs=2).uns["topics"]["id"]


def fit_after_fork():
    with multiprocessing.get_context("fork").Pool(1) as pool:
        return pool.apply_async(compute_fit_id).get(120)


def interrupt_fit():
    from tests.helpers.simulated import fit_in_place, simulate_mixtures

    signal.signal(signal.SIGINT, signal.default_int_handler)
    adata = fit_in_place(simulate_mixtures(600, 300), n_jobs=2)
    stored_fit, proportions = adata.uns["topics"], adata.obsm["topics"].copy()
    initial_threads = set(threading.enumerate())
    timer = threading.Timer(0.3, os.kill, (os.getpid(), signal.SIGINT))
    try:
        timer.start()
        fit_in_place(adata, 12, n_init=100, tol=0, n_jobs=2)
    except KeyboardInterrupt:
        timer.join()
        return {
            "unchanged": adata.uns["topics"] is stored_fit
            and adata.obsm["topics"].equals(proportions),
            "threads": [thread.name for thread in set(threading.enumerate()) - initial_threads],
            "next fit": fit_in_place(adata, n_jobs=2).uns["topics"]["id"],
        }


def collect_limit_errors():
    """Return (expected phrase, error message) pairs. This limits memory, so it must run last."""
    import resource

    import anndata as ad
    import numpy as np
    import pandas as pd
    import pytest
    from scipy import sparse

    import sctopics as st

    n = 100_000
    adata = ad.AnnData(sparse.identity(n, dtype=np.float32, format="csr"))
    adata.obs["barcode"], adata.obs["well"] = np.arange(n), np.arange(n) // 10
    st.tl.add_fit(adata, np.full((n, 2), 0.5), gene_probabilities=np.full((n, 2), 1 / n))
    st.tl.fit_groups(adata[:10].copy(), "well")
    # Five million different names would dominate the run time.
    genes = pd.DataFrame(index=pd.Index(["gene"], dtype=object).repeat(5_000_001))
    wide_adata = ad.AnnData(sparse.eye(2, len(genes), dtype=np.float32, format="csr"), var=genes)

    used_bytes = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
    resource.setrlimit(resource.RLIMIT_AS, (used_bytes + 2**29,) * 2)
    calls = [
        (lambda: st.tl.fit_topics(adata, 10**9), "limit of 256"),
        (lambda: st.tl.fit_lda(adata, 10**9), "limit of 256"),
        (lambda: st.tl.fit_poisson_nmf(adata, 10**9), "limit of 256"),
        (lambda: st.tl.select_n_topics(adata, range(2, 10**12)), "limit of 256"),
        (lambda: st.tl.fit_topics(adata, init="barcode"), "limit of 256"),
        (lambda: st.tl.fit_topics(adata, 2, n_init=10**9), "limit of 100"),
        (lambda: st.tl.fit_topics(wide_adata, 2), "at most 5,000,000"),
        (lambda: st.tl.fit_topics(adata, 2, batch_key="well"), "genes x batches"),
        (lambda: st.tl.project(adata, adata, batch_key="well", copy=True), "genes x batches"),
        (lambda: st.tl.fit_groups(adata, "barcode"), "at most 1,000 groups"),
        (lambda: st.tl.differential_expression(adata, n_draws=10**9), "n_draws"),
        (lambda: st.get.expected_counts(adata), "max_gib"),
        (lambda: st.datasets.simulate_toy(n, n, 2, size=n), "GiB"),
    ]

    def get_error_message(call):
        with pytest.raises(ValueError) as error_info:  # noqa: PT011
            call()
        return str(error_info.value)

    return [(expected, get_error_message(call)) for call, expected in calls]


if __name__ == "__main__":
    checks = [list_imported_modules, capture_kernel_log, compute_fit_id]
    if sys.platform == "linux":
        checks += [fit_after_fork, interrupt_fit, collect_limit_errors]
    print(json.dumps({check.__name__: check() for check in checks}))
