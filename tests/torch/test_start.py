"""What a short script has to wait for."""

import torch

from adamite.torch import AdamW
from tests.support import run_python


def test_a_run_imports_no_compiler_but_llvm():
    code = """
        import sys, torch, adamite.torch
        p = torch.ones(3, requires_grad=True)
        optimizer = adamite.torch.AdamW([p], lr=0.5, weight_decay=0)
        p.sum().backward()
        optimizer.step()
        optimizer.zero_grad()
        optimizer.load_state_dict(optimizer.state_dict())
        heavy = {"torch._dynamo", "triton", "numba", "scipy", "sympy"} & set(sys.modules)
        print(round(p[0].item(), 6), p.grad, heavy)
    """
    assert run_python(code) == "0.5 None set()"


def test_a_later_base_class_keeps_its_methods():
    class Counting(torch.optim.Optimizer):
        def zero_grad(self):
            return "counted"

    class Both(AdamW, Counting):
        pass

    assert Both([torch.ones(3)]).zero_grad() == "counted"
