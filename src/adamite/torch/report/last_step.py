"""Asks a rule for the step that it last took, so that a report knows no rule's arithmetic.

A rule works out its new state, and from that its step. So the traced rule can be run from the
middle, with the stored state in place of the values that it would have worked out.
"""

from collections.abc import Mapping
from types import SimpleNamespace
from typing import Any, TypeAlias

import numpy as np
import torch
from torch import Tensor

from adamite.engines import eager
from adamite.formats.rule_trace import TracedUpdate, traced_update
from adamite.rules import Rule
from adamite.rules.base import cached_for_rule
from adamite.tracing import Name
from adamite.tracing.ops import Value

Pairs: TypeAlias = tuple[tuple[str, float], ...]
"""The items of a dict, in a form that can be hashed."""

_NO_EPS = {"s.eps": np.float64(0), "s.eps_root": np.float64(0)}


def _reads(traced: TracedUpdate) -> set[Name]:
    """Name the inputs and the reductions that the step needs, besides the new state."""
    graph, step, state = traced
    used = set(graph.sources([step], state.values())) - {*state.values()}
    return {name for name in used if graph.nodes[name].operation in ("input", "reduce")}


@cached_for_rule
def v_is_elementwise(rule: Rule) -> bool:
    """Whether each element's new v rests on no other element."""
    assert rule.ratio is not None
    graph, _, state = traced_update(rule, tuple(slot.name for slot in rule.slots), "float32")
    return all(graph.nodes[x].operation != "reduce" for x in graph.sources([state[rule.ratio.v]]))


def obstacle(rule: Rule) -> str | None:
    """Say why a report can't be made for a rule, if it can't."""
    if rule.ratio is None or "beta2" not in rule.setting_names:
        return "it needs two betas, and a `ratio` that says which slots are m and v"
    traced = traced_update(rule, tuple(slot.name for slot in rule.slots), "float32")
    reads = _reads(traced)
    if any(traced.graph.nodes[name].operation == "reduce" for name in reads):
        return "its step depends on a sum, mean or maximum that it does not keep in a Scalar"
    if any(name.startswith("old.") for name in reads):
        return "its step depends on state that the step then overwrites"
    return None


class LastStep:
    """A rule at one t and under one group's settings."""

    def __init__(
        self,
        rule: Rule,
        settings: Pairs,
        scalars: Pairs,
        slots: tuple[str, ...],
        compute: str,
    ) -> None:
        """The scalars are a parameter's, with t as "step"."""
        assert rule.ratio is not None
        s, state = dict(settings), dict(scalars)
        self._rule, self._slots, self._v = rule, slots, rule.ratio.v
        self._s, self._t = SimpleNamespace(**s), state["step"]
        self._traced = traced = traced_update(rule, slots, compute)
        numbers = {f"s.{name}": x for name, x in s.items()} | {"t": self._t}
        numbers |= {traced.state[x.name]: state[x.name] for x in rule.scalars}
        # NumPy's numbers give NaN and infinity, as kernels do, where Python's would raise.
        self._numbers = {name: np.float64(x) for name, x in numbers.items()}

        self.needs_gradient = "g" in _reads(traced)
        like_v = [x.name for x in rule.slots if self._v in (x.name, x.starts_as)]
        self.divisors = [name for name in like_v if name in slots]
        """v, and AMSGrad's maximum of it. The step divides by the largest."""
        zero = torch.zeros((), dtype=getattr(torch, compute), device="cpu")
        self.v_at_rest: float = self.alone(zero, zero, 1.0)[1].item()
        """0, unless the rule keeps ε inside v."""
        at_one, at_zero = (self.gain(v, eps=False) for v in (zero + 1, zero))
        self.divides = bool(at_one != at_zero)
        """Whether the step depends on v at all."""
        self.eps = float(at_one / self.gain(zero + self.v_at_rest)) * self.divides
        """The divisor at rest: ε, on the scale that the rule gives it beside √v."""

    def __call__(
        self, slots: Mapping[str, Tensor], theta: Tensor, g: Tensor | None, eps: bool = True
    ) -> Tensor:
        """Without `eps`, it is the step that the same state would give if every ε were 0."""
        graph, wanted, names = self._traced
        given: dict[str, Value] = self._numbers | ({} if eps else _NO_EPS)
        given.update({names[key]: x for key, x in slots.items()}, theta=theta, g=g)
        with np.errstate(all="ignore"):
            step: Tensor = graph.run(eager.OPS, given, [wanted])[wanted]
        return step

    def gain(self, v: Tensor, eps: bool = True) -> Tensor:
        """Work out the step for m = g = 1, which is a rate over the divisor."""
        one = v.new_ones(())
        return self(
            dict.fromkeys(self._slots, one) | dict.fromkeys(self.divisors, v), one, one, eps
        )

    def alone(self, theta: Tensor, g: Tensor, clip: float) -> tuple[Tensor, Tensor]:
        """Give the gradient as the rule sees it, and the v that it makes by itself."""
        start = dict.fromkeys(self._slots, g.new_zeros(()))
        state = start | {x.name: x.start for x in self._rule.scalars}
        with np.errstate(all="ignore"):
            update = self._rule.apply(eager.OPS, self._s, self._t, theta, g, state, clip)
        return update.g, update.state[self._v]


@cached_for_rule
def shared(rule: Rule, *arguments: Any) -> LastStep:
    """Most of a group's parameters have the same t, and so can use the same."""
    return LastStep(rule, *arguments)
