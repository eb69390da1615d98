"""The classic control envs against Gymnasium's own."""

import gymnasium as gym
import numpy as np
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from scipy.stats import ks_2samp

import envserver

PI = np.pi
THETA_LIMIT = 12 * 2 * PI / 360
CAR = ([-1.2, -0.07], [0.6, 0.07])

# The states worth playing from, as (low, high).
STATES = {
    "CartPole-v1": ([-2.5, -4, -0.25, -4], [2.5, 4, 0.25, 4]),
    "Pendulum-v1": ([-90, -8], [90, 8]),
    "Acrobot-v1": ([-PI, -PI, -4 * PI, -9 * PI], [PI, PI, 4 * PI, 9 * PI]),
    "MountainCar-v0": CAR,
    "MountainCarContinuous-v0": CAR,
}
CAR_EDGES = [
    *([position, velocity] for position in (-1.2, -1.19, 0.6) for velocity in (-0.07, 0, 0.07)),
    *([goal + gap, 0.0] for goal in (0.45, 0.5) for gap in (-1e-3, 0, 1e-3)),
]
EDGES = {
    "CartPole-v1": [
        *([side * x, 0, 0, 0] for side in (-1, 1) for x in (2.4, np.nextafter(2.4, 3))),
        *([0, 0, side * THETA_LIMIT, 0] for side in (-1, 1)),
        *([0, 0, side * np.nextafter(THETA_LIMIT, 1), 0] for side in (-1, 1)),
        *([0, 1, theta, -2] for theta in (0.5, 0.51, -1, PI / 2, PI, -40, 1e6)),
        [0, 0, 3, -150],  # Swings back inside the limit in one step.
    ],
    "Pendulum-v1": [
        [theta, speed]
        for theta in (0, PI / 2, PI, -PI, 2 * PI, 3 * PI, 1e6, -1e9)
        for speed in (-8, 0, 8)
    ],
    "Acrobot-v1": [
        [first, second, 4 * PI * speed_1, 9 * PI * speed_2]
        for first, second in [(0, 0), (PI, 0), (-PI, PI), (PI / 2, -PI), (2, 1), (1000, -1000)]
        for speed_1, speed_2 in [(0, 0), (1, 1), (1, -1), (-1, 0)]
    ],
    "MountainCar-v0": CAR_EDGES,
    "MountainCarContinuous-v0": CAR_EDGES,
}
NAMES = list(STATES)
CASES = [
    *((name, {}) for name in NAMES),
    ("CartPole-v1", {"sutton_barto_reward": True}),
    ("Pendulum-v1", {"g": 1.62}),
    ("MountainCar-v0", {"goal_velocity": 0.03}),
    ("MountainCarContinuous-v0", {"goal_velocity": -0.02}),
]


def random_actions(space, count, rng):
    if isinstance(space, gym.spaces.Discrete):
        return rng.integers(space.n, size=count)
    # Half of these lie outside the space, where both sides must clip alike.
    return rng.uniform(2 * space.low, 2 * space.high, (count, 1)).astype(np.float32)


def place(oracle, state):
    oracle.reset()
    # Gymnasium's continuous car holds float32 after its first step.
    single = oracle.spec.id == "MountainCarContinuous-v0"
    oracle.state = np.array(state, np.float32 if single else np.float64)


def check_step(pool, oracle, states, actions):
    """Step both sides once from each state, and return where that terminated."""
    pool.reset()
    pool.put("state", states)
    np.testing.assert_array_equal(pool.get("state"), states)
    batch = pool.step(actions)
    expected = []
    for state, action in zip(states, actions, strict=True):
        place(oracle, state)
        expected.append((*oracle.step(action)[:3], oracle.state))
    obs, reward, terminated, after = map(np.array, zip(*expected, strict=True))
    np.testing.assert_array_equal(batch.terminated, terminated)
    np.testing.assert_allclose(batch.obs, obs, rtol=0, atol=1e-5)
    np.testing.assert_allclose(batch.reward, reward, rtol=0, atol=1e-5)
    np.testing.assert_allclose(pool.get("state"), after, rtol=0, atol=1e-5)
    return terminated


@pytest.mark.parametrize("name", NAMES)
def test_spaces_are_exactly_gymnasiums(client, name):
    pool, oracle = client.open(name, num_envs=1), gym.make(name)
    assert pool.observation_space == oracle.observation_space
    assert pool.action_space == oracle.action_space
    # Box equality has a tolerance.
    np.testing.assert_array_equal(pool.observation_space.low, oracle.observation_space.low)
    np.testing.assert_array_equal(pool.observation_space.high, oracle.observation_space.high)


@pytest.mark.parametrize(("name", "options"), CASES, ids=str)
def test_one_step_matches_from_random_and_edge_states(client, name, options):
    rng = np.random.default_rng(0)
    low, high = STATES[name]
    states = np.vstack([rng.uniform(low, high, (1501, len(low))), *[EDGES[name]] * 8])
    pool = client.open(name, num_envs=len(states), autoreset="disabled", options=options)
    actions = random_actions(pool.action_space, len(states), rng)
    terminated = check_step(pool, gym.make(name, **options).unwrapped, states, actions)
    assert terminated.any() == (name != "Pendulum-v1")


