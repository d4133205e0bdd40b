"""The contrasts: what a topic's rate is compared with."""

from typing import NamedTuple

from ..simd.jit import inlined
from ..simd.vector import LANES, absolute, compare_greater, fma, load, splat, store
from ..types import Floats, Integers

#: A contrast is one of these, or the index of a reference topic.
LEAST_EXTREME, NULL = -1, -2


class LogFoldChanges(NamedTuple):
    """One contrast before shrinkage, as genes x topics arrays. Changes are in log2."""

    lfc: Floats
    #: Standard errors, such that ``lfc / errors`` is the z-score. Infinite if untested.
    errors: Floats
    lower: Floats
    upper: Floats
    #: The topic compared with, or `NULL`.
    versus: Integers


@inlined
def compute_contrast(log_rates: Floats, rank: int, topic: int, contrast: int, out: Floats) -> None:
    """Set the topic's log-fold change in each draw, from log rates relative to the null."""
    n_draws = len(out)
    for offset in range(0, n_draws, LANES):
        change = log_rate = load(log_rates, topic * n_draws + offset)
        if contrast >= 0:
            change = log_rate - load(log_rates, contrast * n_draws + offset)
        elif contrast == LEAST_EXTREME:
            change = splat(1e3)
            for other in range(rank):
                if other != topic:
                    candidate = log_rate - load(log_rates, other * n_draws + offset)
                    is_nearer = compare_greater(absolute(change), absolute(candidate))
                    change = fma(is_nearer, candidate, (splat(1) - is_nearer) * change)
        store(out, offset, change)
