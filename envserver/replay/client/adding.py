"""The arrays given to Replay.add -> a schema, and arrays in it. What is wrong is refused here."""

import functools
import os
import secrets
import sys
import threading
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
from msgspec.structs import replace
from numpy.typing import NDArray

from envserver._native.replay import floats_within, integers_within
from envserver.pool.arguments import numeric_array
from envserver.protocol.arrays import convert
from envserver.protocol.errors import InvalidRequest
from envserver.protocol.replay_messages import Description
from envserver.protocol.replay_spec import NO_EXTRAS, Schema, check_schema
from envserver.protocol.spec import Space
from envserver.replay.layout import NUMBER
from envserver.replay.schemas import describe, keyed_parts

_Array = NDArray[Any]
_sender = threading.local()
_dtype = functools.cache(np.dtype)
_LARGEST, _LARGEST_32 = sys.float_info.max, float(np.finfo(np.float32).max)


class Transitions(NamedTuple):
    """As the user gave them."""

    obs: Any
    action: Any
    reward: Any
    next_obs: Any
    discount: Any
    next_mask: Any
    player: Any
    extras: Any
    axis: tuple[int, ...]  # See rows_axis.


def next_receipt() -> tuple[int, int]:
    """This thread's name as a sender, and a token above all that it has used."""
    if getattr(_sender, "pid", None) != os.getpid():  # A forked child is another sender.
        _sender.pid, _sender.name, _sender.token = os.getpid(), 1 + secrets.randbits(62), 0
    _sender.token += 1
    return _sender.name, _sender.token


def rows_axis(reward: object) -> tuple[int, ...]:
    """What the shape of each array starts with: the number of rows, or nothing for one alone."""
    shape = numeric_array("reward", reward).shape
    if len(shape) > 1:
        raise InvalidRequest(f"reward must have one number for each row, not shape {shape}")
    return shape


def offer_schema(given: Transitions, told: Description) -> Schema:
    """The replay's, or else that of these rows; with their extras. They must fit it."""
    schema = told.schema or _infer_schema(given, len(given.axis))
    schema = replace(schema, extras=infer_extras(given.extras, len(given.axis)))
    check_schema(schema)
    arrays_of(given, schema, told)
    return schema


def _infer_schema(given: Transitions, axes: int) -> Schema:
    action = numeric_array("action", given.action)
    floats = "float64" if action.itemsize >= 8 else "float32"
    mask = None if given.next_mask is None else numeric_array("next_mask", given.next_mask)
    if mask is not None and (mask.ndim != axes + 1 or not mask.shape[-1]):
        raise InvalidRequest(
            f"next_mask must have a bool for each row and action, not shape {mask.shape}"
        )
    return Schema(
        _infer("obs", given.obs, axes),
        Space("box", floats if action.dtype.kind == "f" else "int64", action.shape[axes:]),
        0 if mask is None else mask.shape[-1],
        given.player is not None,
    )


def infer_extras(extras: object, axes: int) -> Space:
    """From arrays whose first `axes` axes count rows."""
    if extras is None:
        return NO_EXTRAS
    if not isinstance(extras, Mapping):
        raise InvalidRequest(f"extras must be a dict of arrays, not {extras!r:.60}")
    space = _infer("extras", extras, axes)
    if not all(part.is_leaf and part.size for part in space.parts):
        raise InvalidRequest("each of the extras must be one array, with some values for each row")
    return space


def extras_arrays(extras: object, space: Space, axis: tuple[int, ...]) -> list[_Array]:
    """In the order of their names."""
    if not space.parts and infer_extras(extras, 0).parts:
        raise InvalidRequest("this replay's rows have no extras; leave them out")
    return _leaves("extras", extras, space, axis) if space.parts else []


def arrays_of(given: Transitions, schema: Schema, told: Description) -> list[_Array]:
    """A contiguous array for each of a StoreLayout's fields."""
    axis, low, high = given.axis, told.action_low, told.action_high
    action = _fit("action", given.action, schema.action, axis)
    reward = _fit("reward", given.reward, NUMBER, axis)
    discount = _discounts(given.discount, axis)
    for name, values in (("action", action), ("reward", reward)):
        if values.dtype.kind == "f" and not floats_within(values, -_LARGEST, _LARGEST):
            raise InvalidRequest(f"{name} must be finite, not {values[~np.isfinite(values)][0]}")
    if low and not integers_within(action, max(low), min(high)):
        parts = action.reshape(-1, schema.action.size)
        if (outside := (parts < low) | (parts > high)).any():
            row, part = np.argwhere(outside)[0]
            raise InvalidRequest(
                f"action must be from {low[part]} to {high[part]} in this replay, not "
                f"{parts[row, part]}"
            )
    arrays = [
        *_leaves("obs", given.obs, schema.observation, axis),
        action,
        *_leaves("next_obs", given.next_obs, schema.observation, axis),
        reward,
        discount,
    ]
    if _is_expected("player", given.player, schema.has_player):
        arrays.append(_fit("player", given.player, Space("box", "int32"), axis))
    if _is_expected("next_mask", given.next_mask, schema.mask_size > 0):
        mask = _fit("next_mask", given.next_mask, Space("box", "bool", (schema.mask_size,)), axis)
        mask = mask | (discount == 0)[..., None]
        if not mask.any(axis=-1).all():
            raise InvalidRequest("next_mask must allow some action wherever discount is not 0")
        arrays.append(np.ascontiguousarray(np.packbits(mask, axis=-1, bitorder="little")))
    if given.extras is not None or schema.extras.parts:
        arrays += extras_arrays(given.extras, schema.extras, axis)
    return arrays


