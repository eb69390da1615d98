"""Models and weights that must be refused, each with its cause."""

import os
import subprocess
import sys

import numpy as np
import onnx
import pytest

from envserver import CallOrderError, InvalidRequest, Policy
from envserver.protocol import policies
from tests.policies import linear, model, policy, reading

OBS, W = "float[envs, 4] obs", np.ones((4, 2), np.float32)
LOGITS = "logits = MatMul(obs, w)"


@pytest.fixture(scope="module")
def pool(embedded):
    with embedded.open("CartPole-v1", 5, workers=0) as pool:
        yield pool


def _branching(inner):
    branch = f"branch () => (float[envs, 2] y) {{ {inner} }}"
    return f"logits = If<then_branch = {branch}, else_branch = {branch}>(yes)"


WRONG = {
    "takes 'state_in', and this pool": (
        "float[envs, 4] state_in",
        "logits",
        "logits = Neg(state_in)",
    ),
    "takes 'mask', and this pool": ("bool[envs, 2] mask", "logits", "logits = Cast<to = 1>(mask)"),
    "as float64 .* gives float32": ("double[envs, 4] obs", "logits", "logits = Cast<to = 1>(obs)"),
    r"\(envs, 3\), and CartPole": ("float[envs, 3] obs", "logits", "logits = Neg(obs)"),
    "dynamic first axis": ("float[1, 4] obs", "logits", LOGITS),
    r"must return `logits`.*\['mean'\]": (OBS, "mean", "mean = MatMul(obs, w)"),
    r"'logits' is .*4\), and must be .*2\)": (OBS, "logits", "logits = Neg(obs)"),
    "'logits' is float64": (OBS, "logits", "y = MatMul(obs, w) logits = Cast<to = 11>(y)"),
    "a row of 'value' for each env": (OBS, "logits value", f"{LOGITS} value = Neg(w)"),
    "a row of 'obs'": (OBS, "logits obs", LOGITS),
    "not an array of numbers": (OBS, "logits text", f"{LOGITS} text = Cast<to = 8>(obs)"),
    "returns `next_state`": (f"{OBS}, float[envs, 3] state", "logits", LOGITS),
    "cannot be loaded": (OBS, "logits", "logits = MatMul(obs, missing)"),
    "custom operator 'Gelu' of domain 'com.m": (OBS, "logits", "logits = com.microsoft.Gelu(obs)"),
    "custom operator 'Affine'": (OBS, "logits", "logits = Affine(obs)"),
    "custom operator 'Op'": (OBS, "logits", _branching("y = mine.Op(obs)")),
    "locale names a file": (OBS, "logits", _branching("y = StringNormalizer(obs)")),
    "draws random numbers": (OBS, "logits", _branching("y = RandomNormalLike(obs)")),
}


@pytest.mark.parametrize("cause", WRONG)
def test_a_worker_refuses_a_wrong_model_and_keeps_the_old_one(pool, cause):
    pool.set_policy(linear(pool))
    pool.reset(seed=0)
    unchecked = Policy(model(*WRONG[cause], w=W, yes=True).SerializeToString())
    with pytest.raises(InvalidRequest, match=cause):
        pool.set_policy(unchecked)
    assert pool.rollout(2).outputs["value"].shape == (2, 5)


@pytest.mark.parametrize("place", ["initializer", "constant", "sparse", "branch"])
def test_a_model_may_name_no_file(pool, tmp_path, monkeypatch, place):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "private").write_bytes(W.tobytes())
    made = model(OBS, "logits", _branching("y = MatMul(obs, w)"), yes=True)
    tensor = onnx.numpy_helper.from_array(W, "w")
    onnx.external_data_helper.set_external_data(tensor, "private")
    tensor.ClearField("raw_data")
    if place == "constant":
        made.graph.node.insert(0, onnx.helper.make_node("Constant", [], ["w"], value=tensor))
    elif place == "sparse":
        made.graph.sparse_initializer.add(values=tensor)
    else:
        graph = made.graph if place == "initializer" else made.graph.node[0].attribute[0].g
        graph.initializer.append(tensor)
    (path := tmp_path / "policy.onnx").write_bytes(made.SerializeToString())
    for load in (
        lambda: Policy.from_onnx(path),
        lambda: pool.set_policy(Policy(path.read_bytes())),
    ):
        with pytest.raises(InvalidRequest, match="keeps 'w' in another file"):
            load()


