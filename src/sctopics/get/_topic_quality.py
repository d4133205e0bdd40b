"""Quality metrics and warning flags of each topic."""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import pandas as pd
from anndata import AnnData

from .._core.evaluate.quality import (
    classify_topic_roles,
    count_dominant_genes,
    find_dominant_samples,
)
from .._core.types import Floats
from .._docstrings import fill_docstring
from .._input._gene_names import GENOME_PATTERN, find_symbol_column
from .._store import Fit, get_gene_labels, read_fit, read_obs_groups, resolve_result
from ._differential_expression import read_untested_reasons

#: Case-insensitive patterns of symbols. They exclude the kinase RPS6KA1 and metallothionein MT1A.
_GENE_FAMILIES = {
    "mitochondrial": r"MT[-:._].+",
    "ribosomal": r"RP[LS]-?(\d+[ABLXY]?\d?(\.\d)?|P\d|A)",
}

# The thresholds of the flags are conventions, inspected on blood, tumour and worm data.
_MIN_PROPORTION = 0.1
_MIN_CELLS = 10
_MIN_GENES = 4
_MIN_CORRELATION = 0.7
#: A family is flagged above this fraction of the topic's counts and this ratio to the data's mean.
_MAX_FAMILY_FRACTION = {"mitochondrial": 0.15, "ribosomal": 0.35}
_MAX_FAMILY_RATIO = 1.3
#: Likewise for one sample's fraction of the topic, and its ratio to the other samples.
_MAX_SAMPLE_FRACTION = 2 / 3
_MAX_SAMPLE_RATIO = 5


@fill_docstring
def topic_quality(
    adata: AnnData,
    *,
    sample_key: str | None = None,
    groupby: str | None = None,
    key: str = "topics",
    de_key: str | None = None,
    gene_symbols: str | None = None,
) -> pd.DataFrame:
    """Return quality metrics and warning flags for each topic.

    No counts are read. A flagged topic needs inspection, but may be real: a topic of red blood
    cells has few cells and genes, and a tumour's topic is specific to one patient.

    Parameters
    ----------
    $adata
    sample_key
        The column of ``obs`` with each cell's sample, donor or batch.
    groupby
        A column of ``obs``, such as the cell type.
    $key, $de_key
    gene_symbols
        The column of ``var`` with the symbols. By default detected, if the names are ids.

    $returns.table
        A row per topic, by label. Unavailable values are NaN.

        ``id``, ``mean_proportion``, ``n_cells``
            Its size. ``n_cells`` counts the cells in which its proportion is at least 0.1.
        ``stability``
            Its correlation across initialisations, if the fit used ``n_init``.
        ``agreement``
            Its correlation with itself when genes are held out, from differential expression.
        ``n_genes``
            The number of genes that account for two thirds of its upregulation.
        ``mitochondrial``, ``ribosomal``
            The fraction of its counts in mitochondrial genes, and in those of ribosomal proteins.
        ``sample``, ``sample_share``
            With `sample_key`: the sample with the largest fraction of it, and that fraction.
        ``role``, ``groups``
            With `groupby`: the groups whose mean proportion is at least 40% of the highest. It is
            the ``"identity"`` of one group, a ``"state"`` of a minority of that group's cells,
            the ``"shared identity"`` of several groups in each of which it is the largest topic,
            or else an ``"activity"`` across groups.
        ``flags``
            Semicolon-separated warnings, or the empty string.

    $examples.groups
    >>> quality = st.get.topic_quality(adata, groupby="bulk_labels")
    >>> quality.loc["CD19+ B", ["role", "groups"]].tolist()
    ['identity', 'CD19+ B']
    """
    fit = read_fit(adata, key)
    has_counts = ~np.isnan(fit.proportions[:, 0])
    if not has_counts.any():
        raise ValueError(f"No cell in adata has proportions under key={key!r}, as none has counts.")
    proportions = fit.proportions if has_counts.all() else fit.proportions[has_counts]
    mean_proportions = proportions.mean(axis=0)
    agreement, untested = _read_agreement(adata, fit, key, de_key)
    table = pd.DataFrame(
        {
            "id": fit.ids,
            "mean_proportion": mean_proportions,
            "n_cells": (proportions >= _MIN_PROPORTION).sum(axis=0),
            "stability": fit.topics["stability"].to_numpy(),
            "agreement": agreement,
        },
        pd.Index(fit.labels, name="topic"),
    )
    table = table.assign(**_compute_gene_metrics(adata, fit, mean_proportions, gene_symbols))

    flag_inputs = table.assign(untested=[untested.get(label, "") for label in fit.labels])
    for family in _GENE_FAMILIES:
        flag_inputs[f"mean_{family}"] = table[family] @ table["mean_proportion"]
    if sample_key is not None:
        samples = read_obs_groups(adata, sample_key)[has_counts]
        codes, fractions, ratios = find_dominant_samples(proportions, samples.codes)
        table["sample"], table["sample_share"] = samples.categories[codes], fractions
        flag_inputs = flag_inputs.join(table[["sample", "sample_share"]]).assign(ratio=ratios)
    if groupby is not None:
        groups = read_obs_groups(adata, groupby, allow_missing=True)[has_counts]
        if not (has_group := groups.codes >= 0).any():
            raise ValueError(f"adata.obs[{groupby!r}] is missing for every cell.")
        roles = classify_topic_roles(proportions[has_group], groups.codes[has_group])
        table[["role", "groups"]] = [(role, ", ".join(groups.categories[i])) for role, i in roles]
    rows, shape = flag_inputs.to_dict("records"), (len(proportions), int(fit.gene_mask.sum()))
    return table.assign(flags=["; ".join(_iterate_flags(row, *shape)) for row in rows])


