"""What a rule declares, and the part of a step that is the same for every rule."""

import functools
import math
from collections.abc import Callable, Mapping, Sequence
from types import SimpleNamespace
from typing import Any, NamedTuple, TypeAlias, TypeVar

from adamite.rules.options import COMMON, Option, Options
from adamite.tracing.ops import Math, Value

Settings: TypeAlias = Any
"""A rule's options as numbers, in attributes: `s.lr`, `s.beta1`."""

_SPREAD = 0x2545F491  # odd, so that seeds which differ only in their high halves stay different


class Slot(NamedTuple):
    """State that has a value for each element of a parameter. It starts at zero."""

    name: str
    """Its key in the optimizer's state."""
    signed: bool = True
    """False if it is never negative, so that a checkpoint in which it is can be refused."""
    when: str | None = None
    """The name of a `Flag`, if the slot is kept only while that is on."""
    starts_as: str | None = None
    """The slot that it copies when its flag is turned on in the middle of a run."""
    lingers: bool = False
    """Whether it stays in torch's state, idle, while its flag is off, as torch's own would."""
    wide: bool = False
    """Whether it is kept in the arithmetic's own precision, whatever `state_bits` says."""


class Scalar(NamedTuple):
    """State that is one float64 for a whole parameter.

    A checkpoint is refused unless its value is from `low` to `high`, or is NaN with no `high`.
    """

    name: str
    """Its key in the optimizer's state."""
    start: float = 0.0
    """Its value before the first step."""
    low: float = -math.inf
    """The least that it can be."""
    high: float = math.inf
    """The most that it can be."""


class Ratio(NamedTuple):
    """Says that |m|/√v is bounded for two slots m and v, so that 8 or 4 bits can hold them."""

    m: str
    """The name of the slot that may have either sign."""
    v: str
    """The name of the slot that is never negative."""
    next_bound: Callable[[Value, Settings], Value]
    """The bound one step after it had a given value. It starts at 0."""
    limit: Callable[[Settings], float]
    """The most that the bound can ever be."""
    squared: bool = True
    """False if v has the scale of m, so that what is bounded is |m|/v."""
    peak: bool = False
    """True if v is a running maximum that fades by β₂, which has to be rounded in its own way."""


class Update(NamedTuple):
    """The new weights and state, and what the rule saw and did."""

    theta: Value
    state: Mapping[str, Value]
    g: Value
    """The gradient that the rule saw: after the sign, clipping and the L2 penalty."""
    step: Value
    """What the rule took from θ, apart from decoupled decay."""
    decay: Value
    """The share of θ that decoupled decay took."""


