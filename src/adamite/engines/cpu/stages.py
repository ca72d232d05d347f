"""Cuts a step into short loops over a strip of elements, which hand on values through buffers.

A narrow format's step is one chain of 100 cycles or more, too long for a core to overlap with the
next. Shorter loops, joined by buffers in L1, run much faster. No cut changes a bit of the result.
"""

from collections.abc import Collection
from typing import NamedTuple

from adamite.formats import Program
from adamite.tracing import Name, Scope

# These cost less to work out again than to store and load.
_CHEAP = ("bits", "from_bits", "abs")


class Stage(NamedTuple):
    """A loop over a strip's elements, or one vector that has a lane for each of its blocks."""

    scope: Scope
    loads: list[Name]
    saves: list[Name]


def carried(program: Program) -> list[Name]:
    """Name what the first of two loops hands on. It makes the new slots and takes the roots."""
    graph, nodes = program.graph, program.graph.nodes
    _, *slots = program.unrounded.values()
    # A product is left to the second loop, or it could not be fused with a sum there.
    early = {name for name in slots if nodes[name].operation not in ("mul", "input")}
    early |= {name for name, node in nodes.items() if node.operation == "sqrt" and node.per_element}
    wanted = [*program.results(nans=False).values(), *program.nan_checks]
    return [name for name in graph.sources(wanted, {*early, *program.totals}) if name in early]


def periodic(program: Program) -> list[Name]:
    """Name the noise that repeats in every strip, in the last form that it takes by itself."""
    nodes, alone = program.graph.nodes, {program.place}
    used = program.graph.sources(program.results(nans=False).values(), program.totals)
    for name in used:
        reads = {x for x in nodes[name].reads if nodes[x].per_element}
        if reads and reads <= alone:
            alone.add(name)
    others = [name for name in used if name not in alone and nodes[name].per_element]
    return [*dict.fromkeys(x for name in others for x in nodes[name].reads if x in alone)]


def of_blocks(program: Program, known: Collection[Name]) -> list[Stage]:
    """Cut a blocked step at its roots and reductions, given some values that are in buffers.

    The last stage is the loop that works out the elements' results, and it saves nothing.
    """
    graph, results = program.graph, [*program.results().values()]
    nodes = {x: graph.nodes[x] for x in graph.sources(results, program.totals)}
    nodes = {name: node for name, node in nodes.items() if node.per_element}
    depth: dict[Name, int] = {}
    for name, node in nodes.items():
        deepest = max((depth.get(x, 0) for x in node.reads), default=0)
        depth[name] = deepest + (node.operation == "reduce")

    sums = [node for node in nodes.values() if node.operation in ("add", "sub")]
    fused = {x for node in sums for x in node.reads if x in nodes and nodes[x].operation == "mul"}
    worth_saving = {
        name
        for name, (operation, _, dtype, scope) in nodes.items()
        if dtype != "bool"
        and not (name in fused and dtype.startswith("float"))
        and (scope is Scope.BLOCK or operation not in ("input", *_CHEAP))
    }

    made, plans = set(known), []

    def origin(name: Name) -> Name:
        """Go back past what is cheap, so that several reductions of a value read one buffer."""
        node = nodes[name]
        cheap = node.operation in _CHEAP or (node.dtype == "int32" and len(node.reads) == 1)
        return origin(node.reads[0]) if cheap and node.reads[0] in nodes else name

    def plan(scope: Scope, wanted: list[Name], at_hand: Collection[Name] = ()) -> Stage:
        had = {*made, *at_hand}
        needed = [x for x in graph.sources(wanted, {*had, *program.totals}) if x in nodes]
        own = [x for x in needed if x in worth_saving and x not in had and nodes[x].scope is scope]
        made.update(own)
        return Stage(scope, [x for x in needed if x in had], own)

    for level in range(max(depth.values()) + 1):
        here = [name for name in nodes if depth[name] == level]
        blocks = [name for name in here if nodes[name].scope is Scope.BLOCK]
        reduced = [origin(nodes[x].reads[0]) for x in blocks if nodes[x].operation == "reduce"]
        roots = [x for x in here if nodes[x].operation == "sqrt" and x not in blocks]
        loop = plan(Scope.ELEMENT, reduced)
        plans.append(loop._replace(saves=[*dict.fromkeys(loop.saves + reduced)]))
        plans += [plan(Scope.BLOCK, blocks, reduced), plan(Scope.ELEMENT, roots)]
    plans.append(plan(Scope.ELEMENT, results))
    loaded = {name for stage in plans for name in stage.loads}
    stages = [stage._replace(saves=[x for x in stage.saves if x in loaded]) for stage in plans]
    return [*(stage for stage in stages[:-1] if stage.saves), stages[-1]]
