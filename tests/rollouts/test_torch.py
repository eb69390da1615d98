"""Exported modules against torch itself, with weights that are set after the export."""

import logging
import pickle
import random
import re

import numpy as np
import pytest
import torch
from gymnasium import spaces
from torch import nn
from torch.distributions import Categorical, Normal

from envserver import InvalidRequest, Policy
from tests.support import fixture_env, plain

torch.set_num_threads(1)
logging.getLogger("torch.__trace").disabled = True  # Captured, it doubles the time of an export.


class Mlp(nn.Module):
    """Its outputs share names with a weight and an operator, and two of its weights are one."""

    def __init__(self):
        super().__init__()
        self.body = nn.Sequential(nn.Linear(3, 64), nn.Tanh(), nn.Linear(64, 64), nn.Dropout())
        self.actor, self.critic = nn.Linear(64, 1), nn.Linear(64, 1)
        self.critic.weight = self.actor.weight
        self.log_std = nn.Parameter(torch.zeros(1))

    def forward(self, obs):
        x = self.body(obs - obs.mean(1, keepdim=True))
        return {"mean": self.actor(x), "log_std": self.log_std, "value": self.critic(x)[:, 0]}


class Cnn(nn.Module):
    def __init__(self, shape, actions):
        super().__init__()
        self.shape = shape
        self.body = nn.Sequential(nn.Conv2d(2, 16, 3), nn.BatchNorm2d(16), nn.ReLU(), nn.Flatten())
        self.head = nn.Linear(16 * (shape[0] - 2) * (shape[1] - 2), actions + 1)

    def forward(self, obs, mask):
        y = self.head(self.body(obs.float().reshape(-1, *self.shape, 2).permute(0, 3, 1, 2)))
        return {"logits": y[:, 1:], "value": y[:, 0], "legal": mask.sum(1)}


class Lstm(nn.Module):
    def __init__(self):
        super().__init__()
        self.lstm, self.head = nn.LSTM(3, 16), nn.Linear(16, 3 + 300)

    def forward(self, obs, state):
        x = torch.cat([obs["seen"] / 300, obs["drawn"][:, None] % 2], 1)
        y, (h, c) = self.lstm(x[None], (state[None, :, 0], state[None, :, 1]))
        return {"logits": self.head(y[0]), "state": torch.stack([h[0], c[0]], 1), "hidden": y[0]}


def roll(pool, module, **shapes):
    """A rollout by weights that the export never saw."""
    torch.manual_seed(0)
    pool.set_policy(Policy.from_torch(module, pool.observation_space, **shapes))
    assert module.training
    for each in module.state_dict().values():
        each += 0.1 * torch.rand(each.shape) - 0.05 if each.is_floating_point() else 1
    module.eval().requires_grad_(False)
    pool.set_weights(module.state_dict())
    pool.reset(seed=0)
    pool.rollout(3)
    return pool.rollout(20)


def assert_close(got, expected):
    np.testing.assert_allclose(got.reshape(expected.shape), expected, rtol=0, atol=1e-5)


def rows(array):
    return torch.as_tensor(array).flatten(0, 1)


def test_an_mlp_with_gaussian_actions(embedded):
    with embedded.open("Pendulum-v1", 9, workers=0) as pool:
        rollout = roll(pool, module := Mlp())
        weights = module.state_dict()
        del weights["body.0.bias"]
        with pytest.raises(InvalidRequest, match=r"lack \['body.0.bias'\]"):
            pool.set_weights(weights)
    out = module(rows(rollout.obs))
    normal = Normal(out["mean"], out["log_std"].exp())
    assert_close(rollout.log_prob, normal.log_prob(rows(rollout.action)).sum(1))
    assert_close(rollout.outputs["value"], out["value"])
    assert list(rollout.outputs) == ["value"]


@pytest.mark.slow
def test_a_cnn_with_masks_gives_the_same_bits_in_a_pool_of_any_size(embedded):
    with embedded.open("ConnectFour-v0", 37, workers=0) as pool:
        rollout = roll(pool, module := Cnn((6, 7), 7), mask_size=7)
        (policy, _), values = pool._rollouts.acting.seats, rollout.outputs["value"]
    out = module(rows(rollout.obs), rows(rollout.mask))
    choice = Categorical(logits=out["logits"].masked_fill(~rows(rollout.mask), -torch.inf))
    assert_close(rollout.log_prob, choice.log_prob(rows(rollout.action)))
    assert_close(values, out["value"])
    assert (rollout.outputs["legal"] == rollout.mask.sum(2)).all()
    for count in (1, 6):
        with embedded.open("ConnectFour-v0", count, workers=0) as pool:
            pool.set_policy(policy)
            pool.reset(seed=0)
            assert plain(pool.rollout(23).outputs["value"][3:]) == plain(values[:, :count])


