"""Solving for the loadings while the factors are fixed."""

import numpy as np

from ..backends import get_backend
from ..backends.protocol import Backend, FactorState, RowLossTerms
from ..matrix.counts import Block, Counts
from ..matrix.packing import SortedRows
from ..model.model import Model
from ..types import Floats, Integers
from .variational_cells import infer_cell_posteriors

#: The tolerance of a solution that only initialises another, and its steps without penalties.
_INITIAL_TOL, _N_UNPENALIZED_STEPS = 1e-2, 3
#: A variational step is far cheaper than a Newton step, and makes less progress.
_VARIATIONAL_STEPS_PER_NEWTON_STEP = 5


def solve_loadings(
    counts: Counts,
    model: Model,
    factors: Floats,
    *,
    initial: Floats | None = None,
    tol: float = 1e-5,
    max_steps: int = 200,
) -> Floats:
    """Return the cells' loadings, with each topic's fraction of a cell accurate to about `tol`.

    Genes whose factors are all 0 are excluded. For LDA, the loadings are the parameters of each
    cell's Dirichlet posterior.
    """
    if (priors := model.dirichlet_priors) is None:
        return _minimize_loss(counts, model, factors, initial, tol, max_steps)
    loadings = _minimize_loss(counts, model, factors, initial, _INITIAL_TOL, max_steps)
    topic_counts = loadings * factors.sum(axis=0)
    max_steps *= _VARIATIONAL_STEPS_PER_NEWTON_STEP
    return infer_cell_posteriors(counts, priors, factors, topic_counts, tol, max_steps)


def _minimize_loss(
    counts: Counts,
    model: Model,
    factors: Floats,
    initial: Floats | None,
    tol: float,
    max_steps: int,
) -> Floats:
    backend, weights = get_backend(counts), model.float32_weights
    linear_terms = model.compute_cell_linear_terms(factors)
    codes, totals = model.get_level_codes(counts.shape[0]), counts.cell_totals
    included_weights = np.where(factors.any(axis=1), weights if len(weights) else 1.0, 0)
    if counts.gene_totals[included_weights != 1].any():
        totals = counts.compute_weighted_totals(included_weights)
    # Each block supplies its own `term_indices` and `totals`.
    terms = RowLossTerms(
        np.maximum(linear_terms, 1e-20), codes[:0], totals[:0], column_weights=weights,
        penalties=model.compute_penalty_parameters("cells", factors),
    )  # fmt: skip
    states = [
        (totals[span], codes[span], None if initial is None else initial[span])
        for span in counts.block_slices
    ]
    genes = backend.create_state(factors)
    blocks, _ = counts.map_reduce_blocks(
        _solve_block, states, backend, genes, terms, tol, max_steps
    )
    # A topic with no probability on these genes is not identifiable, and gets 0.
    return np.concatenate(counts.gather_states(blocks)) * (linear_terms > 0)[codes]


def _solve_block(
    block: Block,
    cells: tuple[Floats, Integers, Floats | None],
    total: None,
    backend: Backend,
    genes: FactorState,
    terms: RowLossTerms,
    tol: float,
    max_steps: int,
) -> tuple[Floats, None]:
    totals, codes, initial = cells
    rows = SortedRows(block.by_cell, block.cell_order)
    terms, penalties = terms._replace(penalties=()), terms.slice_penalties(block.cells)
    terms = terms._replace(term_indices=codes, totals=totals)
    if initial is None and penalties:
        # A penalised loss need not be convex, so the likelihood selects the local minimum.
        initial = backend.solve_rows(rows, genes, terms, None, _INITIAL_TOL, _N_UNPENALIZED_STEPS)
    terms = terms._replace(penalties=penalties)
    return backend.solve_rows(rows, genes, terms, initial, tol, max_steps), None
