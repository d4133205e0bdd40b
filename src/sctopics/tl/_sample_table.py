"""Each sample's condition and covariates, read from obs."""

from collections.abc import Sequence
from typing import NamedTuple, Self

import numpy as np
import pandas as pd
from anndata import AnnData

from .._arguments import check_choice, format_names
from .._core.abundance.replicates import is_nested
from .._core.types import Floats, Integers, Mask
from .._store import read_obs_column, read_obs_groups

#: Beside the covariate with the most labels, each label is a column of a dense decomposition.
_MAX_OTHER_LABELS = 2000


class SampleTable(NamedTuple):
    """One row per sample. Integer arrays are categorical, and float arrays are numeric."""

    #: Indices into `condition_names`, of which the first is the reference, or a trend's values.
    conditions: Integers | Floats
    condition_names: list[str]
    covariates: dict[str, Integers | Floats]
    #: The covariates whose column of obs has an integer dtype, and so may be of either type.
    integer_columns: frozenset[str]

    @property
    def is_trend(self) -> bool:
        """Whether the condition is numeric."""
        return self.conditions.dtype.kind == "f"

    @property
    def categorical_covariates(self) -> dict[str, Integers]:
        """The categorical covariates, by decreasing number of labels."""
        items = [(name, x) for name, x in self.covariates.items() if x.dtype.kind != "f"]
        items.sort(key=lambda item: -len(np.unique(item[1])))
        return {name: labels.astype(np.int64) for name, labels in items}

    def select_samples(self, samples: Integers | Mask) -> Self:
        """Return the rows `samples`."""
        covariates = {name: values[samples] for name, values in self.covariates.items()}
        return self._replace(conditions=self.conditions[samples], covariates=covariates)

    def pool_samples(self, replicate_codes: Integers, n_cells: Integers) -> Self:
        """Return one row per replicate. A covariate that varies within one is averaged over cells.

        The average of a categorical covariate has one column per label, with its fraction of cells.
        """
        pooled = self.select_samples(np.unique(replicate_codes, return_index=True)[1])
        weights = n_cells / np.bincount(replicate_codes, n_cells)[replicate_codes]
        for name, values in self.covariates.items():
            if not is_nested(replicate_codes, values):
                columns = values if values.dtype.kind == "f" else pd.get_dummies(values)
                weighted = pd.DataFrame(columns).mul(weights, axis=0)
                pooled.covariates[name] = weighted.groupby(replicate_codes).sum().to_numpy()
            elif name in self.integer_columns and not is_nested(values, replicate_codes):
                pooled.covariates[name] = _infer_type(pooled.covariates[name], pooled.conditions)
        return pooled

    def find_pairs(self) -> Integers | None:
        """Return the codes of a covariate, such as the donor, with one sample per condition."""
        for labels in self.categorical_covariates.values():
            if pd.MultiIndex.from_arrays([labels, self.conditions]).is_unique:
                return np.unique_inverse(labels).inverse_indices
        return None


def read_sample_table(
    adata: AnnData,
    samples: pd.Categorical,
    condition: str,
    covariates: Sequence[str],
    *,
    reference: object,
    trend: bool | None,
) -> SampleTable:
    """Read the columns `condition` and `covariates`, which must be constant within each sample."""
    if trend not in (None, True, False):
        raise ValueError(f"trend must be True, False or None, got trend={trend!r}.")
    labels = _reduce_to_samples(read_obs_groups(adata, condition), condition, samples)
    names = labels.cat.categories.tolist()
    if len(names) < 2:
        raise ValueError(
            f"adata.obs[{condition!r}] has only the condition {format_names(names)}. Two are "
            "needed."
        )
    if (
        trend is None
        and reference is None
        and read_obs_column(adata, condition).dtype.kind in "iuf"
    ):
        trend = len(names) > 2 and (labels.value_counts() == 1).mean() > 0.5
    if trend:
        if reference is not None:
            raise ValueError(
                f"A trend has no reference, got trend=True and reference={reference!r}. Omit one."
            )
        conditions, names = _read_numeric(adata, condition, samples), [f"per unit of {condition}"]
    else:
        reference = names[0] if reference is None else str(reference)
        check_choice("reference", reference, names)
        names.sort(key=lambda name: name != reference)
        conditions = labels.cat.reorder_categories(names).cat.codes.to_numpy()

    kinds = {name: read_obs_column(adata, name).dtype.kind for name in covariates}
    integer_columns = frozenset(name for name, kind in kinds.items() if kind in "iu")
    table = SampleTable(conditions, names, {}, integer_columns)
    for name, kind in kinds.items():
        if kind in "iuf":
            values = _read_numeric(adata, name, samples)
        else:
            values = _reduce_to_samples(
                read_obs_groups(adata, name).codes, name, samples
            ).to_numpy()
        table.covariates[name] = _infer_type(values, conditions) if kind in "iu" else values
    label_counts = [len(np.unique(codes)) for codes in table.categorical_covariates.values()]
    if sum(label_counts[1:]) > _MAX_OTHER_LABELS:
        raise ValueError(
            f"The covariates {format_names(covariates)} have {sum(label_counts[1:]):,} labels "
            f"beside those of the largest, and the limit is {_MAX_OTHER_LABELS:,}. Omit any that "
            "the donor determines, since the donor already adjusts for those."
        )
    return table


def _infer_type(values: Integers | Floats, conditions: Integers | Floats) -> Integers | Floats:
    """Return `values` as categorical if they repeat as donor numbers do, else as numeric."""
    is_repeated = np.unique_counts(values).counts > 1
    is_categorical = is_repeated.all() or (
        is_repeated.mean() >= 0.5 and is_nested(values, conditions)
    )
    return values.astype(np.int64) if is_categorical else values.astype(np.float64)


def _reduce_to_samples(values: object, name: str, samples: pd.Categorical) -> pd.Series:
    grouped = pd.Series(values).groupby(samples.codes)
    is_mixed = (grouped.nunique() > 1).to_numpy()
    if is_mixed.any():
        raise ValueError(
            f"The samples {format_names(samples.categories[is_mixed])} have more than one value of "
            f"{name!r}, but a sample needs one. If sample_key names donors who were measured in "
            "several conditions, make a column with one label per donor and condition, pass it "
            "as sample_key, and pass the donor in covariates. For a quantity that differs "
            "between cells, such as pseudotime, give each sample its mean, or use pl.trend."
        )
    return grouped.first()


def _read_numeric(adata: AnnData, name: str, samples: pd.Categorical) -> Floats:
    column = read_obs_column(adata, name).astype(object)
    numbers = pd.to_numeric(column, errors="coerce").to_numpy(np.float64, na_value=np.nan)
    if not np.isfinite(numbers).all():
        raise ValueError(
            f"adata.obs[{name!r}] must be a finite number for every cell, but contains "
            f"{format_names(column[~np.isfinite(numbers)].unique())}. Give numbers, or drop those "
            "cells."
        )
    return _reduce_to_samples(numbers, name, samples).to_numpy()
