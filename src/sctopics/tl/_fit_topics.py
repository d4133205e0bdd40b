"""The multinomial topic model."""

import re
from collections.abc import Sequence
from dataclasses import replace
from os import PathLike
from typing import Any, Literal

from anndata import AnnData
from numpy.typing import ArrayLike

from .._arguments import check_choice, format_names, warn_user
from .._core.fit.options import DEFAULT_TOLERANCES, FitOptions
from .._core.model.model import Model
from .._core.progress import logger
from .._core.simd.threads import use_threads
from .._core.types import Integers, Seed
from .._docstrings import fill_docstring
from .._input import resolve_mask
from .._input._gene_sets import GeneSets, match_gene_sets
from .._store import CountsSource, check_writable
from ._fit_input import MAX_TOPICS, FitInput, check_n_topics
from ._fitting import FitRequest, create_solver_options, run_fit, store_fit
from ._initial_values import resolve_init, resolve_rank
from ._model import ESTIMATORS
from ._resuming import inherit_settings
from ._select_n_topics import MAX_CELLS, compute_selection


@inherit_settings("multinomial")
@fill_docstring
def fit_topics(
    adata: AnnData,
    n_topics: int | None = None,
    *,
    estimator: Literal["robust", "mle"] = "robust",
    gene_sets: GeneSets | None = None,
    layer: str | None = None,
    use_raw: bool = False,
    mask_var: str | ArrayLike | None = None,
    allow_fractional: bool = False,
    batch_key: str | Sequence[str] | None = None,
    init: str | ArrayLike = "spectral",
    n_init: int = 1,
    max_iter: int = 1000,
    tol: float | None = None,
    checkpoint: str | PathLike[str] | None = None,
    checkpoint_seconds: float = 60.0,
    rng: Seed = 0,
    n_jobs: int | None = None,
    key_added: str = "topics",
    copy: bool = False,
) -> AnnData | None:
    """Fit the multinomial topic model.

    Each topic is a distribution over genes, and each cell's counts are drawn from a mixture of the
    topics. Do not normalise the counts. Antibodies, sample tags and genes that an outer join filled
    with zeros are excluded, and empty droplets raise an error (see :doc:`/reading`).

    Parameters
    ----------
    adata
        Raw counts: in memory, backed, lazy or in Dask (see :doc:`/scaling`).
    n_topics
        The number of topics, from 2 to 256. If it is None and `init` provides no topics,
        :func:`select_n_topics` chooses it, which gives 1 for counts with no structure.
    estimator
        ``"robust"`` downweights overdispersed genes, and estimates the sparsity of the proportions
        and the shrinkage of rare genes (see :doc:`/models`). ``"mle"`` is maximum likelihood, as in
        fastTopics.
    gene_sets
        Gene sets that each initialise a topic and act as its prior: a dict of gene lists, a GMT
        file or decoupler's table. Requires ``estimator="robust"``. These topics come first, are
        labelled with their set's name, and count towards `n_topics`. Their top genes may differ
        from the set. A set that the counts do not support gets no topic, and is listed in a
        warning and in ``params["unsupported_sets"]``.
    $layer, $use_raw, $allow_fractional, $mask_var
        A mask that is True for every gene disables the checks for outer joins and droplets.
    batch_key
        A column of ``obs``, or several whose combinations are the batches. Each gene gets a factor
        per batch, so that the batches share topics. These factors also absorb biological effects
        common to all cells of a batch, except in a topic's marker genes.
    init
        ``"spectral"``, which also searches among local optima; ``"topicscore"``; ``"random"``; a
        column of ``obs`` with clusters; topic proportions, cells x topics; or the key of a stored
        fit to resume, whose settings (except `max_iter`) become this call's defaults. Given topics
        keep their order and labels.
    n_init
        The number of initialisations, up to 100. The best fit is kept, and each topic gets a
        ``stability``: its mean correlation, over the cells, with its match in the other fits.
    max_iter
        The maximum number of iterations after initialisation.
    tol
        Stop when the objective's relative increase is below this over ten iterations, or over three
        while the increases fall quickly. By default 5e-6, or 3e-7 for ``"mle"``.
    checkpoint, checkpoint_seconds
        A file in which to save the fit, and the interval. If the file exists, the fit resumes from
        it; a checkpoint of other data or settings raises an error.
    $rng, $n_jobs
        It does not change the result.
    $key_added, $copy

    Returns
    -------
    anndata.AnnData or None
        The copy if `copy`, else None. Sets:

        ``obsm[key_added]``
            Topic proportions: a table with the columns ``k1``, ``k2`` and so on, by decreasing
            total. Rows sum to 1, or are NaN for a cell with no counts.
        ``obsm[f"X_{key_added}"]``
            The same as a plain array, for scanpy's functions.
        ``varm[key_added]``
            Gene probabilities. Columns sum to 1; a masked or empty gene has 0.
        ``obs[f"{key_added}_size_factor"]``, ``obs[f"{key_added}_fit"]``
            The scale from proportions to Poisson loadings, and the id of the fit.
        ``var[f"{key_added}_genes"]``
            The genes that the model covers.
        ``var[f"{key_added}_weight"]``
            With the robust estimator, the weight of each gene's counts.
        ``obs[f"{key_added}_batch"]``, ``varm[f"{key_added}_batch_factors"]``
            With `batch_key`: each cell's batch, and the genes x batches factors.
        ``uns[key_added]``
            ``loglik``, ``converged``, ``progress``, ``params``, and ``topics`` with each topic's
            label, colour and stability. Any warnings about the data are in ``params["warnings"]``.
        ``uns["select_n_topics"]``
            If the number of topics was chosen, the scores of the candidates.

    Examples
    --------
    >>> import sctopics as st
    >>> adata = st.datasets.pbmc68k_counts()
    >>> st.tl.fit_topics(adata, 6)
    >>> adata.obsm["topics"].shape
    (700, 6)
    """
    check_writable(adata, key_added, "fit", copy=copy)
    check_choice("estimator", estimator, ESTIMATORS)
    if gene_sets is not None and estimator != "robust":
        raise ValueError(f"gene_sets requires estimator='robust', got estimator={estimator!r}.")
    solver = create_solver_options(max_iter, DEFAULT_TOLERANCES[estimator] if tol is None else tol)
    request = FitRequest(
        init=resolve_init(adata, init),
        rng=rng,
        n_init=n_init,
        gene_sets=_read_gene_sets(adata, gene_sets, mask_var, n_topics),
        checkpoint=checkpoint,
        checkpoint_seconds=checkpoint_seconds,
    )
    if n_topics is None and isinstance(request.init, str):
        check_writable(adata, "select_n_topics", "tl.select_n_topics", copy=copy)
    else:
        n_topics = resolve_rank(request.init, n_topics, 2)

    with use_threads(n_jobs):
        source, selection = CountsSource(layer, use_raw, allow_fractional), None
        data = FitInput.from_anndata(adata, source, mask_var, batch_key, estimator)
        if n_topics is None:
            selection = compute_selection(data, None, estimator, MAX_CELLS, rng)
            n_topics = int(selection["recommended"])
            logger.info(
                f"Fitting {n_topics} topics, as chosen on held-out counts; pl.select_n_topics "
                "shows why."
                if n_topics > 1
                else "Fitting a single topic, since more do not predict held-out counts any better."
            )
        options = FitOptions(rank=n_topics, estimator=estimator, solver=solver)
        fit = run_fit(data, request, Model(), options)
    if unsupported := fit.params.get("unsupported_sets"):
        warn_user(
            f"The counts do not support the gene sets {format_names(unsupported)}: their genes are "
            "not correlated across cells. They get no topic."
        )
    params = fit.params | {"n_topics_chosen": selection is not None}
    fit = replace(fit, params=params, selection=selection, topic_scales=None)
    return store_fit(adata, fit, key_added, copy, expect_convergence=solver.tol > 0)


def _read_gene_sets(
    adata: AnnData, gene_sets: GeneSets | None, mask_var: Any, n_topics: int | None
) -> dict[str, Integers]:
    """Return each set's genes of positive weight, as indices into adata.var."""
    if gene_sets is None:
        return {}
    matched = match_gene_sets(adata, gene_sets, mask=resolve_mask(adata, mask_var))
    max_sets = MAX_TOPICS if n_topics is None else check_n_topics(n_topics, 2)
    if len(matched) > max_sets:
        raise ValueError(
            f"gene_sets has {len(matched):,} sets, and each may need a topic, but n_topics="
            f"{n_topics} allows {max_sets}. Raise n_topics, or pass fewer sets. "
            "tl.annotate_topics takes whole collections."
        )
    if reserved_names := [name for name in matched if re.fullmatch(r"k\d+", name)]:
        raise ValueError(
            f"The gene sets {format_names(reserved_names)} are named like topics' ids. Rename them."
        )
    return {name: genes[weights > 0] for name, (genes, weights) in matched.items()}
