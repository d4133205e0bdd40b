"""False positive rate, power and run time of differential abundance."""

from argparse import ArgumentParser
from collections.abc import Iterator
from functools import partial
from itertools import combinations, product
from typing import Any

import anndata as ad
import numpy as np
import pandas as pd

import sctopics as st

from .common import measure_best_time, print_table, read_data

Rows = Iterator[dict[str, object]]

N_CELLS, N_GENES, N_TOPICS = 400, 500, 6
#: Each sample's condition (a trend if more than two values), and its number of cells.
LAYOUTS: dict[str, tuple[Any, Any]] = {
    "4 x 200 against 4 x 200": ([0] * 4 + [1] * 4, [200] * 8),
    "8 x 200 against 8 x 20": ([0] * 8 + [1] * 8, [200] * 8 + [20] * 8),
    "3 x 3,000 against 3 x 30": ([0] * 3 + [1] * 3, [3000] * 3 + [30] * 3),
    "25 x 500 against 25 x 5": ([0] * 25 + [1] * 25, [500] * 25 + [5] * 25),
    "5 against 5, of 10 to 2,000": ([0, 1] * 5, np.geomspace(10, 2000, 10).astype(int)),
    "trend, with 1,500 to 15 cells": (range(10), np.geomspace(1500, 15, 10).astype(int)),
}


def simulate_counts(fold: float, batch_sd: float, rng: np.random.Generator) -> ad.AnnData:
    """Simulate eight samples. In four, the first topic is `fold` times as abundant."""
    gene_rates = rng.lognormal(0, 1, (N_GENES, 1)) * rng.lognormal(0, 1, (N_GENES, N_TOPICS))
    samples = []
    for index in range(8):
        abundance = rng.lognormal(0, 0.25, N_TOPICS)
        abundance[0] *= fold if index >= 4 else 1
        rates = gene_rates * rng.lognormal(0, batch_sd, (N_GENES, 1))
        sample = st.datasets.simulate_lda(
            N_CELLS,
            N_GENES,
            N_TOPICS,
            alpha=abundance / abundance.sum(),
            gene_probabilities=rates / rates.sum(axis=0),
            rng=rng,
        )
        sample.obs["treated"] = index >= 4
        samples.append(sample)
    return ad.concat(samples, label="sample", index_unique="-")


def fit_and_test(adata: ad.AnnData, batch_key: str | None) -> tuple[np.ndarray, int]:
    """Return the topics' p-values and adjusted p-values, and the index of the first true topic."""
    st.tl.fit_topics(adata, N_TOPICS, batch_key=batch_key)
    st.tl.differential_abundance(adata, "treated", sample_key="sample")
    match = adata.obsm["topics"].corrwith(adata.obsm["truth"]["k1"]).argmax()
    return st.get.differential_abundance(adata)[["pvalue", "padj"]].to_numpy(), match


def measure_counts(n_repeats: int) -> Rows:
    """Fit four samples against four, with and without batch factors in the model and the data."""
    for batch_sd, batch_key in ((0, None), (0, "sample"), (0.2, "sample")):
        rng = np.random.default_rng(0)
        null, twofold = (
            [
                fit_and_test(simulate_counts(fold, batch_sd, rng), batch_key)
                for _ in range(n_repeats)
            ]
            for fold in (1, 2)
        )
        power = np.mean([pvalues[match] < 0.05 for pvalues, match in twofold], axis=0)
        yield {
            "log SD of batch effects": batch_sd,
            "batch_key": str(batch_key),
            "null: p < 0.05": np.mean([pvalues[:, 0] < 0.05 for pvalues, _ in null]),
            "null target": "0.03 to 0.07",
            "twofold: p < 0.05": power[0],
            "twofold target": 0.8,
            "twofold: padj < 0.05": power[1],
        }


def create_adata(proportions: np.ndarray, **obs: Any) -> ad.AnnData:
    """Return an AnnData with these proportions and columns of obs, and no counts."""
    adata = ad.AnnData(obs=pd.DataFrame(obs).rename(index=str))
    st.tl.add_fit(adata, proportions)
    return adata


