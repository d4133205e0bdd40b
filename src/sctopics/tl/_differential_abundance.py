"""Whether topics differ between conditions."""

from collections.abc import Iterator, Sequence

import numpy as np
import pandas as pd
from anndata import AnnData

from .._arguments import check_integer, check_number, check_shrink, format_names, warn_user
from .._core.abundance.quasi_likelihood import AbundanceTest, run_abundance_test
from .._core.abundance.sample_summary import SampleSummary
from .._core.types import Integers
from .._docstrings import fill_docstring
from .._store import Fit, read_fit, read_obs_groups, store_result, validate_result_key
from ._abundance_design import UntestableDesignError, build_comparison
from ._batch_confounding import describe_confounded_conditions
from ._sample_table import SampleTable, read_sample_table

_MAX_MESSAGES = 8


@fill_docstring
def differential_abundance(
    adata: AnnData,
    condition: str,
    *,
    sample_key: str,
    reference: object = None,
    trend: bool | None = None,
    groupby: str | None = None,
    covariates: str | Sequence[str] = (),
    min_cells: int = 5,
    shrink: bool = True,
    level: float = 0.95,
    key: str = "topics",
    key_added: str | None = None,
    copy: bool = False,
) -> AnnData | None:
    """Test whether each topic's share differs between conditions, with samples as replicates.

    A sample's share of a topic is the mean proportion of its cells. The log2 shares are
    regressed on the condition and the covariates, by a quasi-likelihood that allows for the
    variance and the bias of the log in samples with few cells. The topics' variances are shrunk
    towards each other, except for outliers, as in limma's robust mode. :doc:`/abundance` has the
    method and its limits.

    Parameters
    ----------
    $adata
    condition
        The column of ``obs`` with each sample's condition.
    sample_key
        The column of ``obs`` with each cell's sample. A sample has one condition.
    reference
        The condition that each other one is compared with. By default the first category.
    trend
        Test for a slope along a numeric `condition`, such as time, dose or age. By default each
        number is a condition of its own, unless most of the numbers have only one sample.
    groupby
        A column of ``obs``, such as the cell type, within each value of which to test.
    covariates
        Columns of ``obs`` to adjust for, constant within a sample, such as the donor in a paired
        design. If each donor has one condition and several samples, those are pooled, and the
        donors are the replicates. Floats are numeric. Integers are categorical if their values
        repeat across samples, as donor numbers do.
    min_cells
        A sample with fewer cells (in a group) is left out (of that group), with a warning.
    shrink
        Shrink the variances. Otherwise the test has less power, and at equal sample sizes is the
        ordinary t-test.
    level
        The coverage of the confidence intervals.
    $key
    key_added
        Where to store the result. By default ``f"{key}_da"``.
    $copy

    $returns.copy
        Sets ``uns[key_added]``, with the arguments in ``params``:

        ``params["replicate_keys"]``
            The covariates by which samples were pooled into replicates, if any.
        ``params["warnings"]``
            Present if the fit's ``batch_key`` determines the condition.
        ``table``
            A row per ``group`` (``"all"`` without `groupby`), ``condition`` and ``topic``, which
            :func:`sctopics.get.differential_abundance` returns and describes.
        ``samples``
            The ``proportion`` of each ``topic`` in each ``sample`` and ``group`` that was tested,
            with the sample's ``condition``, and in a paired design the number of its ``pair``.

    $examples.abundance
    >>> st.get.differential_abundance(adata, key="truth")["topic"].tolist()
    ['k1', 'k2', 'k3']
    """
    result_key = validate_result_key(adata, "tl.differential_abundance", key, key_added, copy=copy)
    level, shrink = check_number("level", level, high=1), check_shrink(shrink)
    min_cells = check_integer("min_cells", min_cells)
    fit = read_fit(adata, key)
    samples = read_obs_groups(adata, sample_key)
    covariates = [covariates] if isinstance(covariates, str) else list(covariates or ())
    table = read_sample_table(
        adata, samples, condition, covariates, reference=reference, trend=trend
    )
    contrasts = list(enumerate(table.condition_names))[0 if table.is_trend else 1 :]

    tests: dict[tuple[str, str], AbundanceTest] = {}
    tested_groups, messages, replicate_keys = [], [], set()
    for group, indices, summary in _iterate_group_summaries(adata, fit, samples, groupby):
        in_group = "" if groupby is None else f" in {group!r}"
        is_kept = summary.n_cells >= min_cells
        if not is_kept.all():
            omitted = format_names(samples.categories[indices[~is_kept]])
            messages.append(
                f"Samples with under min_cells={min_cells}{in_group} are left out: {omitted}."
            )
        indices, summary = indices[is_kept], summary.select_samples(is_kept)
        for code, name in contrasts:
            try:
                comparison = build_comparison(table.select_samples(indices), summary, code)
            except UntestableDesignError as error:
                for_condition = f" for {name!r}" if len(contrasts) > 1 else ""
                messages.append(f"Nothing is tested{for_condition}{in_group}. {error}")
                continue
            replicate_keys.update(comparison.replicate_keys)
            tests[group, name] = run_abundance_test(
                comparison.summary, comparison.design, comparison.sides, level=level, shrink=shrink
            )
        if any((group, name) in tests for _, name in contrasts):
            tested_groups.append((np.full(len(indices), group, object), indices, summary.means))
    if len(messages) > _MAX_MESSAGES:
        messages[_MAX_MESSAGES:] = [f"There are {len(messages) - _MAX_MESSAGES:,} more such notes."]
    if not tests:
        raise ValueError("\n".join(messages))
    if messages:
        warn_user("\n".join(messages))

    params: dict[str, object] = {
        "condition": condition,
        "sample_key": sample_key,
        "reference": None if table.is_trend else table.condition_names[0],
        "trend": table.is_trend,
        "groupby": groupby,
        "covariates": covariates,
        "min_cells": min_cells,
        "shrink": shrink,
        "level": level,
    }
    if replicate_keys:
        params["replicate_keys"] = sorted(replicate_keys)
    if warning := describe_confounded_conditions(fit, table, samples.codes, condition):
        warn_user(warning)
        params["warnings"] = [warning]
    groups, indices, means = map(np.concatenate, zip(*tested_groups, strict=True))
    labels = _label_samples(table, samples).iloc[indices].reset_index(drop=True)
    labels.insert(2, "group", groups)
    entry = {
        "params": params,
        "table": _build_result_table(tests, fit.ids),
        "samples": labels.join(pd.DataFrame(means, columns=fit.ids)).melt(
            labels.columns, var_name="topic", value_name="proportion"
        ),
    }
    adata = adata.copy() if copy else adata
    store_result(adata, "tl.differential_abundance", entry, key=key, name=result_key)
    return adata if copy else None


