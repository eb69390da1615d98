"""What a policy's model may contain, and what a loaded one gives. See docs/guides/rollouts.md.

A model is data from a client, so each worker reads it with `read_model`, whatever the client did.
"""

from collections.abc import Iterator
from typing import Any

from msgspec import Struct

from envserver.protocol import text
from envserver.protocol.errors import InvalidRequest

MAX_MODEL_BYTES = 256 << 20  # For all of a pool's seats together.
INSTALL = "rollouts need ONNX and ONNX Runtime; install envserver[rollouts]"
ONLY_ARRAYS = (
    "open a function that wraps the env to drop or encode the rest, as FilterObservation or "
    "MiniGrid's ImgObsWrapper does, or use step()"
)

_DOMAINS = {"": "", "ai.onnx": "", "ai.onnx.ml": "ai.onnx.ml"}
# ONNX Runtime would start their streams anew with each set of weights, and not from the envs' seed.
_RANDOM = ("Random", "Bernoulli", "Multinomial")


class Output(Struct, frozen=True):
    """Something that a policy returns to have it recorded."""

    name: str
    dtype: str
    shape: tuple[int, ...]  # For one env.


class Signature(Struct, frozen=True):
    """What the policies of a pool's seats add to a rollout."""

    outputs: tuple[Output, ...]
    state_shape: tuple[int, ...] | None


def require_size(size: int) -> None:
    if size > MAX_MODEL_BYTES:
        raise InvalidRequest(
            f"the policy takes {text.size(size)}, and the limit is {text.size(MAX_MODEL_BYTES)} "
            "for all seats together; run a larger one in the trainer, with step()"
        )


def read_model(data: bytes) -> Any:
    """An onnx.ModelProto that is whole in itself, and has only standard operators."""
    require_size(len(data))
    try:
        import onnx
        from google.protobuf.message import DecodeError
    except ImportError as error:
        raise InvalidRequest(f"{INSTALL} ({error})") from None
    try:
        model = onnx.ModelProto.FromString(data)
    except DecodeError:
        raise InvalidRequest("the policy is not an ONNX model: it cannot be parsed") from None
    if not model.graph.node:
        raise InvalidRequest("the policy is not an ONNX model: it has no operators")
    # Nothing may reach the runtime that was not looked at here.
    model.DiscardUnknownFields()
    for field, _ in model.ListFields():
        if field.name not in ("ir_version", "opset_import", "graph"):
            model.ClearField(field.name)
    for part in _parts(model.graph):
        if isinstance(part, onnx.NodeProto):
            _check_operator(part, onnx.defs.has)
        elif part.external_data or part.data_location:
            raise InvalidRequest(
                f"the policy keeps {part.name!r:.80} in another file, and a model may name none; "
                "save it whole, as torch.onnx.export(..., external_data=False) does"
            )
    return model


def _parts(message: Any) -> Iterator[Any]:
    """Every node and tensor within a message, however deep. Protobuf has limited the depth."""
    kind = message.DESCRIPTOR.name
    if kind in ("NodeProto", "TensorProto"):
        yield message
    if kind in ("TensorProto", "ValueInfoProto"):
        return
    for field, value in message.ListFields():
        if field.message_type:
            for each in value if field.is_repeated else (value,):
                yield from _parts(each)


def _check_operator(node: Any, is_standard: Any) -> None:
    name, domain = node.op_type, _DOMAINS.get(node.domain)
    if not isinstance(name, str) or domain is None or not is_standard(name, domain):
        raise InvalidRequest(
            f"the policy has the custom operator {name!r:.80} of domain {node.domain!r:.80}; a "
            "model may use only ONNX's own, with its functions inlined"
        )
    if name == "StringNormalizer":
        raise InvalidRequest(
            f"the policy has {name}, whose locale names a file, and a model may name none; leave "
            "text out of it"
        )
    if name.startswith(_RANDOM) or (name == "Dropout" and any(node.input[2:])):
        raise InvalidRequest(
            f"the policy draws random numbers, in {name}, which no seed would repeat; return "
            "`logits`, or `mean` and `log_std`, and the workers will draw the actions"
        )
