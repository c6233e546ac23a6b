"""The `weights` argument: one format, or a mapping from patterns of layer names to formats."""

from collections.abc import Collection, Mapping
from fnmatch import fnmatchcase

from ...formats import FORMATS
from ...formats.packing import check_group_size

Weights = str | Mapping[str, str | None] | None
EVERY_LAYER = "*"


def read_rules(weights: Weights, group_size: int) -> dict[str, str | None]:
    """Pattern -> format, in order; empty if nothing is to be quantised. Raises for whatever needs no model to see."""
    check_group_size(group_size)
    if weights is None:
        return {}
    choices = "None, 'fp8', 'mxfp4', 'nvfp4', or 'int1' to 'int8'"
    if not (isinstance(weights, Mapping) and weights):
        if not (isinstance(weights, str) and weights in FORMATS):
            raise ValueError(
                f"weights is {weights!r}, but it must be {choices}, or map patterns of layer names to those; "
                "None keeps the model's precision"
            )
        return {EVERY_LAYER: weights}
    for pattern, format in weights.items():
        if not isinstance(pattern, str):
            raise TypeError(f"weights has the key {pattern!r}, but its keys must be strings, such as 'down_proj'")
        if format is not None and format not in FORMATS:
            raise ValueError(f"weights[{pattern!r}] is {format!r}, but it must be {choices}")
    return dict(weights)


def first_matches(patterns: Collection[str], names: Collection[str]) -> dict[str, str]:
    """Layer name -> the first pattern that matches it, if any does. Raises for a pattern that decides nothing."""
    found: dict[str, str] = {}
    for pattern in patterns:
        matched = [name for name in names if fnmatchcase(f".{name}.", f"*.{pattern}.*")]
        if not matched:
            raise ValueError(
                f"the pattern {pattern!r} in weights matches no linear layer. It must match whole parts of a name "
                f"such as {next(iter(names))!r}, and may use the wildcards *, ? and [0-9]"
            )
        if pattern != EVERY_LAYER and all(name in found for name in matched):
            raise ValueError(
                f"the pattern {pattern!r} in weights has no effect, because the first match wins; "
                f"put it before {found[matched[0]]!r}"
            )
        found = dict.fromkeys(matched, pattern) | found
    return found
