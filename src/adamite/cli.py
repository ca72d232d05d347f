"""The `adamite` command: words in, tables and files out.

Options that are not given are not passed on, so the defaults are those of `adamite.explain`.
"""

import argparse
import io
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from adamite import __version__, by_hand

_PROBLEM = 'a formula, such as "x^2 + 3y^2", or one of quadratic, badly-scaled, rosenbrock, noisy'
_FORMULAS = """Formulas may use + - * / ^ **, x², 2x, |x|, e, pi, and abs, sqrt, exp, log, ln, log2,
log10, sin, cos, tan, asin, acos, atan, sinh, cosh and tanh. The limits are 400 characters,
20 variables and 20 levels of nesting."""
_START = """the first θ, as 1,-2 or x=1,y=-2. Bare numbers fill the variables in alphabetical
order, or in the order of a formula's own "f(y, x) =" """


def main(argv: Sequence[str] | None = None) -> int:
    """Run the command. The exit status is 2 for bad input, and 1 for a trace that ended early."""
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(encoding="utf-8", errors="backslashreplace")  # θ, even in a pipe
    words = map(_shielded, sys.argv[1:] if argv is None else argv)
    arguments = vars(_parser().parse_args(list(words)))
    try:
        return _run(**arguments)
    except BrokenPipeError:  # as in `adamite trace ... | head`
        return 0
    except (ValueError, OSError, ModuleNotFoundError) as error:
        _complain(str(error))
    return 2


def _run(
    command: str,
    format: str = "text",
    plot: Path | None = None,
    html: Path | None = None,
    **options: Any,
) -> int:
    # Late, so that --help works without the extra. Its absence is reported by this import.
    from adamite import explain
    from adamite.explain.render import wants_colour

    if command != "bias":
        default = by_hand.Settings()
        options["betas"] = options.pop("beta1", default.beta1), options.pop("beta2", default.beta2)
    result = getattr(explain, command)(**options)
    if plot:
        result.plot(plot)
    if html:
        result.html(html)
    print(result.render(format, colour=wants_colour()), end="", flush=True)
    if isinstance(result, explain.Trace) and result.stopped:
        _complain(result.stopped)
        return 1
    return 0


def _complain(message: str) -> None:
    print(f"adamite: {message}", file=sys.stderr)


def _shielded(word: str) -> str:
    """Put a space before -1,2 or -x^2, which argparse would take for an unknown option."""
    is_option = word == "-h" or word.startswith("--")
    return f" {word}" if word.startswith("-") and not is_option else word


def _file(word: str) -> Path:
    path = Path(word.lstrip())
    if path.is_dir() or not path.parent.is_dir():
        raise argparse.ArgumentTypeError(f"can't write {path}; name a file in a folder that exists")
    return path


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="adamite", description="See how the Adam optimizer works."
    )
    parser.add_argument("--version", action="version", version=f"adamite {__version__}")
    commands = parser.add_subparsers(dest="command", required=True)
    for name, summary, add_options, digits in (
        ("trace", "work Adam's steps out by hand, with the numbers put in", _trace, 6),
        ("bias", "show why Adam divides its averages by 1 − βᵗ", _bias, 4),
        ("compare", "race Adam against descent, momentum, line search and BFGS", _compare, 3),
    ):
        command = commands.add_parser(
            name,
            help=summary,
            description=f"{summary[0].upper()}{summary[1:]}.",
            epilog=None if name == "bias" else _FORMULAS,
            argument_default=argparse.SUPPRESS,
        )
        add_options(command)
        command.add_argument("--seed", type=int, help="of the noise (default 0)")
        add = command.add_argument_group("output").add_argument
        add("--format", choices=("text", "markdown", "latex", "csv", "json"), help="(default text)")
        add(
            "--digits",
            type=int,
            help=f"significant digits (default {digits}); csv and json have all",
        )
        add("--plot", type=_file, metavar="FILE", help="write the figure as .png, .svg or .pdf")
        if name == "trace":
            add("--html", type=_file, metavar="FILE", help="write an offline page with a slider")
    return parser


def _shared(command: argparse.ArgumentParser) -> None:
    add = command.add_argument
    add("--start", help=_START)
    add("--beta1", type=float, help="β₁, the decay of m (default 0.9)")
    add("--beta2", type=float, help="β₂, the decay of v (default 0.999)")
    add("--eps", type=float, help="ε (default 1e-8)")
    add("--noise", type=float, help="standard deviation of normal noise on each gradient")


def _trace(command: argparse.ArgumentParser) -> None:
    add = command.add_argument
    add("problem", nargs="?", default=None, metavar="FORMULA", help=_PROBLEM)
    add("--gradients", help='in place of a formula: 1,0,0, or "1,2;3,4" for two variables')
    add("--steps", type=int, help="(default 3, or one for each of --gradients)")
    add("--lr", type=float, help="α, the learning rate (default 0.001)")
    _shared(command)
    add("--eps-mode", choices=("paper", "keras"), help="add ε to √v̂ (the default), or to √v")
    add("--weight-decay", type=float, help="λ of an L2 penalty (default 0)")
    add("--decoupled", action="store_true", help="make --weight-decay shrink θ instead: AdamW")
    add("--amsgrad", action="store_true", help="divide by the largest v so far")
    add("--maximize", action="store_true", help="climb instead")
    add("--max-grad-norm", type=float, help="clip the gradient to this norm")
    add(
        "--no-bias-correction",
        dest="bias_correction",
        action="store_false",
        help="leave out lines 8 and 9",
    )


def _bias(command: argparse.ArgumentParser) -> None:
    add = command.add_argument
    add("--beta", "--beta1", type=float, help="β₁, the decay of m (default 0.9)")
    add("--beta2", type=float, help="β₂, the decay of v (default 0.999)")
    add("--steps", type=int, help="(default 10, or one for each of --gradients)")
    add("--gradients", help="what to average side by side, such as 5,1,1 (default: random)")
    add("--mean", type=float, help="of the random gradients (default 1)")
    add("--noise", type=float, help="their standard deviation (default 1)")
    add("--runs", type=int, help="of the simulation (default 10000)")


def _compare(command: argparse.ArgumentParser) -> None:
    add = command.add_argument
    add("problem", metavar="FORMULA", help=_PROBLEM)
    add("--steps", type=int, help="the most that a method may take (default 1000)")
    add("--lr", type=float, help="one α for all (default: each method's best from 1e-4 to 3)")
    add("--sweep", nargs="?", const=True, metavar="RATES", help="show each α, or these: 0.01,0.1,1")
    add("--tol", type=float, help="stop once no part of the gradient exceeds this (default 1e-6)")
    add("--momentum", type=float, help="of the momentum method (default 0.9)")
    _shared(command)