def test_what_is_no_model_or_too_large_is_refused(pool, tmp_path):
    for data in (b"", b"\xff" * 9, b"\x08\x07"):
        with pytest.raises(InvalidRequest, match="not an ONNX model"):
            Policy.from_onnx(data)
    with pytest.raises(InvalidRequest, match="a path or bytes"):
        Policy.from_onnx(7)
    with (tmp_path / "large.onnx").open("wb") as file:
        file.truncate(policies.MAX_MODEL_BYTES + 1)
    with pytest.raises(InvalidRequest, match="the limit is 256 MiB"):
        Policy.from_onnx(file.name)
    for wrong in (lambda batch: 0, [linear(pool)] * 2, None):
        with pytest.raises(InvalidRequest, match=r"takes an envserver\.Policy"):
            pool.set_policy(wrong)


@pytest.mark.parametrize(
    ("weights", "cause"),
    [
        ({"bais": np.zeros(2)}, "did you mean 'bias'"),
        ({"bias": np.zeros(3)}, r"'bias' must have shape \(2,\)"),
        ({"gain": 0, "bias": [0, np.nan]}, "'bias' has a NaN"),
        ({"gain": 1e300}, "do not fit float32"),
        ({"gain": "one"}, "real numbers"),
        ([W], "a dict of arrays"),
    ],
)
def test_wrong_weights_change_nothing(pool, weights, cause):
    pool.set_policy(linear(pool))
    with pytest.raises(InvalidRequest, match=cause):
        pool.set_weights(weights)
    pool.reset(seed=0)
    rollout = pool.rollout(1)
    assert rollout.version == 0 and rollout.outputs["value"].all()


@pytest.mark.parametrize(
    ("env", "weights", "cause"),
    [
        ("CartPole-v1", {"gain": np.inf, "w": 0 * W}, "a NaN among its logits"),
        ("CartPole-v1", {"bias": [0, np.inf]}, r"a logit of \+inf"),
        ("CartPole-v1", {"bias": [-np.inf] * 2}, "-inf to every legal action"),
        ("Pendulum-v1", {"bias": [np.inf]}, "a mean or log_std that is NaN, infinite"),
    ],
)
def test_numbers_that_no_action_can_be_drawn_from_drop_the_rollout(embedded, env, weights, cause):
    with embedded.open(env, 5, workers=0) as pool:
        pool.set_policy(linear(pool).with_weights(weights))
        pool.reset(seed=0)
        with pytest.raises(InvalidRequest, match=f"at step 0 it gave env 0 .*{cause}.*reset"):
            pool.rollout(3)
        with pytest.raises(CallOrderError, match="reset"):
            pool.step(np.zeros((5, *pool.action_space.shape)))


def test_an_action_out_of_range_and_a_failing_operator_are_named(pool):
    body = "x = ReduceMax<keepdims = 0>(obs, last) action = Add(x, two)"
    pool.set_policy(policy(OBS, "action", body, last=[1], two=np.float32(2)))
    pool.reset(seed=0)
    with pytest.raises(InvalidRequest, match="not a whole number within its range"):
        pool.rollout(1)
    body = """x = ReduceSumSquare<keepdims = 0>(obs, last) y = Mul(x, huge)
              row = Cast<to = 7>(y) logits = Gather(w, row)"""
    pool.set_policy(policy(OBS, "logits", body, last=[1], huge=np.float32(1e9), w=W))
    pool.reset(seed=0)
    with pytest.raises(InvalidRequest, match=r"the policy failed: .*Gather"):
        pool.rollout(1)


def test_a_worker_imports_no_runtime_until_it_has_a_policy():
    code = "import sys, envserver.worker.worker; print({'numpy', 'onnx'} & sys.modules.keys())"
    assert subprocess.check_output([sys.executable, "-c", code]) == b"set()\n"


def test_the_runtime_s_telemetry_is_off(pool):
    pool.set_policy(linear(pool))
    assert os.environ["ORT_DISABLE_TELEMETRY"] == "1"


@pytest.mark.parametrize("env", ["CartPole-v1", "ALE/Pong-v5", "gym:FrozenLake-v1"])
def test_a_model_that_mixes_rows_is_refused(open_pool, env):
    pool = open_pool(env, 1)
    declared, body, inputs = reading(pool)
    w = np.random.default_rng(0).normal(size=(inputs, pool.action_space.n)).astype(np.float32)
    for mixing in ("ReduceMean(x, axes)", "ReduceMax(x, axes)", "CumSum(x, axis)"):
        mixed = f"{body} m = {mixing} y = Sub(x, m) logits = MatMul(y, w)"
        with pytest.raises(InvalidRequest, match="'logits' for one env depends on the other envs"):
            pool.set_policy(policy(declared, "logits", mixed, w=w, axes=[0], axis=0))
    pool.set_policy(linear(pool))  # Its sine of a large sum would magnify any rounding.
