"""What a checkpoint says of its versions and its rule, and which options it leaves out."""

from collections.abc import Mapping
from typing import Any

from adamite.formats import average
from adamite.rules import Rule
from adamite.rules.options import Options

VERSION = 2
"""The version of the checkpoints that are written. Every earlier one is read too."""

_UNNAMED = "Adam"  # version 1 began with one rule, whose checkpoints have no name
AVERAGE_MARK = "ema_version"


def marks(rule: Rule, given: Options | None = None) -> dict[str, Any]:
    """Give a checkpoint's versions and its rule's name. `given` says if it holds an average."""
    found: dict[str, Any] = {"format_version": VERSION}
    if rule.name != _UNNAMED:
        found["rule_name"] = rule.name
    if given is not None and given.get("ema_decay") is not None:
        found[AVERAGE_MARK] = average.VERSION
    return found


def unsaved_options(rule: Rule, given: Options) -> list[str]:
    """List the options that are off by default and still off, so that a load turns none off."""
    off = {*rule.idle_options(given)}.intersection(rule.idle_options({}))
    return ["ema_bits", "ema_debias", "grad_bits", *off]


def check_version(version: object, what: str = "format version", known: int = VERSION) -> None:
    """Raise ValueError for a version that is newer than `known`, or is no version."""
    if version not in range(1, known + 1):
        raise ValueError(
            f"The checkpoint has {what} {version!r}, and this adamite reads none "
            f"above {known}. If a newer adamite wrote it, upgrade. Nothing was changed."
        )


def check_marks(rule: Rule, saved: Mapping[str, Any]) -> None:
    """Raise ValueError unless the rule can read a checkpoint, or a group, that adamite wrote."""
    check_version(saved.get("format_version"))
    check_version(saved.get(AVERAGE_MARK, average.VERSION), AVERAGE_MARK, average.VERSION)
    if (name := saved.get("rule_name", _UNNAMED)) != rule.name:
        raise ValueError(
            f"The checkpoint is of the rule {name}, and this optimizer's is {rule.name}. If their "
            f'state means the same, set its "rule_name" to "{rule.name}". Nothing was changed.'
        )