def run_test(adata: ad.AnnData, **options: Any) -> pd.DataFrame:
    """Test obs["condition"], with the samples in obs["sample"], and return the table."""
    st.tl.differential_abundance(adata, "condition", sample_key="sample", **options)
    return st.get.differential_abundance(adata)


def compute_positive_rate(tables: list[pd.DataFrame], level: float = 0.05) -> float:
    """Return the fraction of the tested topics with a p-value below `level`."""
    return (pd.concat(tables).query("tested")["pvalue"] < level).mean()


def simulate_cells(abundances: np.ndarray, n_cells: int, rng: np.random.Generator) -> np.ndarray:
    """Draw `n_cells` Dirichlet proportions about each row of `abundances`."""
    means = abundances / abundances.sum(axis=1, keepdims=True)
    cells = rng.gamma(10 * means.repeat(n_cells, axis=0))
    return cells / cells.sum(axis=1, keepdims=True)


def measure_outlier_topic(n_repeats: int) -> Rows:
    """With no effect, let one of 15 topics vary more between samples than the others."""
    rng = np.random.default_rng(1)
    designs = {"3 against 3": [0, 0, 0, 1, 1, 1], "trend": [0, 0, 1, 1, 4, 4, 9, 9]}
    for (design, values), sd_ratio in product(designs.items(), (1, 2, 4, 8)):
        obs = {"sample": np.arange(len(values)).repeat(200), "condition": np.repeat(values, 200)}
        positives = []
        for _ in range(5 * n_repeats):
            abundances = rng.lognormal(0, [0.15 * sd_ratio] + [0.15] * 14, (len(values), 15))
            adata = create_adata(simulate_cells(abundances, 200, rng), **obs)
            positives.append(run_test(adata, trend=design == "trend")["pvalue"] < 0.05)
        rates = np.mean(positives, axis=0)
        yield {"design": design, "SD ratio": sd_ratio, "outlier": rates[0], "all": rates.mean()}


def measure_unequal_samples(n_repeats: int) -> Rows:
    """Resample the cells of a real fit, with rare cell types, into samples of each layout.

    A sample draws cells by their dominant topic, whose abundance has a log-normal factor between
    samples. For power, the third most frequent of those is 2.5 times as abundant in the condition.
    """
    adata, rng = read_data("shekhar_retina"), np.random.default_rng(2028)
    st.tl.fit_topics(adata, 12)
    proportions = adata.obsm["topics"].to_numpy()
    dominant = proportions.argmax(axis=1)
    changed_topic = np.argsort(np.bincount(dominant))[-3]

    def run_study(conditions: np.ndarray, n_cells: Any, log_sd: float, fold: float) -> pd.DataFrame:
        abundances = rng.lognormal(0, log_sd, (len(conditions), 12))
        abundances[:, changed_topic] *= fold ** (conditions / conditions.max())
        cells = [
            rng.choice(len(dominant), size, p=weights / weights.sum())
            for size, weights in zip(n_cells, abundances[:, dominant], strict=True)
        ]
        samples = np.arange(len(conditions)).repeat(n_cells)
        study = create_adata(
            proportions[np.concatenate(cells)], sample=samples, condition=conditions[samples]
        )
        return run_test(study)

    for (layout, (conditions, n_cells)), log_sd in product(LAYOUTS.items(), (0, 0.3)):
        null, changed = (
            [run_study(np.array(conditions), n_cells, log_sd, fold) for _ in range(n_repeats)]
            for fold in (1, 2.5)
        )
        yield {
            "layout": layout,
            "log SD": log_sd,
            "null: p < 0.05": compute_positive_rate(null),
            "null: p < 0.005": compute_positive_rate(null, 0.005),
            "null: any padj < 0.05": np.mean([(table["padj"] < 0.05).any() for table in null]),
            "power": np.mean([table["pvalue"][changed_topic] < 0.05 for table in changed]),
        }