@pytest.mark.slow
def test_an_lstm_with_dict_observations_and_multi_discrete_actions(embedded):
    with embedded.open(fixture_env("mirror"), 9, workers=0) as pool:
        rollout = roll(pool, module := Lstm(), state_shape=(2, 16))
    state, done = torch.as_tensor(rollout.state), rollout.terminated | rollout.truncated
    assert state.any() and done.any()
    for step, action in enumerate(torch.as_tensor(rollout.action)):
        out = module({name: torch.as_tensor(x[step]) for name, x in rollout.obs.items()}, state)
        parts = zip(out["logits"].split([3, 300], 1), action.T, strict=True)
        assert_close(
            rollout.log_prob[step], sum(Categorical(None, x).log_prob(a) for x, a in parts)
        )
        assert_close(rollout.outputs["hidden"][step], out["hidden"])
        state = out["state"] * torch.as_tensor(~done[step])[:, None, None]
    assert_close(rollout.next_state, state)


class Returning(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, obs):
        return self.function(obs)


@pytest.mark.parametrize(
    ("module", "cause"),
    [
        (len, r"takes a torch\.nn\.Module"),
        (nn.Identity(), "returns a dict of tensors"),
        (Returning(lambda obs: {"state": obs}), "state_shape"),
        (Returning(lambda obs: {"obs": obs}), "'obs' is an input"),
        (Returning(lambda obs: {"logits": obs if obs.sum() > 0 else -obs}), "cannot export"),
    ],
)
def test_a_module_that_is_no_policy_is_refused(embedded, module, cause):
    with embedded.open("CartPole-v1", 1, workers=0) as pool:
        space = pool.observation_space
    with pytest.raises(InvalidRequest, match=cause):
        Policy.from_torch(module, space)


class Statistics:
    def __init__(self):
        self.mean, self.count = np.zeros(4, np.float32), 0


class Keeping(nn.Module):
    """It keeps numbers in every place but its state_dict()."""

    def __init__(self):
        super().__init__()
        self.head = nn.Linear(4, 2)
        self.mu, self.noise, self.scale, self.updates, self.calls = torch.zeros(4), 1.0, 2, 0, 0
        self.statistics, self.unlisted = {"obs": Statistics()}, [nn.Linear(4, 4)]
        self.unlisted[0].requires_grad_(False)
        self.shift = None
        self.register_buffer("passing", torch.ones(4), persistent=False)

    @property
    def bias(self):
        return self.head.bias * self.scale

    def forward(self, obs):
        self.calls += 1
        obs = obs if self.shift is None else obs + self.shift
        self.latest = (obs - self.mu - torch.as_tensor(self.statistics["obs"].mean)) * self.passing
        return {"logits": self.head(self.unlisted[0](self.latest)) / self.noise + self.bias}


def test_new_weights_are_refused_once_a_constant_has_changed(open_pool):
    pool, module = open_pool("CartPole-v1", 4), Keeping()
    rollout = roll(pool, module)
    choice = Categorical(logits=module(rows(rollout.obs))["logits"])
    assert_close(rollout.log_prob, choice.log_prob(rows(rollout.action)))
    statistics = module.statistics["obs"]
    module.updates = statistics.count = 9  # forward() reads neither.
    for name, owner, attribute in [
        ("mu", module, "mu"),
        ("noise", module, "noise"),
        ("shift", module, "shift"),
        ("passing", module, "passing"),
        ("statistics['obs'].mean", statistics, "mean"),
        ("unlisted[0].bias", module.unlisted[0].bias, "data"),
    ]:
        before = getattr(owner, attribute)
        setattr(owner, attribute, 3 if before is None else before + 3)
        with pytest.raises(InvalidRequest, match=f"`{re.escape(name)}` has changed.*register_buf"):
            pool.set_weights(module.state_dict())
        setattr(owner, attribute, before)
    pool.set_weights({name: each.bfloat16() for name, each in module.state_dict().items()})
    module.head.bfloat16().float()
    rollout = pool.rollout(2)
    choice = Categorical(logits=module(rows(rollout.obs))["logits"])
    assert_close(rollout.log_prob, choice.log_prob(rows(rollout.action)))
    module.mu += 3
    policy = pool._rollouts.acting.seats[0]
    with pytest.raises(InvalidRequest, match="`mu` has changed"):
        policy.with_weights(module.state_dict())
    assert pickle.loads(pickle.dumps(policy)).model == policy.model


class Exploring(nn.Module):
    def __init__(self, generator):
        super().__init__()
        self.generator = generator

    def forward(self, obs):
        return {"logits": obs * ((self.generator or random).random() > 1e-9)}


@pytest.mark.parametrize(
    "module",
    [
        Exploring(None),
        Exploring(np.random.default_rng(0)),
        Returning(lambda obs: {"logits": obs + np.random.default_rng().normal()}),
        Returning(lambda obs: {"logits": torch.randn_like(obs)}),
    ],
)
def test_noise_that_an_export_would_freeze_is_refused(module):
    with pytest.raises(InvalidRequest, match="draws random numbers"):
        Policy.from_torch(module, spaces.Box(0, 1, (2,)))


def test_a_part_of_an_observation_that_is_no_array_is_named():
    space = spaces.Dict(image=spaces.Box(0, 1, (2,)), mission=spaces.Text(9))
    with pytest.raises(InvalidRequest, match=r"arrays, and `obs\.mission` is a Text.*ImgObs"):
        Policy.from_torch(nn.Identity(), space)
