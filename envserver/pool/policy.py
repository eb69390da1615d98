"""`Policy`: a network as data, for the workers to run."""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

import numpy as np

from envserver.pool.arguments import numeric_array
from envserver.protocol import policies, text
from envserver.protocol.arrays import convert
from envserver.protocol.errors import InvalidRequest

if TYPE_CHECKING:
    from envserver.pool.torch_constants import Constants


class Policy:
    """An ONNX model with its weights, which never changes. See docs/guides/rollouts.md.

    `names` has a torch module's weights, each with its name in the model, or None if it is unused.
    """

    def __init__(
        self,
        model: bytes,
        names: Mapping[str, str | None] | None = None,
        constants: "Constants | None" = None,
    ) -> None:
        self.model, self._names, self._constants = model, names, constants

    @classmethod
    def from_torch(
        cls,
        module: Any,
        observation_space: Any,
        *,
        state_shape: Sequence[int] | None = None,
        mask_size: int | None = None,
    ) -> Self:
        """Export a copy of a torch module, in eval mode.

        It is called with `obs`; also with `state=` given one env's `state_shape`, and with `mask=`
        given `mask_size`.
        """
        from envserver.pool.torch_export import export

        model, names, constants = export(module, observation_space, state_shape, mask_size)
        return cls(policies.read_model(model).SerializeToString(), names, constants)

    @classmethod
    def from_onnx(cls, model: "bytes | str | os.PathLike[str]") -> Self:
        """From a model's bytes, or from its file."""
        if isinstance(model, str | os.PathLike):
            policies.require_size(Path(model).stat().st_size)
            model = Path(model).read_bytes()
        if not isinstance(model, bytes | bytearray | memoryview):
            raise InvalidRequest(f"from_onnx takes a path or bytes, not {type(model).__name__}")
        return cls(policies.read_model(bytes(model)).SerializeToString())

    def with_weights(self, weights: Mapping[str, Any]) -> Self:
        """A copy with a module's `state_dict()`, or with some of an ONNX model's initializers."""
        import onnx

        if not isinstance(weights, Mapping) or not weights:
            raise InvalidRequest(
                f"weights must be a dict of arrays, such as module.state_dict(): {weights!r:.60}"
            )
        if self._constants:
            self._constants.require_unchanged()
        model = onnx.ModelProto.FromString(self.model)
        tensors = {tensor.name: tensor for tensor in model.graph.initializer}
        names = {name: name for name in tensors} if self._names is None else self._names
        for name, value in weights.items():
            if name not in names:
                raise text.unknown("weight", name, names)
            if (target := names[name]) is not None:
                tensor = tensors[target]
                dtype = onnx.helper.tensor_dtype_to_np_dtype(tensor.data_type).name
                array = _fit(name, value, tuple(tensor.dims), dtype)
                tensor.CopyFrom(onnx.numpy_helper.from_array(array, target))
        if missing := [n for n, used in (self._names or {}).items() if used and n not in weights]:
            raise InvalidRequest(f"the weights lack {missing!r:.200}; give the whole state_dict()")
        return type(self)(model.SerializeToString(), self._names, self._constants)

    def __repr__(self) -> str:
        return f"<Policy of {text.size(len(self.model))}>"


def _fit(name: str, value: Any, shape: tuple[int, ...], dtype: str) -> Any:
    if hasattr(value, "detach"):  # A torch tensor, on any device.
        value = value.detach().cpu()
        if value.is_floating_point() and value.itemsize < 4:  # NumPy has no bfloat16 or float8.
            value = value.float()
    given = numeric_array(f"weight {name!r}", value)
    if given.shape != shape:
        raise InvalidRequest(f"weight {name!r} must have shape {shape}, not {given.shape}")
    if np.isnan(given).any():
        raise InvalidRequest(f"weight {name!r} has a NaN; has training diverged?")
    if given.dtype == dtype:
        return given
    array, kept = convert(given, dtype)
    if not kept.all():
        raise InvalidRequest(f"weight {name!r} has values that do not fit {dtype}")
    return array
