"""The terms that penalties add to the loss of `LANES` rows. `derivatives` defines the symbols.

`terms` holds 3 x rank vectors: the negative part of the gradient, its positive part, and the
Hessian's diagonal. Both parts are non-negative, so that an EM step can use their ratio.
"""

from functools import reduce
from typing import NamedTuple

import numpy as np

from ...model.penalties import PSEUDOCOUNTS, SMALL_PROPORTION, SPARSITY, PenaltyParameters
from ...simd.jit import inlined
from ...simd.vector import LANES, fma, load, log, maximum, splat, store
from ...types import Floats, Integers
from .derivatives import TINY, add_vector


class PackedPenalties(NamedTuple):
    """A list of `PenaltyParameters` in one type, so that every list shares one compiled kernel."""

    #: Penalties x 3: the kind, and its first index in `constants` and column in `row_parameters`.
    layout: Integers = np.empty((0, 3), np.int64)
    constants: Floats = np.empty(0, np.float32)
    row_parameters: Floats = np.empty((0, 0), np.float32)


def pack_penalties(penalties: tuple[PenaltyParameters, ...]) -> PackedPenalties:
    """Concatenate the parameters."""
    if not penalties:
        return PackedPenalties()
    layout, n_constants, n_columns = [], 0, 0
    for kind, constants, row_parameters in penalties:
        layout.append((kind, n_constants, n_columns))
        n_constants, n_columns = n_constants + len(constants), n_columns + row_parameters.shape[1]
    tables = [penalty.row_parameters for penalty in penalties if penalty.row_parameters.size]
    return PackedPenalties(
        np.array(layout, np.int64),
        np.concatenate([penalty.constants for penalty in penalties]),
        # `reduce` does not copy a single table.
        reduce(lambda left, right: np.c_[left, right], tables or [penalties[0].row_parameters]),
    )


@inlined
def compute_penalty_terms(
    penalties: PackedPenalties,
    rows: Integers,
    values: Floats,
    linear: Floats,
    total: Floats,
    rank: int,
    workspace: Floats,
    terms: Floats,
) -> Floats:
    """Set `terms` to the sum over `penalties`, and return the penalty. `total` is c @ w."""
    layout, penalty = penalties.layout, splat(0)
    for offset in range(0, 3 * rank * LANES if len(layout) else 0, LANES):
        store(terms, offset, splat(0))
    for index in range(len(layout)):
        kind, constants, first = layout[index, 0], penalties.constants, layout[index, 1]
        if kind == SPARSITY:
            penalty += _add_sparsity_terms(values, linear, total, constants[first], rank, terms)
        elif kind == PSEUDOCOUNTS:
            _load_row_parameters(penalties.row_parameters, rows, layout[index, 2], rank, workspace)
            penalty += _add_pseudocount_terms(values, workspace, constants, first, rank, terms)
    return penalty


@inlined
def _load_row_parameters(
    row_parameters: Floats, rows: Integers, first_column: int, rank: int, out: Floats
) -> None:
    for lane in range(LANES):
        row = np.uint64(rows[lane])
        for topic in range(rank):
            parameter = row_parameters[row, np.uint64(first_column + topic)]
            out[np.uint64(topic * LANES + lane)] = parameter


@inlined
def _add_sparsity_terms(
    values: Floats, linear: Floats, total: Floats, sparsity: float, rank: int, terms: Floats
) -> Floats:
    """Add `SparsityPenalty`. It is concave, so its tangent majorises it and the curvature is 0."""
    penalty = soft_topic_count = splat(0)
    size, scale = rank * LANES, splat(sparsity) / total
    for offset in range(0, size, LANES):
        proportion = load(values, offset) * load(linear, offset) / total
        shifted = proportion + splat(SMALL_PROPORTION)
        penalty += log(shifted * splat(1 / SMALL_PROPORTION))
        soft_topic_count += proportion / shifted
        add_vector(terms, size + offset, scale * load(linear, offset) / shifted)
    for offset in range(0, size, LANES):
        add_vector(terms, offset, scale * load(linear, offset) * soft_topic_count)
    return penalty * splat(sparsity)


@inlined
def _add_pseudocount_terms(
    values: Floats, pseudocounts: Floats, scales: Floats, first: int, rank: int, terms: Floats
) -> Floats:
    """Add `PseudocountPenalty`, with s from ``scales[first]`` on and the curvature of -a log(w)."""
    penalty = pseudocount_sum = splat(0)
    size, scaled_sum = rank * LANES, splat(TINY)
    for topic in range(rank):
        scaled_sum = fma(load(values, topic * LANES), splat(scales[first + topic]), scaled_sum)
        pseudocount_sum += load(pseudocounts, topic * LANES)
    for topic in range(rank):
        offset = topic * LANES
        value, count = maximum(load(values, offset), splat(1e-15)), load(pseudocounts, offset)
        positive_part = pseudocount_sum * splat(scales[first + topic]) / scaled_sum
        penalty -= count * log(value * positive_part / maximum(count, splat(TINY)))
        add_vector(terms, offset, count / value)
        add_vector(terms, size + offset, positive_part)
        add_vector(terms, 2 * size + offset, count / (value * value))
    return penalty
