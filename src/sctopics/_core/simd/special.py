"""Special functions for kernels."""

from math import log, pi

from ..types import Floats
from .jit import inlined
from .vector import fma, maximum, minimum, splat

_HALF_LOG_TAU = log(2 * pi) / 2


@inlined
def _compute_reduced_expm1(value: Floats) -> Floats:
    """Return exp(value / 64) - 1 by its Taylor series, with `value` clipped to [-20, 20]."""
    x = minimum(maximum(value, splat(-20)), splat(20)) * splat(1 / 64)
    return x * fma(x, fma(x, fma(x, splat(1 / 24), splat(1 / 6)), splat(0.5)), splat(1))


@inlined
def exp(value: Floats) -> Floats:
    """Return the exponential of a vector."""
    result = _compute_reduced_expm1(value) + splat(1)
    for _ in range(6):
        result *= result
    return result


@inlined
def expm1(value: Floats) -> Floats:
    """Return exp(value) - 1, without cancellation."""
    result = _compute_reduced_expm1(value)
    for _ in range(6):
        result *= result + splat(2)  # From exp(x) - 1 to exp(2 x) - 1.
    return result


@inlined
def digamma_and_lgamma(x: float) -> tuple[float, float]:
    """Return digamma(x) and lgamma(x) by Stirling's series, after a recurrence if x < 6."""
    digamma = lgamma = 0.0
    if x < 6:
        # x (x + 1) ... (x + 5), and its derivative.
        y = x * (x + 5)
        product = y * (y + 4) * (y + 6)
        digamma, lgamma = -(2 * x + 5) * (y * (3 * y + 20) + 24) / product, -log(product)
        x += 6
    logarithm, inverse = log(x), 1 / x
    z = inverse * inverse
    series = 1 / 12 - z * (1 / 120 - z * (1 / 252 - z * (1 / 240 - z / 132)))
    digamma += logarithm - inverse / 2 - z * series
    series = 1 / 12 - z * (1 / 360 - z * (1 / 1260 - z * (1 / 1680 - z / 1188)))
    return digamma, lgamma + (x - 0.5) * logarithm - x + _HALF_LOG_TAU + inverse * series
