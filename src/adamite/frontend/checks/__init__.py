"""What both front ends check of what users give them: a rule, its options, and a checkpoint."""

from adamite.frontend.checks.checkpoint import (
    AVERAGE_MARK,
    VERSION,
    check_marks,
    check_version,
    marks,
    unsaved_options,
)
from adamite.frontend.checks.plain import plain_group
from adamite.frontend.checks.settings import check_together, checked_settings
from adamite.frontend.checks.spelling import check_spelling
from adamite.frontend.checks.user_rule import accept_rule

__all__ = [
    "AVERAGE_MARK",
    "VERSION",
    "accept_rule",
    "check_marks",
    "check_spelling",
    "check_together",
    "check_version",
    "checked_settings",
    "marks",
    "plain_group",
    "unsaved_options",
]
