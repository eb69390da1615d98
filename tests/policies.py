"""Small ONNX policies that need no torch, and the twin pool that a rollout must equal."""

import numpy as np
import onnx
from gymnasium import spaces

import envserver
from tests.support import plain

_TYPES = {"float32": "float", "float64": "double"}


def model(inputs, outputs, body, **weights):
    """From ONNX's own text form. `outputs` are names, whose types are left to the runtime."""
    header = '<ir_version: 10, opset_import: ["": 20]>'
    made = onnx.parser.parse_model(f"{header} policy ({inputs}) => () {{ {body} }}")
    made.graph.output.extend(map(onnx.helper.make_empty_tensor_value_info, outputs.split()))
    made.graph.initializer.extend(
        onnx.numpy_helper.from_array(np.asarray(value), name) for name, value in weights.items()
    )
    return made


def policy(*arguments, **weights):
    return envserver.Policy.from_onnx(model(*arguments, **weights).SerializeToString())


def reading(pool):
    """The declaration of the first array of an observation, and a body that makes `x` of it."""
    name, space = "obs", pool.observation_space
    while isinstance(space, spaces.Dict | spaces.Tuple):
        key = next(iter(space)) if isinstance(space, spaces.Dict) else 0
        name, space = f"{name}.{key}", space[key]
    dtype, dims = space.dtype.name, ", ".join(["envs", *map(str, space.shape)])
    body = f"""wide = Cast<to = 1>("{name}")
               x = Flatten<axis = 1>(wide)"""
    return f'{_TYPES.get(dtype, dtype)}[{dims}] "{name}"', body, int(np.prod(space.shape))


def linear(pool, seed=0, scale=1.0):
    """For any pool. Its head is y = sin(x @ w) * gain + bias, and its `value` is sum(y)."""
    (declared, body, inputs), spec = reading(pool), pool.plan.spec
    body += """ product = MatMul(x, w)
                wave = Sin(product)
                scaled = Mul(wave, gain)
                y = Add(scaled, bias)
                value = ReduceSum<keepdims = 0>(y, last) """
    if spec.mask_size:
        size, head = spec.mask_size, "logits"
        body += "logits = Identity(y)"
    else:
        size, head = spec.action.size, "mean log_std"
        body += "mean = Identity(y) log_std = Neg(wave)"
    w = np.random.default_rng(seed).normal(size=(inputs, size)).astype(np.float32)
    weights = {"w": w, "gain": np.float32(scale), "bias": np.zeros(size, np.float32), "last": [1]}
    return policy(declared, f"{head} value", body, **weights)


def always(action):
    """For fixtures/faulty.c. Its weight `chosen` is every env's action, and `at` the step from
    which that holds; until then the action is 0."""
    body = """step = Gather<axis = 1>(obs, first)
              due = GreaterOrEqual(step, at)
              action = Where(due, chosen, first)"""
    weights = {"first": np.int32(0), "at": np.int32(0), "chosen": np.int32(action)}
    return policy("int32[envs, 2] obs", "action", body, **weights)


def counter(pool, action=0):
    """Its state counts its own moves, as does its output `moves`."""
    body = """next_state = Add(state, one)
              moves = Squeeze(state, last)
              zero = Sub(moves, moves)"""
    shape = pool.action_space.shape or ()
    body += f" column = {'Unsqueeze(zero, last)' if shape else 'Identity(zero)'}"
    body += " action = Add(column, chosen)"
    weights = {"one": np.float32(1), "last": [1], "chosen": np.full(shape, action, np.float32)}
    return policy("float[envs, 1] state", "action moves next_state", body, **weights)


def pick(value, index):
    """`value[index]`, within dicts and tuples too."""
    if isinstance(value, dict):
        return {name: pick(each, index) for name, each in value.items()}
    if isinstance(value, tuple):
        return tuple(pick(each, index) for each in value)
    return None if value is None else value[index]


def assert_twin_agrees(rollout, twin, batch):
    """Step the twin on from `batch` with the rollout's actions, and return its last batch."""
    seen = ("obs", "mask", "mask_bits", "player")
    ended = ("env_ids", "rows", "terminated", "returns", "lengths", "game_over", "env_over")
    ended += seen
    seen += ("alive",)
    assert (np.diff(rollout.ended.steps) >= 0).all()
    for step in range(len(rollout.reward)):
        for name in seen:
            assert plain(pick(getattr(rollout, name), step)) == plain(getattr(batch, name)), name
        if twin.plan.spec.agents_may_leave:
            assert plain(rollout.valid[step]) == plain(batch.alive)
        elif twin.plan.autoreset == "next_step":
            over = batch.terminated | batch.truncated
            if batch.ended.game_over is not None:  # After a lost life, the next step is a real one.
                over[batch.ended.rows] = batch.ended.game_over
            assert plain(rollout.valid[step]) == plain(~over)
        batch = twin.step(pick(rollout.action, step))
        for name in ("reward", "terminated", "truncated"):
            assert plain(getattr(rollout, name)[step]) == plain(getattr(batch, name)), name
        for name in ended:
            now = pick(getattr(rollout.ended, name), rollout.ended.steps == step)
            assert plain(now) == plain(getattr(batch.ended, name)), f"ended.{name}"
    for name in seen:
        assert plain(getattr(rollout, f"next_{name}")) == plain(getattr(batch, name)), name
    return batch