class Rule:
    """An optimizer's arithmetic. A subclass sets `options` and `state`, and writes `update`.

    Every rule also has `lr`, `weight_decay`, `decoupled_weight_decay`, `maximize`, `ema_decay`,
    `cautious` and `cautious_decay`. Its `update` applies `lr`, and adamite applies the others.
    """

    options: Mapping[str, Option] = {}
    """The rule's own options by name, each an `Amount`, `Term`, `Betas`, `Flag` or `Choice`."""
    state: Sequence[Slot | Scalar] = ()
    """What is kept from one step to the next."""
    ratio: Ratio | None = None
    """The bound on |m|/√v, which only 8- and 4-bit state need."""
    applies_decay: bool = False
    """True if `update` applies the decoupled weight decay `s.decay` itself."""

    def update(
        self, ops: Math, s: Settings, t: Value, theta: Value, g: Value, state: Mapping[str, Value]
    ) -> tuple[Value, Mapping[str, Value]]:
        """One step of the rule, written as for one element with operators and `ops`.

        Whatever is the same for all of a tensor's elements is worked out once, in float64.

        Args:
            ops: The functions `sqrt`, `log`, `exp`, `atan2`, `maximum`, `minimum`, `sign` and
                `where`; and `sum`, `mean` and `max` over the tensor or over a block.
            s: The settings: `s.lr`, and the rule's options as numbers.
            t: The step's number, counted from 1.
            theta: The weight before the step.
            g: The gradient, after `maximize`, clipping and the L2 penalty.
            state: The state before the step, by name.

        Returns:
            What to subtract from θ, and all the new state by name.
        """
        raise NotImplementedError

    def later_steps(
        self, ops: Math, s: Settings, t: Value, state: Mapping[str, Value]
    ) -> tuple[Value, Value]:
        """Give the rate and ε with which m / (√v + ε) moves θ over all the later steps together.

        Only 4-bit state needs it, to make up for its rounding. An estimate will do: take the
        settings and v to stay as they are. An error in it adds noise to the weights, but no bias.

        Args:
            ops: The functions that `update` has.
            s: The settings.
            t: The number of the step that has just been taken.
            state: The scalars after the step, by name.
        """
        raise NotImplementedError

    def decay_rate(self, ops: Math, s: Settings, state: Mapping[str, Value]) -> Value:
        """Give the rate that multiplies decoupled weight decay. By default it is `s.lr`.

        Args:
            ops: The functions that `update` has.
            s: The settings.
            state: The state after the step, by name.
        """
        return s.lr

    def check(self, s: Settings) -> None:
        """Raise ValueError for settings that are each allowed, and that the rule can't work with.

        Args:
            s: The settings as numbers, with 0 for the rate.
        """

    def eval_weights(
        self, ops: Math, s: Settings, theta: Value, state: Mapping[str, Value]
    ) -> Value:
        """Give the weight to evaluate and to save, where that is not the one that is trained.

        `ema_weights()` swaps it in. With `ema_decay`, it is what is averaged. It must depend only
        on its own element, so it can't use a sum, a mean or a maximum.

        Args:
            ops: The functions that `update` has.
            s: The rule's options as numbers, without the rate.
            theta: The weight between two steps.
            state: The state between those steps, by name.
        """
        return theta

    def ignores_denormals(self, s: Settings) -> bool:
        """Whether float32 values below 2⁻¹²⁶, which are slow on x86, may count as zero.

        It is asked when a setting changes, but not when the rate does, so `s.lr` is given as 1.
        """
        return False

    def __init_subclass__(cls) -> None:
        def depth(member: str) -> int:
            return next(n for n, base in enumerate(cls.__mro__) if member in vars(base))

        for claim in ("ratio", "later_steps", "ignores_denormals", "name"):
            if depth("update") < depth(claim):  # it was said of another update
                setattr(cls, claim, vars(Rule)[claim])

    @property
    def name(self) -> str:
        """Its name in messages, which also keeps another rule's checkpoint from being loaded."""
        return type(self).__name__

    @property
    def all_options(self) -> Mapping[str, Option]:
        return {**COMMON, **self.options}

    @property
    def slots(self) -> tuple[Slot, ...]:
        return tuple(part for part in self.state if isinstance(part, Slot))

    def slots_under(self, given: Options) -> tuple[Slot, ...]:
        """Give the slots that are in use under some options."""
        return tuple(slot for slot in self.slots if slot.when is None or given[slot.when])

    def idle_options(self, given: Options) -> tuple[str, ...]:
        """Name the options that are off, so that a kernel can do without them."""
        declared = self.all_options.items()
        return tuple(name for name, x in declared if x.is_idle(given.get(name, x.default)))

    @property
    def scalars(self) -> tuple[Scalar, ...]:
        return tuple(part for part in self.state if isinstance(part, Scalar))

    @property
    def setting_names(self) -> tuple[str, ...]:
        return tuple(vars(self.settings({k: x.default for k, x in self.all_options.items()})))

    def settings(self, given: Options) -> Settings:
        """Give the numbers that a step reads. The options are not checked here."""
        numbers: dict[str, Any] = {}
        for name, option in self.all_options.items():
            numbers |= option.numbers(name, given[name])
        decay, decoupled = numbers.pop("weight_decay"), numbers.pop("decoupled_weight_decay")
        numbers["l2"], numbers["decay"] = (0.0, decay) if decoupled else (decay, 0.0)
        numbers["sign"] = -1.0 if numbers.pop("maximize") else 1.0
        seed = int(given.get("seed", 0))
        numbers["seed"] = (seed + (seed >> 32) * _SPREAD) % 2**32  # which a float64 holds exactly
        return SimpleNamespace(**numbers)

    def apply(
        self,
        ops: Math,
        s: Settings,
        t: Value,
        theta: Value,
        g: Value,
        state: Mapping[str, Value],
        clip: Value = 1.0,
    ) -> Update:
        """Take a whole step, with the gradient times `clip`. Nothing is changed in place."""
        g = (s.sign * clip) * g
        g = ops.where(s.l2 == 0, g, g + s.l2 * theta)  # 0 × an infinite weight would be NaN
        outcome = self.update(ops, s, t, theta, g, state)
        if not (
            isinstance(outcome, tuple) and len(outcome) == 2 and isinstance(outcome[1], Mapping)
        ):
            raise TypeError("update must return the step and a dict of the new state")
        step, new = outcome
        if new.keys() != state.keys():
            raise TypeError(f"update returns the state {list(new)}, where {list(state)} is needed")
        decay = 0.0 if self.applies_decay else self.decay_rate(ops, s, new) * s.decay
        return Update((1 - decay) * theta - step, new, g, step, decay)


def has_eval_weights(rule: Rule) -> bool:
    return type(rule).eval_weights is not Rule.eval_weights


def as_floats(settings: Settings) -> Settings:
    """Settings with each one-element tensor replaced by its value."""
    numbers = vars(settings).items()
    return SimpleNamespace(**{k: float(x.item() if hasattr(x, "item") else x) for k, x in numbers})


T = TypeVar("T")


def cached_for_rule(function: Callable[..., T]) -> Callable[..., T]:
    """`lru_cache` by the rule's identity. Rules that are equal may yet read different globals."""

    @functools.lru_cache(256)  # the limit lets go of rules that are no longer in use
    def cell(rule_id: int, *arguments: Any) -> list[Any]:
        return []

    def cached(rule: Rule, *arguments: Any) -> T:
        if not (kept := cell(id(rule), *arguments)):
            kept[:] = function(rule, *arguments), rule  # which keeps the id from being reused
        result: T = kept[0]
        return result

    return functools.update_wrapper(cached, function)
