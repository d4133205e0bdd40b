"""From a fitting function's arguments to a stored fit, for all three models."""

from dataclasses import dataclass, field, replace
from numbers import Integral
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from anndata import AnnData

from .._arguments import check_integer, check_number, warn_user
from .._core.fit.options import FitOptions, FitResult
from .._core.fit.pipeline import fit_model
from .._core.model.model import Model
from .._core.progress import show_progress
from .._core.solvers.checkpoint import Checkpoint, hash_arrays
from .._core.solvers.likelihood import compute_likelihoods
from .._core.solvers.solver import SolverOptions
from .._core.types import Floats, Integers, Seed
from .._input import warn_empty_cells
from .._store import (
    Batches,
    CountsDigest,
    Fit,
    Posterior,
    create_topics_table,
    write_fit,
    write_selection,
)
from ._fit_input import FitInput
from ._initial_values import InitialValues
from ._model import create_offset, restore_model, serialize_penalties

#: Each restart holds both factors in memory.
MAX_N_INIT = 100
_LIKELIHOOD_COLUMNS = ["loglik_poisson", "loglik_multinomial", "deviance"]


@dataclass(frozen=True, kw_only=True)
class FitRequest:
    """The arguments that `run_fit` adds to the core's options. Creating one validates them."""

    init: str | InitialValues
    rng: Seed
    n_init: int = 1
    #: Each set's genes, as indices into adata.var.
    gene_sets: dict[str, Integers] = field(default_factory=dict)
    checkpoint: str | PathLike[str] | None = None
    checkpoint_seconds: float = 0

    def __post_init__(self) -> None:
        if check_integer("n_init", self.n_init) > MAX_N_INIT:
            raise ValueError(f"n_init={self.n_init} is above the limit of {MAX_N_INIT}.")
        if self.gene_sets and (self.init != "spectral" or self.n_init != 1):
            raise ValueError("gene_sets initialise the fit themselves. Omit init and n_init.")
        if isinstance(self.init, InitialValues) and self.n_init != 1:
            raise ValueError(
                f"n_init must be 1 when init provides initial values, got n_init={self.n_init}. "
                "Set n_init=1, or set init to 'spectral', 'topicscore' or 'random'."
            )
        if self.checkpoint is not None:
            check_number("checkpoint_seconds", self.checkpoint_seconds, closed=True)
            path = Path(self.checkpoint).expanduser()
            if path.is_dir() or not path.parent.is_dir():
                raise ValueError(
                    f"checkpoint must be a file in an existing directory, got {str(path)!r}."
                )


def create_solver_options(max_iter: int, tol: float, **others: Any) -> SolverOptions:
    """Validate the stopping rule, and return it with the `others`."""
    max_iter = check_integer("max_iter", max_iter, minimum=0)
    return SolverOptions(max_iter=max_iter, tol=check_number("tol", tol, closed=True), **others)


def serialize_seed(rng: Seed) -> int | None:
    """Return `rng` if it is an int64, and otherwise None: a generator cannot be stored."""
    return int(rng) if isinstance(rng, Integral) and rng < 2**63 else None


