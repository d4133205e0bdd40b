"""Describe the analysis as a methods paragraph and as tables of parameters."""

import platform
from collections.abc import Iterator, Mapping
from importlib.metadata import version
from typing import Any

import numpy as np
import pandas as pd

from ..._arguments import format_names
from ...get._differential_expression import read_de_table
from ._report_data import ReportData

_PACKAGES = ("sctopics", "anndata", "numba", "numpy", "scipy", "pandas", "matplotlib")
_REFERENCES = {
    "(Carbonetto et al. 2021)": (
        "Carbonetto, Sarkar, Wang and Stephens (2021). Non-negative matrix factorization "
        "algorithms greatly improve topic model fits. arXiv:2105.13440."
    ),
    "(Blei et al. 2001)": (
        "Blei, Ng and Jordan (2001). Latent Dirichlet allocation. Advances in Neural Information "
        "Processing Systems, 601-608."
    ),
}


def describe_methods(data: ReportData) -> tuple[str, list[str]]:
    """Return a paragraph on the fit and each displayed result, and the references that it cites."""
    steps = (_describe_fit, _describe_annotation, _describe_expression, _describe_abundance)
    text = " ".join(sentence for describe_step in steps for sentence in describe_step(data))
    return text, [reference for citation, reference in _REFERENCES.items() if citation in text]


def _format_topic_count(n_topics: int) -> str:
    return f"{n_topics} topic{'s' * (n_topics > 1)}"


def _describe_fit(data: ReportData) -> Iterator[str]:
    fit, params = data.fit, data.fit.params
    n_topics = len(fit.ids if fit.unmerged is None else fit.unmerged.ids)
    topics = _format_topic_count(n_topics)
    counts = f"the counts of {fit.gene_mask.sum():,} genes in {data.n_cells:,} {data.unit}"
    yield f"The data were analysed with sctopics {version('sctopics')}."
    if fit.origin == "given":
        yield f"The proportions of {topics} in {data.n_cells:,} {data.unit} were supplied."
    elif fit.origin == "groups":
        yield f"Each group of {params['groupby']} was taken as one topic, and fitted to {counts}."
    elif fit.origin == "projected":
        n_new = params.get("n_new_topics", 0)
        fixed_topics = _format_topic_count(n_topics - n_new)
        yield f"The proportions of a reference's {fixed_topics} were estimated from {counts}."
        if n_new:
            yield f"Those were fixed, and the fit added {_format_topic_count(n_new)}."
    elif fit.model == "lda":
        yield (
            f"Latent Dirichlet allocation (Blei et al. 2001) with {topics} was fitted to {counts} "
            "by variational inference."
        )
    elif params.get("estimator") == "robust":
        model = "multinomial topic model (Carbonetto et al. 2021)"
        yield f"A {model} with {topics} was fitted to {counts}."
        yield (
            "The estimator was robust: it maximised a likelihood in which overdispersed genes were "
            "weighted down, with a sparse prior on the proportions and a pseudocount on the genes' "
            "rates. The weights and both priors were set from the data."
        )
    else:
        model = "Poisson factorisation" if fit.model == "poisson_nmf" else "multinomial topic model"
        yield (
            f"A {model} with {topics} was fitted to {counts} by maximum likelihood "
            "(Carbonetto et al. 2021)."
        )
    # A projection also stores its reference's params, which were not applied to these cells.
    if fit.origin == "fitted":
        if n_guided := fit.topics.get("gene_set", pd.Series()).fillna("").ne("").sum():
            yield f"Gene sets guided {n_guided} of the topics."
        if params.get("n_init", 1) > 1:
            yield f"The best of {params['n_init']} initialisations was kept."
    if fit.batches is not None:
        n_batches = len(fit.batches.names)
        yield f"Each gene had a factor in each of {n_batches} batches, which all topics shared."
    if data.selection is not None:
        candidates = data.selection["table"]["n_topics"]
        verb = "chose" if data.is_n_topics_selected else "recommended"
        yield (
            f"Of {len(candidates)} numbers of topics from {min(candidates)} to {max(candidates)}, "
            f"cross-validation on held-out genes of held-out {data.unit} {verb} "
            f"{data.selection['recommended']}."
        )
    if fit.unmerged is not None:
        yield f"The fitted topics were then merged into {len(fit.ids)}."


def _describe_annotation(data: ReportData) -> Iterator[str]:
    if data.annotation is not None:
        n_sets = data.annotation.entry["table"]["gene_set"].nunique()
        yield (
            f"Topics were scored against {n_sets:,} gene set{'s' * (n_sets > 1)} with decoupler's "
            "linear model, and their top genes were tested for enrichment with Bonferroni's "
            "adjustment."
        )


def _describe_expression(data: ReportData) -> Iterator[str]:
    if data.expression is None:
        return
    params = data.expression.entry["params"]
    topic, de_key = data.fit.ids[0], data.expression.name
    result = read_de_table(data.adata, topic, key=data.key, de_key=de_key, prefer_null=True)
    baseline = {
        "least_extreme": "that of the closest other topic",
        "null": f"the gene's mean rate in all {data.unit}",
    }.get(result.contrast, f"that of topic {result.reference}")
    yield (
        "For differential expression, each gene's counts were regressed on the topic proportions, "
        f"and its rate in each topic was compared with {baseline}."
    )
    if params["inference"] == "calibrated":
        is_held_out = params["proportions"] == "held_out"
        yield (
            "The tests allowed for overdispersion"
            f"{', and used proportions estimated without the tested gene' * is_held_out}."
        )
    if params["shrink"] == "ash":
        yield "Adaptive shrinkage gave the log-fold changes and local false sign rates (lfsr)."


def _describe_abundance(data: ReportData) -> Iterator[str]:
    if data.abundance is None:
        return
    params, samples = data.abundance.entry["params"], data.abundance.entry["samples"]
    terms = " and ".join([params["condition"], *params["covariates"]])
    within = f" within each {params['groupby']}" if params.get("groupby") else ""
    pooled_by = " and ".join(params.get("replicate_keys", ()))
    pooling = pooled_by and f", after pooling the samples of each {pooled_by} and condition"
    yield (
        f"For differential abundance, the log2 of each topic's mean proportion in "
        f"{samples['sample'].nunique()} samples was regressed by quasi-likelihood on "
        f"{terms}{within}{pooling}"
        f"{', as a linear trend' * bool(params.get('trend'))}"
        f"{', with variances moderated across topics' * bool(params['shrink'])}. "
        "P-values were adjusted by Benjamini and Hochberg's method."
    )


def format_params(data: ReportData) -> dict[str, dict[str, str]]:
    """Return the stored arguments of each step."""
    return {
        step: {
            name: _format_value(value)
            for name, value in sorted(params.items())
            if value is not None and name != "warnings"
        }
        for step, params in data.step_params.items()
    }


def _format_value(value: Any) -> str:
    if isinstance(value, np.ndarray):
        value = value.ravel()
    if isinstance(value, float):
        return f"{value:.4g}"
    return format_names(value) if isinstance(value, Mapping | list | np.ndarray) else str(value)


def get_versions() -> dict[str, str]:
    """Return the versions of Python and the main packages."""
    return {name: version(name) for name in _PACKAGES} | {"Python": platform.python_version()}
