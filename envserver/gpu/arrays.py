"""CuPy arrays that take two precautions as they pass to another library."""

import functools
import sys
from collections.abc import Callable
from types import FrameType
from typing import Any

from numpy.typing import NDArray

from envserver.protocol.errors import InvalidRequest

UNORDERED = -1  # In DLPack, in place of a stream: the reader is made to wait for nothing.


@functools.cache
def careful_type(ndarray: Any, to_host: Callable[[Any], NDArray[Any]]) -> Any:
    """A subclass of CuPy's `ndarray`, which can be made only once CuPy is imported."""

    def refuse_narrowing(array: Any, reader: FrameType) -> None:
        """Neither protocol says who reads, and JAX drops the upper halves without a word."""
        if array.dtype.kind in "iu" and reader.f_globals.get("__name__", "").startswith("jax."):
            narrow = sys.modules["jax"].dtypes.canonicalize_dtype(array.dtype)
            if narrow != array.dtype and ((wide := to_host(array)).astype(narrow) != wide).any():
                raise InvalidRequest(
                    f"JAX would cut this {array.dtype} array down to {narrow}, which changes its "
                    'values; set JAX_ENABLE_X64=1, or give it array.view("uint32"), in which a '
                    "packed mask's action a is bit a % 32 of word a // 32"
                )

    class Array(ndarray):  # type: ignore[misc]
        only_stream = UNORDERED  # Set where the trainer has promised that no other uses it.

        def __dlpack__(self, *, stream: int | None = None, **others: Any) -> Any:
            """CuPy would have the reader wait for the default stream, and so for a learner."""
            refuse_narrowing(self, sys._getframe(1))
            stream = UNORDERED if stream == self.only_stream else stream
            return super().__dlpack__(stream=stream, **others)

        @property
        def __cuda_array_interface__(self) -> Any:
            refuse_narrowing(self, sys._getframe(1))
            return super().__cuda_array_interface__

    return Array
