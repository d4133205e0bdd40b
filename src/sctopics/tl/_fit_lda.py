"""Latent Dirichlet allocation."""

from dataclasses import replace

import pandas as pd
from anndata import AnnData
from numpy.typing import ArrayLike

from .._arguments import check_integer, check_positive_values
from .._core.fit.lda import bound_empty_gene_prior
from .._core.fit.options import FitOptions
from .._core.model.model import DirichletPriors, Model
from .._core.simd.threads import use_threads
from .._core.solvers.solver import SolverOptions
from .._core.types import Floats, Seed
from .._docstrings import fill_docstring
from .._store import CountsSource, check_writable, read_var_column
from ._fit_input import FitInput
from ._fitting import FitRequest, create_solver_options, run_fit, store_fit
from ._initial_values import resolve_init, resolve_rank
from ._resuming import inherit_settings
from ._table_alignment import align_rows

#: The initial maximum-likelihood fit only has to select the local optimum.
_INITIAL_SOLVER = SolverOptions(max_iter=100, tol=1e-4)
#: Outside this range the bound's terms cancel too closely for float64.
_MIN_PRIOR, _MAX_PRIOR = 1e-8, 1e8


@inherit_settings("lda")
@fill_docstring
def fit_lda(
    adata: AnnData,
    n_topics: int | None = None,
    *,
    alpha: ArrayLike | None = None,
    eta: ArrayLike | str | None = None,
    layer: str | None = None,
    use_raw: bool = False,
    mask_var: str | ArrayLike | None = None,
    allow_fractional: bool = False,
    init: str | ArrayLike = "spectral",
    n_init: int = 1,
    max_iter: int = 1000,
    tol: float = 1e-5,
    rng: Seed = 0,
    n_jobs: int | None = None,
    key_added: str = "topics",
    copy: bool = False,
) -> AnnData | None:
    """Fit latent Dirichlet allocation by variational inference.

    This is the model of :func:`fit_topics` with Dirichlet priors, which matter for cells and
    genes with few counts. Posterior means are stored where :func:`fit_topics` stores its
    estimates, so that every other function works on the result.

    Parameters
    ----------
    adata
        Raw counts: in memory, backed, lazy or in Dask.
    n_topics
        The number of topics, from 2 to 256. Optional if `init` provides the topics.
    alpha
        The prior of the topic proportions: one number, or one per topic. By default
        ``1 / n_topics``. Topics are numbered by decreasing total proportion, unless their
        priors differ: then ``alpha[0]`` belongs to ``k1``, and so on.
    eta
        The prior of the gene probabilities: one number, one per gene of `adata`, or a column of
        ``var``. By default ``1 / n_topics``. Both priors may range from 1e-8 to 1e8. Genes with no
        counts share a bounded prior, so that their number does not change the topics.
    $layer, $use_raw, $mask_var, $allow_fractional
    init, n_init
        As in :func:`fit_topics`, for the maximum-likelihood fit that initialises LDA. From a
        stored fit, only the choice of counts and genes is inherited.
    max_iter
        The maximum number of variational iterations, after that fit.
    tol
        Stop when the bound's relative increase over ten iterations is below this.
    $rng, $n_jobs
        It does not change the result.
    $key_added, $copy

    Returns
    -------
    anndata.AnnData or None
        The copy if `copy`, else None. Sets:

        ``obsm[key_added]``, ``varm[key_added]``
            Posterior means of the topic proportions (NaN for a cell with no counts) and of the
            gene probabilities (0 for a masked gene; positive for one with no counts).
        ``obsm[f"{key_added}_posterior"]``, ``varm[f"{key_added}_posterior"]``
            The parameters of their Dirichlet posteriors.
        ``obs[f"{key_added}_size_factor"]``, ``obs[f"{key_added}_fit"]``
            Each cell's total, and the id of the fit.
        ``var[f"{key_added}_genes"]``, ``var[f"{key_added}_eta"]``
            The genes that the model covers, and their prior.
        ``uns[key_added]``
            ``alpha``; ``bound``, the lower bound on the log-probability of the counts given each
            cell's total, with all constants; ``progress``, with the bound per iteration;
            ``loglik`` at the posterior means; ``params``, ``topics`` and ``converged``.

    Examples
    --------
    >>> import sctopics as st
    >>> adata = st.datasets.pbmc68k_counts()
    >>> st.tl.fit_lda(adata, 5, alpha=0.5)
    >>> adata.uns["topics"]["progress"]["bound"].is_monotonic_increasing
    True
    """
    check_writable(adata, key_added, "fit", copy=copy)
    request = FitRequest(init=resolve_init(adata, init), rng=rng, n_init=n_init)
    rank = resolve_rank(request.init, n_topics, 2)
    variational_solver = create_solver_options(check_integer("max_iter", max_iter), tol)
    options = FitOptions(rank=rank, solver=_INITIAL_SOLVER, variational_solver=variational_solver)
    if isinstance(eta, str):
        eta = read_var_column(adata, eta)
    elif isinstance(eta, pd.Series):
        eta = align_rows(eta, adata.var, "eta", "genes")
    alphas = _check_prior("alpha", 1 / rank if alpha is None else alpha, rank, "topic")
    etas = _check_prior("eta", 1 / rank if eta is None else eta, adata.n_vars, "gene")
    with use_threads(n_jobs):
        source = CountsSource(layer, use_raw, allow_fractional)
        data = FitInput.from_anndata(adata, source, mask_var, None, "mle")
        etas = bound_empty_gene_prior(etas[data.gene_mask], data.counts.gene_totals, rank)
        fit = run_fit(data, request, Model(dirichlet_priors=DirichletPriors(alphas, etas)), options)
    del fit.params["estimator"], fit.params["batch_key"]
    return store_fit(adata, replace(fit, topic_scales=None), key_added, copy)


def _check_prior(name: str, value: ArrayLike, length: int, unit: str) -> Floats:
    values = check_positive_values(name, value, length, unit)
    if values.min() < _MIN_PRIOR or values.max() > _MAX_PRIOR:
        raise ValueError(f"{name} must lie between {_MIN_PRIOR:g} and {_MAX_PRIOR:g}.")
    return values