def run_fit(data: FitInput, request: FitRequest, model: Model, options: FitOptions) -> Fit:
    """Fit `model`, which has a row for each gene of `data`, with `request` added to `options`.

    After initial values, `Fit.topic_scales` has the factors' column sums on the scale of those.
    """
    data.check_capacity(options.rank)
    initial = None if isinstance(request.init, str) else request.init
    params: dict[str, Any] = {
        "n_topics": options.rank,
        "estimator": options.estimator,
        "init": "given" if initial else request.init,
        "n_init": int(request.n_init),
        "batch_key": data.batch_key,
        "rng": serialize_seed(request.rng),
    }
    mask, columns = data.gene_mask, data.gene_mask.cumsum() - 1
    model = replace(model, offset=create_offset(data))
    options = replace(
        options,
        gene_sets=[columns[genes[mask[genes]]] for genes in request.gene_sets.values()],
        init=str(params["init"]),
        n_init=request.n_init,
        checkpoint=_create_checkpoint(request, params, options.solver),
        rng=np.random.default_rng(request.rng),
    )
    with show_progress("Fitting topics"):
        if initial:
            factorization, scales = initial.complete(data.counts, mask, options.rng)
            options = replace(options, init=factorization)
        if initial and initial.fit and _can_reuse_hyperparameters(initial.fit, data, params):
            stored_model = restore_model(initial.fit).model.take(genes=mask)
            model = model.with_hyperparameters(stored_model.hyperparameters)
            options = replace(options, estimator="mle", estimate_offset=False)
        result = fit_model(data.counts, model, options)
    fit = _create_fit(data, result if initial else _sort_topics(data, result))

    solver = options.solver if model.dirichlet_priors is None else options.variational_solver
    params |= {"n_topics": len(fit.ids), "max_iter": solver.max_iter, "tol": solver.tol}
    if params["estimator"] == "robust":
        params |= serialize_penalties(result.model)[0]
    if data.warnings:
        params["warnings"] = data.warnings
    if initial:
        progress = _append_progress(initial.fit, fit.progress) if initial.fit else fit.progress
        scales = scales * result.factor_scale_ratios
        fit = replace(fit, topics=initial.topics, progress=progress, topic_scales=scales)
    if request.gene_sets:
        names, guide_ids = [*request.gene_sets, ""], result.model.hyperparameters["guide_ids"]
        seeded = [] if guide_ids is None else [names[index] for index in guide_ids]
        seeded += [""] * (len(fit.ids) - len(seeded))
        labels = [name or topic_id for name, topic_id in zip(seeded, fit.ids, strict=True)]
        fit = replace(fit, topics=fit.topics.assign(label=labels, gene_set=seeded))
        params["unsupported_sets"] = [name for name in request.gene_sets if name not in seeded]
    return replace(fit, params=params)


def store_fit(
    adata: AnnData, fit: Fit, key: str, copy: bool, *, expect_convergence: bool = True
) -> AnnData | None:
    """Raise the fit's warnings, and write it to `adata` or to a copy, which is returned."""
    warn_empty_cells(adata, np.isnan(fit.proportions[:, 0]))
    # `project` logs its findings instead.
    for message in fit.params.get("warnings", ()) if fit.origin != "projected" else ():
        warn_user(message)
    if expect_convergence and not fit.converged:
        warn_user(
            f"The fit did not converge in max_iter={fit.params['max_iter']} iterations. "
            "Raise max_iter or tol."
        )
    target = adata.copy() if copy else adata
    write_fit(target, key, fit)
    if fit.selection is not None:
        write_selection(target, fit.selection)
    return target if copy else None


def argsort_topics_by_size(loadings: Floats) -> Integers:
    """Order the topics by decreasing sum of their proportions. Rows of zeros are ignored."""
    totals = loadings.sum(axis=1)
    weights = np.divide(1, totals, out=np.zeros_like(totals), where=totals > 0)
    return np.argsort(-weights @ loadings, kind="stable")


def _sort_topics(data: FitInput, result: FitResult) -> FitResult:
    """Sort the topics by size, except those that are seeded or have their own Dirichlet prior."""
    priors, n_seeded = result.model.dirichlet_priors, result.model.n_protected_topics
    if priors is not None and np.ptp(priors.alpha):
        return result
    loadings = result.factorization.loadings * (data.counts.cell_totals > 0)[:, None]
    order = argsort_topics_by_size(loadings)
    return result.take_topics(np.r_[:n_seeded, order[order >= n_seeded]])


