"""Threads, forks, the FPU, a read-only install, and the machine code."""

import os
import platform
import re
import shutil
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from importlib.util import find_spec

import numpy as np
import pytest
import torch
from llvmlite import binding

import adamite
from adamite.engines import cpu
from adamite.engines.cpu import CpuEngine, kernels, loops, native, passes, threads
from adamite.formats import choose
from adamite.rules.adam import ADAM
from adamite.torch import AdamW
from tests.support import FORMATS, ROOT, assert_same, parameters, run_python, snapshot, train

SHAPES = [(100_003,), (7,), (300, 257)]


def stepped_array(size=1_000_003):
    theta = np.linspace(-1, 1, size, dtype=np.float32)
    optimizer = adamite.Adam(theta, state_bits=8, max_grad_norm=1.0)
    for _ in range(3):
        optimizer.step(np.sin(100 * theta))
    return theta, optimizer.grad_norm


@pytest.mark.parametrize("name", ["float32", "bf16-8"])
def test_torchs_thread_count_changes_nothing(name):
    dtype, options = FORMATS[name]
    original, results = torch.get_num_threads(), []
    try:
        for count in (1, 2, 5):
            torch.set_num_threads(count)
            optimizer = AdamW(parameters(SHAPES, dtype), max_grad_norm=1.0, **options)
            train(optimizer, range(2))
            assert torch.get_num_threads() == count
            results.append((snapshot(optimizer), optimizer.grad_norm))
    finally:
        torch.set_num_threads(original)
    assert_same(results[1:], results[:1] * 2)


def test_numpys_thread_count_changes_nothing(monkeypatch):
    results = []
    for count in (1, 2, 5):
        monkeypatch.setattr(CpuEngine, "pool", threads.OWN_POOL._replace(size=lambda n=count: n))
        results.append(stepped_array())
    assert_same(results[1:], results[:1] * 2)


def test_numpy_follows_the_environments_thread_limit(monkeypatch):
    monkeypatch.delenv("NUMBA_NUM_THREADS", raising=False)
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    assert threads.thread_count() == 1
    monkeypatch.delenv("OMP_NUM_THREADS")
    assert 1 <= threads.thread_count() == threads.CORES <= os.cpu_count()


@pytest.mark.skipif(not find_spec("numba"), reason="needs Numba")
def test_numpy_follows_numbas_count_of_threads():
    code = """
        from adamite.engines.cpu.threads import thread_count
        before = thread_count()
        import numba
        imported = thread_count()
        numba.set_num_threads(2)
        print(before, imported, thread_count())
    """
    assert run_python(code, NUMBA_NUM_THREADS="3", OMP_NUM_THREADS="1") == "3 3 2"


def test_concurrent_optimizers():
    def with_torch():
        optimizer = AdamW(parameters(SHAPES))
        train(optimizer, range(5))
        return snapshot(optimizer)

    jobs = [with_torch, stepped_array] * 2
    with ThreadPoolExecutor(4) as pool:
        futures = [pool.submit(job) for job in jobs]
    assert_same([future.result() for future in futures], [job() for job in jobs])


def test_two_threads_on_one_optimizer_take_turns():
    theta, grad = np.zeros(500_000, np.float32), np.ones(500_000, np.float32)
    optimizer = adamite.Adam(theta, lr=0.01)
    workers = [
        threading.Thread(target=lambda: [optimizer.step(grad) for _ in range(20)]) for _ in "ab"
    ]
    for worker in workers:
        worker.start()
    for worker in workers:
        worker.join()
    assert optimizer.t == 40
    np.testing.assert_allclose(theta, -0.4, rtol=1e-5)


@pytest.mark.skipif(sys.platform == "win32", reason="no fork")
def test_step_fork_step():
    code = """
        import os, signal, numpy as np, torch, adamite, adamite.torch
        torch.set_num_threads(2)
        p, x = torch.zeros(10**6, requires_grad=True), np.zeros(10**6, np.float32)
        p.grad = torch.ones(10**6)
        a, b = adamite.torch.Adam([p], lr=0.25), adamite.Adam(x, lr=0.25)

        def step():
            a.step(), b.step(p.grad.numpy())
            return all(np.allclose(w, -0.25 * b.t) for w in (x, p.detach().numpy()))

        assert step()
        if os.fork() == 0:
            signal.alarm(300)
            os._exit(0 if step() else 1)
        print(os.wait()[1], step(), torch.get_num_threads())
    """
    assert run_python(code, OMP_NUM_THREADS="2") == "0 True 2"


@pytest.mark.skipif(sys.platform == "win32", reason="no fork")
def test_a_fork_waits_for_another_threads_step():
    code = """
        import os, signal, threading, time, numpy as np, adamite
        inside = threading.Event()

        def rate(t):
            inside.set()
            time.sleep(0.2)
            return 0.1

        optimizer = adamite.Adam(np.zeros(3), lr=rate)
        threading.Thread(target=optimizer.step, args=[np.ones(3)]).start()
        inside.wait()
        if os.fork() == 0:
            signal.alarm(300)
            optimizer.step(np.ones(3))
            os._exit(optimizer.t)
        print(os.waitstatus_to_exitcode(os.wait()[1]))
    """
    assert run_python(code) == "2"


