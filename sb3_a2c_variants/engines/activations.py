"""Activation functions and their slopes, written so that their loops compile to SIMD."""

import numpy as np
from torch import nn

from sb3_a2c_variants.common.kernels import lean_subkernel

IDENTITY, TANH, RELU, LEAKY_RELU, ELU, SIGMOID, SILU, GELU = range(8)

# Each with the settings that the kernel assumes, which are torch's defaults.
_SUPPORTED: dict[type[nn.Module], tuple[int, dict[str, object]]] = {
    nn.Identity: (IDENTITY, {}),
    nn.Tanh: (TANH, {}),
    nn.ReLU: (RELU, {}),
    nn.LeakyReLU: (LEAKY_RELU, {"negative_slope": 0.01}),
    nn.ELU: (ELU, {"alpha": 1.0}),
    nn.Sigmoid: (SIGMOID, {}),
    nn.SiLU: (SILU, {}),
    nn.GELU: (GELU, {"approximate": "none"}),
}

f32 = np.float32
ZERO, HALF, ONE, TWO = f32(0), f32(0.5), f32(1), f32(2)


def activation_code(module: nn.Module) -> int | None:
    """The kernel's name for ``module``, or ``None`` if it has none."""
    code, settings = _SUPPORTED.get(type(module), (None, {}))
    return code if all(getattr(module, name) == value for name, value in settings.items()) else None


def has_settings(module: nn.Module) -> bool:
    return type(module) in _SUPPORTED and bool(_SUPPORTED[type(module)][1])


@lean_subkernel
def activate(code: int, units: np.ndarray, slopes: np.ndarray) -> None:
    """Apply the activation to the flat array ``units``, and keep its derivative in ``slopes``."""
    if code == TANH:
        for j in range(len(units)):
            y = _tanh(units[j])
            units[j], slopes[j] = y, ONE - y * y
    elif code == ELU:
        for j in range(len(units)):
            x = units[j]
            below = _expm1(x if x < 0 else ZERO)
            units[j], slopes[j] = (below if x < 0 else x), below + ONE
    elif code in (SIGMOID, SILU):
        for j in range(len(units)):
            x = units[j]
            y = ZERO if x < f32(-17) else HALF + HALF * _tanh(HALF * x)
            units[j] = y if code == SIGMOID else x * y
            slopes[j] = y * (ONE - y) if code == SIGMOID else y + x * y * (ONE - y)
    elif code == GELU:
        for j in range(len(units)):
            x = units[j]
            density, below = _normal(x)
            units[j], slopes[j] = x * below, below + x * density
    else:
        slope_below = ONE if code == IDENTITY else f32(0.01) if code == LEAKY_RELU else ZERO
        for j in range(len(units)):
            slope = ONE if units[j] > 0 else slope_below
            units[j], slopes[j] = units[j] * slope, slope


@lean_subkernel
def _tanh(x: np.float32) -> np.float32:
    """A rational function fitted to a relative error of 2e-8. The C library's tanh is a slow scalar call."""
    x = f32(9) if x > f32(9) else f32(-9) if x < f32(-9) else x
    u = x * x
    above = ONE + u * (f32(0.133839787) + u * (f32(3.49899415e-3) + u * (f32(2.06612306e-5) + u * f32(1.34197771e-8))))
    below = ONE + u * (f32(0.467173001) + u * (f32(2.58901991e-2) + u * (f32(3.29103521e-4) + u * f32(7.80471116e-7))))
    return x * above / below


@lean_subkernel
def _expm1(x: np.float32) -> np.float32:
    """exp(x) - 1 for x <= 0."""
    t = _tanh(HALF * x)
    return TWO * t / (ONE - t)


@lean_subkernel
def _normal(x: np.float32) -> tuple[np.float32, np.float32]:
    """The standard normal density and distribution function (Abramowitz and Stegun 26.2.17, error 8e-8)."""
    density = f32(0.39894228) * (ONE + _expm1(-HALF * x * x)) if x * x < f32(36) else ZERO
    t = ONE / (ONE + f32(0.2316419) * abs(x))
    series = f32(0.31938153) + t * (
        f32(-0.356563782) + t * (f32(1.781477937) + t * (f32(-1.821255978) + t * f32(1.330274429)))
    )
    tail = density * t * series
    return density, ONE - tail if x > 0 else tail
