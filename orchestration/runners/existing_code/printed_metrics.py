"""The metrics in a line that a script has printed: `NAME=NUMBER` pairs, or a JSON object."""

import json
import re

from orchestration.trial.current import numbers_in

_COLOURS = re.compile(r"\x1b\[[0-9;]*[A-Za-z]")
_NUMBER = r"[-+]?(?:(?:\d++\.?+\d*+|\.\d++)(?:e[-+]?\d++)?+|nan|inf(?:inity)?+)"
_SPLIT = "train(?:ing)?|val(?:id(?:ation)?)?|eval|dev|test"
# What follows may make it something else: a time, a version, a share such as 3/10, or a decimal comma.
_PAIR = re.compile(
    rf"(?<![\w./@-])(?:({_SPLIT})(?: set)?[]:]*+ ++)?([a-z_][\w./@-]*+) ?= ?({_NUMBER})(?![\w]|[-.,:/]\d)",
    re.IGNORECASE,
)


def metrics_in(line: str) -> dict[str, float]:
    """A progress bar, which redraws its line, reports nothing."""
    line = _COLOURS.sub("", line).rstrip("\r\n")
    if "\r" in line:
        line = line.rpartition("\r")[2]  # a line may have been printed over a bar
    if re.search(r"\d%\||it/s|s/it", line):
        return {}
    if line.lstrip().startswith("{"):
        try:
            return numbers_in(json.loads(line))
        except ValueError, RecursionError:
            pass
    # Or `train loss=` and `test loss=` would both count as `loss`.
    metrics, prefix = {}, ""
    for split, name, number in _PAIR.findall(line):
        prefix = f"{split.lower()}_" if split else prefix
        metrics[name if re.match(rf"({_SPLIT})[_/.]", name, re.IGNORECASE) else prefix + name] = float(number)
    return metrics