def _iterate_group_summaries(
    adata: AnnData, fit: Fit, samples: pd.Categorical, groupby: str | None
) -> Iterator[tuple[str, Integers, SampleSummary]]:
    """Yield each group's name, the indices of the samples with cells in it, and their summary."""
    if groupby is None:
        groups = pd.Categorical.from_codes(np.zeros(adata.n_obs, np.int8), ["all"])
    else:
        groups = read_obs_groups(adata, groupby, allow_missing=True)
        if groups.categories.empty:
            raise ValueError(f"adata.obs[{groupby!r}] is missing for every cell.")
    has_counts, n_samples = ~np.isnan(fit.proportions[:, 0]), len(samples.categories)
    # Cells without a group get negative codes. They only enter the topics' overall intensities.
    cell_codes = groups.codes[has_counts].astype(np.int64) * n_samples + samples.codes[has_counts]
    codes, rows = np.unique(cell_codes, return_inverse=True)
    summary = SampleSummary.from_cells(fit.proportions[has_counts], rows)
    starts = np.searchsorted(codes, np.arange(len(groups.categories) + 1) * n_samples)
    for group, start, stop in zip(groups.categories, starts, starts[1:], strict=False):
        yield group, codes[start:stop] % n_samples, summary.select_samples(np.arange(start, stop))


def _label_samples(table: SampleTable, samples: pd.Categorical) -> pd.DataFrame:
    """Return each sample's name, condition and, in a paired design, pair."""
    labels = pd.DataFrame({"sample": samples.categories, "condition": table.conditions})
    if not table.is_trend:
        labels["condition"] = np.take(table.condition_names, table.conditions.astype(np.intp))
    pairs = table.find_pairs()
    return labels if pairs is None else labels.assign(pair=pairs)


def _build_result_table(
    tests: dict[tuple[str, str], AbundanceTest], topics: list[str]
) -> pd.DataFrame:
    from scipy.stats import false_discovery_control

    table = pd.DataFrame(np.repeat(list(tests), len(topics), 0), columns=["group", "condition"])
    table["topic"] = topics * len(tests)
    for name, values in zip(AbundanceTest._fields, zip(*tests.values(), strict=True), strict=True):
        table[name] = np.concatenate([np.broadcast_to(value, len(topics)) for value in values])
    table.insert(table.columns.get_loc("pvalue") + 1, "padj", 1.0)
    table.loc[table["tested"], "padj"] = false_discovery_control(table["pvalue"][table["tested"]])
    return table
