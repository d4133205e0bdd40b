"""Accuracy of topic matching, and the false-positive rate of gene-set labels, on real data."""

import logging
from argparse import ArgumentParser

import anndata as ad
import numpy as np
import pandas as pd

import sctopics as st

from .common import DATA, print_table, read_data

#: For each lineage, a pattern of the authors' cell types.
LINEAGES = {"B": "^B", "NK": "^NK", "T": r"\bT\b", "monocyte": "Mono"}


def get_lineages(adata: ad.AnnData) -> pd.Series:
    """Return the lineage of the cell type in which each topic is highest."""
    types = adata.obs["celltype" if "celltype" in adata.obs else "cell_type"]
    top_types = adata.obsm["topics"].groupby(types, observed=True).mean().idxmax().astype(str)
    top_types = top_types.replace("Mk", "Platelet")
    for lineage, pattern in LINEAGES.items():
        top_types = top_types.mask(top_types.str.contains(pattern), lineage)
    return top_types


def evaluate_matches(name: str, first: ad.AnnData, second: ad.AnnData) -> dict[str, object]:
    """Match two fits of blood, and list the unmatched and mismatched lineages."""
    table = st.get.match_topics({"one": first, "other": second})
    left = table["topic"].map(get_lineages(first))
    right = table["other_topic"].map(get_lineages(second))
    return {
        "fits": name,
        "pairs": len(table),
        "unmatched": " ".join(sorted(LINEAGES.keys() - set(left[left == right]))),
        "mismatched": " ".join((left + "~" + right)[left != right]),
    }


def evaluate_labels(adata: ad.AnnData, sets: str, rng: np.random.Generator) -> dict[str, object]:
    """Label Kang's topics, with the original and with shuffled gene names."""
    path = DATA / "gene_sets" / f"{sets}.gmt"
    means = adata.obsm["topics"].groupby(adata.obs["condition"], observed=True).mean()
    induced = (means.loc["stim"] > 5 * means.loc["ctrl"]).to_numpy()
    labels = st.tl.annotate_topics(adata, path, copy=True).uns["topics"]["topics"]["label"]
    shuffled, is_labelled = st.get.without_counts(adata), []
    for _ in range(10):
        shuffled.var["shuffled"] = rng.permutation(adata.var_names)
        st.tl.annotate_topics(shuffled, path, gene_symbols="shuffled")
        topics = shuffled.uns["topics"]["topics"]
        is_labelled.append(topics["label"] != topics["id"])
    return {
        "sets": sets,
        "induced topics": induced.sum(),
        "named interferon": labels[induced].str.contains("interferon|ifn", case=False).sum(),
        "named when shuffled": np.mean(is_labelled),
    }


def main() -> None:
    """Print the matches and the names, for several numbers of topics."""
    parser = ArgumentParser(description=__doc__)
    parser.add_argument("--topics", type=int, nargs="+", default=[8, 12, 16])
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    logging.getLogger("sctopics").setLevel("WARNING")
    pbmc, kang, her2 = map(read_data, ("pbmc3k", "kang_donors", "her2_spatial"))
    rng, matches, labels = np.random.default_rng(arguments.seed), [], []
    for n_topics in arguments.topics:
        half = rng.permutation(pbmc.n_obs) % 2 == 0
        studies = pbmc[half], pbmc[~half], pbmc, kang[kang.obs["condition"] == "ctrl"], kang, her2
        first, second, blood, controls, all_kang, tumour = (
            st.tl.fit_topics(study, n_topics, rng=arguments.seed, copy=True) for study in studies
        )
        rows = [
            evaluate_matches("halves", first, second),
            evaluate_matches("pbmc3k, controls", blood, controls),
        ]
        for label, fit in (("pbmc3k", blood), ("controls", controls), ("kang", all_kang)):
            fits = {"blood": fit, "tumour": tumour}
            closest = st.get.match_topics(fits, min_similarity=0)["similarity"].max()
            n_pairs = len(st.get.match_topics(fits))
            rows.append({"fits": f"{label}, tumour", "pairs": n_pairs, "closest": closest})
        matches += [{"topics": n_topics, **row} for row in rows]
        labels += [
            {"topics": n_topics, **evaluate_labels(all_kang, sets, rng)}
            for sets in ("hallmark", "immune")
        ]
    print_table(matches)
    print_table(labels)


if __name__ == "__main__":
    main()
