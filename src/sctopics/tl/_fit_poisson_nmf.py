"""Poisson non-negative matrix factorisation, with the solver's options."""

from dataclasses import replace
from os import PathLike
from typing import Any, Literal

import numpy as np
import pandas as pd
from anndata import AnnData
from numpy.typing import ArrayLike

from .._arguments import check_choice, check_integer, check_number, format_names
from .._core.fit.options import FitOptions
from .._core.model.model import Model
from .._core.simd.threads import use_threads
from .._core.solvers.solver import SolverOptions
from .._core.types import Mask, Seed
from .._docstrings import fill_docstring
from .._input import check_mask
from .._store import CountsSource, check_writable, read_obs_column, read_var_column
from ._fit_input import FitInput
from ._fitting import FitRequest, create_solver_options, run_fit, store_fit
from ._initial_values import resolve_init, resolve_rank
from ._resuming import inherit_settings

_SWEEPS_BY_METHOD = {"newton": SolverOptions.n_sweeps, "scd": 1, "ccd": 1, "em": 0, "mu": 0}


@inherit_settings("poisson_nmf")
@fill_docstring
def fit_poisson_nmf(
    adata: AnnData,
    n_topics: int | None = None,
    *,
    method: Literal["newton", "scd", "ccd", "em", "mu"] = "newton",
    extrapolate: bool | None = None,
    init: str = "spectral",
    loadings: ArrayLike | None = None,
    factors: ArrayLike | None = None,
    update_obs: bool | str | ArrayLike = True,
    update_var: bool | str | ArrayLike = True,
    n_inner: int = 1,
    beta: float = SolverOptions.beta,
    beta_max: float = SolverOptions.beta_max,
    max_iter: int = 1000,
    tol: float = SolverOptions.tol,
    kkt_tol: float = 0.0,
    layer: str | None = None,
    use_raw: bool = False,
    mask_var: str | ArrayLike | None = None,
    allow_fractional: bool = False,
    checkpoint: str | PathLike[str] | None = None,
    checkpoint_seconds: float = 60.0,
    rng: Seed = 0,
    n_jobs: int | None = None,
    key_added: str = "nmf",
    copy: bool = False,
) -> AnnData | None:
    """Factorise the counts as Poisson rates ``loadings @ factors.T``.

    This is the model of :func:`fit_topics` on another scale, with full control of the optimiser.
    Each iteration updates the loadings, and then the factors.

    Parameters
    ----------
    adata
        Raw counts.
    n_topics
        The rank, from 1 to 256. Optional if the initial values provide the topics.
    method
        ``"newton"``: several coordinate sweeps on each row's quadratic model. ``"scd"`` or
        ``"ccd"``: one such sweep. ``"em"`` or ``"mu"``: the multiplicative update.
    extrapolate
        Extrapolate along the last step, take a change-of-basis step, and revert if the loss rises.
        By default on, except for ``"em"`` and ``"mu"``, which take no change-of-basis step.
    init
        As in :func:`fit_topics`. Resuming a stored fit appends to its progress table.
    loadings, factors
        Initial values, instead of `init`: cells x topics, genes x topics, or both. Tables with an
        index are aligned by name.
    update_obs, update_var
        The rows of the loadings and of the factors to update: True, False, a mask, a boolean
        column, or names. The other rows are fixed at their initial values.
    n_inner
        The number of updates of each factor per iteration.
    beta, beta_max
        The initial and the maximum extrapolation coefficient. Above 0.5, steps tend to oscillate.
    max_iter, tol
        As in :func:`fit_topics`. With ``tol=0``, exactly `max_iter` iterations run, and
        ``max_iter=0`` stores the initial values.
    kkt_tol
        Also stop when the largest KKT residual is below this.
    layer, use_raw, mask_var, allow_fractional, checkpoint, checkpoint_seconds, rng, n_jobs
        As in :func:`fit_topics`.
    $key_added, $copy

    Returns
    -------
    anndata.AnnData or None
        The copy if `copy`, else None. Sets the fields that :func:`fit_topics` does, with the
        loadings in ``obsm[key_added]`` and the factors in ``varm[key_added]``. They keep the
        scale of given initial values; otherwise each topic has the same mean in both.

    Examples
    --------
    >>> import sctopics as st
    >>> adata = st.datasets.simulate_counts(80, 100, 3)
    >>> st.tl.fit_poisson_nmf(adata, 3, method="em", init="random", max_iter=10, tol=0)
    >>> st.tl.fit_poisson_nmf(adata, init="nmf", max_iter=20, tol=0)
    >>> len(adata.uns["nmf"]["progress"])
    30
    """
    check_writable(adata, key_added, "fit", copy=copy)
    check_choice("method", method, _SWEEPS_BY_METHOD)
    beta_max = check_number("beta_max", beta_max, high=1, closed=True)
    params: dict[str, Any] = {
        "extrapolate": bool(_SWEEPS_BY_METHOD[method] if extrapolate is None else extrapolate),
        "n_inner": check_integer("n_inner", n_inner),
        "beta": check_number("beta", beta, high=beta_max, closed=True),
        "beta_max": beta_max,
        "kkt_tol": check_number("kkt_tol", kkt_tol, closed=True),
    }
    solver = create_solver_options(max_iter, tol, n_sweeps=_SWEEPS_BY_METHOD[method], **params)
    request = FitRequest(
        init=resolve_init(adata, init, loadings, factors),
        rng=rng,
        checkpoint=checkpoint,
        checkpoint_seconds=checkpoint_seconds,
    )
    free_cells = _resolve_free_rows(adata, update_obs, "obs", request.init)
    free_genes = _resolve_free_rows(adata, update_var, "var", request.init)
    params["update_obs"] = free_cells is None or bool(free_cells.any())
    params["update_var"] = free_genes is None or bool(free_genes.any())
    if not (params["update_obs"] or params["update_var"]):
        raise ValueError("update_obs and update_var leave nothing to fit. Set some rows to True.")
    options = FitOptions(rank=resolve_rank(request.init, n_topics, 1), solver=solver)

    with use_threads(n_jobs):
        source = CountsSource(layer, use_raw, allow_fractional)
        data = FitInput.from_anndata(adata, source, mask_var, None, "mle")
        model = Model(free_cells=free_cells, free_genes=free_genes).take(genes=data.gene_mask)
        fit = run_fit(data, request, model, options)
    if fit.topic_scales is None:
        fit = replace(fit, topic_scales=np.sqrt(fit.loadings.mean(axis=0) * adata.n_vars))
    fit = replace(
        fit,
        params=fit.params | {"method": method} | params,
        cell_fields={} if free_cells is None else {"free": free_cells},
        gene_fields={} if free_genes is None else {"free": free_genes},
    )
    expect_convergence = max_iter > 0 and tol + kkt_tol > 0
    return store_fit(adata, fit, key_added, copy, expect_convergence=expect_convergence)


def _resolve_free_rows(adata: AnnData, selection: Any, axis: str, init: object) -> Mask | None:
    """Return the mask of the rows that `update_{axis}` selects, or None for all."""
    parameter, names = f"update_{axis}", getattr(adata, f"{axis}_names")
    unit, table = ("cell", "loadings") if axis == "obs" else ("gene", "factors")
    if isinstance(selection, str):
        selection = (read_obs_column if axis == "obs" else read_var_column)(adata, selection)
    elif isinstance(selection, bool | np.bool_):
        selection = np.full(len(names), selection)
    elif np.ndim(selection) == 1 and pd.api.types.infer_dtype(selection) in ("string", "empty"):
        if len(unknown := pd.Index(selection).difference(names)):
            raise ValueError(
                f"{parameter} names {format_names(unknown)}, which adata.{axis}_names lacks."
            )
        selection = names.isin(selection)
    if (is_free := check_mask(selection, names, parameter, unit)).all():
        return None
    if getattr(init, table, None) is None:
        raise ValueError(
            f"{parameter} fixes rows of the {table}, but none are given. Pass {table}, or the key "
            "of a stored fit as init."
        )
    return is_free
