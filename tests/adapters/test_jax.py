"""JaxEnv, against a twin pool that is stepped from plain Python."""

import gymnasium
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from gymnasium import spaces
from gymnasium.vector.utils import batch_space

from envserver import InvalidRequest
from envserver.adapters.jax import JaxEnv
from tests.python_envs import Orchard
from tests.support import fixture_env, plain

STEPS = 30


def stale():
    """JAX raises an error of its own, which quotes ours."""
    return pytest.raises(Exception, match="not the env's latest")


@pytest.fixture
def make(embedded):
    made = []

    def make(env, count, **settings):
        made.append(embedded.open(env, count, **{"workers": 0} | settings))
        return made[-1]

    yield make
    for pool in made:
        pool.close()


def as_numpy(tree):
    return jax.tree.map(np.asarray, tree)


def scanned(env):
    def run(seed, actions):
        state, first = env.reset(seed)
        return first, jax.lax.scan(env.step, state, actions)[1]

    return run


def stepped(pool, seed, steps=STEPS):
    """Random legal actions, and what the pool gives for them, as `scanned` arranges it."""

    def fields(batch):
        final = jax.tree.map(np.copy, batch.obs) if batch.ended.obs is not None else None
        for target, rows in zip(*map(jax.tree.leaves, (final, batch.ended.obs)), strict=True):
            target[batch.ended.rows] = rows
        flags = batch.terminated, batch.truncated
        return (
            batch.obs,
            batch.reward,
            *flags,
            final,
            batch.mask,
            batch.player,
            getattr(batch, "alive", None),
        )

    space, rng = batch_space(pool.action_space, pool.num_envs), np.random.default_rng(seed)
    space.seed(seed)
    actions, batches = [], [pool.reset(seed)]
    for _ in range(steps):
        mask = batches[-1].mask
        actions.append(
            space.sample() if mask is None else (mask * rng.random(mask.shape)).argmax(1)
        )
        batches.append(pool.step(actions[-1]))
    assert any(len(batch.ended.rows) for batch in batches)
    first, *rest = map(fields, batches)
    return stack(actions), (first, stack(rest))


def stack(trees):
    return jax.tree.map(lambda *leaves: np.stack(leaves), *trees)


def assert_equal(got, wanted):
    """The values must be the same even where JAX has a narrower dtype."""
    got = [tuple(each) for each in as_numpy(got)]
    assert jax.tree.structure(got) == jax.tree.structure(list(wanted))
    for ours, theirs in zip(*map(jax.tree.leaves, (got, wanted)), strict=True):
        assert ours.dtype == jax.dtypes.canonicalize_dtype(theirs.dtype)
        assert ours.tolist() == theirs.tolist()


class Echo(gymnasium.Env):
    """Observes its action, which is nested."""

    action_space = observation_space = spaces.Dict(
        [("z", spaces.Box(-1, 1, (2,))), ("a", spaces.Tuple([spaces.Discrete(3, start=-1)] * 2))]
    )

    def reset(self, *, seed=None, options=None):
        return {"z": np.zeros(2, np.float32), "a": (0, 0)}, {}

    def step(self, action):
        return action, 1.0, action["a"][0] == 1, False, {}


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("CartPole-v1", {"workers": 1, "copy": False}),
        ("Pendulum-v1", {"max_episode_steps": 7, "autoreset": "next_step"}),
        ("ConnectFour-v0", {}),
        (Orchard, {}),
        (Echo, {}),
    ],
)
def test_a_scan_gives_what_the_pool_gives(make, name, settings):
    actions, wanted = stepped(make(name, 5, **settings | {"workers": 0, "copy": True}), 7)
    env = JaxEnv(make(name, 5, **settings))
    assert_equal(jax.jit(scanned(env))(7, actions), wanted)


@pytest.mark.parametrize(
    ("name", "platform"), [("CartPole-v1", "cpu"), ("gym:CartPole-v1", "default")]
)
def test_under_vmap_each_seed_gets_what_a_pool_of_its_own_gives(make, monkeypatch, name, platform):
    """An accelerator takes the default branch, which runs on a CPU too."""
    monkeypatch.setattr(jax.lax, "platform_dependent", lambda *args, **by: by[platform](*args))
    seeds, twin = np.array([[5, 0], [5, 900], [1, 2]]), make(name, 4)
    runs = stack([stack([stepped(twin, seed) for seed in row.tolist()]) for row in seeds])
    env = JaxEnv(make(name, 24), num_seeds=6)
    assert env.num_envs == 4
    assert_equal(jax.jit(jax.vmap(jax.vmap(scanned(env))))(seeds, runs[0]), runs[1])


def test_an_old_state_is_an_error_and_steps_nothing(make):
    pool = make(fixture_env("countdown"), 2, options={"period": 100})
    env, other, actions = JaxEnv(pool), JaxEnv(make("CartPole-v1", 2)), [0, 1]
    old, _ = env.reset(0)
    state, _ = env.step(old, actions)
    for wrong in (old, other.step(other.reset(0)[0], actions)[0]):
        with stale():
            jax.block_until_ready(env.step(wrong, actions))
    state, step = env.step(state, actions)
    assert (step.reward.tolist(), step.terminated.tolist()) == ([10, 21], [False, True])
    pool.step(actions)
    with stale():
        jax.block_until_ready(env.step(state, actions))

    def forgetful(state, actions):
        return state, env.step(state, actions)[1].reward

    with stale():
        jax.block_until_ready(jax.lax.scan(forgetful, env.reset(0)[0], np.eye(2, dtype=int)))


