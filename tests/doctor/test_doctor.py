"""`adamite doctor`: its exit status says whether all is right."""

import re

import pytest

from adamite import cli, doctor
from adamite.doctor import reference, torch_checks
from adamite.engines.cpu import CpuEngine
from adamite.engines.gpu import launch
from adamite.torch.compat.threads import PARALLEL_FOR
from adamite.torch.planning import engine_selection, engine_trial
from tests.engines.gpu.support import choose_as_on_a_gpu, needs_triton
from tests.support import run_python


@pytest.fixture
def examine(monkeypatch, capsys):
    monkeypatch.setattr(torch_checks, "_TIMED_SHAPES", [(8, 8)])
    return lambda: (cli.main(["doctor"]), capsys.readouterr().out)


def test_all_is_right_here(examine):
    status, text = examine()
    assert (status, text.splitlines()[-1]) == (0, "All is right.")
    for line in ("llvmlite +0", "kernel cache +/", "threads +[1-9]", "torch threads +on"):
        assert re.search(f"^  {line}", text, re.MULTILINE)
    assert re.search(r"[\d.]+ ms; fused takes [\d.]+ times that", text)


def test_a_step_that_does_nothing_fails_in_every_format(examine, monkeypatch):
    monkeypatch.setattr(CpuEngine, "update", lambda *_: None)
    monkeypatch.setattr(PARALLEL_FOR, "_outcome", (None, "off: its self-test failed: as it must"))
    status, text = examine()
    assert status == 1
    assert len(re.findall(r"FAILED: .* away from Algorithm 1", text)) == 8
    assert re.search(r"^Failed: float64 \(NumPy\);.* torch threads \(Shortcuts\)\.$", text, re.M)


def test_a_nan_in_the_weights_fails():
    with pytest.raises(RuntimeError, match="nan away"):
        reference.compare(reference.values(0, 5) * float("nan"), 1.0, 1.0)


@needs_triton
def test_a_gpu_kernel_that_auto_goes_round_fails(monkeypatch):
    choose_as_on_a_gpu(monkeypatch)
    monkeypatch.setattr(engine_trial, "_faults", {})
    monkeypatch.setattr(engine_selection, "_warned", set())
    monkeypatch.setattr(launch.Kernel, "__call__", lambda *_: None)
    checks = [dict(x) for title, x in torch_checks.sections() if title.startswith("PyTorch on")]
    assert str(doctor.run(checks[-1]["float32"])).endswith("with the torch-fused engine")
    finding = doctor.run(checks[-1]["bfloat16"])
    assert finding.failed
    assert re.search("triton can't serve bfloat16 .* The torch engine stands in", finding.text)


@pytest.mark.parametrize(
    ("setup", "status", "words"),
    [
        ("sys.modules.update(torch=None)", 0, "not checked: the torch extra is missing"),
        ("sys.path.insert(0, 'broken')", 1, "FAILED: OSError: libcudnn"),
    ],
)
def test_a_missing_extra_is_no_fault_but_a_broken_one_is(setup, status, words, tmp_path):
    (tmp_path / "broken").mkdir()
    (tmp_path / "broken/torch.py").write_text("raise OSError('libcudnn.so.9: no such file')")
    code = f"""
        import sys
        sys.modules.update(sympy=None, matplotlib=None)
        {setup}
        from adamite import cli
        print(cli.main(["doctor"]))
    """
    output = run_python(code, cwd=tmp_path)
    assert re.search(f"adamite.torch +{words}", output)
    assert "plain NumPy takes" in output
    assert output.endswith(str(status))
