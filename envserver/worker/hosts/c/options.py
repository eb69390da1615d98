"""A trainer's options, checked against those that a C env declares."""

import math
from typing import Any

from msgspec import Struct

from envserver.protocol import text
from envserver.protocol.errors import InvalidRequest

_LARGEST_EXACT = 2**53  # An option reaches C as a double.


class Array(Struct):
    """An option's array, as the binding takes it."""

    dtype: str
    shape: tuple[int, ...]
    data: bytes


def check_options(
    declared: list[dict[str, Any]], given: dict[str, object]
) -> list[float | str | list[Array]]:
    """One value for each declared option, in their order."""
    names = [option["name"] for option in declared]
    for name in given:
        if name not in names:
            raise text.unknown("option", name, names)
    checks = {"number": _number, "integer": _number, "string": _string, "arrays": _arrays}
    checked: list[Any] = []
    for option in declared:
        if option["name"] in given:
            checked.append(checks[option["kind"]](option, given[option["name"]]))
        else:
            defaults = {"string": option["text"], "arrays": []}
            checked.append(defaults.get(option["kind"], option["number"]))
    return checked


def _refusal(option: dict[str, Any], wanted: str, value: object) -> InvalidRequest:
    meaning = f" ({option['help']})" if option["help"] else ""
    return InvalidRequest(f"option {option['name']!r}{meaning} must be {wanted}, not {value!r:.60}")


def _number(option: dict[str, Any], value: Any) -> float:
    number = value.item() if getattr(value, "shape", None) == () else value
    whole = option["kind"] == "integer"
    if not isinstance(number, int | float) or not math.isfinite(number):
        raise _refusal(option, "a whole number" if whole else "a finite number", value)
    if whole and (number != int(number) or abs(number) > _LARGEST_EXACT):
        raise _refusal(option, "a whole number within 2**53", value)
    if (option["min"] or option["max"]) and not option["min"] <= number <= option["max"]:
        raise _refusal(option, f"from {option['min']:.16g} to {option['max']:.16g}", value)
    return float(number)


def _string(option: dict[str, Any], value: object) -> str:
    if not isinstance(value, str) or "\0" in value:
        raise _refusal(option, "a string", value)
    return str(value)


def _arrays(option: dict[str, Any], value: object) -> list[Array]:
    """A list is several arrays if it holds any, or if it is ragged; otherwise it is one."""
    import numpy as np

    parts = [value]
    if isinstance(value, list | tuple):
        try:
            if any(isinstance(item, np.ndarray) for item in value):
                parts = list(value)
            else:
                np.asarray(value)
        except ValueError:  # It is ragged.
            parts = list(value)
    return [_array(option, part) for part in parts]


def _array(option: dict[str, Any], value: object) -> Array:
    import numpy as np

    from envserver.protocol.arrays import convert

    wanted = f"an array, or a list of arrays, of values that fit {option['dtype']}"
    try:
        given = np.asarray(value)
    except ValueError:
        raise _refusal(option, wanted, value) from None
    if given.dtype.kind not in "biuf":
        raise _refusal(option, wanted, value)
    array, fits = convert(given, option["dtype"])
    if not np.all(fits):
        raise _refusal(option, wanted, given[~fits].flat[0].item())
    return Array(option["dtype"], array.shape, array.tobytes())
