"""Activations on vectors. Each takes the value and two per-channel parameters, and all but "constant" pass NaN on."""

import math
from collections.abc import Callable

from patchsweep.kernels.vector import Vector


def _polynomial(x: Vector, coefficients: list[float]) -> Vector:
    """Highest power first."""
    total = x.like(coefficients[0])
    for coefficient in coefficients[1:]:
        total = total.fma(x, coefficient)
    return total


def _split_exp(x: Vector) -> tuple[Vector, Vector]:
    """(p, q) with exp(x) = p + pq. Keeping q apart keeps exp(x) - 1 accurate near 0."""
    x = x.at_least(-87.0).at_most(87.0)
    halvings = (x * math.log2(math.e)).rounded()
    rest = halvings.fma(-(math.log(2) - 0.693359375), halvings.fma(-0.693359375, x))  # the first product is exact
    return halvings.power_of_two(), rest * _polynomial(rest, [1 / math.factorial(n) for n in range(7, 0, -1)])


def exp(x: Vector) -> Vector:
    power, rest = _split_exp(x)
    return (x < -87.0).choose(0.0, power.fma(rest, power))


def _expm1(x: Vector) -> Vector:
    power, rest = _split_exp(x)
    return power.fma(rest, power - 1)


def _log1p(x: Vector) -> Vector:
    """For x from 0 to 1, as 2 atanh(x / (2 + x))."""
    z = x / (x + 2)
    return z * _polynomial(z * z, [2 / n for n in range(15, 0, -2)])


def log(x: Vector) -> Vector:
    """For x of at least 1."""
    doublings = x.exponent()
    return doublings.fma(math.log(2), _log1p(x * (-doublings).power_of_two() - 1))


def _softplus(x: Vector, factor: Vector, threshold: Vector) -> Vector:
    return (x > threshold).choose(x, x.at_least(0) + _log1p(exp(-abs(x)))) * factor


def _mish(x: Vector) -> Vector:
    """tanh(log(1 + e)) = n / (n + 2), where n = e(e + 2)."""
    grown = exp(x.at_most(20.0))
    grown = grown * (grown + 2)
    return x * (grown / (grown + 2))


def _tanh(x: Vector) -> Vector:
    grown = _expm1(x + x)
    return grown / (grown + 2)


def _sigmoid(x: Vector) -> Vector:
    return (x < -87.0).choose(0.0, x.like(1) / (exp(-x) + 1))


def _gelu(x: Vector) -> Vector:
    """With the error function of Abramowitz and Stegun, formula 7.1.26, which is good to 1.5e-7."""
    t = x.like(1) / abs(x).fma(0.3275911 / math.sqrt(2), 1)
    series = _polynomial(t, [1.061405429, -1.453152027, 1.421413741, -0.284496736, 0.254829592, 0])
    tail = series * exp(x * x * -0.5) * 0.5
    return x * (x < 0).choose(tail, x.like(1) - tail)


ACTIVATIONS: dict[str, Callable[[Vector, Vector, Vector], Vector]] = {
    "identity": lambda x, _, __: x,
    "clamp": lambda x, low, high: x.at_least(low).at_most(high),
    "constant": lambda x, value, _: value,
    "threshold": lambda x, limit, value: ((x > limit) | x.either_is_nan(x)).choose(x, value),
    "square": lambda x, _, __: x * x,
    "sqrt": lambda x, _, __: x.sqrt(),
    "leaky": lambda x, slope, _: (x < 0).choose(x * slope, x),
    "elu": lambda x, below, above: (x > 0).choose(x * above, _expm1(x) * below),
    "tanh": lambda x, _, __: _tanh(x),
    "sigmoid": lambda x, _, __: _sigmoid(x),
    "silu": lambda x, _, __: x * _sigmoid(x),
    "gelu": lambda x, _, __: _gelu(x),
    "tanh_gelu": lambda x, _, __: x * _sigmoid(x * (x * x).fma(0.044715, 1) * math.sqrt(8 / math.pi)),
    "mish": lambda x, _, __: _mish(x),
    "softplus": _softplus,
    "softsign": lambda x, _, __: x / (abs(x) + 1),
    "hardswish": lambda x, _, __: x * x.fma(1 / 6, 0.5).at_least(0).at_most(1),
}
