"""The CPU engine: one compiled pass over a table of tensors."""

import functools
import operator
from array import array
from collections.abc import Sequence
from types import SimpleNamespace
from typing import Any, ClassVar

import numpy as np

from adamite.engines import table
from adamite.engines.batch import Batch, Layout, ProgramEngine, Request, pointer_obstacle
from adamite.engines.cpu import kernels, loops, native, threads
from adamite.engines.interrupts import Call, with_signals_held
from adamite.engines.settings import SettingsTable
from adamite.formats import Format
from adamite.formats.phases import Phase

# A batch is cut into about this many pieces, so that a thread that starts late costs little.
_PIECES = 32
# A smaller piece is not worth its atomic counter. A larger one gains nothing from prefetching,
# and would leave a many-core machine too few.
_PIECE_SIZES = (8192, 262_144)
_SMALLEST_NORMAL = 2.0**-126


@functools.lru_cache(64)
def _variant(
    form: Format, groups: frozenset[tuple[float, ...]], reader: Any
) -> tuple[Any, tuple[int, int]]:
    """Find the kernel for some groups' settings, and the FPU's mode without and with flushing."""
    names = form.rule.setting_names
    settings = [SimpleNamespace(**dict(zip(names, group, strict=True))) for group in groups]
    # Without the penalty, a program's totals might not stand where its phases leave them.
    l2 = any(s.l2 for s in settings) or bool(form.program().phases)
    kernel = kernels.kernel(form.program(l2), None, reader)
    flush = all(map(form.rule.ignores_denormals, settings))
    return kernel, (native.fpu_mode(False), native.fpu_mode(flush))


class CpuEngine(ProgramEngine):
    """A subclass may name another pool of threads, and another way to find a row's elements."""

    pool: ClassVar[threads.Pool] = threads.OWN_POOL
    reader: ClassVar[Any] = loops.RowReader

    @classmethod
    def obstacle(cls, request: Request) -> str | None:
        if "float16" in request.format.operands.values() and not native.has_float16():
            return "float16 on this CPU"
        return pointer_obstacle(request, ["cpu"])

    def __init__(self, batch: Batch[Layout]) -> None:
        super().__init__(batch)
        self._phases: dict[Phase, Any] = {}
        """The kernel of each phase that has been run."""
        self._divide(batch.span)

    def _divide(self, span: int) -> None:
        """Make the job, for rows that take up so many numbers. It has no settings yet."""
        batch, rows = self.batch, self.batch.table
        piece = min(max(span // _PIECES, _PIECE_SIZES[0]), _PIECE_SIZES[1])
        piece -= piece % table.ALIGNMENT
        pieces = max(1, -(-span // piece))
        self._most_threads = max(1, min(span // self.pool.grain, pieces))

        # The job, and after it the sums of pieces or chunks. NumPy takes longer to set an item.
        length = kernels.TAKEN + kernels.LINE * self._most_threads
        width = len(self.program.totals)
        sums = max(pieces, width * kernels.sums_needed(span, len(rows)))
        self._words = words = array("q", bytes(8 * (length + sums)))
        if width:
            self._totals = np.zeros((len(rows), width))
            words[kernels.TOTALS] = self._totals.ctypes.data
        self._numbers: Any = memoryview(words).cast("B").cast("d")
        self._address = words.buffer_info()[0]
        self._counts = slice(kernels.FINISHED, length)
        self._no_counts = words[self._counts]
        words[kernels.ROWS], words[kernels.SUMS] = batch.address, self._address + 8 * length
        words[kernels.ROW_COUNT], words[kernels.ROW_BYTES] = len(rows), rows.strides[0]
        words[kernels.PIECE_SIZE], words[kernels.PIECE_COUNT] = piece, pieces

    def configure(self, settings: SettingsTable) -> None:
        super().configure(settings)
        self._update, self._modes = _variant(self.format, settings.apart_from_rates, self.reader)
        self._words[kernels.SETTINGS] = settings.address

    def reduce(self, phase: Phase, clip: Any = 1.0) -> Any:
        if (kernel := self._phases.get(phase)) is None:
            number = -1 if phase.pooled else self.program.phases.index(phase)
            kernel = self._phases[phase] = kernels.kernel(self.program, number, self.reader)
        self._run(kernel, clip)
        return self._numbers[kernels.POOLED] if phase.pooled else self._totals[:, phase.columns]

    def update(self, clip: Any, skip: Any) -> None:
        if not skip:
            self._run(self._update, clip)

    def native_update(self, clip: Any) -> Sequence[Call]:
        return self._start(self._update, clip)

    def _run(self, kernel: Any, clip: Any) -> None:
        if calls := self._start(kernel, clip):
            for call in calls:  # a phase writes nothing, and for an update signals are held
                operator.call(*call)
        else:
            count = self._words[kernels.THREADS]
            with_signals_held(lambda: threads.run_on_own_threads(kernel, self._address, count))

    def _start(self, kernel: Any, clip: Any) -> Sequence[Call]:
        """Make the job ready for one more pass, and give the calls to C that run it, if any."""
        if self.settings.tensors:
            self.settings.read_tensors()
        words, most = self._words, self._most_threads
        self._numbers[kernels.CLIP] = clip = float(clip)
        words[kernels.FPU_MODE] = self._modes[clip >= _SMALLEST_NORMAL]
        words[self._counts] = self._no_counts
        words[kernels.THREADS] = count = 1 if most == 1 else min(most, self.pool.size())
        alone = kernel.ctypes, 0, 0, self._address  # which also finishes what a pool could not
        if count == 1:
            return [alone]
        shared = self.pool.call(kernel, self._address, count)
        return [shared, alone] if shared else []