def finite_errors(errors: object, shape: tuple[int, ...], each: str) -> NDArray[np.float64]:
    given = numeric_array("errors", errors)
    if given.shape != shape:
        raise InvalidRequest(
            f"errors must have shape {shape}, one for each {each}, not {given.shape}"
        )
    values = np.ascontiguousarray(given, np.float64).reshape(-1)
    if not floats_within(values, -_LARGEST, _LARGEST):
        place = int(np.isfinite(values).argmin())
        raise InvalidRequest(
            f"errors must be finite, and errors[{place}] is {values[place]}. Nothing has changed."
        )
    return values


def _infer(name: str, value: object, axes: int) -> Space:
    if isinstance(value, Mapping):
        if not all(isinstance(key, str) for key in value):
            raise InvalidRequest(f"the keys of {name} must be strings")
        names = tuple(sorted(value))
        parts = tuple(_infer(f"{name}[{key!r}]", value[key], axes) for key in names)
        return Space("dict", parts=parts, names=names)
    if isinstance(value, tuple):
        parts = tuple(_infer(f"{name}[{i}]", part, axes) for i, part in enumerate(value))
        return Space("tuple", parts=parts)
    array = numeric_array(name, value)
    return Space("box", array.dtype.name, array.shape[axes:])


def _leaves(name: str, value: Any, space: Space, axis: tuple[int, ...]) -> list[_Array]:
    if space.is_leaf and (type(value) is np.ndarray or not isinstance(value, Mapping)):
        return [_fit(name, value, space, axis)]
    parts = keyed_parts(space)
    if space.kind == "dict":
        fits = isinstance(value, Mapping) and set(value) == set(parts)
    else:
        fits = isinstance(value, tuple | list) and len(value) == len(parts)
    if not fits:
        raise InvalidRequest(f"{name} must be {describe(space):.400} in this replay, for each row")
    within = (_leaves(f"{name}[{key!r}]", value[key], part, axis) for key, part in parts.items())
    return [leaf for leaves in within for leaf in leaves]


def _fit(name: str, value: object, leaf: Space, axis: tuple[int, ...]) -> _Array:
    """Contiguous, in the leaf's dtype. Floats may be rounded, and nothing else may change."""
    shape, dtype = axis + leaf.shape, _dtype(leaf.dtype)
    if type(value) is np.ndarray and value.dtype is dtype and value.shape == shape:
        return np.asarray(value, order="C")
    given = np.asarray(numeric_array(name, value), order="C")
    if given.shape != shape:
        raise InvalidRequest(f"{name} must have shape {shape} in this replay, not {given.shape}")
    if given.dtype == dtype:
        return given
    is_narrowed = given.dtype == float and dtype == np.float32
    if is_narrowed and floats_within(given, -_LARGEST_32, _LARGEST_32):
        return given.astype(dtype)  # Python's numbers and NumPy's default, with no slower checks.
    array, kept = convert(given, leaf.dtype)
    if not kept.all():
        raise InvalidRequest(
            f"{name} is {leaf.dtype} in this replay, which cannot hold {given[~kept][0]}"
        )
    return array


def _discounts(value: object, axis: tuple[int, ...]) -> NDArray[np.float32]:
    given = numeric_array("discount", value)
    if given.dtype.kind == "b" or not floats_within(np.asarray(given, float, "C"), 0, 1):
        raise InvalidRequest(
            f"discount must be numbers from 0 to 1, such as gamma * ~terminated, not {value!r:.60}"
        )
    given = given if given.ndim else np.full(axis, given, np.float32)
    return _fit("discount", given, NUMBER, axis)


def _is_expected(name: str, value: object, expected: bool) -> bool:
    if expected and value is None:
        raise InvalidRequest(f"this replay's rows have a {name}; pass one")
    if value is not None and not expected:
        raise InvalidRequest(f"this replay's rows have no {name}; leave it out")
    return expected
