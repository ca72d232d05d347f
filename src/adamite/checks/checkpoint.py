"""The marks that say which version and which rule a checkpoint is of."""

from collections.abc import Mapping
from typing import Any

from adamite.formats import VERSION
from adamite.rules import Rule

_UNNAMED = "Adam"  # version 1 began with one rule, whose checkpoints have no name


def marks(rule: Rule) -> dict[str, Any]:
    return {"format_version": VERSION} | ({} if rule.name == _UNNAMED else {"rule_name": rule.name})


def check_version(version: object) -> None:
    if version != VERSION:
        raise ValueError(
            f"The checkpoint has format version {version!r}, and this adamite reads version "
            f"{VERSION}. If a newer adamite wrote it, upgrade. Nothing was changed."
        )


def check_marks(rule: Rule, saved: Mapping[str, Any]) -> None:
    """Of a checkpoint, or a group of one, that adamite wrote."""
    check_version(saved.get("format_version"))
    if (name := saved.get("rule_name", _UNNAMED)) != rule.name:
        raise ValueError(
            f"The checkpoint is of the rule {name}, and this optimizer's is {rule.name}. If their "
            f'state means the same, set its "rule_name" to "{rule.name}". Nothing was changed.'
        )
