"""Facts about the machine and what is installed on it."""

import importlib
import importlib.util
import os
import platform
import sys
import sysconfig
from functools import partial
from importlib import metadata

from adamite import __version__, shortcuts
from adamite.doctor.reference import Checks
from adamite.engines.cpu import cache, native, threads

_PACKAGES = "numpy", "scipy", "llvmlite", "torch", "triton"
_VECTOR_FEATURES = "avx2", "avx512bw", "fma", "f16c", "neon"
_VARIABLES = (
    *("ADAMITE_SHORTCUTS", "OMP_NUM_THREADS", "OMP_WAIT_POLICY", "CUDA_VISIBLE_DEVICES", "CC"),
    *("NUMBA_NUM_THREADS", "NUMBA_CACHE_DIR", "NUMBA_CPU_NAME", "NUMBA_CPU_FEATURES"),
    *("NUMBA_ENABLE_AVX", "TRITON_INTERPRET", "TRITON_CACHE_DIR"),
)


def versions() -> Checks:
    yield "adamite", lambda: f"{__version__}, in {os.path.dirname(shortcuts.__file__)}"
    yield "Python", _python
    for package in _PACKAGES:
        yield package, partial(_version, package)
    for extra in ("torch", "explain"):
        yield f"adamite.{extra}", partial(_extra, f"adamite.{extra}")


def _python() -> str:
    words = [f"{platform.python_implementation()} {platform.python_version()}"]
    if sysconfig.get_config_var("Py_GIL_DISABLED"):
        words.append(
            f"free-threaded (the GIL is {'on' if vars(sys)['_is_gil_enabled']() else 'off'})"
        )
    return ", ".join([*words, sys.executable])


def _version(package: str) -> str:
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return "installed" if importlib.util.find_spec(package) else "not installed"


def _extra(module: str) -> str:
    """An extra that is missing is no fault, but one that is broken is."""
    try:
        importlib.import_module(module)
    except ModuleNotFoundError as error:
        if error.name is not None:  # it is Python's own error, and not the extra's advice
            raise
        return f"not checked: {error}"
    return "ok"


def can_import(module: str) -> bool:
    try:
        importlib.import_module(module)
    except Exception:
        return False
    return True


def facts() -> Checks:
    yield "system", platform.platform
    yield "CPU", _cpu
    yield "cores", _cores
    yield "kernel cache", _cache
    yield "environment", _environment


def _cpu() -> str:
    features = ", ".join(filter(native.has_feature, _VECTOR_FEATURES))
    return f"{native.cpu_name()}, with {features or 'basic vectors'}"


def _cores() -> str:
    return f"{threads.CORES} usable of {os.cpu_count()}"


def _cache() -> str:
    if (folder := cache.folder()) is None:
        return "none can be written, so every process compiles. Set NUMBA_CACHE_DIR to a folder."
    return f"{folder}, with {len([*folder.glob(f'*{cache.SUFFIX}')])} kernels"


def _environment() -> str:
    given = [f"{name}={os.environ[name]}" for name in _VARIABLES if name in os.environ]
    return " ".join(given) or "nothing is set that adamite reads"


def shortcut_checks() -> Checks:
    for name in shortcuts.status():
        yield name, partial(_shortcut, name)


def _shortcut(name: str) -> str:
    status = shortcuts.status()[name]
    shortcuts.require(not status.startswith(shortcuts.FAILED), f"{status}. Steps are only slower.")
    return status
