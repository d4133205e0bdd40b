"""From the changes of one contrast to the columns of its table, as genes x topics arrays."""

from collections.abc import Iterator
from itertools import product
from typing import Any, NamedTuple

import numpy as np
from scipy.special import log_ndtr

from ..types import Floats, Integers, Mask
from .ash import MixturePrior, compute_svalues, fit_prior, shrink_effects
from .contrasts import NULL, LogFoldChanges

#: The lfsr below which a gene counts as upregulated when priors are fitted. False positives would
#: bias the prior, so it is well below the usual threshold.
_MAX_RAISED_LFSR = 0.001
_UNTESTED_VALUES = {"lfc": 0.0, "z": 0.0, "lfsr": 1.0, "svalue": 1.0}

#: A shrinkage prior's topic (None for all), and whether it is for that topic's upregulated genes.
type PriorKey = tuple[int | None, bool]


class ContrastColumns(NamedTuple):
    """The result columns of one contrast."""

    values: dict[str, Floats]
    #: The topic compared with, or `NULL`.
    versus: Integers
    is_tested: Mask
    priors: dict[PriorKey, MixturePrior]


def build_columns(
    changes: LogFoldChanges, rates: Floats, null_rates: Floats, contrast: int
) -> ContrastColumns:
    """Return the columns before shrinkage. An untested change has z = 0 and a p-value of 1."""
    versus, z = changes.versus, changes.lfc / changes.errors
    other_rates = np.take_along_axis(rates, versus, axis=1)
    values = {
        "lfc": changes.lfc,
        "z": z,
        "lfc_mle": np.log2(rates / np.where(versus == NULL, null_rates[:, None], other_rates)),
        "lfc_unshrunk": changes.lfc,
        "lower": changes.lower,
        "upper": changes.upper,
        "neg_log10_pvalue": np.abs(log_ndtr(-np.abs(z)) - np.log(0.5)) / np.log(10),
    }
    is_tested = np.isfinite(changes.errors) & (np.arange(z.shape[1]) != contrast)
    return ContrastColumns(values, versus, is_tested, {})


def _compute_fdr(pvalues: Floats, errors: Floats, prior: MixturePrior) -> Floats:
    """Return Benjamini and Hochberg's rates, times the prior fraction of undetectable effects.

    They bound the s-values below. A unimodal prior expects small effects beside the large ones, and
    where there are none, its s-values are as little as half the error rate.
    """
    from scipy.stats import false_discovery_control

    null_fraction = prior.weight[prior.sd < np.quantile(errors, 0.1)].sum()
    return min(null_fraction, 1) * false_discovery_control(pvalues)


def _iterate_prior_groups(is_tested: Mask, raised: Mask | None) -> Iterator[tuple[PriorKey, Any]]:
    """Yield the key of each prior and the indices of its tests. Without `raised` there is one."""
    if raised is None:
        yield (None, False), is_tested.nonzero()
        return
    for topic, is_raised in product(range(is_tested.shape[1]), (False, True)):
        genes = np.flatnonzero(is_tested[:, topic] & (raised[:, topic] == is_raised))
        yield (topic, is_raised), (genes, topic)


def shrink_columns(
    columns: ContrastColumns, errors: Floats, null: ContrastColumns | None, *, calibrated: bool
) -> ContrastColumns:
    """Shrink ``lfc`` and ``z``, and add ``lfsr`` and ``svalue``.

    Calibrated inference has a point mass, so that a null effect counts as an error, and one prior
    per topic, so that strong topics do not inflate a weak one's significance. Given the shrunk
    `null` contrast, a topic's upregulated genes get a separate prior: a far larger fraction of them
    than of all genes is specific to the topic.
    """
    lfc, is_tested = columns.values["lfc"], columns.is_tested
    priors: dict[PriorKey, MixturePrior] = {}
    shrunk = {key: np.full(lfc.shape, value) for key, value in _UNTESTED_VALUES.items()}
    raised = np.zeros(lfc.shape, bool)
    if null is not None:
        raised = (null.values["lfsr"] < _MAX_RAISED_LFSR) & (null.values["lfc"] > 0)
    for key, indices in _iterate_prior_groups(is_tested, raised if calibrated else None):
        if len(indices[0]):
            estimates = lfc[indices], errors[indices]
            priors[key] = fit_prior(*estimates, point_mass=calibrated)
            mean, sd, lfsr = shrink_effects(*estimates, priors[key])
            shrunk["lfc"][indices], shrunk["z"][indices] = mean, mean / np.where(sd > 0, sd, 1)
            shrunk["lfsr"][indices], shrunk["svalue"][indices] = lfsr, compute_svalues(lfsr)
            if calibrated:
                pvalues = 10 ** -columns.values["neg_log10_pvalue"][indices]
                fdr = _compute_fdr(pvalues, errors[indices], priors[key])
                shrunk["svalue"][indices] = np.maximum(shrunk["svalue"][indices], fdr)
    return columns._replace(values=columns.values | shrunk, priors=priors)
