"""Matches the saved parameters to the optimizer's, by name where both have names."""

from collections.abc import Sequence
from typing import Any

from adamite.torch.groups import Group, bare_name


def saved_keys(ours: Sequence[Group], theirs: Sequence[Group]) -> list[list[Any]]:
    """List, for each of our groups, its parameters' keys in the saved state."""
    sizes = [[len(group["params"]) for group in side] for side in (theirs, ours)]
    if sizes[0] != sizes[1]:
        raise ValueError(
            f"The state dict has parameter groups of the sizes {sizes[0]}, and this optimizer's "
            f"are {sizes[1]}. Nothing was changed."
        )
    keys = [list(group["params"]) for group in theirs]
    if [x.get("param_names") for x in ours] == [x.get("param_names") for x in theirs]:
        return keys
    saved_names = [*map(_names, theirs)]
    places = {name: (n, i) for n, names in enumerate(saved_names) for i, name in enumerate(names)}
    for number, names in enumerate(map(_names, ours)):
        if names == saved_names[number]:
            continue
        if sorted(names) == sorted(saved_names[number]):
            by_name = dict(zip(saved_names[number], keys[number], strict=True))
            keys[number] = [by_name[name] for name in names]
            continue
        # Otherwise they go by position, as in torch, so that a parameter may be renamed.
        for position, name in enumerate(names):
            if places.get(name, (number, position)) != (number, position):
                raise ValueError(
                    f"The parameter {name!r} is in group {number} at position {position}, and in "
                    f"the state dict it is in group {places[name][0]} at position "
                    f"{places[name][1]}. Give the groups the parameters that they had, or delete "
                    "the saved param_names to load by position. Nothing was changed."
                )
    return keys


def _names(group: Group) -> list[str]:
    names = group.get("param_names") or ()
    if len(names) != len(group["params"]):
        return []
    bare = [*map(bare_name, names)]
    return bare if len({*bare}) == len(bare) else [*map(str, names)]
