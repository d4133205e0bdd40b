"""The input of differential expression: counts, size factors and proportions."""

from contextlib import suppress

import numpy as np
import pandas as pd
from anndata import AnnData
from numpy.typing import ArrayLike

from .._arguments import format_names, warn_user
from .._core.expression.analysis import DEInput
from .._core.expression.folds import CrossFittingInput
from .._core.matrix.counts import Counts
from .._core.model.factorization import Factorization
from .._core.model.offsets import Offset
from .._core.types import Floats, Integers, Mask
from .._input import check_counts_unchanged, find_gene_features, read_counts
from .._store import CountsSource, Fit, load_into_memory, read_obs_column
from ._model import restore_model

_OPTIONS = ("layer", "use_raw")
#: Each gene and topic takes about 200 bytes in the result, and 500 at the peak.
_MAX_ROWS = 40_000_000


def read_de_input(
    adata: AnnData,
    fit: Fit,
    layer: str | None,
    use_raw: bool,
    size_factors: str | ArrayLike | None,
    *,
    calibrated: bool,
    reference: int | None,
) -> tuple[DEInput, CountsSource, pd.Index, Mask]:
    """Return the checked input, its source, and the tested genes' names and mask in that source."""
    if use_raw and layer is not None:
        raise ValueError("adata.raw has no layers. Pass layer or use_raw=True, not both.")
    if use_raw and adata.raw is None:
        raise ValueError("adata.raw is not set. Set use_raw=False.")
    custom_sizes = _read_size_factors(adata, size_factors)
    source = fit.source
    if use_raw or layer is not None:
        source = CountsSource(layer, use_raw, source.allow_fractional)
    container, is_modeled = _wrap_raw(adata) if use_raw else adata, _select_features(adata, fit)
    is_tested = find_gene_features(container) if use_raw else is_modeled
    counts = read_counts(
        container, source, gene_mask=is_tested, require_nonzero=True, options=_OPTIONS
    )
    genes = container.var_names[is_tested]
    if source == fit.source and not use_raw:
        check_counts_unchanged(adata, fit, counts, _OPTIONS)

    if len(genes) * len(fit.ids) > _MAX_ROWS:
        raise ValueError(
            f"{len(fit.ids):,} topics and {len(genes):,} genes make a table of more than "
            f"{_MAX_ROWS:,} rows. Drop rare genes, or merge topics."
        )
    cell_sizes = _resolve_size_factors(adata, fit, counts, custom_sizes)
    topics = _find_nonempty_topics(fit, counts, reference)

    has_same_genes = genes.equals(adata.var_names[is_modeled])
    columns = _find_fit_columns(adata, fit, genes, is_modeled if has_same_genes else None)
    codes, factors = np.zeros(adata.n_obs, np.intp), np.ones((len(genes), 1))
    if fit.batches is not None:
        batch_indices, codes = np.unique(fit.batches.codes, return_inverse=True)
        fit_factors = fit.batches.factors[:, batch_indices][columns]
        factors = np.where(columns[:, None] >= 0, fit_factors, np.nan)
    fitted = None
    if calibrated and _is_estimated(fit):
        model, gene_factors, proportions, merge = restore_model(fit)
        fitted = CrossFittingInput(
            _read_fitted_counts(adata, fit, source, is_modeled, counts if has_same_genes else None),
            model.take(genes=is_modeled), gene_factors[is_modeled], proportions, merge,
            np.where(columns < 0, -1, is_modeled.cumsum()[columns] - 1),
        )  # fmt: skip
    is_custom = custom_sizes is not None
    inputs = DEInput(counts, fit.proportions, topics, cell_sizes, is_custom, codes, factors, fitted)
    return inputs, source, genes, is_tested


def _select_features(adata: AnnData, fit: Fit) -> Mask:
    """Return the mask of features to test: no antibodies, tags or guides, unless fitted."""
    genes = find_gene_features(adata)
    return genes | fit.gene_mask if (genes & fit.gene_mask).any() else fit.gene_mask


def _resolve_size_factors(
    adata: AnnData, fit: Fit, counts: Counts, custom: Floats | None
) -> Floats:
    """Return the size factors, with 0 for an excluded cell."""
    values = counts.cell_totals / _compute_batch_depths(fit) if custom is None else custom
    is_valid = np.isfinite(values) & (values > 0)
    has_proportions = ~np.isnan(fit.proportions[:, 0])
    is_invalid = ~is_valid & has_proportions & (counts.cell_totals > 0)
    if is_invalid.any():
        raise ValueError(
            f"size_factors must be positive and finite for each cell with counts. Correct or drop "
            f"the {is_invalid.sum():,} other cells "
            f"({format_names(adata.obs_names[is_invalid], 3)})."
        )
    return np.where(is_valid & has_proportions, values, 0.0)


