"""Infer default columns of obs (groups, samples, time) from their names and values."""

import re
from collections.abc import Iterable

import numpy as np
import pandas as pd
from anndata import AnnData
from pandas.api.types import infer_dtype

from .._store import Fit, list_fit_keys, read_obs_column, read_obs_groups
from ._plot_arguments import MAX_GROUPS

# Regular expressions for column names, in descending order of confidence.
SECTION_PATTERNS = ("library", "section", "slice", "slide", "sample", "batch", "patient", "donor")
_SUBJECT_PATTERNS = ("donor", "patient", "individual", "subject")
_SAMPLE_PATTERNS = ("sample", "section", *_SUBJECT_PATTERNS, r"orig\.ident", *SECTION_PATTERNS)
_CLUSTER_PATTERNS = ("cluster", "leiden", "louvain")
_ANNOTATION_PATTERNS = ("cell.?type", "annot", "label", "subpop", "region", *_CLUSTER_PATTERNS)
_TIME_PATTERNS = ("time", r"(^|[^a-z])(age|doses?|hours?|days?|weeks?)($|[^a-z])")
# Limits on a default grouping: the number of groups, and the mean group size.
_MAX_DEFAULT_GROUPS = 60
_MIN_MEAN_GROUP_SIZE = 3


def match_names(patterns: Iterable[str], names: Iterable[str]) -> list[str]:
    """Return the `names` that match any of `patterns`, ordered by the first matching pattern."""
    names = list(names)
    matches = (name for pattern in patterns for name in names if re.search(pattern, name, re.I))
    return list(dict.fromkeys(matches))


def get_label_columns(adata: AnnData, max_groups: int = MAX_GROUPS) -> dict[str, pd.Categorical]:
    """Return the non-float columns of obs with at most `max_groups` values, as Categoricals."""
    columns = {}
    for name in adata.obs.columns:
        if isinstance(name, str) and adata.obs[name].dtype.kind in "ObiuUT":
            column = read_obs_column(adata, name)
            if "mixed" not in infer_dtype(column) and 0 < column.nunique() <= max_groups:
                columns[name] = read_obs_groups(adata, name, allow_missing=True)
    return columns


def find_default_groupings(adata: AnnData, fit: Fit) -> list[str]:
    """Return the columns of obs by which to group the cells, best first.

    Cell annotations come first and samples last, each in ascending order of the within-group
    variance of the proportions. Of columns that define the same partition, the first is kept.
    """
    batch_columns = {f"{key}_batch" for key in list_fit_keys(adata)}
    max_groups = min(_MAX_DEFAULT_GROUPS, max(2, adata.n_obs // _MIN_MEAN_GROUP_SIZE))
    columns = {
        name: groups.codes
        for name, groups in get_label_columns(adata).items()
        if 1 < len(groups.categories) <= max_groups
        and name not in batch_columns
        and not re.match("n_|n[A-Z]", name)
    }
    annotations = match_names(_ANNOTATION_PATTERNS, columns)
    samples = match_names(_SAMPLE_PATTERNS, columns)
    proportions = pd.DataFrame(fit.proportions)

    def get_sort_key(name: str) -> tuple[bool, bool, bool, float]:
        grouped = proportions.groupby(columns[name])
        degrees_of_freedom = grouped.size() - 1
        variance = grouped.var().sum(axis=1) @ degrees_of_freedom / max(1, degrees_of_freedom.sum())
        is_numbered = adata.obs[name].dtype.kind != "O" or match_names(_CLUSTER_PATTERNS, [name])
        return name not in annotations, name in samples, bool(is_numbered), round(variance, 9)

    by_partition: dict[bytes, str] = {}
    for name in sorted(columns, key=get_sort_key):
        by_partition.setdefault(pd.factorize(columns[name])[0].tobytes(), name)
    return list(by_partition.values())


def find_sample_column(adata: AnnData) -> str | None:
    """Return the first column of obs with a sample-like name, several values and none missing."""
    columns = get_label_columns(adata)
    candidates = match_names(_SAMPLE_PATTERNS, columns)
    complete = (name for name in candidates if columns[name].notna().all())
    return next((name for name in complete if len(columns[name].categories) > 1), None)


def find_time_column(adata: AnnData) -> str | None:
    """Return the first numeric column of obs with a time- or dose-like name and over 2 values."""
    names = [name for name in adata.obs.columns if isinstance(name, str)]
    numeric = [name for name in names if adata.obs[name].dtype.kind in "iuf"]
    for name in match_names(_TIME_PATTERNS, numeric):
        column = read_obs_column(adata, name).astype(float)
        if column[np.isfinite(column)].nunique() > 2:
            return name
    return None
