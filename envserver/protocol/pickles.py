"""Pickles that pass between a trainer and its own workers, with `__main__`'s code inside."""

import io
import marshal
import types
from typing import Any

import cloudpickle


class Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    """For the same Python on the other side. Code keeps its file's name, for tracebacks."""

    def reducer_override(self, value: object) -> Any:
        if isinstance(value, types.CodeType):
            return marshal.loads, (marshal.dumps(value),)
        return super().reducer_override(value)


def dumps(value: object) -> bytes:
    Pickler(out := io.BytesIO()).dump(value)
    return out.getvalue()