def test_seeds_cannot_swap_states_or_be_too_few(make):
    env = JaxEnv(make("CartPole-v1", 4), 2)
    states, _ = jax.vmap(env.reset)(jnp.arange(2))
    with stale():
        jax.block_until_ready(jax.vmap(env.step)(states[::-1], np.zeros((2, 2), int)))
    with pytest.raises(Exception, match="num_seeds=2, and was called for 1"):
        jax.block_until_ready(env.reset(0))


def test_resets_in_one_function_follow_the_states_that_they_are_after(make):
    env, actions = JaxEnv(make("CartPole-v1", 2)), np.ones((3, 2), int)

    def episode(state, _):
        state, steps = jax.lax.scan(env.step, env.reset(4, after=state)[0], actions)
        return state, steps.obs

    obs = jax.lax.scan(episode, env.reset(0)[0], length=3)[1].tolist()
    assert obs == [obs[0]] * 3


def test_a_gradient_passes_by_the_env(make):
    env = JaxEnv(make("Pendulum-v1", 2))

    def loss(torque):
        step = env.step(env.reset(0)[0], jnp.full((2, 1), torque, jnp.bfloat16))[1]
        return torque * step.reward.sum(), step.reward.sum()

    slope, total = jax.jit(jax.grad(loss, has_aux=True))(0.5)
    assert slope == total < 0


def test_every_bit_of_a_seed_counts(make):
    env, twin = JaxEnv(make("CartPole-v1", 2)), make("CartPole-v1", 2)
    for seed in (1, 2**40 + 1, np.int64(2**63 - 1), jnp.uint32(2**32 - 1)):
        assert env.reset(seed)[1].obs.tolist() == twin.reset(int(seed)).obs.tolist()
    keys = jax.random.key(1), jax.random.PRNGKey(1), jax.random.key(2)
    first, same, other = (env.reset(key)[1].obs.tolist() for key in keys)
    assert first == same != other
    with pytest.raises(Exception, match="seed must be at least 0, not -1"):
        jax.block_until_ready(env.reset(jnp.int32(-1)))


def test_64_bits_are_kept_or_refused(make):
    pool = make(fixture_env("mirror"), 3)
    with pytest.raises(InvalidRequest, match="float32=True"):
        JaxEnv(pool)
    with pytest.raises(Exception, match="which is no int32"):
        jax.block_until_ready(JaxEnv(pool, float32=True).reset(0))
    actions, wanted = stepped(pool, 2**40)
    with jax.enable_x64():
        assert_equal(jax.jit(scanned(JaxEnv(pool)))(2**40, actions), wanted)
    env = JaxEnv(make("CartPole-v1", 1))
    with pytest.raises(InvalidRequest, match="actions has 4294967297"):
        env.step(env.reset(0)[0], np.array([2**32 + 1]))


def test_float32_rounds_and_does_not_overflow(make):
    class Wide(gymnasium.Env):
        observation_space = spaces.Box(-np.inf, np.inf, (1,), np.float64)
        action_space = spaces.Discrete(2)

        def reset(self, *, seed=None, options=None):
            return np.array([1 / 3]), {}

        def step(self, action):
            return np.array([1e300]), 0.0, False, False, {}

    env = JaxEnv(make(Wide, 1), float32=True)
    state, step = env.reset(0)
    assert plain(np.asarray(step.obs)) == plain(np.float32([[1 / 3]]))
    with pytest.raises(Exception, match=r"1e\+300, which is no float32"):
        jax.block_until_ready(env.step(state, [0]))


def test_a_bad_action_is_named_and_the_state_stays_good(make):
    env = JaxEnv(make("CartPole-v1", 2))
    state, _ = env.reset(0)
    with pytest.raises(InvalidRequest, match=r"shape \(2,\), not \(2, 1\)"):
        env.step(state, [[0], [1]])
    with pytest.raises(InvalidRequest, match="state must be one that"):
        env.step(env, [0, 1])
    with pytest.raises(Exception, match="action 2 for env 1 must be a whole number"):
        jax.block_until_ready(env.step(state, [0, 2]))
    assert env.step(state, [0, 1])[1].reward.tolist() == [1, 1]


@pytest.mark.parametrize(
    ("settings", "seeds", "message"),
    [
        ({"autoreset": "disabled"}, 1, "cannot reset only some"),
        ({"masks": "packed"}, 1, "dense masks"),
        ({}, 3, "open a multiple of 3"),
    ],
)
def test_what_it_cannot_step_is_refused(make, settings, seeds, message):
    with pytest.raises(InvalidRequest, match=message):
        JaxEnv(make("ConnectFour-v0", 4, **settings), seeds)