def _read_agreement(
    adata: AnnData, fit: Fit, key: str, de_key: str | None
) -> tuple[Floats | float, dict[str, str]]:
    """Return each topic's held-out agreement, and the reason for each untested topic's label."""
    try:
        result = resolve_result(adata, "tl.differential_expression", key=key, name=de_key)
    except ValueError:
        if de_key is None:
            return np.nan, {}
        raise
    if result.key != key:
        raise ValueError(f"de_key={de_key!r} tests the fit {result.key!r}. Pass that as key.")
    untested = read_untested_reasons(result)
    if "held_out" not in result.entry:
        return np.nan, untested
    agreement = result.entry["held_out"].astype({"topic": str}).set_index("topic")["agreement"]
    return agreement.reindex(fit.ids).to_numpy(), untested


def _compute_gene_metrics(
    adata: AnnData, fit: Fit, mean_proportions: Floats, gene_symbols: str | None
) -> dict[str, Floats | float]:
    columns: dict[str, Floats | float] = dict.fromkeys(["n_genes", *_GENE_FAMILIES], np.nan)
    if fit.gene_probabilities is None or not fit.gene_probabilities.any():
        return columns
    probabilities = fit.gene_probabilities / np.maximum(fit.gene_probabilities.sum(axis=0), 1e-300)
    columns["n_genes"] = count_dominant_genes(probabilities[fit.gene_mask], mean_proportions)
    symbols = get_gene_labels(adata, gene_symbols or find_symbol_column(adata)).astype(str)
    for family, pattern in _GENE_FAMILIES.items():
        # Without any member the names may not be symbols, so the fraction stays NaN.
        members = symbols.str.fullmatch(f"({GENOME_PATTERN}[-._]+)?{pattern}", case=False)
        if members.any():
            columns[family] = probabilities[members].sum(axis=0)
    return columns


def _iterate_flags(topic: Mapping[Any, Any], n_cells: int, n_genes: int) -> Iterator[str]:
    # The thresholds scale down for a few bulk samples or a small gene panel.
    if topic["n_cells"] < min(_MIN_CELLS, n_cells / 20):
        cells = {0: "no cell", 1: "only one cell"}.get(topic["n_cells"], "only {n_cells} cells")
        yield f"it makes up a tenth or more of {cells.format(**topic)}"
    if topic["stability"] < _MIN_CORRELATION:
        yield f"other starts do not find it again (stability {topic['stability']:.2f})"
    if topic["untested"]:
        yield f"its genes could not be tested, as {topic['untested']}"
    elif topic["agreement"] < _MIN_CORRELATION:
        yield f"it changes when some genes are held out (agreement {topic['agreement']:.2f})"
    if topic["n_genes"] == 0:
        yield "no gene sets it apart"
    elif topic["n_genes"] < min(_MIN_GENES, n_genes / 50):
        yield f"it rests mostly on {topic['n_genes']:.0f} gene{'s' * (topic['n_genes'] > 1)}"
    for family, max_fraction in _MAX_FAMILY_FRACTION.items():
        if topic[family] > max(max_fraction, _MAX_FAMILY_RATIO * topic[f"mean_{family}"]):
            yield f"{topic[family]:.0%} of its counts are {family}"
    if topic.get("ratio", 0) > _MAX_SAMPLE_RATIO and topic["sample_share"] > _MAX_SAMPLE_FRACTION:
        yield f"{topic['sample_share']:.0%} of it lies in one sample, {str(topic['sample'])!r}"
