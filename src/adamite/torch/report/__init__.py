"""What Adam is doing to a model: find the subjects, measure them, pool the ranks, and judge."""

from collections.abc import Sequence

import torch
from torch.optim import Optimizer

from adamite.torch.report import findings, measure, optimizers, ranks, rows, subjects
from adamite.torch.report.findings import Finding
from adamite.torch.report.result import Report
from adamite.torch.report.rows import Row

__all__ = ["Finding", "Report", "Row", "report"]


def report(optimizer: Optimizer | Sequence[Optimizer], model: torch.nn.Module) -> Report:
    """Read Adam's state, the weights and the last gradients, and say what is amiss.

    It changes nothing. Call it after `step()`; after `zero_grad()` it gives all but g/√v̂.
    Under FSDP2 every rank must call it, and each gets the same report of the whole model.

    Args:
        optimizer: An `Adam`, `AdamW`, `Adamax`, `NAdam`, `RAdam` or `SparseAdam`, either
            adamite's or torch's; or adamite's `StableAdamW`. In a list of several, the others may
            be of any kind, such as `Muon`. Their parameters count as trained, and have only norms.
        model: The model that it trains, which gives the parameters their names.

    Examples:
        >>> model = torch.nn.Linear(4, 1)
        >>> optimizer = torch.optim.Adam(model.parameters())
        >>> (1e-9 * model(torch.ones(4))).backward()
        >>> optimizer.step()
        >>> result = report(optimizer, model)
        >>> round(result.rows["weight"].step_vs_lr, 3)  # g / (g + ε)
        0.091
        >>> [(finding.name, finding.kind) for finding in result.findings]
        [('weight', 'eps_dominated'), ('bias', 'eps_dominated')]
    """
    given = optimizer if isinstance(optimizer, list | tuple) else [optimizer]
    with torch.no_grad():
        found = subjects.gather([*map(optimizers.unwrap, given)], model)
        totals = ranks.pool(found, measure.sums(found))
    table = {s.name: rows.row(s, total) for s, total in zip(found, totals, strict=True)}
    return Report(table, findings.judge(found, table))
