"""Projection of new cells onto the fixed topics of a reference."""

from collections.abc import Sequence
from dataclasses import replace
from functools import lru_cache, partial

import numpy as np
import pandas as pd
from anndata import AnnData
from numpy.typing import ArrayLike

from .._arguments import check_integer, check_number, format_names, warn_user
from .._core.fit.options import DEFAULT_TOLERANCES, FitOptions
from .._core.fit.projection import Query, project_counts
from .._core.matrix.counts import Counts
from .._core.progress import logger, show_progress
from .._core.simd.threads import use_threads
from .._core.solvers.solver import SolverOptions
from .._core.types import Mask, Seed
from .._docstrings import fill_docstring
from .._input import read_counts, resolve_mask
from .._input._artifacts import read_groupings
from .._input._gene_names import match_gene_names
from .._store import CountsSource, Programs, check_writable, read_programs
from ._fit_input import check_n_topics, read_batches, serialize_batch_key
from ._fitting import serialize_seed, store_fit
from ._gene_overlap import check_numbered_genes, find_gene_overlap, report_overlap
from ._model import serialize_penalties
from ._projection import build_fit, build_reference

_EXTENSION_SOLVER = SolverOptions(tol=DEFAULT_TOLERANCES["robust"])


@fill_docstring
def project(
    adata: AnnData,
    reference: AnnData | pd.DataFrame,
    *,
    key: str = "topics",
    n_new_topics: int = 0,
    layer: str | None = None,
    use_raw: bool = False,
    mask_var: str | ArrayLike | None = None,
    allow_fractional: bool = False,
    batch_key: str | Sequence[str] | None = None,
    min_overlap: float = 0.1,
    rng: Seed = 0,
    n_jobs: int | None = None,
    key_added: str | None = None,
    copy: bool = False,
) -> AnnData | None:
    """Estimate the topic proportions of new cells, with the topics of a reference fixed.

    Genes are matched through ``var_names`` or identifier columns of ``var``, on either side. The
    model is conditioned on the shared genes, so a gene that `adata` lacks is unknown rather than
    zero, and the proportions stay comparable with the reference's. Genes that an outer join filled
    with zeros are excluded, and so are those in which the reference has no counts.

    The reference's gene weights and priors apply. If most abundant genes differ from the
    reference's, as with another protocol, their weights are lowered. If topics were merged, the
    cells are projected onto the topics as they were fitted, and then merged in the same way.

    Parameters
    ----------
    adata
        The new cells, with raw counts: in memory, backed, lazy or in Dask.
    reference
        An AnnData with a fit, whose counts are not needed; a result of
        :func:`sctopics.get.programs`; or a DataFrame in either orientation, such as cNMF's
        ``gene_spectra_tpm`` (programs x genes). A starCAT reference, in units of each gene's
        standard deviation, is detected and rescaled. NaN marks an unknown value, as in a table of
        each program's top genes. Such values are imputed, which is less accurate than a full table.
    key
        The reference's fit.
    n_new_topics
        The number of additional topics to fit to `adata`. They follow the reference's topics, in
        descending size. Not available for LDA.
    $layer, $use_raw, $mask_var, $allow_fractional
    batch_key
        The column, or columns, of ``adata.obs`` with each cell's batch. Its factors are estimated.
        A batch takes the factors of the reference's batch of the same name only if its counts agree
        with those. If the reference was fitted with batches and there are no new topics, the
        default is the reference's column, or else one batch for all cells, and names are matched
        only for cells of the reference. Not available for LDA.
    min_overlap
        The minimum fraction of the topics' gene probabilities in the shared genes.
        Lower it for a small panel of genes.
    $rng, $n_jobs
    key_added
        The name under which the result is stored. By default `key`.
    $copy

    $returns.copy
        Stores a complete fit, with the reference's topics and form:

        ``obsm[key_added]``
            The topic proportions (loadings, for Poisson NMF). NaN for a cell with no counts in
            the shared genes.
        ``varm[key_added]``
            The reference's values for the shared genes, and 0 for the others; then any new topics.
        ``obs[f"{key_added}_size_factor"]``, ``obs[f"{key_added}_fit"]``
            Each cell's expected total over all of the reference's genes, and the id of the fit.
        ``obs[f"{key_added}_misfit"]``
            Higher where the reference's topics explain a cell less well: its squared Pearson
            residuals per count, as far as other cells of `adata` share them. It finds a cell type
            that the reference lacks best when `adata` has 20 or more such cells.
        ``var[f"{key_added}_genes"]``
            The shared genes.
        ``uns[key_added]``
            The topics and the log-likelihood. ``params`` has the overlap: ``n_shared_genes``,
            ``n_reference_genes`` and the fraction ``overlap``.

    $examples.import
    >>> cells = st.datasets.pbmc68k_counts()
    >>> reference, query = cells[:600].copy(), cells[600:, ::-1].copy()
    >>> st.tl.fit_topics(reference, 5)
    >>> st.tl.project(query, reference)
    >>> query.obsm["topics"].shape
    (100, 5)
    """
    key_added = key if key_added is None else key_added
    check_writable(adata, key_added, "fit", copy=copy)
    min_overlap = check_number("min_overlap", min_overlap, high=1, closed=True)
    n_new_topics = check_integer("n_new_topics", n_new_topics, minimum=0)
    programs = read_programs(reference, key, count_gene_matches=partial(_count_gene_matches, adata))
    if adata is reference and key_added == key and not copy:
        raise ValueError(
            f"adata is the reference, so its fit {key!r} would be replaced. Pass another key_added."
        )
    check_n_topics(len(programs.fit.ids) + n_new_topics, 1)
    if programs.fit.posterior is not None and (batch_key is not None or n_new_topics):
        raise ValueError(
            f"LDA has no batch factors or new topics, got batch_key={batch_key!r} and "
            f"n_new_topics={n_new_topics}. Omit both, or fit the reference with tl.fit_topics."
        )
    has_batch_key = batch_key is not None
    # Batch factors would absorb a program of all cells, which a new topic should get instead.
    batches, batch_key = _resolve_batches(adata, programs, batch_key, inherit=not n_new_topics)
    shared = find_gene_overlap(adata, programs, resolve_mask(adata, mask_var), min_overlap)
    source = CountsSource(layer, bool(use_raw), bool(allow_fractional))

    @lru_cache(maxsize=2)
    def read_selection(selection: bytes) -> Counts:
        gene_mask = shared.select_genes(np.frombuffer(selection, bool)).query_mask
        return read_counts(adata, source, gene_mask=gene_mask, require_nonzero=True)

    def load_counts(is_selected: Mask) -> Counts:
        return read_selection(is_selected.tobytes())

    with use_threads(n_jobs), show_progress("Projecting"):
        is_observed = programs.is_observed[shared.reference_indices]
        counts = load_counts(is_observed)
        check_numbered_genes(adata, programs, shared.select_genes(is_observed), counts.gene_totals)
        # Batch names can coincide between studies, so by default only the fitted cells match them.
        digest = programs.fit.counts_digest
        match_batch_names = has_batch_key or digest is None or digest.contains_cells(counts)
        extension, params = None, dict(programs.fit.params)
        if n_new_topics:
            rank = _check_rank(load_counts(np.ones_like(is_observed)), programs, n_new_topics)
            estimator, solver = params.setdefault("estimator", "robust"), _EXTENSION_SOLVER
            generator = np.random.default_rng(rng)
            extension = FitOptions(rank=rank, estimator=estimator, solver=solver, rng=generator)
            params |= {"max_iter": solver.max_iter, "rng": serialize_seed(rng)}
        projection = project_counts(
            Query(load_counts, shared.reference_indices, read_groupings(adata)),
            build_reference(programs, batches, match_batch_names=match_batch_names),
            extension,
        )
        counts, is_zero_filled = load_counts(projection.is_used), projection.is_zero_filled
        fit = build_fit(
            projection, counts, shared.select_genes(projection.is_used), programs.fit, batches
        )

    if is_zero_filled.any():
        genes = adata.var_names[shared.select_genes(is_zero_filled).query_mask]
        message = (
            f"{len(genes):,} genes are 0 in all of a group of cells that should express them, as "
            f"after an outer join, and are excluded as unmeasured: {format_names(genes, 5)}."
        )
        logger.warning(message)
        params["warnings"] = [message]
    params |= report_overlap(
        programs, shared.select_genes(is_observed & ~is_zero_filled), min_overlap
    )
    params |= {"reference_id": programs.id, "batch_key": batch_key, "n_new_topics": n_new_topics}
    if n_new_topics or programs.raw_values is not None:
        params |= serialize_penalties(projection.model)[0]
        params.setdefault("estimator", "robust")
    if not fit.converged:
        warn_user(
            f"The fit of n_new_topics={n_new_topics} did not converge. Lower it, or change rng."
        )
    fit = replace(fit, source=source, params=params)
    return store_fit(adata, fit, key_added, copy, expect_convergence=False)


