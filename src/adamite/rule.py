"""The names that version 0.1's pickles and examples use. They live in `adamite.rules`."""

from adamite.rules.adam import corrected, next_ratio_bound, ratio_bound, total_weight
from adamite.rules.by_hand import Settings, coefficients, update

__all__ = [
    "Settings",
    "coefficients",
    "corrected",
    "next_ratio_bound",
    "ratio_bound",
    "total_weight",
    "update",
]
