"""Error rates and power of differential expression."""

from argparse import ArgumentParser
from collections.abc import Iterator
from itertools import product
from logging import getLogger
from typing import Any
from warnings import filterwarnings

import numpy as np
import pandas as pd
from anndata import AnnData
from scipy import sparse

import sctopics as st
from sctopics.tl._motif_enrichment import select_upregulated_regions

from .common import DATA, print_table, read_data

#: The size of the negative binomial.
NOISES = {"poisson": None, "nb": 2.0}
MODELS = ("lda", "batches", "mask", "merge", "projection", "subset", "surplus")
N_TOPICS = 5
#: Options of every call of `fit_topics`.
FIT_OPTIONS: dict[str, Any] = {}


def draw_counts(
    means: np.ndarray, size: float | None, rng: np.random.Generator
) -> sparse.csr_matrix:
    """Draw Poisson counts, or negative binomial ones of this size."""
    if size is not None:
        means = means * rng.gamma(size, 1 / size, means.shape)
    return sparse.csr_matrix(rng.poisson(means).astype(np.float32))


def run_contrasts(adata: AnnData, inference: str = "calibrated") -> dict[str, pd.DataFrame]:
    """Return each contrast's table in its stored order: topic after topic."""
    reference = adata.obsm["topics"].columns[0]
    st.tl.differential_expression(adata, contrast="topic", reference=reference, inference=inference)
    result = adata.uns["topics_de"]
    tables = {
        name: result["table"].assign(**other["table"])
        for name, other in result["contrasts"].items()
    }
    return tables | {"topic": result["table"]}


def compute_percent_significant(tables: dict[str, pd.DataFrame]) -> dict[str, float]:
    """Return, for each contrast, the percentage of genes with lfsr < 0.05 in any topic."""
    return {
        f"{name} %": 100 * table["gene"][table["lfsr"] < 0.05].nunique() / table["gene"].nunique()
        for name, table in tables.items()
    }


