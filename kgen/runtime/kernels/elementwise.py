"""Functions of one value, in float32"""

import triton
import triton.language as tl


@triton.jit
def _relu(x):
    return tl.maximum(x, 0.0, propagate_nan=tl.PropagateNan.ALL)


@triton.jit
def _minimum(a, b):
    return tl.minimum(a, b, propagate_nan=tl.PropagateNan.ALL)


@triton.jit
def _maximum(a, b):
    return tl.maximum(a, b, propagate_nan=tl.PropagateNan.ALL)


@triton.jit
def _clamp(x, low, high):
    # Not tl.clamp: as in torch, `high` must win where the bounds cross.
    x = tl.maximum(x, low, propagate_nan=tl.PropagateNan.ALL)
    return tl.minimum(x, high, propagate_nan=tl.PropagateNan.ALL)


@triton.jit
def _sign(x):
    return tl.where(x > 0.0, 1.0, tl.where(x < 0.0, -1.0, 0.0))


@triton.jit
def _exp(x):
    # tl.exp loses bits as x grows, so take out a power of 2. Past these bounds, fp32
    # holds only 0 or inf.
    x = tl.clamp(x, -104.0, 89.0, propagate_nan=tl.PropagateNan.ALL)
    whole = tl.floor(x * 1.442695041)  # 1 / ln 2
    # ln 2 comes in two parts, the first so short that its product is exact.
    return tl.exp2(whole) * tl.exp(x - whole * 0.693359375 + whole * 2.12194440e-4)


@triton.jit
def _pow(base, exponent, FAST: tl.constexpr):
    base, exponent = tl.cast(base, tl.float32), tl.cast(exponent, tl.float32)
    size = tl.abs(base)
    # exp2 magnifies the logarithm's rounding, so an fp32 result needs a wider one.
    log = tl.log2(size if FAST else size.to(tl.float64))
    power = tl.exp2(exponent * log).to(tl.float32)
    power = tl.where(size == 1.0, 1.0, tl.where(exponent == 0.0, 1.0, power))
    # A negative base takes its sign from a whole exponent, and has no other power.
    whole = tl.where(tl.floor(0.5 * exponent) == 0.5 * exponent, power, -power)
    fractional = tl.where(size == float("inf"), power, float("nan"))
    signed = tl.where(tl.floor(exponent) == exponent, whole, fractional)
    return tl.where(base < 0.0, signed, power)


@triton.jit
def _tanh(x):
    # The formula cancels for |x| < 0.6, where a polynomial fitted to tanh stands in.
    x2 = x * x
    series = -0.33332597 + x2 * (0.13313115 + x2 * (-0.052211707 + x2 * 0.015612468))
    size = 1.0 - 2.0 / (1.0 + tl.exp(2.0 * tl.abs(x)))
    return tl.where(x2 < 0.36, x + x * x2 * series, tl.where(x < 0.0, -size, size))


@triton.jit
def _silu(x):
    return x * tl.sigmoid(x)


@triton.jit
def _gelu(x):
    return 0.5 * x * (1.0 + tl.erf(0.7071067812 * x))  # 1 / sqrt(2)


@triton.jit
def _gelu_tanh(x):
    # torch's x * (1 + tanh(u)) / 2, with u = sqrt(2 / pi) * (x + 0.044715 * x**3), is
    # x * sigmoid(2 * u), which does not cancel.
    return x * tl.sigmoid(x * (1.5957691216 + 0.0713548163 * x * x))


@triton.jit
def _fast_tanh(x):
    """One instruction on NVIDIA GPUs, and exact enough for a half-precision result."""
    return tl.inline_asm_elementwise(
        "tanh.approx.f32 $0, $1;", "=f,f", [x], tl.float32, is_pure=True, pack=1
    )


@triton.jit
def _fast_silu(x):
    half = 0.5 * x
    return half + half * _fast_tanh(half)


@triton.jit
def _fast_scaled_erf(x):
    """erf(x / sqrt(2)), by a fitted polynomial that puts GELU within 4e-6."""
    x2 = x * x
    # It rises everywhere, so a large x needs no clamp.
    series = -1.14336e-4 + x2 * (-3.193259e-5 + x2 * 1.1733481e-6)
    return _fast_tanh(x * (0.79785202 + x2 * (0.036439323 + x2 * series)))


@triton.jit
def _fast_gelu(x):
    half = 0.5 * x
    return half + half * _fast_scaled_erf(x)


@triton.jit
def _fast_gelu_tanh(x):
    x2, half = x * x, 0.5 * x  # The constants below are those of _gelu_tanh's u.
    return half + half * _fast_tanh(x * (0.7978845608 + 0.0356774081 * x2))


@triton.jit
def _gelu_slope(x):
    cdf = 0.5 + 0.5 * tl.erf(0.7071067812 * x)  # 1 / sqrt(2)
    pdf = 0.3989422804 * tl.exp(-0.5 * x * x)  # 1 / sqrt(2 * pi)
    return cdf + x * pdf


@triton.jit
def _fast_gelu_slope(x):
    # In base 2, exp(-x**2 / 2) / sqrt(2 * pi) takes no further instruction.
    pdf = tl.exp2(x * x * -0.7213475204 - 1.325748065)
    return 0.5 + 0.5 * _fast_scaled_erf(x) + x * pdf


@triton.jit
def _gelu_tanh_slope(x):
    # sigmoid(2 * u) and its complement come from one exp, so that neither cancels.
    decay = tl.exp(tl.abs(x) * (-1.5957691216 - 0.0713548163 * x * x))
    upper = 1.0 / (1.0 + decay)
    lower = decay * upper
    # This factor comes first: it is 0 wherever x * x would overflow.
    bump = x * upper * lower
    slope = 1.5957691216 * bump + 0.2140644488 * bump * x * x  # bump * d(2 * u) / dx
    return tl.where(x < 0.0, lower, upper) + slope