def _can_reuse_hyperparameters(fit: Fit, data: FitInput, params: dict[str, Any]) -> bool:
    """Return whether `fit` was estimated by the same estimator, from these counts and batches."""
    stored_codes = None if fit.batches is None else fit.batches.codes
    codes = None if data.batches is None else data.batches.codes
    return bool(
        fit.origin == "fitted"
        and fit.unmerged is None
        and fit.params.get("estimator", "mle") == params["estimator"]
        and fit.source == data.source
        and fit.gene_mask[data.gene_mask].all()
        and np.array_equal(np.asarray(stored_codes), np.asarray(codes))
    )


def _create_checkpoint(
    request: FitRequest, params: dict[str, Any], solver: SolverOptions
) -> Checkpoint | None:
    if request.checkpoint is None:
        return None
    initial = None if isinstance(request.init, str) else request.init
    # The stopping rule is not part of the identity, so that a finished fit can be continued.
    identity = params | {
        "sweeps": solver.n_sweeps,
        "inner": solver.n_inner,
        "extrapolate": solver.extrapolate,
        "beta": solver.beta,
        "beta_max": solver.beta_max,
        "start": initial and hash_arrays(initial.loadings, initial.factors),
        "gene_sets": [hash_arrays(genes) for genes in request.gene_sets.values()],
    }
    return Checkpoint(Path(request.checkpoint).expanduser(), request.checkpoint_seconds, identity)


def _create_fit(data: FitInput, result: FitResult) -> Fit:
    """Score `result`, and convert it to the multinomial form over all genes."""
    model, (loadings, factors, offset), posterior = result.model, result.factorization, None
    progress, gene_fields = pd.DataFrame(result.progress), serialize_penalties(result.model)[1]
    gene_fields = {name: data.expand_to_all_genes(table) for name, table in gene_fields.items()}
    if (priors := model.dirichlet_priors) is not None:
        eta, genes = map(data.expand_to_all_genes, (priors.eta, factors * priors.topic_totals))
        posterior = Posterior(priors.alpha, eta, loadings, genes, progress["bound"].iloc[-1].item())
        loadings = loadings * (data.counts.cell_totals / loadings.sum(axis=1))[:, None]
    scores = compute_likelihoods(data.counts, result.factorization._replace(loadings=loadings))
    if model.gene_weights is None:
        progress = progress.drop(columns="objective", errors="ignore")
    else:
        # The iterations scored weighted counts, so only the last row has the likelihood.
        progress[_LIKELIHOOD_COLUMNS] = np.nan
        progress.loc[progress.index[-1:], _LIKELIHOOD_COLUMNS] = np.sum(scores, axis=1)
        gene_fields = {"weight": data.expand_to_all_genes(model.gene_weights, 1)} | gene_fields
    batches, size_factors = None, loadings.sum(axis=1)
    if offset is not None and data.batches is not None:
        batch_factors = data.expand_to_all_genes(offset.factors, 1)
        batches = Batches(offset.codes, list(data.batches.categories), batch_factors)
    with np.errstate(invalid="ignore"):
        proportions = loadings / size_factors[:, None]
    return Fit(
        proportions=proportions,
        gene_probabilities=data.expand_to_all_genes(factors),
        size_factors=size_factors,
        gene_mask=data.gene_mask,
        topics=create_topics_table(factors.shape[1]).assign(stability=result.stability),
        origin="fitted",
        source=data.source,
        loglik=float(scores.multinomial.sum()),
        converged=result.converged,
        progress=progress,
        batches=batches,
        posterior=posterior,
        gene_fields=gene_fields,
        counts_digest=CountsDigest.from_counts(data.counts, data.gene_mask),
    )


def _append_progress(resumed: Fit, progress: pd.DataFrame) -> pd.DataFrame:
    """Append `progress` to that of the `resumed` fit, if it has the same cells, genes and loss."""
    if np.isnan(resumed.loglik) or set(resumed.progress) != set(progress) or "bound" in progress:
        return progress
    for column in ("iteration", "seconds"):
        progress[column] += max(resumed.progress[column], default=0)
    return pd.concat([resumed.progress[progress.columns], progress], ignore_index=True)
