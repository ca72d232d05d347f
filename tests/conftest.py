import importlib.util
import os
import sys

import pytest
import torch
from hypothesis import HealthCheck, settings

if not torch.cuda.is_available():
    os.environ.setdefault("TRITON_INTERPRET", "1")

# Hypothesis would otherwise fail a test whose examples are slow to draw or run on a busy machine.
_UNTIMED = {"deadline": None, "suppress_health_check": [HealthCheck.too_slow]}
settings.register_profile("adamite", derandomize=True, database=None, **_UNTIMED)
settings.load_profile("adamite")

ENGINES = ["numba", "torch"]
if os.environ.get("TRITON_INTERPRET") == "1" and importlib.util.find_spec("triton"):
    ENGINES.append("triton")


@pytest.fixture(params=ENGINES)
def engine(request):
    return request.param


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


@pytest.fixture(autouse=True)
def _no_layouts_from_other_tests():
    """Some tests pretend to be on another machine, where other engines serve."""
    if rows := sys.modules.get("adamite.torch.planning.rows"):
        rows._seen.clear()
