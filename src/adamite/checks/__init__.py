"""What both front ends check of what users give them: a rule, its options, and a checkpoint."""

from adamite.checks.checkpoint import check_marks, check_version, marks
from adamite.checks.settings import checked_settings
from adamite.checks.user_rule import accept_rule

__all__ = ["accept_rule", "check_marks", "check_version", "checked_settings", "marks"]