@pytest.mark.parametrize("name", NAMES)
def test_one_step_matches_from_any_state(client, name):
    pool, oracle = client.open(name, num_envs=1, autoreset="disabled"), gym.make(name).unwrapped
    state = st.tuples(*map(st.floats, *STATES[name]))

    @settings(max_examples=60, derandomize=True, deadline=None, suppress_health_check=HealthCheck)
    @given(state, st.integers(0, 1000))
    def check(state, seed):
        action = random_actions(pool.action_space, 1, np.random.default_rng(seed))
        check_step(pool, oracle, np.array([state]), action)

    check()


@pytest.mark.parametrize("name", NAMES)
def test_episodes_stay_together_without_correction(client, name):
    rng = np.random.default_rng(1)
    pool = client.open(name, num_envs=5, autoreset="same_step")
    oracles = [gym.make(name).unwrapped for _ in range(pool.num_envs)]
    batch = pool.reset(seed=0)
    fresh = range(pool.num_envs)
    for _ in range(150):
        for i in fresh:
            place(oracles[i], pool.get("state")[i])
        actions = random_actions(pool.action_space, pool.num_envs, rng)
        batch = pool.step(actions)
        seen, fresh = batch.obs.copy(), batch.ended.env_ids
        seen[fresh] = batch.ended.obs
        for i, oracle in enumerate(oracles):
            obs, reward, terminated, _, _ = oracle.step(actions[i])
            np.testing.assert_allclose(seen[i], obs, rtol=0, atol=1e-5)
            assert batch.reward[i] == pytest.approx(reward, abs=1e-5)
            assert batch.terminated[i] == terminated


@pytest.mark.parametrize("name", NAMES)
def test_start_distribution_matches(client, name):
    pool, oracle = client.open(name, num_envs=4000), gym.make(name).unwrapped
    obs = pool.reset(seed=0).obs
    ours = np.hstack([obs, pool.get("state")])
    oracle.reset(seed=0)
    theirs = np.array([np.append(oracle.reset()[0], oracle.state) for _ in range(4000)])
    for a, b in zip(ours.T, theirs.T, strict=True):
        assert ks_2samp(a, b).pvalue > 1e-4
        np.testing.assert_allclose([a.min(), a.max()], [b.min(), b.max()], atol=np.ptp(b) / 200)
    varied = [variable for variable in np.transpose(pool.get("state")) if variable.any()]
    assert np.abs(np.corrcoef(varied) - np.eye(len(varied))).max() < 0.06


@pytest.mark.parametrize("name", NAMES)
def test_time_limit_matches(client, name):
    pool = client.open(name, num_envs=1)
    batch = pool.reset(seed=0)
    idle = [1] if isinstance(pool.action_space, gym.spaces.Discrete) else [[0.0]]
    for _ in range(gym.spec(name).max_episode_steps):
        assert not batch.truncated[0]
        balance = batch.obs @ [0.1, 0.5, 10, 2] > 0 if name == "CartPole-v1" else None
        batch = pool.step(idle if balance is None else balance.astype(int))
        assert not batch.terminated[0]
    assert batch.truncated[0]


@pytest.mark.parametrize("name", NAMES)
def test_put_rewrites_the_observation(client, name):
    pool = client.open(name, num_envs=3, autoreset="disabled")
    first = pool.reset(seed=0).obs
    pool.put("state", np.asarray(pool.get("state"))[[1, 0, 2]])
    after = pool.reset(where=np.array([False, False, True])).obs
    np.testing.assert_array_equal(after[:2], first[[1, 0]])


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize("bad", [np.nan, np.inf, -2e9])
def test_impossible_state_is_refused(client, name, bad):
    pool = client.open(name, num_envs=2)
    pool.reset(seed=0)
    before = np.asarray(pool.get("state"))
    states = np.zeros_like(before)
    states[1, 0] = bad
    with pytest.raises(envserver.InvalidRequest):
        pool.put("state", states)
    np.testing.assert_array_equal(pool.get("state"), before)


def trajectory(client, name, **layout):
    """Every bit of 80 steps, from states spread over the whole range."""
    rng = np.random.default_rng(2)
    low, high = STATES[name]
    pool = client.open(name, num_envs=203, max_episode_steps=50, **layout)
    pool.reset(seed=3)
    states = rng.uniform(low, high, (pool.num_envs, len(low)))
    states[: 5 * len(EDGES[name]) : 5] = EDGES[name]
    pool.put("state", states)
    steps = []
    for _ in range(80):
        batch = pool.step(random_actions(pool.action_space, pool.num_envs, rng))
        fields = batch.obs, batch.reward, batch.terminated, batch.ended.obs, pool.get("state")
        steps.append(b"".join(np.asarray(field).tobytes() for field in fields))
    pool.close()
    return steps


@pytest.mark.parametrize(
    ("width", "flag"), [("baseline", ""), ("avx2", "avx2"), ("avx512", "avx512vl")]
)
def test_every_width_and_lane_gives_the_same_bits(client, monkeypatch, width, flag):
    with open("/proc/cpuinfo") as cpuinfo:
        if flag not in cpuinfo.read():
            pytest.skip(f"this CPU has no {width}")
    expected = {name: trajectory(client, name, buffers=1, workers=1) for name in NAMES}
    monkeypatch.setenv("ENVSERVER_VECTOR_WIDTH", width)
    with envserver.connect() as other:
        for name in NAMES:
            assert trajectory(other, name, buffers=3, workers=1) == expected[name], name
