"""One step on stored values, traced once: decode, apply the rule, encode.

A program is all that an engine knows of a rule's and its codecs' arithmetic. It replays the
program on its own kind of value: tensors, LLVM vectors or Triton blocks.
"""

import hashlib
import math
from collections.abc import Collection, Mapping, Sequence

from adamite.formats import average, noise
from adamite.formats.codec import FLOATS, Codec
from adamite.formats.gradient import CODES, GRADIENT
from adamite.formats.phases import Pass, Phase, phases_of
from adamite.formats.rule_trace import TracedState, blamed_on, fitted, traced_settings
from adamite.rules.base import Rule, Settings
from adamite.rules.cautious import cautious_decay, cautious_step
from adamite.tracing import ZERO, Name, Scope, Symbol, Tracer
from adamite.tracing.ops import Ops, Value

# The inputs that are not stored. No key of the state can have such a name.
CLIP, INDEX = Name("@clip"), Name("@index")
# A smaller ε could vanish, and leave 0/0. These are too small to change any other quotient.
LEAST_EPS = {"float32": 2.0**-120, "float64": 2.0**-1000}


class Program(Pass):
    """The pass that writes a step, and the `phases` that must be run before it.

    Programs that do the same arithmetic on the same dtypes are equal, whatever their source. The
    settings named in `zeros` are known to be 0, and cost nothing.
    """

    def __init__(
        self,
        rule: Rule,
        codecs: Sequence[Codec],
        operands: Mapping[str, str],
        scalars: Sequence[str],
        compute: str,
        zeros: Collection[str],
    ) -> None:
        self.operands, self.scalars, self.compute = operands, scalars, compute
        self.settings = rule.setting_names
        self.narrow = any(codec.narrow for codec in codecs)
        read_only: list[Codec] = [GRADIENT] if operands["gradient"] == CODES else []
        self.per_block = [key for codec in (*codecs, *read_only) for key in codec.per_block]
        """The operands that have one item for each block."""

        ops = Tracer()
        scopes = dict.fromkeys(scalars, Scope.TENSOR) | dict.fromkeys(operands, Scope.ELEMENT)
        scopes |= dict.fromkeys(self.per_block, Scope.BLOCK)
        loaded = {key: compute if x in FLOATS else "int32" for key, x in operands.items()}
        stored = {key: ops.input(key, loaded.get(key, "float64"), x) for key, x in scopes.items()}
        for codec in read_only:
            stored |= codec.decode(ops, stored, compute)
        s = traced_settings(ops, rule, zeros, LEAST_EPS[compute])
        with blamed_on(rule):
            new, change = _step(rule, codecs, ops, s, stored, compute)
            random = _noise(rule, ops, s, stored | new)
            for codec in codecs:
                if (owed := codec.correction(ops, s, new, random)) is not None:
                    new["weights"], change = new["weights"] + owed, change + owed
            encoded = {}
            for nans in (True, False):
                parts = [
                    x for codec in codecs for x in codec.encode(ops, new, random, nans).items()
                ]
                encoded[nans] = {key: fitted(ops, key, x, scopes[key]).name for key, x in parts}

        self.unrounded = {key: new[key].name for codec in codecs for key in codec.holds}
        """The new weights and slots, before they are encoded."""
        self.change = change.name
        """The new weights less the old, with the digits that a subtraction would lose."""
        self.place = random.place().name
        """Where an element is in the noise's period, for an engine that looks the noise up."""
        self._new_scalars = {key: encoded[True].get(key) or new[key].name for key in scalars}
        self._new_arrays = {
            nans: {key: name for key, name in names.items() if key in operands}
            for nans, names in encoded.items()
        }
        squares = ops.reduce(stored["gradient"], "squares", "tensor")
        graph, results = ops.graph(), [*encoded[True].values(), *self._new_scalars.values()]

        theta, *slots = self.unrounded.values()
        self.nan_checks = (theta, *(x for x in slots if x not in graph.nan_sources(theta)))
        """If none of these is a NaN, no new value is."""
        super().__init__(graph, [*self._new_arrays[True].values(), *self.nan_checks])
        self.rounds = INDEX in self.inputs
        """Whether it needs noise."""
        self.blocked = any(graph.nodes[x].scope is Scope.BLOCK for x in graph.sources(results))
        """Whether it works in blocks, so that its tensors' last axes must be made of them."""
        self.norm = Phase(graph, [squares.name], None)
        """The phase that sums the squares of the gradients, for an optimizer that has a guard."""
        self.phases = phases_of(graph, [*results, *self.nan_checks])
        self.totals = [x.name for phase in self.phases for x in phase.reductions]

        whole = operands, scalars, self.narrow, graph.nodes, self._new_scalars, self._new_arrays
        self.digest = hashlib.sha256(repr(whole).encode()).hexdigest()[:20]

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Program) and self.digest == other.digest

    def __hash__(self) -> int:
        return hash(self.digest)

    def shared(
        self,
        settings: Mapping[str, Value],
        scalars: Mapping[str, Value],
        clip: Value,
        totals: Sequence[Value] = (),
    ) -> dict[str, Value]:
        """Name what a whole tensor shares, in float64, as it is before the step.

        Of the `totals`, a pass reads only those of the phases before it.
        """
        named = {f"s.{name}": value for name, value in settings.items()}
        return {**named, **scalars, CLIP: clip, **dict(zip(self.totals, totals, strict=False))}

    def advance(self, ops: Ops, shared: Mapping[str, Value]) -> dict[str, Value]:
        """Work out the scalars after the step."""
        return self._outputs(ops, shared, self._new_scalars)

    def step(self, ops: Ops, given: Mapping[str, Value], nans: bool = True) -> dict[str, Value]:
        """Work out the new weights and arrays of state.

        `given` holds the coefficients, the loaded operands and, if the program `rounds`, the
        elements' int32 numbers as INDEX. Without `nans`, none of the `nan_checks` may be a NaN.
        """
        return self._outputs(ops, given, self._new_arrays[nans])

    def results(self, nans: bool = True) -> Mapping[str, Name]:
        """Name the values that `step` gives."""
        return self._new_arrays[nans]

    def _outputs(
        self, ops: Ops, given: Mapping[str, Value], names: Mapping[str, Name]
    ) -> dict[str, Value]:
        values = self.graph.run(ops, given, names.values())
        return {key: values[name] for key, name in names.items()}


