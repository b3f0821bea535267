"""Building blocks for test data."""

import ml_dtypes
import numpy as np

from .._arrays import Shape, View, is_float


def stored_as(values: np.ndarray, dtype: np.dtype) -> np.ndarray:
    """Round to a type. Finite values stay finite, and infinities stay so where the type has them."""
    if dtype == np.bool_:
        return np.asarray(values > 0)
    if not is_float(dtype):
        whole = np.iinfo(dtype)
        return np.asarray(np.clip(np.rint(np.nan_to_num(values)), whole.min, np.nextafter(whole.max, 0)), dtype)
    largest = float(ml_dtypes.finfo(dtype).max)
    has_infinity = np.isinf(np.array(np.inf, dtype))
    return np.where(np.isinf(values) & has_infinity, values, np.clip(values, -largest, largest)).astype(dtype)


def any_bits(view: View, random: "np.random.Generator") -> np.ndarray:
    """Every bit pattern is as likely as any other."""
    if view.dtype == np.bool_:
        return np.asarray(random.random(view.shape) < 0.5)
    data = random.integers(0, 256, view.size * view.dtype.itemsize, np.uint8)
    return data.view(view.dtype).reshape(view.shape)


def per_row(choices: list[float], shape: Shape, axis: int | Shape, random: "np.random.Generator") -> np.ndarray:
    """One of the choices for each row along the axis, or the axes, counted from the front."""
    axes = axis if isinstance(axis, tuple) else (axis,)
    return random.choice(choices, [1 if at in axes else extent for at, extent in enumerate(shape)])


def sprinkle(values: np.ndarray, specials: list[float], share: float, random: "np.random.Generator") -> np.ndarray:
    """Replace about `share` of the values by special ones."""
    values = np.array(values)
    count = random.binomial(values.size, share)
    values.flat[random.integers(0, values.size or 1, count)] = random.choice(specials, count)
    return values
