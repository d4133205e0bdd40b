"""The time of projection and of each getter on pbmc_facs, as a fraction of the fit's time."""

from collections.abc import Callable
from functools import partial

import numpy as np

import sctopics as st

from .common import measure_best_time, print_table, read_data

N_TOPICS, N_THREADS = 6, 2
GETTERS = (
    "check_model", "compare_fits", "deviance", "differential_abundance", "differential_expression",
    "expected_counts", "gene_scores", "loglik", "summary", "top_genes", "topics_adata",
)  # fmt: skip


def main() -> None:
    """Print each fraction with its target."""
    adata = read_data("pbmc_facs")
    query, rows = adata.copy(), []

    def record_time(name: str, call: Callable[[], object], target: float) -> None:
        seconds = measure_best_time(call, 7)
        fraction = seconds / fit_seconds
        row = {"call": name, "seconds": seconds, "fit": fit_seconds, "fraction": fraction}
        rows.append(row | {"target": target, "met": fraction < target})

    for name, key in (("fit_lda", "lda"), ("fit_topics", "topics")):
        fit = partial(getattr(st.tl, name), adata, N_TOPICS, n_jobs=N_THREADS, key_added=key)
        fit_seconds = measure_best_time(fit)
        project = partial(st.tl.project, query, adata, key=key, n_jobs=N_THREADS)
        record_time(f"tl.project, after {name}", project, 1 / 5)

    adata.obs["sample"] = np.arange(adata.n_obs) % 8
    adata.obs["treated"] = adata.obs["sample"] >= 4
    st.tl.check_model(adata)
    st.tl.differential_abundance(adata, "treated", sample_key="sample")
    st.tl.differential_expression(adata, inference="conditional")
    st.tl.fit_topics(adata, 3, key_added="three")
    options = {
        "compare_fits": {"keys": ["topics", "three"]},
        "expected_counts": {"genes": slice(1000)},
    }
    for name in GETTERS:
        getter = getattr(st.get, name)
        record_time(f"get.{name}", partial(getter, adata, **options.get(name, {})), 1 / 10)
    record_time("get.expected_counts, all genes", partial(st.get.expected_counts, adata), 1 / 10)
    print_table(rows)


if __name__ == "__main__":
    main()
