"""Where tensors lie in memory, and which of them share it."""

import functools
import math
from bisect import bisect_right
from collections.abc import Iterable, Sequence
from itertools import chain, combinations
from types import SimpleNamespace
from typing import NamedTuple

import numpy as np
from numpy.lib.stride_tricks import as_strided


class View(NamedTuple):
    """A real array as a kernel sees it. Strides are in bytes."""

    address: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    itemsize: int

    def extent(self) -> tuple[int, int]:
        """Give the lowest byte, and one past the highest."""
        low = high = self.address
        for size, stride in zip(self.shape, self.strides, strict=True):
            if size == 0:
                return self.address, self.address
            if stride < 0:
                low += (size - 1) * stride
            else:
                high += (size - 1) * stride
        return low, high + self.itemsize

    def runs(self) -> tuple[int, list[tuple[int, int]]]:
        """Count the bytes that lie together with no gap. Give each other axis's stride and size."""
        width, outer = self.itemsize, list[tuple[int, int]]()
        for stride, size in sorted(zip(map(abs, self.strides), self.shape, strict=True)):
            if stride == width and not outer:
                width *= size
            elif size != 1:
                outer.append((stride, size))
        return width, outer

    def overlaps_itself(self) -> bool:
        """Whether two elements share a byte, as those of an expanded tensor do."""
        axes = sorted((abs(s), n) for s, n in zip(self.strides, self.shape, strict=True) if n != 1)
        if 0 in self.shape:
            return False
        reach = self.itemsize
        for stride, size in axes:
            if stride < reach:
                break
            reach += (size - 1) * stride
        else:
            return False
        if axes[0][0] < self.itemsize:
            return True
        # Axes that interleave are rare enough to settle by listing every element.
        offsets = np.sort(sum(np.ix_(*(np.arange(n) * stride for stride, n in axes))), axis=None)
        return bool((np.diff(offsets) < self.itemsize).any())

    def overlaps(self, other: "View") -> bool:
        (low, high), (other_low, other_high) = self.extent(), other.extent()
        if max(low, other_low) >= min(high, other_high):
            return False
        return bool(np.shares_memory(self._unread_array(), other._unread_array()))

    def _unread_array(self) -> np.ndarray:
        interface = {
            "version": 3,
            "data": (self.address, True),
            "shape": self.shape,
            "strides": self.strides,
            "typestr": f"|V{self.itemsize}",
        }
        return np.asarray(SimpleNamespace(__array_interface__=interface))


def memory_order(strides: Sequence[int]) -> tuple[int, ...]:
    """List the axes from outermost to innermost, the order in which elements are numbered."""
    return tuple(sorted(range(len(strides)), key=lambda axis: -abs(strides[axis])))


def any_overlap(views: Sequence[View]) -> bool:
    """Whether any byte would be written twice by writing all of these."""
    return any(view.overlaps_itself() for view in views) or any(
        a.overlaps(b) for a, b in combinations(views, 2)
    )


def waves(writes: Sequence[Iterable[View]]) -> list[int]:
    """Number some writers so that those that share a byte get rising numbers, from 0.

    `writes` holds the views that each writes. Views may interleave, so each is painted on a map of
    memory, in cells as large as their runs and gaps allow.
    """
    views = [(view, writer) for writer, own in enumerate(writes) for view in own]
    painted: list[list[np.ndarray]] = [[] for _ in writes]
    for cluster in _clusters(views):
        start, end = cluster[0][0].extent()[0], max(view.extent()[1] for view, _ in cluster)
        shapes = [(view.extent()[0] - start, *view.runs(), writer) for view, writer in cluster]
        lengths = [(offset, width, *dict(outer)) for offset, width, outer, _ in shapes]
        cell = math.gcd(*chain.from_iterable(lengths))
        canvas = np.zeros((end - start) // cell, np.min_scalar_type(len(writes)))
        for offset, width, outer, writer in shapes:
            strides, sizes = zip(*outer, (cell, width // cell), strict=True)
            steps = [stride // cell * canvas.itemsize for stride in strides]
            painted[writer].append(as_strided(canvas[offset // cell :], sizes, steps))
    numbers = []
    for areas in painted:
        numbers.append(max((int(area.max()) for area in areas), default=0))
        for area in areas:
            area[...] = numbers[-1] + 1
    return numbers


def _clusters(views: Iterable[tuple[View, int]]) -> list[list[tuple[View, int]]]:
    """Find the sets of two or more views whose extents run into each other, each lowest first."""
    clusters: list[list[tuple[View, int]]] = []
    reached = 0
    for (low, high), item in sorted((item[0].extent(), item) for item in views):
        if low < high:
            if low >= reached:
                clusters.append([])
            clusters[-1].append(item)
            reached = max(reached, high)
    return [cluster for cluster in clusters if len(cluster) > 1]


def are_apart(extents: np.ndarray) -> bool:
    """Whether no two ranges of bytes meet, given their starts and their ends. It reorders them."""
    ends, edges = np.add.reduce(extents[1], None), extents.ravel()
    edges.sort()
    # In order, the edges of ranges that are apart take turns. Otherwise a start comes in the place
    # of a higher end, and the sum falls.
    return bool(np.add.reduce(edges[1::2]) == ends)


def interleave(extents: np.ndarray, widths: np.ndarray, periods: np.ndarray) -> bool:
    """Whether views are sure to share no byte, though their extents may meet, as columns' do.

    A view is made of runs of its `width`, which start multiples of its `period` apart. Views whose
    extents meet are folded onto one common period, where each is a single run.
    """
    filled = np.flatnonzero(extents[0] < extents[1])
    order = filled[extents[0, filled].argsort()]
    (lows, highs), widths = extents[:, order], widths[order]
    is_first = lows >= np.maximum.accumulate(np.append(0, highs))[:-1]
    firsts, cluster = np.flatnonzero(is_first), is_first.cumsum() - 1
    alone = np.diff(firsts, append=len(lows)) == 1
    period = np.gcd.reduceat(periods[order], firsts)
    period = np.where(alone | (period == 0), np.iinfo(np.int64).max, period)[cluster]
    start = lows[firsts][cluster]
    offsets = (lows - start) % period
    fit = bool((offsets + widths <= period).all())
    return fit and are_apart(start + np.stack([offsets, offsets + widths]))


class Footprint:
    """Some ranges of bytes, which may overlap, from their starts and their ends."""

    def __init__(self, extents: np.ndarray) -> None:
        # Sorted apart from each other, the two still tell how many ranges cover any byte.
        edges = extents.reshape(2, -1).compress((extents[0] < extents[1]).ravel(), 1)
        edges.sort()
        self.lows, self.highs = edges[0], edges[1]

    @functools.cached_property
    def _lists(self) -> tuple[list[float], list[int]]:
        return [*self.lows.tolist(), math.inf], self.highs.tolist()

    def meets(self, low: int, high: int) -> bool:
        """Whether any of its ranges meets one. For just one, NumPy would take longer."""
        lows, highs = self._lists
        return lows[bisect_right(highs, low)] < high > low

    def meetings(self, extents: np.ndarray) -> np.ndarray:
        """Count how many of its ranges each of these meets."""
        lows, highs = extents
        met = self.lows.searchsorted(highs) - self.highs.searchsorted(lows, "right")
        return np.where(lows < highs, met, 0)
