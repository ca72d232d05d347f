"""The Adam optimizer: fused, lean, never silently wrong, and able to explain itself."""

from adamite import rules, shortcuts
from adamite.arrays import Adam, AdamW, RuleOptimizer
from adamite.minimize import minimize
from adamite.options import NonFiniteGradientError

__all__ = [
    "Adam",
    "AdamW",
    "NonFiniteGradientError",
    "RuleOptimizer",
    "minimize",
    "rules",
    "shortcuts",
]
__version__ = "0.1.0"
