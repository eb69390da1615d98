"""A torch module -> an ONNX model with the names that workers look for, and its weights' names."""

import contextlib
import copy
import logging
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from gymnasium import spaces

from envserver.pool.arguments import whole
from envserver.pool.torch_constants import Constants
from envserver.protocol import policies
from envserver.protocol.errors import InvalidRequest

_EXAMPLE_ENVS = 5
_PREFIX = "module."  # Of the weights in the model.


def export(
    module: Any, space: Any, state_shape: Sequence[int] | None, mask_size: int | None
) -> tuple[bytes, dict[str, str | None], Constants]:
    if not isinstance(module, torch.nn.Module):
        raise InvalidRequest(f"from_torch takes a torch.nn.Module, not {type(module).__name__}")
    policies.require_size(sum(each.nbytes for each in module.parameters()))
    inputs: dict[str, Any] = {}
    _nest("obs", space, lambda name, leaf: inputs.setdefault(name, _example(name, leaf)))
    if state_shape is not None:
        sizes = [whole("a size in state_shape", size, 1) for size in np.atleast_1d(state_shape)]
        inputs["state"] = torch.zeros(_EXAMPLE_ENVS, *sizes)
    if mask_size is not None:
        inputs["mask"] = torch.ones(
            _EXAMPLE_ENVS, whole("mask_size", mask_size, 1), dtype=torch.bool
        )
    flat = _Flat(copy.deepcopy(module), space, list(inputs)).cpu().eval().requires_grad_(False)
    examples = list(inputs.values())
    outputs = list(flat.outputs(examples))  # The module's own errors are clearest here.
    constants = Constants(
        module, lambda twin: _Flat(twin, space, list(inputs)).outputs([x.clone() for x in examples])
    )
    shapes = ([{0: torch.export.Dim.DYNAMIC}] * len(examples),)
    try:
        with _quietly():
            # Left to trace the module itself, the exporter fails on nn.LSTM's given state.
            traced = torch.export.export(flat, (examples,), dynamic_shapes=shapes)
            # Optimising would fold weights together, beyond the reach of new ones.
            program = torch.onnx.export(traced, optimize=False, verbose=False)
    except ImportError as error:
        raise InvalidRequest(f"{policies.INSTALL} ({error})") from None
    except Exception as error:
        cause = str(error.__cause__ or error).strip().partition("\n")[0]
        raise InvalidRequest(f"torch cannot export the module to ONNX: {cause}") from error
    assert program
    _rename(program.model.graph, list(inputs), outputs)
    kept = program.model.graph.initializers
    names = {key: _PREFIX + key if _PREFIX + key in kept else None for key in module.state_dict()}
    return program.model_proto.SerializeToString(), names, constants


class _Flat(torch.nn.Module):
    """The module, with a list of arrays in and another out."""

    def __init__(self, module: torch.nn.Module, space: Any, names: list[str]) -> None:
        super().__init__()
        self.module, self._space, self._names = module, space, names

    def forward(self, inputs: list[torch.Tensor]) -> list[torch.Tensor]:
        return [each.clone() for each in self.outputs(inputs).values()]

    def outputs(self, inputs: list[torch.Tensor]) -> dict[str, torch.Tensor]:
        given = dict(zip(self._names, inputs, strict=True))
        obs = _nest("obs", self._space, lambda name, _: given.pop(name))
        returned = self.module(obs, **given)
        if not isinstance(returned, Mapping) or not all(
            isinstance(name, str) and isinstance(each, torch.Tensor)
            for name, each in returned.items()
        ):
            raise InvalidRequest(
                'a policy returns a dict of tensors, such as {"logits": ..., "value": ...}, not '
                f"{returned!r:.80}"
            )
        if ("state" in given) != ("state" in returned):
            raise InvalidRequest("a recurrent policy returns `state`, and is given a state_shape")
        found = {"next_state" if name == "state" else name: x for name, x in returned.items()}
        if clashes := found.keys() & self._names:
            raise InvalidRequest(f"{clashes.pop()!r} is an input; give the output another name")
        if "mean" in found and "log_std" in found:
            found["log_std"] = found["log_std"].expand_as(found["mean"])
        return found


def _nest(name: str, space: Any, leaf: Callable[[str, Any], Any]) -> Any:
    """An observation, with what `leaf` gives for each array."""
    if isinstance(space, spaces.Dict):
        return {key: _nest(f"{name}.{key}", part, leaf) for key, part in space.items()}
    if isinstance(space, spaces.Tuple):
        return tuple(_nest(f"{name}.{i}", part, leaf) for i, part in enumerate(space))
    return leaf(name, space)


def _example(name: str, leaf: Any) -> torch.Tensor:
    if not isinstance(leaf, spaces.Space):
        raise InvalidRequest(f"observation_space must be a pool's, not {leaf!r:.80}")
    if leaf.shape is None:
        raise InvalidRequest(
            f"rollouts need observations of arrays, and `{name}` is a {type(leaf).__name__}; "
            f"{policies.ONLY_ARRAYS}"
        )
    own = copy.deepcopy(leaf)  # Drawing from the pool's would move its generator on.
    return torch.as_tensor(np.stack([own.sample() for _ in range(_EXAMPLE_ENVS)]))


def _rename(graph: Any, inputs: list[str], outputs: list[str]) -> None:
    """A model has one namespace, in which `mean`, say, may already be a value's name."""
    for number, value in enumerate(each for node in graph.all_nodes() for each in node.outputs):
        value.name = f"%{number}"
    for value, name in zip([*graph.inputs, *graph.outputs], inputs + outputs, strict=True):
        value.name = name
    for node in graph.all_nodes():
        node.metadata_props.clear()  # It has stack traces, with the user's paths and source.


@contextlib.contextmanager
def _quietly() -> Iterator[None]:
    """The exporter warns of its own workings, and of libraries that no policy needs."""
    log = logging.getLogger("torch.onnx")
    level = log.level
    log.setLevel(logging.ERROR)
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        log.setLevel(level)
