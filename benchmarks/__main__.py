"""Run the CPU benchmarks, or those that are named. They print the tables of the manual."""

import argparse
import subprocess
import sys

PARTS = [
    "large",
    "small",
    "lifetime",
    "checkpoints",
    "startup",
    "iteration",
    "changing",
    "busy",
    "sparse",
    "precision",
    "relatives",
    "reductions",
    "recipes",
    "average",
    "plain",
    "offload",
    "arrays",
    "footprint",
    "distributed",
    "peak",
    "accumulation",
    "convergence",
    "finetune",
    "four_bits",
    "minimize",
    "optax_speed",
    "optax_loss",
    "instructions",
]

parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
parser.add_argument("parts", nargs="*", metavar="PART", help=", ".join(PARTS))
parts = parser.parse_args().parts or PARTS
if unknown := set(parts) - set(PARTS):
    parser.error(f"no such part: {', '.join(unknown)}")
for part in parts:  # a process each, so that no peer's threads or memory outlast its part
    subprocess.run(
        [sys.executable, "-c", f"from benchmarks.{part} import main; main()"], check=True
    )