def _step(
    rule: Rule,
    codecs: Sequence[Codec],
    ops: Tracer,
    s: Settings,
    stored: Mapping[str, Symbol],
    compute: str,
) -> tuple[dict[str, Symbol], Symbol]:
    """Trace the new weights, state and scalars before any rounding, and the weights' change."""
    old = {scalar.name: stored[scalar.name] for scalar in rule.scalars}
    new = {"step": stored["step"] + 1}  # line 4
    for codec in codecs:
        old |= codec.decode(ops, stored, compute)
        new |= {key: ops.spread(x) for key, x in codec.advance(s, stored).items()}
    theta, last_average = old.pop("weights"), old.pop(average.KEY, None)
    for codec in codecs:
        if isinstance(codec, average.Average):
            evaluated = rule.eval_weights(ops, s, stored["weights"], TracedState(old))
            new |= codec.blended(ops, last_average, evaluated, stored[average.SHARE.name])
    clip = ops.input(CLIP, "float64")
    update = rule.apply(ops, s, new["step"], theta, stored["gradient"], TracedState(old), clip)
    for key, x in update.state.items():
        new[key] = fitted(ops, key, x, Scope.ELEMENT if old[key].per_element else Scope.TENSOR)
    step, decay = ops.spread(update.step, Scope.ELEMENT), update.decay
    new["weights"] = update.theta
    if getattr(s, "eps", None) is ZERO and rule.ratio is not None:
        # With no ε, an element whose gradients have all been zero would step by 0/0. It rests.
        rests = (new[rule.ratio.v] == 0) & ~(abs(step) < math.inf)
        new["weights"] = ops.where(rests, (1 - decay) * theta, update.theta)
        step = ops.where(rests, 0.0, step)
    # A rule that has an option of the same name does with it what it likes.
    on = {x for x in ("cautious", "cautious_decay") if getattr(s, x) is not ZERO} - {*rule.options}
    if "cautious" in on:
        step = cautious_step(ops, step, update.g)
    if "cautious_decay" in on:
        decay = cautious_decay(ops, decay, step, theta)
    if on:
        new["weights"] = (1 - decay) * theta - step
    return new, -(step + decay * theta)


def _noise(rule: Rule, ops: Tracer, s: Settings, values: Mapping[str, Symbol]) -> noise.Noise:
    salt = next((values[x.name] for x in rule.slots if x.name in values), values["gradient"])
    index = ops.input(INDEX, "int32", Scope.ELEMENT)
    forgetting = 1 - s.beta2 if hasattr(s, "beta2") else None
    return noise.Noise(ops, s.seed, values["step"], index, salt, forgetting)