def _count_gene_matches(adata: AnnData, names: pd.Index) -> int:
    return int((match_gene_names(names, adata.var).query_codes >= 0).sum())


def _check_rank(counts: Counts, programs: Programs, n_new_topics: int) -> int:
    """Return the number of unmerged and new topics, or raise if `counts` are too few for it."""
    rank = len((programs.fit.unmerged or programs.fit).ids) + n_new_topics
    n_cells, n_genes = map(np.count_nonzero, (counts.cell_totals, counts.gene_totals))
    if rank > min(n_cells, n_genes):
        raise ValueError(
            f"n_new_topics={n_new_topics} gives {rank} topics, but only {n_cells:,} cells and "
            f"{n_genes:,} shared genes have counts. Lower n_new_topics, or project more cells."
        )
    return rank


def _resolve_batches(
    adata: AnnData, programs: Programs, batch_key: str | Sequence[str] | None, *, inherit: bool
) -> tuple[pd.Categorical | None, str | list[str] | None]:
    """Return each cell's batch and the `batch_key` to store, by default from the reference."""
    reference_key = programs.fit.params.get("batch_key")
    has_batches = reference_key is not None or programs.fit.batches is not None
    if batch_key is None and inherit and has_batches:
        if reference_key is None or not set(np.atleast_1d(reference_key)) <= set(adata.obs.columns):
            return pd.Categorical.from_codes(np.zeros(adata.n_obs, np.int8), ["query"]), None
        batch_key = reference_key
    if batch_key is None:
        return None, None
    return read_batches(adata, batch_key), serialize_batch_key(batch_key)
