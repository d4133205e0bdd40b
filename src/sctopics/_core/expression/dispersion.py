"""Each gene's dispersion a, in var(x) = m + a m^2, with information shared between genes.

The squared residuals of a gene, over what they would be at the dispersion of similarly expressed
genes, are taken as a scaled chi-square variable. Its scale gets an inverse chi-square prior whose
degrees of freedom are found by the moments of the logarithm, as in limma and edgeR's
quasi-likelihood tests. The prior's degrees of freedom then add to the gene's own.
"""

from typing import NamedTuple

import numpy as np
from scipy.special import digamma, polygamma

from ..types import Floats

#: The trend has at most this many bins of expression, each of at least this many genes: enough
#: to give a bin's typical variance to about a tenth from two degrees of freedom each.
_MAX_BINS, _GENES_PER_BIN = 12, 200
#: The minimum ratio of a variance to Poisson's, which keeps its logarithm finite.
_MIN_VARIANCE_RATIO = 0.1


class ResidualMoments(NamedTuple):
    """Each gene's weighted squared residuals, over the weighted sum of its squared means."""

    observed: Floats
    #: The expectation under Poisson noise. The difference estimates the dispersion.
    poisson: Floats
    df: Floats

    @classmethod
    def from_sums(
        cls, squares: Floats, means: Floats, topic_squares: Floats, topic_df: Floats, df: Floats
    ) -> ResidualMoments:
        """Combine the sums over cells of w (x - m)^2, of w (1 - h) m and of w (1 - h) m^2.

        The last is given per topic, in `topic_squares`. A gene of one rare topic has only that
        topic's `topic_df`, so the degrees of freedom are combined by Satterthwaite's rule.
        """
        total = topic_squares.sum(axis=1) + 1e-300
        fractions = topic_squares / total[:, None]
        effective_df = 1 / ((fractions**2 / np.maximum(topic_df, 0.5)).sum(axis=1) + 1e-12)
        return cls(np.maximum(squares, 0) / total, means / total, np.minimum(effective_df, df))

    @property
    def dispersions(self) -> Floats:
        """Each gene's estimate from its own counts."""
        return np.maximum(self.observed - self.poisson, 0)


class ShrunkDispersions(NamedTuple):
    """Each gene's dispersion and its degrees of freedom, and the trend at high expression."""

    values: Floats
    df: Floats
    common: float


def shrink_dispersions(residuals: ResidualMoments) -> ShrunkDispersions:
    """Shrink each gene's variance towards that of similarly expressed genes."""
    observed, poisson, df = residuals
    observed = np.maximum(observed, _MIN_VARIANCE_RATIO * poisson)
    log_variances = np.log(observed) - digamma(df / 2) + np.log(df / 2)
    # Noise in the rates lowers a gene's effective df, by up to a fifth with four samples, which
    # would hide the variance between genes.
    sampling_variances = polygamma(1, np.minimum(1.25 * df, df.max()) / 2)
    log_poisson = np.log(poisson)
    n_bins = int(np.clip(len(observed) // _GENES_PER_BIN, 1, _MAX_BINS))
    bins = np.array_split(np.argsort(log_poisson, kind="stable"), n_bins)
    centres = [log_poisson[genes].mean() for genes in bins]

    trend = [_solve_mean_dispersion(log_variances[genes], poisson[genes]) for genes in bins]
    expected = poisson + np.interp(log_poisson, centres, trend)
    deviations = (log_variances - np.log(expected)) ** 2 - sampling_variances
    # Soft-threshold each bin's variance between genes towards the overall one. Bound it below by
    # its standard error, or chance agreement would give the trend infinite df.
    overall_variance, prior_variances = deviations.mean(), []
    for genes in bins:
        error = 2 * sampling_variances[genes].mean()
        excess = deviations[genes].mean() - overall_variance
        excess = np.sign(excess) * max(abs(excess) - 2 * error / np.sqrt(len(genes)), 0)
        prior_variances.append(max(overall_variance + excess, error / np.sqrt(len(observed))))
    # Solves trigamma(prior_df / 2) = prior variance, to within 7% for prior_df > 1.
    prior_df = 1 + 2 / np.interp(log_poisson, centres, prior_variances)
    scale = expected * np.exp(digamma(prior_df / 2) - np.log(prior_df / 2))
    shrunk = (prior_df * scale + df * observed) / (prior_df + df)
    # Shrink a high variance by at most one standard error.
    shrunk = np.maximum(shrunk, observed / (1 + np.sqrt(2 / df)))
    return ShrunkDispersions(np.maximum(shrunk - poisson, 0), prior_df + df, trend[0])


def _solve_mean_dispersion(log_variances: Floats, poisson: Floats) -> float:
    """Return the a at which log(poisson + a) has the mean of `log_variances`, or 0."""
    dispersion, target = 0.0, log_variances.mean()
    # The mean is concave in a, so Newton's steps rise to the root without passing it.
    for _ in range(50):
        variances = poisson + dispersion
        if (shortfall := target - np.log(variances).mean()) < 1e-6:
            break
        dispersion += shortfall / (1 / variances).mean()
    return dispersion
