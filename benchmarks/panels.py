"""How often maximum likelihood misses the best known optimum, on panels of a few hundred genes."""

import argparse
import warnings
from collections.abc import Iterator
from functools import partial

import anndata as ad
import numpy as np

import sctopics as st

from .common import measure_seconds, print_table, read_data

#: Topics for each data set.
TOPICS = {
    "pbmc_facs": 6,
    "kang_ifnb": 10,
    "pbmc3k": 8,
    "packer_worm": 12,
    "her2_spatial": 8,
    "deng_smartseq": 6,
}
_MAX_CELLS = 4000


def iterate_panels(seed: int) -> Iterator[tuple[str, ad.AnnData, int]]:
    """Yield 200 to 500 genes of each data set, drawn from its 1,000 most variable."""
    rng = np.random.default_rng(seed)
    for name, n_topics in TOPICS.items():
        counts = read_data(name).X.astype(float)
        counts = counts[np.sort(rng.permutation(counts.shape[0])[:_MAX_CELLS])]
        means, squares = (np.ravel(moments.mean(axis=0)) for moments in (counts, counts.power(2)))
        variable = np.argsort((means**2 - squares) / (means + 0.05))[:1000]
        counts = counts[:, np.sort(rng.choice(variable, rng.integers(200, 501), replace=False))]
        yield name, ad.AnnData(counts[np.diff(counts.indptr) > 0]), n_topics


def main() -> None:
    """Print one row for each panel."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", type=int, default=200)
    first_seed, rows = parser.parse_args().seed, []
    for name, adata, n_topics in iterate_panels(first_seed):
        fit = partial(st.tl.fit_topics, adata, n_topics, estimator="mle")
        logliks, times = [], []
        for options in [{"n_init": 20, "rng": rng} for rng in range(3)] + [
            {"rng": rng} for rng in range(first_seed, first_seed + 30)
        ]:
            with warnings.catch_warnings(action="ignore", category=UserWarning):
                times.append(measure_seconds(partial(fit, **options)))
            logliks.append(adata.uns["topics"]["loglik"])
        gaps = 1e4 * (np.array(logliks[3:]) / max(logliks) - 1)
        row = {
            "data": name,
            "shape": adata.shape,
            "topics": n_topics,
            "seconds": np.mean(times[3:]),
        }
        rows.append(
            row | {"misses in 30": (gaps > 1).sum(), "mean gap": gaps.mean(), "worst": gaps.max()}
        )
    print("A miss is over 1e-4 below the best of these fits and of 60 restarts (target: 1 in 30)")
    print_table(rows)


if __name__ == "__main__":
    main()
