"""Checks of the NumPy optimizers."""

from functools import partial

import numpy as np

from adamite.arrays import Adam
from adamite.doctor import reference
from adamite.doctor.reference import LR, STEPS, Checks, values
from adamite.engines.cpu import native, threads
from adamite.shortcuts import require


def checks() -> Checks:
    yield "threads", lambda: str(threads.thread_count())
    yield "float64", partial(_steps, "float64", None, 2.0**-52)
    yield "float32", partial(_steps, "float32", None, 2.0**-23)
    yield "float32, 8-bit state", partial(_steps, "float32", 8, 2.0**-3)
    if native.has_float16():
        yield "float16", partial(_steps, "float16", None, 2.0**-7)
    yield "a NaN in a gradient", _refuses_nan


def _steps(dtype: str, state_bits: int | None, state_gap: float) -> str:
    theta = values(0).astype(dtype)
    optimizer = Adam(theta, lr=LR, state_bits=state_bits, nonfinite="propagate")
    for t in range(1, STEPS + 1):
        optimizer.step(values(t).astype(dtype))
    return reference.compare(theta, float(np.finfo(dtype).eps), state_gap)


def _refuses_nan() -> str:
    theta, gradient = (values(key).astype(np.float32) for key in (0, 1))
    gradient[-1] = np.nan
    try:
        Adam(theta, nonfinite="raise").step(gradient)
    except FloatingPointError:
        require((theta == values(0)).all(), "the weights were changed")
        return "ok, refused"
    raise RuntimeError("it was not noticed")


def timings() -> Checks:
    yield f"float32, {reference.SIZE:,} elements", _timing


def _timing() -> str:
    ours, plain, g, m, v = (values(key).astype(np.float32) ** 2 for key in range(5))
    optimizer = Adam(ours, nonfinite="propagate")
    others = {"plain NumPy": partial(reference.plain_step, plain, g, m, v, 1)}
    return reference.race(partial(optimizer.step, g), others)
