"""`describe()` for NumPy arrays, all of which the CPU engine steps."""

from collections.abc import Sequence
from typing import Any

from adamite import shortcuts
from adamite.arrays import addresses
from adamite.arrays.leaf import Leaf, check_parameter, format_of
from adamite.engines.description import Description, Member, layout_reasons, title_of
from adamite.formats.fallback import fall_back
from adamite.rules import Rule
from adamite.rules.options import Options


def describe(
    optimizer: object, rule: Rule, leaves: Sequence[Leaf], params: Sequence[Any], given: Options
) -> Description:
    """Under the present options, for gradients that are laid out as their parameters are."""
    members, left_out = [], []
    for leaf, param in zip(leaves, params, strict=True):
        name = f"params{leaf.path}"
        try:
            check_parameter(leaf, param)
            form = format_of(rule, leaf, given)
        except (ValueError, TypeError) as error:
            left_out.append((name, f"step() will raise: {error}"))
            continue
        reasons = layout_reasons([addresses.view_of(param)], leaf.order)
        reasons += shortcuts.complaints([addresses.READ]) + fall_back(given, leaf.real_shape)[1]
        members.append(Member(name, "numba", "cpu", form, addresses.as_real(param).size, reasons))
    return Description.of(title_of(optimizer, rule), members, left_out)
