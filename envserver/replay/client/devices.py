"""Samples on a device, and samples drawn ahead of the learner."""

from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np
from msgspec import structs

from envserver.gpu.cuda import Device
from envserver.gpu.transfer import Upload


def find_device(device: Any) -> Device | None:
    """From a name or a torch.device."""
    return None if device is None or str(device) == "cpu" else Device(str(device))


def to_device(sample: Any, upload: Upload) -> Any:
    """All but the ids, which only `update` reads."""
    fields = structs.asdict(sample)
    del fields["ids"]
    arrays: list[Any] = []
    _map(fields, arrays.append)
    moved = iter(upload.send(arrays))
    sample = structs.replace(sample, ids=sample.ids.copy())  # So that the pinned memory is let go.
    return structs.replace(sample, **_map(fields, lambda _: next(moved)))


def prefetched(
    first: Callable[[], Any], draw: Callable[[], Any], device: Device | None
) -> Iterator[Any]:
    """Only `first` may wait for rows, and it runs on the caller's thread, where Ctrl-C ends it."""
    sample = first()
    with ThreadPoolExecutor(1, "envserver-prefetch", device.use if device else None) as thread:
        while True:
            coming = thread.submit(draw)
            yield sample
            sample = coming.result()


def _map(value: Any, function: Callable[[Any], Any]) -> Any:
    if isinstance(value, dict):
        return {name: _map(part, function) for name, part in value.items()}
    if isinstance(value, tuple):
        return tuple(_map(part, function) for part in value)
    return function(value) if isinstance(value, np.ndarray) else value
