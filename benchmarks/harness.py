"""Timing that suits a noisy machine: contenders take turns, and medians are compared."""

import json
import random
import re
import statistics
import subprocess
import sys
import time
from collections import defaultdict
from pathlib import Path

from tabulate import tabulate


def race(contenders, rounds, burst=1):
    """Median seconds of a call of each contender, in shuffled turns of `burst` calls.

    A burst starts with an untimed call, which refills the caches that the others emptied.
    A contender that times itself returns a dict of seconds; its medians are (name, key).
    """
    seconds, order = defaultdict(list), list(contenders)
    shuffle = random.Random(0).shuffle
    for call in contenders.values():
        call()
        call()
    for _ in range(rounds):
        shuffle(order)
        for name in order:
            call = contenders[name]
            if burst > 1:
                call()
            for _ in range(burst):
                start = time.perf_counter()
                own = call()
                seconds[name].append(time.perf_counter() - start)
                if isinstance(own, dict):
                    for key, value in own.items():
                        seconds[name, key].append(value)
    return {name: statistics.median(values) for name, values in seconds.items()}


def in_new_process(module, *arguments, env=None):
    """What a module prints as JSON on its last line, when run with `arguments`."""
    command = [sys.executable, "-m", module, *map(str, arguments)]
    output = subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True, env=env).stdout
    return json.loads(output.splitlines()[-1])


def resident(field="VmRSS"):
    """The bytes that this process has in memory. It needs Linux."""
    return 1024 * int(re.search(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[1])


def growth(work):
    """The most by which the process grew while `work` ran, in bytes."""
    Path("/proc/self/clear_refs").write_text("5")  # resets the high-water mark
    before = resident()
    work()
    return resident("VmHWM") - before


def show(title, headers, rows, digits=".2f"):
    table = tabulate(rows, headers, tablefmt="github", floatfmt=digits, disable_numparse=False)
    print(f"\n### {title}\n\n{table}", flush=True)
