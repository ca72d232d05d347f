"""A kernel on disk is run only if it is whole. Otherwise it is compiled again, and replaced."""

import subprocess
import sys

import numpy as np
import pytest

from adamite.engines.cpu import cache, compiler
from tests.support import run_python


def compiled(factor):
    return compiler.build(lambda x: factor * x, 1)


@pytest.fixture
def path(monkeypatch, tmp_path):
    """Return the one file of a new cache, which holds the kernel that doubles."""
    monkeypatch.setenv("NUMBA_CACHE_DIR", str(tmp_path))
    compiled(2)
    (file,) = files_in(tmp_path)
    return file


def files_in(folder):
    return [path for path in folder.rglob("*") if path.is_file()]


def flipped(content, bit):
    damaged = bytearray(content)
    damaged[bit // 8] ^= 1 << bit % 8
    return damaged


def with_a_hole(content):
    """Zero a disk sector's worth of the machine code."""
    middle = len(content) // 2
    return content[:middle] + bytes(512) + content[middle + 512 :]


def assert_replaced(path, damage):
    whole = path.read_bytes()
    path.write_bytes(damage(whole))
    assert compiled(2).ctypes(4) == 8
    assert path.read_bytes() == whole


def test_a_whole_file_is_used_as_it_is(path):
    before = path.stat()
    assert compiled(2).ctypes(4) == 8
    assert (path.stat().st_ino, path.stat().st_mtime_ns) == (before.st_ino, before.st_mtime_ns)


DAMAGE = {
    "empty": lambda x: b"",
    "half written": lambda x: x[: len(x) // 2],
    "a byte short": lambda x: x[:-1],
    "a byte long": lambda x: x + b"\0",
    "zeros": lambda x: bytes(len(x)),
    "a hole": with_a_hole,
}


@pytest.mark.parametrize("damage", DAMAGE.values(), ids=list(DAMAGE))
def test_a_damaged_file(damage, path):
    assert_replaced(path, damage)


def test_a_flipped_bit_anywhere(path):
    for place in (0, *np.random.default_rng(0).random(8), 1):
        assert_replaced(path, lambda x, place=place: flipped(x, round(place * (8 * len(x) - 1))))


def test_another_kernels_file_in_its_place(path):
    compiled(3)
    (other,) = {*files_in(path.parent)} - {path}
    assert_replaced(path, lambda _: other.read_bytes())


def test_a_file_that_can_be_neither_read_nor_replaced(path):
    path.unlink()
    path.mkdir()
    assert compiled(2).ctypes(4) == 8
    assert not files_in(path.parent)


def test_a_frozen_application_keeps_kernels_in_the_users_folder(monkeypatch, tmp_path):
    monkeypatch.setattr(cache, "__file__", str(tmp_path / "unpacked/cache.pyc"))
    monkeypatch.delenv("NUMBA_CACHE_DIR", raising=False)
    for variable in ("XDG_CACHE_HOME", "LOCALAPPDATA"):
        monkeypatch.setenv(variable, str(tmp_path))
    assert compiled(2).ctypes(4) == 8
    assert [x.parent for x in files_in(tmp_path)] == [tmp_path / "adamite"]


def test_every_process_asks_for_the_same_files(tmp_path):
    """The order of a set differs between processes, and must not reach the emitted code."""
    code = """
        import numpy as np, adamite
        x = np.ones(64, np.float32)
        adamite.Adam(x, state_bits=8, cautious=True).step(x.copy())
    """
    found = []
    for seed in "12":
        run_python(code, NUMBA_CACHE_DIR=str(tmp_path), PYTHONHASHSEED=seed)
        found.append({*files_in(tmp_path)})
    assert found[0] == found[1] != set()


def test_two_processes_at_once_mend_the_kernel_of_a_step(tmp_path, monkeypatch):
    code = """if True:
        import numpy as np, adamite
        x = np.ones(100, np.float32)
        adamite.Adam(x, lr=0.5, nonfinite="propagate").step(x.copy())
        print(*np.unique(x).round(6))
    """
    monkeypatch.setenv("NUMBA_CACHE_DIR", str(tmp_path))
    assert run_python(code) == "0.5"
    (path,) = files_in(tmp_path)
    path.write_bytes(damaged := with_a_hole(path.read_bytes()))
    both = [subprocess.Popen([sys.executable, "-c", code], stdout=subprocess.PIPE) for _ in "ab"]
    assert [process.communicate()[0].strip() for process in both] == [b"0.5"] * 2
    mended = path.read_bytes()
    assert mended != damaged
    assert run_python(code) == "0.5"
    assert [x.read_bytes() for x in files_in(tmp_path)] == [mended]
