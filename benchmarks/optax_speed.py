"""adamite.optax against Optax: a jitted, donated step with `apply_updates`, on the CPU."""

import functools
import math
import time

import jax
import jax.numpy as jnp
import numpy as np
import optax

import adamite.optax
from benchmarks import models
from benchmarks.harness import race, show

EIGHT_BITS = functools.partial(adamite.optax.adamw, state_bits=8)


def chain(rate, weight_decay):
    return optax.chain(
        adamite.optax.scale_by_adam(),
        optax.add_decayed_weights(weight_decay),
        optax.scale_by_learning_rate(rate),
        adamite.optax.stochastic_rounding(),
    )


CONTENDERS = {  # by name, weights and state. Each is compared with Optax on the same weights.
    ("Optax", "float32", "float32"): optax.adamw,
    ("adamite", "float32", "float32"): adamite.optax.adamw,
    ("adamite", "float32", "8 bits"): EIGHT_BITS,
    ("Optax", "bfloat16", "bfloat16"): optax.adamw,
    ("adamite", "bfloat16", "bfloat16"): adamite.optax.adamw,
    ("adamite", "bfloat16", "8 bits"): EIGHT_BITS,
    ("adamite", "bfloat16", "4 bits"): functools.partial(adamite.optax.adamw, state_bits=4),
    ("adamite's chain", "bfloat16", "bfloat16"): chain,
}
CASES = {  # the shapes, and the steps in a turn
    "transformer": (models.MEDIUM, 1),
    "MLP": (models.MLP, 20),
    "LoRA": (models.LORA, 20),
}


class Run:
    """One contender, compiled. Calling it takes a step, and waits for it."""

    def __init__(self, make, dtype, shapes):
        random = np.random.default_rng(0)
        self.params, self.grads = (
            [jnp.asarray(scale * random.standard_normal(x, np.float32), dtype) for x in shapes]
            for scale in (0.02, 1e-3)
        )
        optimizer = make(optax.cosine_decay_schedule(1e-3, 10_000), weight_decay=0.01)
        self.state = optimizer.init(self.params)

        def step(params, state, grads):
            updates, state = optimizer.update(grads, state, params)
            return optax.apply_updates(params, updates), state

        start = time.perf_counter()
        jitted = jax.jit(step, donate_argnums=(0, 1))
        self.step = jitted.lower(self.params, self.state, self.grads).compile()
        self.seconds_to_compile = time.perf_counter() - start

    def __call__(self):
        self.params, self.state = self.step(self.params, self.state, self.grads)
        jax.block_until_ready(self.params[0])  # all of a step's results are ready at once

    def bytes_a_parameter(self):
        """Of the state; and at the peak of a step, as XLA lays it out, with all that it reads."""
        size = sum(math.prod(x.shape) for x in self.params)
        plan = self.step.memory_analysis()
        held = plan.argument_size_in_bytes + plan.output_size_in_bytes - plan.alias_size_in_bytes
        state = sum(x.nbytes for x in jax.tree.leaves(self.state))
        return state / size, (held + plan.temp_size_in_bytes) / size


def measure(name):
    shapes, burst = CASES[name]
    runs = {key: Run(make, key[1], shapes) for key, make in CONTENDERS.items()}
    seconds = race(runs, rounds=21, burst=burst)
    show(
        f"{name} (jax {jax.__version__}, optax {optax.__version__})",
        ["", "weights", "state", "ms", "speed", "bytes of state", "peak", "seconds to compile"],
        [
            [
                *key,
                1e3 * seconds[key],
                seconds["Optax", key[1], key[1]] / seconds[key],
                *run.bytes_a_parameter(),
                run.seconds_to_compile,
            ]
            for key, run in runs.items()
        ],
    )


def main():
    for name in CASES:
        measure(name)


if __name__ == "__main__":
    main()