def _read_fitted_counts(
    adata: AnnData, fit: Fit, source: CountsSource, mask: Mask, tested_counts: Counts | None
) -> Counts:
    """Return the fit's counts. `tested_counts` are from `source`, or None if of other genes."""
    if source != fit.source:
        # The counts may have moved to `source` since the fit, as when X was normalised.
        with suppress(ValueError):
            check_counts_unchanged(adata, fit)
            return read_counts(adata, fit.source, gene_mask=mask, require_nonzero=True)
    return tested_counts or read_counts(adata, source, gene_mask=mask, options=_OPTIONS)


def _find_fit_columns(adata: AnnData, fit: Fit, genes: pd.Index, mask: Mask | None) -> Integers:
    """Return each tested gene's index in adata, or -1 if the fit does not cover it."""
    indices = pd.Series(np.where(fit.gene_mask, np.arange(adata.n_vars), -1), adata.var_names)
    if mask is not None:
        return indices.to_numpy()[mask]
    return indices[~indices.index.duplicated()].reindex(genes, fill_value=-1).to_numpy()


def _wrap_raw(adata: AnnData) -> AnnData:
    """Return an object whose genes are those of `.raw`, and which shares its counts."""
    var = load_into_memory(adata.raw.var)
    wrapper = AnnData(shape=adata.raw.shape, var=var, raw={"X": adata.raw.X, "var": var[[]]})
    wrapper.obs_names = adata.obs_names
    return wrapper


def _read_size_factors(adata: AnnData, size_factors: str | ArrayLike | None) -> Floats | None:
    if size_factors is None:
        return None
    values = read_obs_column(adata, size_factors) if isinstance(size_factors, str) else size_factors
    if isinstance(values, pd.Series) and not values.index.equals(adata.obs_names):
        if not values.index.is_unique or not adata.obs_names.isin(values.index).all():
            raise ValueError("size_factors.index must contain each cell once. Or pass an array.")
        values = values.reindex(adata.obs_names)
    try:
        array = np.asarray(values, dtype=np.float64)
    except TypeError, ValueError:
        raise ValueError("size_factors must be numbers, or name a numeric column of obs.") from None
    if array.shape not in ((adata.n_obs,), (adata.n_obs, 1)):
        raise ValueError(
            f"size_factors has the shape {array.shape}. Give one for each of {adata.n_obs:,} cells."
        )
    return array.ravel()


def _compute_batch_depths(fit: Fit) -> Floats | float:
    """Return the factor by which each cell's batch multiplies its expected total."""
    if fit.batches is None:
        return 1.0
    genes = fit.require_gene_probabilities()[fit.gene_mask]
    offset = Offset(fit.batches.codes, fit.batches.factors[fit.gene_mask])
    with_batch = Factorization(fit.proportions, genes, offset).compute_expected_totals()
    baseline = fit.proportions @ genes.sum(axis=0)
    return np.divide(with_batch, baseline, out=np.ones(len(baseline)), where=baseline > 0)


def _find_nonempty_topics(fit: Fit, counts: Counts, reference: int | None) -> Integers:
    has_counts = counts.cell_totals @ np.nan_to_num(fit.proportions) >= 1
    empty = format_names(np.array(fit.labels)[~has_counts])
    if has_counts.sum() < 2:
        raise ValueError(
            f"Differential expression needs two topics with counts, and these cells have "
            f"{has_counts.sum()}. Fit more topics, or use more cells."
        )
    if reference is not None and not has_counts[reference]:
        raise ValueError(f"The reference must have counts in these cells; {empty} have none.")
    if not has_counts.all():
        warn_user(f"These cells have no counts from the topics {empty}, so those are not tested.")
    return np.flatnonzero(has_counts)


def _is_estimated(fit: Fit) -> bool:
    """Return whether the proportions were estimated from these cells' counts, in several genes."""
    if fit.origin not in ("fitted", "projected") or not fit.params.get("update_obs", True):
        return False
    return int(fit.require_gene_probabilities()[fit.gene_mask].any(axis=1).sum()) > 1
