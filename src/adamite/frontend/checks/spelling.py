"""Warns of a parameter group's keys that may have been meant for an option."""

import difflib
import warnings
from collections.abc import Collection

from adamite.frontend.checks.plain import plain_option
from adamite.rules.options import Options

# The options' names in Keras, Optax, Hugging Face and bitsandbytes.
_ELSEWHERE = {
    "lr": ("learning_rate",),
    "betas": ("beta", "beta1", "beta2", "beta_1", "beta_2", "b1", "b2", "adam_beta1", "adam_beta2"),
    "eps": ("epsilon", "adam_epsilon"),
    "weight_decay": ("weight_decay_rate", "weight_decay_ratio", "wd"),
    "state_bits": ("optim_bits",),
    "ema_decay": ("ema_momentum",),
}
_ALIASES = {alias: name for name, aliases in _ELSEWHERE.items() for alias in aliases}
_ALIKE = 0.85  # one wrong letter in seven


def check_spelling(group: Options, names: Collection[str], known: Collection[str] = ()) -> None:
    """Warn of each key that looks like an option's, unless it repeats that option's value."""
    for key in group.keys() - {*names, *known, "params", "param_names"}:
        word = str(key).lower()
        if (meant := _meant(word, names)) not in names:
            continue
        theirs, ours = plain_option(group[key]), plain_option(group[meant])
        if meant == "betas" and word[-1] in "12":
            ours = [*ours, None][int(word[-1]) - 1]
        if isinstance(theirs, int | float | tuple | list | str) and theirs != ours:
            warnings.warn(
                f"A parameter group has the key {key!r}, which the optimizer ignores. If you meant "
                f"the option, its name is {meant!r}.",
                stacklevel=1,
            )


def _meant(word: str, names: Collection[str]) -> str:
    # A short name is close to many words, and one with a part added, such as "min_weight_decay",
    # is another setting.
    alike = [name for name in names if len(name) > 6 and abs(len(name) - len(word)) <= 1]
    return _ALIASES.get(word) or next(iter(difflib.get_close_matches(word, alike, 1, _ALIKE)), word)
