"""An ONNX model -> a one-thread session that is bound to arrays which C fills and reads."""

import contextlib
from collections.abc import Iterator
from typing import Any

import numpy as np
import onnx
import onnxruntime
from numpy.typing import NDArray

from envserver._native.rollout import ROW_MULTIPLE
from envserver._native.runner import EnvFailed
from envserver.protocol import text
from envserver.protocol.errors import InvalidRequest
from envserver.protocol.policies import Output, read_model
from envserver.protocol.spec import ITEM_BYTES, Space
from envserver.shm.layout import Layout, round_up
from envserver.worker.rollouts.independence import require_independent_rows

_MOST_ROWS = 256  # In one run of the model, so that its layers stay in the cache.
_MOST_INPUT_BYTES = 1 << 20
_TRIAL_ROWS = 3
_ACTION_DTYPES = ("float32", "float64", "uint8", "int8", "int16", "int32", "int64", "bool")
_RUN_OPTIONS = onnxruntime.RunOptions()

Array = NDArray[Any]


class Model:
    """Each array has `capacity` rows, and is None if the model has no such input or output."""

    logits: Array | None = None
    mean: Array | None = None
    log_std: Array | None = None
    action: Array | None = None
    next_state: Array | None = None

    def __init__(self, data: bytes, layout: Layout, slot: int) -> None:
        spec, proto = layout.plan.spec, read_model(data)
        fitting = max(_MOST_INPUT_BYTES // max(spec.observation.nbytes, 1), 1)
        wanted = sum(run.count + ROW_MULTIPLE for run in layout.runs_of(slot))
        self.capacity = round_up(min(wanted, fitting, _MOST_ROWS), ROW_MULTIPLE)
        leaves = dict(_named_leaves("obs", spec.observation))
        with explaining("cannot be loaded"):
            self._inputs = inputs = _make_inputs(proto.graph, leaves, layout, self.capacity)
            self._session = _start_session(proto)
            self._outputs = self._make_outputs(proto.graph)
        self._bindings: dict[int, Any] = {}
        self._leaves = leaves

        self.obs = [inputs.get(name) for name in leaves]
        self.mask, self.state = inputs.get("mask"), inputs.get("state")
        self.recorded = dict(self._outputs)
        self._take_head(layout)
        if (self.state is None) == ("next_state" in self.recorded):
            raise InvalidRequest("a recurrent policy both takes `state` and returns `next_state`")
        if self.state is not None:
            self.next_state = self._take("next_state", self.state.shape[1:])

    @property
    def outputs(self) -> list[Output]:
        return [Output(name, a.dtype.name, a.shape[1:]) for name, a in self.recorded.items()]

    def require_independent_rows(self) -> None:
        names, leaves = list(self._outputs), self._leaves
        examples = {
            name: _example(leaves[name]) if name in leaves else np.zeros_like(rows[0])
            for name, rows in self._inputs.items()
        }
        require_independent_rows(
            lambda inputs: dict(zip(names, self._session.run(names, inputs), strict=True)),
            examples,
            {"mask": (0, 1), "state": (-1, 1)} | {n: (s.low, s.high) for n, s in leaves.items()},
        )

    def run(self, rows: int) -> None:
        """On the arrays' first `rows`. Those that no env has hold earlier inputs."""
        binding = self._bindings.get(rows) or self._bind(rows)
        # The call beneath the session's own, which takes 6% longer over a small model.
        self._session._sess.run_with_iobinding(binding._iobinding, _RUN_OPTIONS)

    def _bind(self, rows: int) -> Any:
        binding = self._session.io_binding()
        pairs = (binding.bind_input, self._inputs), (binding.bind_output, self._outputs)
        for bind, arrays in pairs:
            for name, array in arrays.items():
                bind(name, "cpu", 0, array.dtype.type, (rows, *array.shape[1:]), array.ctypes.data)
        self._bindings[rows] = binding
        return binding

    def _make_outputs(self, graph: Any) -> dict[str, Array]:
        """A trial tells their shapes, which a model need not declare."""
        computed = {name for node in graph.node for name in node.output}
        names = [output.name for output in graph.output]
        trial = self._session.run(names, {n: a[:_TRIAL_ROWS] for n, a in self._inputs.items()})
        made = {}
        for name, array in zip(names, trial, strict=True):
            if not isinstance(array, np.ndarray) or array.dtype.name not in ITEM_BYTES:
                raise InvalidRequest(f"the policy's output {name!r:.80} is not an array of numbers")
            if name not in computed or array.shape[:1] != (_TRIAL_ROWS,) or not array.size:
                raise InvalidRequest(
                    f"the policy must compute a row of {name!r:.80} for each env; for "
                    f"{_TRIAL_ROWS} envs it has shape {array.shape}"
                )
            made[name] = np.zeros((self.capacity, *array.shape[1:]), array.dtype)
        return made

    def _take_head(self, layout: Layout) -> None:
        """The outputs that the actions come from."""
        spec, has = layout.plan.spec, self.recorded.keys()
        if "action" in has:
            self.action = self._take("action", spec.action.shape, _ACTION_DTYPES)
        elif layout.action_low and "logits" in has:
            self.logits = self._take("logits", (spec.mask_size,))
        elif not layout.action_low and has >= {"mean", "log_std"}:
            self.mean = self._take("mean", spec.action.shape)
            self.log_std = self._take("log_std", spec.action.shape)
        else:
            head = "`logits`" if layout.action_low else "`mean` and `log_std`"
            raise InvalidRequest(
                f"a policy for {layout.plan.env} must return {head}, or `action`; this one "
                f"returns {list(has)!r:.200}"
            )

    def _take(
        self, name: str, shape: tuple[int, ...], dtypes: tuple[str, ...] = ("float32",)
    ) -> Array:
        array = self.recorded.pop(name)
        if array.shape[1:] != shape or array.dtype.name not in dtypes:
            raise InvalidRequest(
                f"the policy's output {name!r} is {_describe(array.dtype, array.shape[1:])}, and "
                f"must be {_describe(' or '.join(dtypes), shape)}"
            )
        return array


@contextlib.contextmanager
def explaining(fate: str) -> Iterator[None]:
    """The runtime's errors have no base class of their own."""
    try:
        yield
    except (InvalidRequest, EnvFailed):
        raise
    except Exception as error:
        raise InvalidRequest(f"the policy {fate}: {text.plain(str(error)[:2000])}") from None


def _start_session(proto: Any) -> Any:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = options.inter_op_num_threads = 1
    options.log_severity_level = 4  # Its errors are raised anyway.
    options.add_session_config_entry("session.load_model_format", "ONNX")
    return onnxruntime.InferenceSession(
        proto.SerializeToString(), options, ["CPUExecutionProvider"], enable_fallback=False
    )


def _make_inputs(
    graph: Any, leaves: dict[str, Space], layout: Layout, rows: int
) -> dict[str, Array]:
    """Those that the model takes, filled with values that the env could give."""
    weights, made = {tensor.name for tensor in graph.initializer}, {}
    for each in graph.input:
        name, tensor = each.name, each.type.tensor_type
        if name in weights:
            continue
        dims = [dim.dim_value or None for dim in tensor.shape.dim]
        if name in leaves:
            row = _example(leaves[name])
        elif name == "mask" and layout.mask_size:
            row = np.ones(layout.mask_size, bool)
        elif name == "state" and dims and None not in dims[1:]:
            row = np.zeros(dims[1:], np.float32)  # type: ignore[arg-type]
        else:
            offered = [*leaves, *["mask"] * bool(layout.mask_size)]
            raise InvalidRequest(
                f"the policy takes {name!r:.80}, and this pool of {layout.plan.env} can give it "
                f"{', '.join(offered)} and a `state` of fixed shape"
            )
        if dims and dims[0]:
            raise InvalidRequest(
                f"the policy takes {name!r} for exactly {dims[0]} envs; export it with a dynamic "
                "first axis"
            )
        dtype = onnx.helper.tensor_dtype_to_np_dtype(tensor.elem_type)
        fits = len(dims) == row.ndim + 1 and all(
            dim in (None, size) for dim, size in zip(dims[1:], row.shape, strict=True)
        )
        if dtype != row.dtype or (dims and not fits):
            raise InvalidRequest(
                f"the policy takes {name!r} as {_describe(dtype, dims[1:])}, and {layout.plan.env} "
                f"gives {_describe(row.dtype, row.shape)}"
            )
        made[name] = np.repeat(row[None], rows, axis=0)
    return made


def _named_leaves(name: str, space: Space) -> Iterator[tuple[str, Space]]:
    if space.is_leaf:
        yield name, space
    for key, part in zip(space.names or range(len(space.parts)), space.parts, strict=True):
        yield from _named_leaves(f"{name}.{key}", part)


def _example(leaf: Space) -> Array:
    low, high = (np.resize(np.array(end, leaf.dtype), leaf.shape) for end in (leaf.low, leaf.high))
    return np.asarray(np.zeros(leaf.shape, leaf.dtype).clip(low, high))


def _describe(dtype: object, shape: Any) -> str:
    return f"{dtype} of shape ({', '.join(['envs', *map(str, shape)])})"
