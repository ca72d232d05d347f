"""Gradient streams that are hard for narrow state, and how far a format strays on them."""

import numpy as np
import torch

STEPS, SIZE = 3000, 1024
_SCALES = 10 ** np.linspace(-6, 3, SIZE)
_PERIODS = np.resize([17, 29, 34, 55], SIZE)  # lags at which the rounding noise nearly repeats
_OUTLIERS = np.arange(SIZE) % 64 == 0

# Each multiplies a gradient of unit noise round a mean of its own, given t and a generator.
STREAMS = {
    "steady noise": lambda t, rng: 1.0,
    "mixed scales": lambda t, rng: _SCALES,
    "outliers": lambda t, rng: np.where(_OUTLIERS, 1e4, 1.0),
    "falling scale": lambda t, rng: 10 ** (-4 * t / STEPS),
    "jumping scale": lambda t, rng: 1e3 if t // 500 % 2 else 1.0,
    "rare": lambda t, rng: rng.random(SIZE) < 0.01,
    "periodic": lambda t, rng: t % _PERIODS == 0,
    "stopping": lambda t, rng: float(t < 300),
    "no mean": lambda t, rng: 1.0,
}


def displacement_error(stream, make_optimizer, shape=(SIZE,)):
    """‖θ − θ₆₄‖ / ‖θ₆₄‖ from θ = 0, against default Adam in float64 on the same gradients.

    Each row of a larger `shape` gets the same gradients.
    """
    rng = np.random.default_rng(0)
    mean = 0.0 if stream == "no mean" else 0.3 * rng.normal(size=SIZE)
    tried = torch.zeros(shape, requires_grad=True)
    optimizer = make_optimizer([tried])
    theta = m = v = 0.0
    for t in range(1, STEPS + 1):
        g = (mean + rng.normal(size=SIZE)) * STREAMS[stream](t, rng)
        tried.grad = torch.from_numpy(g).float().expand(shape).contiguous()
        optimizer.step()
        m, v = 0.9 * m + 0.1 * g, 0.999 * v + 0.001 * g**2
        theta -= 1e-3 * m / (1 - 0.9**t) / (np.sqrt(v / (1 - 0.999**t)) + 1e-8)
    theta = np.broadcast_to(theta, shape)
    return float(np.linalg.norm(tried.detach().numpy() - theta) / np.linalg.norm(theta))