@pytest.mark.skipif(platform.machine() != "x86_64", reason="only x86 is slowed by denormals")
def test_denormals_are_flushed_in_the_step_alone():
    p = torch.ones(100_000, requires_grad=True)
    optimizer, p.grad = AdamW([p]), torch.full_like(p, 1e-20)
    optimizer.step()
    assert not optimizer.state[p]["exp_avg_sq"].any()
    assert (p.grad * p.grad).view(torch.int32).all()  # on the same threads


def test_import_is_light_and_a_read_only_install_works(tmp_path):
    """A file stands where each cache folder would go, which stops root too."""
    package = tmp_path / "adamite"
    shutil.copytree(ROOT / "src/adamite", package, ignore=shutil.ignore_patterns("__pycache__"))
    (tmp_path / "home").touch()
    for folder in [package, *(path for path in package.rglob("*") if path.is_dir())]:
        (folder / "__pycache__").touch()
    code = """
        import sys, numpy as np, adamite
        x = np.ones(3)
        adamite.Adam(x, lr=0.5, nonfinite="propagate").step(x)
        heavy = {"torch", "sympy", "matplotlib", "triton", "scipy", "numba"} & set(sys.modules)
        print(adamite.__file__, round(x[0], 6), heavy)
    """
    home = str(tmp_path / "home")
    output = run_python(
        code, PYTHONPATH=str(tmp_path), HOME=home, XDG_CACHE_HOME=home, NUMBA_CACHE_DIR=""
    )
    assert output == f"{package / '__init__.py'} 0.5 set()"
    assert not list(tmp_path.rglob("*.kernel"))


@pytest.fixture
def uncached(monkeypatch, tmp_path):
    monkeypatch.setenv("NUMBA_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(kernels, "kernel", kernels.kernel.__wrapped__)
    monkeypatch.setattr(cpu, "_variant", cpu._variant.__wrapped__)


@pytest.mark.skipif(platform.machine() != "x86_64", reason="reads x86 assembly")
@pytest.mark.usefixtures("uncached")
@pytest.mark.parametrize(("weights", "bits"), [("float32", None), ("bfloat16", 8)])
def test_the_kernel_is_vectorised(weights, bits, monkeypatch):
    listings, emit_object = [], binding.TargetMachine.emit_object

    def listed(machine, module):
        listings.append(machine.emit_assembly(module.clone()))
        return emit_object(machine, module)

    monkeypatch.setattr(binding.TargetMachine, "emit_object", listed)
    options = {"state_bits": bits, "amsgrad": False, "master_weights": False}
    program = choose(ADAM, weights, weights, options).program(l2=False)
    kernels.kernel(program, None, loops.RowReader)
    (assembly,) = listings
    assert re.search(r"sqrtps", assembly)
    assert re.search(r"divps", assembly)


@pytest.mark.parametrize("name", ["float32-8", "bf16"])
def test_the_other_vector_width_gives_the_same_bits(name, request, monkeypatch):
    def run():
        dtype, options = FORMATS[name]
        optimizer = AdamW(parameters([(1000,), (7, 45)], dtype), **options)
        train(optimizer, range(3))
        return snapshot(optimizer)

    expected = run()
    request.getfixturevalue("uncached")
    monkeypatch.setattr(passes, "_WIDTH", 48 - passes._WIDTH)
    assert_same(run(), expected)


def test_a_python_that_lacks_what_only_linux_has():
    """conda-forge's Python 3.11.9 lacks the first of these names, and Windows lacks them all."""
    code = """
        import mmap, os, numpy as np, torch
        vars(mmap).pop("MADV_HUGEPAGE", None)
        for name in ("fork", "register_at_fork", "sched_getaffinity", "uname", "getuid"):
            vars(os).pop(name, None)
        import adamite.torch
        from adamite.doctor import machine
        p, x = torch.ones(2**21), np.ones(2**21)
        p.grad = torch.ones(2**21)
        adamite.torch.Adam([p], lr=0.5).step(), adamite.Adam(x, lr=0.5).step(np.ones(2**21))
        assert all(check() for _, check in machine.facts())
        print(p.unique().item(), *np.unique(x).round(6))
    """
    assert run_python(code) == "0.5 0.5"


def test_a_cpu_that_llvm_has_no_name_for_keeps_its_features(monkeypatch):
    known = native.cpu_features()
    monkeypatch.setattr(binding, "get_host_cpu_name", lambda: "generic")
    monkeypatch.setattr(native, "cpu_name", native.cpu_name.__wrapped__)
    assert native.cpu_features.__wrapped__() == known


@pytest.mark.skipif(platform.machine() != "x86_64", reason="only x86 may lack float16")
@pytest.mark.parametrize(
    "setting", [{"NUMBA_ENABLE_AVX": "0"}, {"NUMBA_CPU_NAME": "generic"}], ids=str
)
def test_a_cpu_with_no_avx_steps_or_is_refused_by_name(setting):
    code = """
        import numpy as np, adamite
        x = np.ones(100, np.float32)
        adamite.Adam(x, lr=0.5, state_bits=8, nonfinite="propagate").step(np.ones_like(x))
        try:
            adamite.Adam(half := x.astype(np.float16)).step(half.copy())
        except TypeError as error:
            print(*np.unique(x), error)
    """
    assert run_python(code, **setting).startswith("0.5 Can't step params: there is no float16")
