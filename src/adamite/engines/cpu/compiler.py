"""Turns emitted code into a C function of this process, by way of an object file."""

import ctypes
import functools
import os
from collections.abc import Callable
from typing import Any, NamedTuple, TypeAlias

import llvmlite
from llvmlite import binding, ir

from adamite.engines.cpu import cache, native
from adamite.engines.cpu.vector_ops import Code, Vector

_SYMBOL = "kernel"
# Lower levels compile less than a tenth sooner.
_LEVEL = 3

_Emit: TypeAlias = Callable[..., Vector | None]


class Kernel(NamedTuple):
    """A C function whose arguments and result are int64. It lasts as long as the process."""

    address: int
    ctypes: Any
    """Calls it from Python, and lets go of the GIL meanwhile."""


def build(emit: _Emit, arguments: int) -> Kernel:
    """Make the function whose body `emit` writes, given so many arguments."""
    # The cache goes by the emitted text, so that no edit or upgrade can leave it a stale kernel.
    text = _text(emit, arguments)
    target = llvmlite.__version__, native.TRIPLE, native.cpu_name(), native.cpu_features()
    object_file = cache.kept(f"{target} {text}", lambda: _compile(text))

    loader = binding.create_mcjit_compiler(binding.parse_assembly(""), _target_machine())
    loader.add_object_file(binding.ObjectFileRef.from_data(object_file))
    loader.finalize_object()
    if not (address := loader.get_function_address(_SYMBOL)):
        raise RuntimeError(f"LLVM could not load a kernel for {native.TRIPLE}")
    loader.detach()  # or the code would be freed with it, while a thread might be running it
    return Kernel(address, ctypes.CFUNCTYPE(*[ctypes.c_int64] * (1 + arguments))(address))


def _text(emit: _Emit, arguments: int) -> str:
    word, module = ir.IntType(64), ir.Module()
    function = ir.Function(module, ir.FunctionType(word, [word] * arguments), _SYMBOL)
    code = Code(ir.IRBuilder(function.append_basic_block()))
    result = emit(*(Vector(code, x, "int64") for x in function.args))
    code.builder.ret(word(0) if result is None else result.value)
    return str(module)


def _compile(text: str) -> bytes:
    machine, module = _target_machine(), binding.parse_assembly(text)
    module.triple, module.data_layout = native.TRIPLE, str(machine.target_data)
    module.verify()
    options = binding.create_pipeline_tuning_options(_LEVEL)
    options.loop_vectorization = False  # vectors are written out, so looking for more is wasted
    passes = binding.create_pass_builder(machine, options)
    passes.getModulePassManager().run(module, passes)
    return bytes(machine.emit_object(module))


def _target_machine() -> Any:
    """Make a new one each time, because a loader takes its machine over."""
    _start_llvm()
    return binding.Target.from_triple(native.TRIPLE).create_target_machine(
        native.cpu_name(),
        native.cpu_features(),
        opt=_LEVEL,
        reloc="static" if native.X86 else "default",
        jit=True,
    )


@functools.cache
def _start_llvm() -> None:
    binding.check_jit_execution()
    binding.initialize_native_target()
    binding.initialize_native_asmprinter()
    # Kernels call Python's own C library. On Windows LLVM might find another in the process first.
    library = ctypes.CDLL("ucrtbase" if os.name == "nt" else None)
    for name in ("exp", "expf", "log", "logf", "pow", "powf"):
        binding.add_symbol(name, ctypes.cast(library[name], ctypes.c_void_p).value)