def measure_screen(n_repeats: int) -> Rows:
    """Test a CRISPR screen's targets, and permute the targets within each replicate for a null."""
    adata, rng = read_data("papalexi_eccite"), np.random.default_rng(2028)
    st.tl.fit_topics(adata, 10)
    targets, replicates = adata.obs["target"].astype(str), adata.obs["replicate"].astype(str)
    options = {"reference": targets.mode()[0], "covariates": "replicate", "min_cells": 1}

    def run_screen(labels: pd.Series) -> pd.DataFrame:
        adata.obs["condition"], adata.obs["sample"] = labels, labels + replicates
        return run_test(adata, **options)

    permuted = (
        targets.groupby(replicates).transform(rng.permutation) for _ in range(n_repeats // 5)
    )
    null = [run_screen(labels) for labels in permuted]
    yield {
        "null: p < 0.05": compute_positive_rate(null),
        "null: hits": np.mean([x.query("padj < 0.05")["condition"].nunique() for x in null]),
        "real hits": ", ".join(run_screen(targets).query("padj < 0.05")["condition"].unique()),
    }


def measure_repeated_samples(n_repeats: int) -> Rows:
    """With no mean effect, take three samples of each of six donors in each of their conditions."""
    rng = np.random.default_rng(2028)
    for is_paired, log_sd in ((False, 0.3), *product([True], (0, 0.05, 0.1, 0.3))):
        samples = np.arange(36).repeat(50)
        donors = samples // 3 % 6 if is_paired else samples // 3
        obs = {"sample": samples, "condition": samples // 18, "donor": donors}
        tables = []
        for _ in range(n_repeats):
            abundances = rng.lognormal(0, log_sd, (12, 8)).repeat(3, axis=0)
            cells = simulate_cells(abundances * rng.lognormal(0, 0.1, (36, 8)), 50, rng)
            tables.append(run_test(create_adata(cells, **obs), covariates="donor"))
        yield {
            "paired": is_paired,
            "log SD of donor and condition": log_sd,
            "null: p < 0.05": compute_positive_rate(tables),
        }


def measure_real_donors(n_repeats: int) -> Rows:
    """Split eight real control donors into every two halves, and give them random ages."""
    adata, rng = read_data("kang_donors"), np.random.default_rng(0)
    controls = adata[adata.obs["condition"] == "ctrl"].copy()
    donors = controls.obs["donor"].cat.codes.to_numpy()
    null_conditions = {
        "halves": [np.isin(donors, half) for half in combinations(range(1, 8), 4)],
        "ages": [rng.uniform(20, 80, 8)[donors] for _ in range(n_repeats)],
    }
    for n_topics in (6, 10, 14, 18):
        st.tl.fit_topics(controls, n_topics)
        create_study = partial(create_adata, controls.obsm["topics"].to_numpy(), sample=donors)
        rates = {
            name: compute_positive_rate([run_test(create_study(condition=x)) for x in conditions])
            for name, conditions in null_conditions.items()
        }
        yield {"topics": n_topics, **rates, "target": 0.07}


def measure_time(n_repeats: int) -> Rows:
    """Time paired tests of many samples, and in many groups, with 5 to 30 cells per sample."""
    rng = np.random.default_rng(0)
    for n_samples, n_groups in ((200, 1), (2000, 1), (20_000, 1), (8, 30), (8, 300), (8, 1000)):
        codes = np.arange(n_samples * n_groups)
        groups, samples = np.divmod(codes.repeat(rng.integers(5, 31, len(codes))), n_samples)
        obs = {"sample": samples, "condition": samples % 2, "donor": samples // 2, "group": groups}
        adata = create_adata(rng.dirichlet(np.ones(10), len(samples)), **obs)
        call = partial(run_test, adata, covariates="donor", groupby="group")
        seconds = measure_best_time(call, min(n_repeats, 3))
        yield {"samples": n_samples, "groups": n_groups, "seconds": seconds}


def main() -> None:
    """Print one table, or all."""
    tables = {
        "counts": measure_counts,
        "outlier_topic": measure_outlier_topic,
        "unequal_samples": measure_unequal_samples,
        "screen": measure_screen,
        "repeated_samples": measure_repeated_samples,
        "real_donors": measure_real_donors,
        "time": measure_time,
    }
    parser = ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=tables, help="print only this table")
    parser.add_argument("--repeats", type=int, default=100, help="simulations for each rate")
    arguments = parser.parse_args()
    for name in [arguments.only] if arguments.only else tables:
        print_table(list(tables[name](arguments.repeats)))


if __name__ == "__main__":
    main()
