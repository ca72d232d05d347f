"""The names that version 0.1's pickles and programs use. New code imports them from their homes."""

from adamite.by_hand import Settings, coefficients, update
from adamite.rules.adam import corrected, next_ratio_bound, ratio_bound, total_weight

__all__ = [
    "Settings",
    "coefficients",
    "corrected",
    "next_ratio_bound",
    "ratio_bound",
    "total_weight",
    "update",
]
