"""Selection of the number of topics."""

from collections.abc import Iterable, Sequence
from typing import Any, Literal

import numpy as np
import pandas as pd
from anndata import AnnData
from numpy.typing import ArrayLike

from .._arguments import check_choice, check_integer, warn_user
from .._core.fit.options import Estimator
from .._core.fit.selection import select_rank
from .._core.fit.subsampling import sample_without_replacement
from .._core.model.model import Model
from .._core.progress import logger, show_progress
from .._core.screening.duplicates import find_duplicate_cells
from .._core.simd.threads import use_threads
from .._core.types import Seed
from .._docstrings import fill_docstring
from .._store import CountsDigest, CountsSource, check_writable, write_selection
from ._fit_input import FitInput, check_n_topics
from ._fitting import serialize_seed
from ._model import ESTIMATORS, create_offset

MAX_CELLS = 50_000


@fill_docstring
def select_n_topics(
    adata: AnnData,
    candidates: Iterable[int] | None = None,
    *,
    estimator: Literal["robust", "mle"] = "robust",
    layer: str | None = None,
    use_raw: bool = False,
    mask_var: str | ArrayLike | None = None,
    allow_fractional: bool = False,
    batch_key: str | Sequence[str] | None = None,
    max_cells: int = MAX_CELLS,
    rng: Seed = 0,
    n_jobs: int | None = None,
    key_added: str = "select_n_topics",
    copy: bool = False,
) -> AnnData | None:
    """Score numbers of topics on held-out counts, and recommend one.

    Topics are fitted to each half of the cells, with duplicated cells counted once. In the other
    half they predict each quarter of the genes from the remaining genes. So a topic improves the
    score only if it captures correlations between genes in unseen cells, which independent noise
    does not, however overdispersed. The recommendation is the smallest candidate within two
    standard errors of the best. Real data often contain many small programs, so treat it as an
    upper bound: fewer topics can be easier to interpret.

    Parameters
    ----------
    adata
        Raw counts.
    candidates
        Two or more numbers of topics, such as ``range(2, 21)``. 1 stands for no structure. By
        default from 1 upwards. While the largest scores best, larger ones are added, up to 64.
    estimator, layer, use_raw, mask_var, allow_fractional, batch_key
        As in :func:`fit_topics`.
    max_cells
        The maximum number of cells, sampled at random. More cells support more topics.
    key_added
        The key under which the result is stored.
    $copy, $rng, $n_jobs
        It does not change the result.

    Returns
    -------
    anndata.AnnData or None
        The copy if `copy`, else None. Sets ``uns[key_added]``, with ``recommended``,
        ``params`` and a ``table``:

        ``n_topics``
            The candidate.
        ``heldout_loglik``
            The log-likelihood of the held-out counts, summed over the cells. Abundant genes are
            downweighted, since their counts are overdispersed.
        ``heldout_se``
            The standard error of its difference from the best candidate's.
        ``stability``
            From 0 to 1: how well the topics of the two halves agree, on average.

    Examples
    --------
    >>> import sctopics as st
    >>> adata = st.datasets.simulate_lda(400, 200, 4)
    >>> st.tl.select_n_topics(adata, range(2, 8))
    >>> adata.uns["select_n_topics"]["recommended"]
    4
    """
    check_writable(adata, key_added, "tl.select_n_topics", copy=copy)
    check_choice("estimator", estimator, ESTIMATORS)
    values = candidates if isinstance(candidates, Iterable) else []
    ranks = sorted({check_n_topics(candidate, 1) for candidate in values})
    if candidates is not None and len(ranks) < 2:
        raise ValueError(f"candidates must hold two or more numbers of topics, not {candidates!r}.")
    max_cells = check_integer("max_cells", max_cells, minimum=2 * max(ranks, default=2))
    with use_threads(n_jobs):
        source = CountsSource(layer, use_raw, allow_fractional)
        data = FitInput.from_anndata(adata, source, mask_var, batch_key, estimator)
        selection = compute_selection(data, ranks or None, estimator, max_cells, rng)
    for message in data.warnings:
        warn_user(message)
    adata = adata.copy() if copy else adata
    write_selection(adata, selection, key_added)
    return adata if copy else None


def compute_selection(
    data: FitInput, ranks: list[int] | None, estimator: Estimator, max_cells: int, rng: Seed
) -> dict[str, Any]:
    """Return the entry of `uns` that `select_n_topics` stores."""
    counts, max_rank = data.counts, 2 if ranks is None else ranks[-1]
    data.check_capacity(max_rank)
    is_distinct = (counts.cell_totals > 0) & ~find_duplicate_cells(counts)
    if (half_size := is_distinct.sum() // 2) < max_rank:
        raise ValueError(
            f"Each candidate is fitted to half of the {is_distinct.sum():,} distinct non-empty "
            f"cells, so none may be above {half_size}, got {max_rank}."
        )
    generator, model = np.random.default_rng(rng), Model(offset=create_offset(data))
    cells = sample_without_replacement(is_distinct.astype(float), max_cells, generator)
    with show_progress("Comparing numbers of topics"):
        selection = select_rank(counts, model, estimator, cells, ranks, generator)
    if selection.recommended == selection.n_topics[-1]:
        logger.warning(
            "The largest candidate, %d, predicts best, so the counts may support more topics. "
            "Pass larger candidates, or stop where pl.select_n_topics shows the gains level off.",
            selection.recommended,
        )
    params = data.source._asdict() | ({"warnings": data.warnings} if data.warnings else {})
    params |= {"estimator": estimator, "batch_key": data.batch_key, "max_cells": max_cells}
    batch_codes = None if data.batches is None else data.batches.codes
    return {
        "params": params | {"rng": serialize_seed(rng)},
        "table": pd.DataFrame(selection._asdict()).drop(columns="recommended"),
        "recommended": selection.recommended,
        "inputs": CountsDigest.from_counts(counts, data.gene_mask).hash_inputs(batch_codes),
    }
