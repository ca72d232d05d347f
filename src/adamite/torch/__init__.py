"""Adam and AdamW for PyTorch: change the import, and keep the script."""

from importlib.util import find_spec as _find_spec

if _missing := [name for name in ("torch", "tabulate") if _find_spec(name) is None]:
    raise ModuleNotFoundError(
        f"the torch extra is missing ({', '.join(_missing)}). "
        'Install it: pip install "adamite[torch]"'
    )

from adamite.torch.diagnosis import Finding, Report, Row, report
from adamite.torch.optimizer import Adam, AdamW
from adamite.torch.rule_optimizer import RuleOptimizer

__all__ = ["Adam", "AdamW", "Finding", "Report", "Row", "RuleOptimizer", "report"]