def fit_model(adata: AnnData, model: str, n_topics: int, seed: int) -> AnnData:
    """Return the cells to test, with proportions from the model."""
    if model == "true":
        st.tl.add_fit(adata, adata.obsm["truth"])
    elif model == "groups":
        st.tl.fit_groups(adata, "group", key_added="topics")
    elif model == "from truth":
        st.tl.fit_topics(adata, n_topics, init=adata.obsm["truth"], **FIT_OPTIONS)
    elif model == "lda":
        st.tl.fit_lda(adata, n_topics, rng=seed)
    elif model == "projection":
        adata.var_names = "gene" + adata.var_names
        reference, adata = adata[::2].copy(), adata[1::2].copy()
        st.tl.fit_topics(reference, n_topics, rng=seed, **FIT_OPTIONS)
        st.tl.project(adata, reference)
    else:
        options: dict[str, Any] = {"batch_key": "batch"} if model == "batches" else {}
        if model == "mask":
            options["mask_var"] = np.arange(adata.n_vars) % 3 > 0
        st.tl.fit_topics(
            adata,
            n_topics + {"merge": 1, "surplus": 3}.get(model, 0),
            rng=seed,
            **options,
            **FIT_OPTIONS,
        )
    if model == "merge":
        st.tl.merge_topics(adata, ["k2", "k3"])
    return adata[adata.n_obs // 10 :].copy() if model == "subset" else adata


def simulate_noise(
    shape: tuple[int, int], size: float | None, batch_sd: float, seed: int, stream: int
) -> AnnData:
    """Even seeds have equal genes and equal cells; odd seeds, the skew of real ones."""
    rng = np.random.default_rng([seed, stream])
    depths, levels = (
        rng.lognormal(0, seed % 2 * sd, n) for sd, n in zip((0.4, 1), shape, strict=True)
    )
    batches = rng.integers(3, size=shape[0])
    means = 2 * np.outer(depths, levels) * rng.lognormal(0, batch_sd, (3, shape[1]))[batches]
    adata = AnnData(draw_counts(means, size, rng))
    adata.obs["batch"] = pd.Categorical(batches)
    return adata


def measure_noise_case(
    shape: tuple[int, int], noise: str, n_topics: int, model: str, seeds: range
) -> dict[str, object]:
    """Return the percentage of genes called, at its worst over the seeds."""
    percentages = []
    for seed in seeds:
        adata = simulate_noise(shape, NOISES[noise], 0.5 * (model == "batches"), seed, n_topics)
        adata = fit_model(adata, model, n_topics, seed)
        percentages.append(compute_percent_significant(run_contrasts(adata)))
    case = {"shape": "{} x {}".format(*shape), "noise": noise, "topics": n_topics, "model": model}
    return case | pd.DataFrame(percentages).max().to_dict()


def measure_noise(seeds: range) -> None:
    """Print the percentage of significant genes on noise."""
    cases = [
        *product(((1000, 50), (3000, 1000)), NOISES, (2, 3, 4, 5), ["fitted"]),
        *product([(1000, 50)], NOISES, [3], MODELS),
    ]
    print("Genes called on noise (target: at most 1%)")
    print_table([measure_noise_case(*case, seeds) for case in cases])


def measure_many_cells(seeds: range) -> None:
    """Print the percentage of significant genes on noise, where any bias is detected."""
    print("Genes called on noise in many cells (target: at most 1%)")
    print_table([measure_noise_case((100_000, 200), noise, 3, "fitted", seeds) for noise in NOISES])


def simulate_samples(n_samples: int, log_sd: float, fold: float, seed: int) -> AnnData:
    """Simulate bulk samples, whose genes' dispersions are 0.1 times a log-normal of this `log_sd`.

    In every other sample, the first 100 genes change by `fold`, up and down in turn.
    """
    rng = np.random.default_rng([seed, n_samples])
    means = np.outer(rng.lognormal(0, 0.3, n_samples), rng.lognormal(4, 2, 2000))
    # Pairs of genes swap their rates, so that the fractions of all others stay the same.
    means[:, 1:100:2] = means[:, :100:2] / fold
    means[::2, :100] = means[::2, np.arange(100) ^ 1]
    gamma_shapes = 10 / rng.lognormal(0, log_sd, 2000)
    adata = AnnData(rng.poisson(means * rng.gamma(gamma_shapes, 1 / gamma_shapes, means.shape)))
    adata.obs["group"] = pd.Categorical(np.arange(n_samples) % 2)
    return adata


def measure_few_samples(seeds: range) -> None:
    """Print the calls in bulk samples: on noise with fitted topics or groups, and on signal."""
    rows = []
    for n_samples, log_sd in product((4, 6, 12), (0, 0.7)):
        noise, calls = [], []
        for seed in seeds:
            adata = simulate_samples(n_samples, log_sd, 1, seed)
            for n_topics in (2, 3):
                noise += compute_percent_significant(
                    run_contrasts(fit_model(adata, "fitted", n_topics, seed))
                ).values()
            noise += compute_percent_significant(
                run_contrasts(fit_model(adata, "groups", 2, seed))
            ).values()
            table = run_contrasts(
                fit_model(simulate_samples(n_samples, log_sd, 6, seed), "groups", 2, seed)
            )["topic"]
            calls += (table["gene"][table["svalue"] < 0.05].astype(int) >= 100).tolist()
        rows.append(
            {"samples": n_samples, "spread": log_sd, "noise %": max(noise)}
            | {"found of 100": (len(calls) - sum(calls)) / len(seeds)}
            | {"wrong %": 100 * sum(calls) / max(len(calls), 1)}
        )
    print("Few samples (targets: at most 1% of genes called on noise, and 5% of calls wrong)")
    print_table(rows)


def measure_replicates(seeds: range) -> None:
    """Print the percentage of significant genes between random halves of real cells of one kind."""
    rows = []
    for name, column in (("deng_smartseq", "stage"), ("pbmc3k", "celltype")):
        dataset = read_data(name)
        for kind, cells in dataset.obs.groupby(column, observed=True).indices.items():
            if 4 <= len(cells) <= 400:
                adata, percentages = dataset[cells].copy(), []
                for seed in range(5 * seeds.start, 5 * seeds.stop):
                    halves = np.random.default_rng(seed).permutation(len(cells)) % 2
                    adata.obs["group"] = pd.Categorical(halves)
                    percentages.append(
                        max(
                            compute_percent_significant(
                                run_contrasts(fit_model(adata, "groups", 2, seed))
                            ).values()
                        )
                    )
                case = {"data": name, "kind": kind, "cells": len(cells)}
                rows.append(case | {"mean %": np.mean(percentages), "worst %": max(percentages)})
    print("Genes called between random halves of replicates (target: at most 0.1%)")
    print_table(rows)


def simulate_signal(
    depths: np.ndarray, means: np.ndarray, size: float | None, batch_sd: float, seed: int
) -> AnnData:
    """Simulate five topics, of which the last has 1% of the counts.

    A changed gene changes in every topic (even seeds), or else in turn in one and alike in two.
    The rare topic makes up all, four fifths or two fifths of each of its cells. Batches differ in
    their topics, too.
    """
    rng, purity = np.random.default_rng(seed), (1, 0.8, 0.4)[seed % 3]
    n_cells, n_genes = len(depths), len(means)
    proportions = np.zeros((n_cells, N_TOPICS))
    proportions[:, :-1] = rng.dirichlet(np.full(N_TOPICS - 1, 0.2), n_cells)
    rare = rng.permutation(n_cells)
    rare = rare[depths[rare].cumsum() <= depths.sum() * 0.01 / purity]
    proportions[rare] *= 1 - purity
    proportions[rare, -1] = purity

    changed = rng.permutation(n_genes)[: n_genes // 10]
    rates = np.outer(means / means.sum(), np.ones(N_TOPICS))
    total_fraction, shape = rates[changed, 0].sum(), (len(changed), N_TOPICS)
    effects = rng.uniform(0.5, 3, shape) * rng.choice([-1, 1], shape)
    if seed % 4 == 3:
        effects = effects[:, :1] * (rng.permuted(np.indices(shape)[1], axis=1) < 2)
    elif seed % 2:
        effects *= np.eye(N_TOPICS)[rng.integers(N_TOPICS, size=len(changed))]
    rates[changed] *= 2**effects
    # The changed genes keep their fraction of each topic, so that the others are exactly equal.
    rates[changed] *= total_fraction / rates[changed].sum(axis=0)

    batches = rng.binomial(2, 0.3 + 0.4 * proportions[:, 0])
    factors = rng.lognormal(0, batch_sd, (3, n_genes))
    parts = [
        draw_counts(
            depths[cells, None] * proportions[cells] @ rates.T * factors[batches[cells]], size, rng
        )
        for cells in np.array_split(np.arange(n_cells), 8)
    ]
    adata = AnnData(sparse.vstack(parts, format="csr"))
    adata.obs["batch"], adata.obs["depth"] = pd.Categorical(batches), depths
    adata.obsm["truth"], adata.varm["truth"] = proportions, rates
    return adata


def compute_true_changes(
    rates: np.ndarray, topic_fractions: np.ndarray, contrast: str
) -> np.ndarray:
    """Return changes with the signs of the log-fold changes, in the table's order."""
    # A mixture's rate can be negative, and this is a logarithm that allows for that.
    log_rates = np.arcsinh(1e3 * rates / (rates @ topic_fractions)[:, None])
    if contrast == "least_extreme":
        pairs = (
            log_rates[:, :, None]
            - log_rates[:, None]
            + np.diag(np.full(len(topic_fractions), np.inf))
        )
        changes = np.take_along_axis(pairs, np.abs(pairs).argmin(axis=2)[..., None], 2)[..., 0]
    else:
        changes = log_rates - (np.arcsinh(1e3) if contrast == "null" else log_rates[:, :1])
    return changes.T.ravel().round(9)


def count_true_positives(table: pd.DataFrame, truth: np.ndarray, error_rate: float) -> int:
    """Count the true effects in the longest list, by lfsr or p-value, with this error rate."""
    is_correct, n_true = table["lfc_unshrunk"].to_numpy() * truth > 0, 0
    for ranking in (table["lfsr"], -table["neg_log10_pvalue"]):
        hits = is_correct[np.argsort(ranking.to_numpy(), kind="stable")].cumsum()
        is_within_rate = hits >= (1 - error_rate) * np.arange(1, len(hits) + 1)
        n_true = max(n_true, int(hits[is_within_rate].max(initial=0)))
    return n_true


def count_outcomes(adata: AnnData) -> Iterator[dict[str, Any]]:
    """Count the right and wrong results of each contrast."""
    fitted, proportions = adata.obsm["topics"].to_numpy(), adata.obsm["truth"]
    # A fitted topic is a mixture of the true ones, and its true rates are that mixture's. One more
    # pseudocell per topic makes an empty topic an average one.
    pure, average = np.eye(fitted.shape[1]), np.tile(proportions.mean(axis=0), (fitted.shape[1], 1))
    pure, average = (part * (adata.uns["topics"]["origin"] != "given") for part in (pure, average))
    mixing = np.linalg.lstsq(np.vstack([fitted, pure]), np.vstack([proportions, average]))[0]
    mixed_rates = adata.varm["truth"] @ mixing.T
    topic_fractions = np.average(fitted, axis=0, weights=adata.obs["depth"])
    similarity = np.corrcoef(proportions[:, -1], fitted.T)[0, 1:]
    rare = np.repeat((similarity == similarity.max()) & (similarity > 0.5), adata.n_vars)
    conditional = run_contrasts(adata, "conditional")
    for contrast, table in run_contrasts(adata).items():
        truth = compute_true_changes(mixed_rates, topic_fractions, contrast)
        is_significant = table["svalue"].to_numpy() < 0.05
        is_false = is_significant & ~(table["lfc_unshrunk"].to_numpy() * truth > 0)
        null = table["neg_log10_pvalue"][(truth == 0) & (table["null_rate"] > 0)].dropna()
        yield {
            "contrast": contrast,
            "nulls": len(null),
            "small_pvalues": np.sum(null > -np.log10(0.05)),
            "calls": is_significant.sum(),
            "wrong": is_false.sum(),
            "rare": np.sum(is_significant & rare),
            "rare_wrong": np.sum(is_false & rare),
            "found": count_true_positives(table, truth, 0.05),
            "conditional_found": count_true_positives(conditional[contrast], truth, 0.05),
        }


def print_error_rates(
    depths: np.ndarray, means: np.ndarray, models: tuple[str, ...], seeds: range
) -> None:
    """Print the error rates and the power, pooled over the seeds."""
    counts = []
    for noise, model, seed in product(NOISES, models, seeds):
        adata = simulate_signal(depths, means, NOISES[noise], 0.5 * (model == "batches"), seed)
        case = {"noise": noise, "model": model}
        counts += [case | row for row in count_outcomes(fit_model(adata, model, N_TOPICS, seed))]
    total = pd.DataFrame(counts).groupby(["noise", "model", "contrast"], sort=False).sum()
    summary = pd.DataFrame(
        {
            "null p<.05 %": 100 * total["small_pvalues"] / total["nulls"],
            "calls": total["calls"],
            "wrong %": 100 * total["wrong"] / total["calls"],
            "rare calls": total["rare"],
            "rare wrong %": 100 * total["rare_wrong"] / total["rare"],
            "found": total["found"],
            "conditional finds": total["conditional_found"],
        }
    )
    print(
        "Targets: null p-values 7%, wrong calls 5%, found at least 80% of conditional inference's"
    )
    print_table(summary.reset_index().to_dict("records"))


def measure_signal(seeds: range) -> None:
    """Test the true and the fitted topics, at the depths and gene means of pbmc_facs.

    A default fit often misses the rare topic, so another starts from the truth.
    """
    real = read_data("pbmc_facs").X
    depths, means = (np.asarray(real.sum(axis=axis), float).ravel() for axis in (1, 0))
    print("Signal, as in pbmc_facs")
    print_error_rates(depths, means, ("true", "fitted", "from truth"), seeds)


def measure_models(seeds: range) -> None:
    """Test every other kind of fit, on a smaller matrix."""
    rng = np.random.default_rng(seeds.start)
    print("Signal in 1,500 cells and 1,200 genes")
    print_error_rates(rng.lognormal(7, 0.4, 1500), rng.lognormal(0, 1.2, 1200), MODELS, seeds)


def measure_interferon(seeds: range) -> None:
    """Print the top genes of each topic that is at least 95% in stimulated cells."""
    sets = (line.split() for line in (DATA / "gene_sets" / "hallmark.gmt").read_text().splitlines())
    known = {gene for name, _, *genes in sets if "INTERFERON" in name for gene in genes}
    adata, rows = read_data("kang_donors"), []
    for n_topics, seed in product((10, 14, 18), seeds):
        st.tl.fit_topics(adata, n_topics, rng=seed, **FIT_OPTIONS)
        totals = adata.obsm["topics"].groupby(adata.obs["condition"], observed=True).sum()
        for topic, genes in st.get.top_genes(adata).items():
            if totals.loc["stim", topic] >= 0.95 * totals[topic].sum():
                case = {"topics": n_topics, "seed": seed, "topic": topic}
                rows.append(case | {"hallmark": genes.isin(known).sum(), "genes": " ".join(genes)})
    print("Hallmark interferon genes in the top ten (target: at least 6)")
    print_table(rows)


def measure_peaks(seeds: range) -> None:
    """Print how many regions each topic would give to HOMER, or "-" where it raises."""
    rows = []
    for name, n_topics, seed in product(("granja_atac", "a549_atac"), (3, 6, 10), seeds):
        adata, region_counts = read_data(name), []
        st.tl.differential_expression(fit_model(adata, "fitted", n_topics, seed))
        table = st.get.differential_expression(adata, contrast="null")
        for topic, topic_rows in table.groupby("topic", observed=True):
            try:
                region_counts.append(str(select_upregulated_regions(topic_rows, str(topic)).sum()))
            except ValueError:
                region_counts.append("-")
        rows.append(
            {"data": name, "topics": n_topics, "seed": seed, "regions": " ".join(region_counts)}
        )
    print("Regions for motifs")
    print_table(rows)


def main() -> None:
    """Run the parts that were asked for."""
    parts = {
        "noise": measure_noise,
        "cells": measure_many_cells,
        "samples": measure_few_samples,
        "replicates": measure_replicates,
        "signal": measure_signal,
        "models": measure_models,
        "interferon": measure_interferon,
        "peaks": measure_peaks,
    }
    parser = ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=parts)
    parser.add_argument("--estimator", choices=("robust", "mle"), default="robust")
    parser.add_argument("--seeds", type=int, default=4)
    parser.add_argument("--first-seed", type=int, default=0)
    arguments = parser.parse_args()
    FIT_OPTIONS["estimator"] = arguments.estimator
    filterwarnings("ignore", "The fit did not converge")  # The likelihood of noise is nearly flat.
    filterwarnings("ignore", ".*(have no counts|batch_key)")
    getLogger("sctopics").setLevel("WARNING")
    for name in [arguments.only] if arguments.only else parts:
        parts[name](range(arguments.first_seed, arguments.first_seed + arguments.seeds))


if __name__ == "__main__":
    main()
