"""What a rollout holds, with the envs in this process."""

import gymnasium
import hypothesis
import numpy as np
import pytest
from gymnasium import spaces
from hypothesis import strategies as st
from scipy import special, stats

import envserver
from envserver import CallOrderError, InvalidRequest, OutOfCapacity
from tests.multi_agent import Patrol
from tests.policies import assert_twin_agrees, counter, linear, policy, reading
from tests.support import eventually, fixture_env, plain

pytestmark = pytest.mark.native


class Echo(gymnasium.Env):
    """Observes the sum of its action, and refuses one that is not of its space."""

    observation_space = spaces.Tuple([spaces.Box(-np.inf, np.inf, (1,)), spaces.Discrete(2)])

    def __init__(self, action_space):
        self.action_space = action_space

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return (np.zeros(1, np.float32), 0), {}

    def step(self, action):
        assert action in self.action_space
        total = spaces.flatten(self.action_space, action).sum(dtype=np.float32, keepdims=True)
        return (total, 1), 1.0, self.np_random.random() < 0.3, False, {"seen": True}


def pendulums(count):
    return gymnasium.make_vec("Pendulum-v1", count, max_episode_steps=5)


UNBOUNDED = spaces.Box(-np.inf, np.inf, (2,), np.float64)
WHOLE = spaces.Dict(a=spaces.Discrete(3, start=-1), b=spaces.MultiBinary(2))
KINDS = {
    "one-step episodes": (fixture_env("countdown"), {"options": {"period": 1}}),
    "time limits": ("CartPole-v1", {"max_episode_steps": 9, "autoreset": "next_step"}),
    "box actions": ("Pendulum-v1", {"max_episode_steps": 5, "buffers": 3}),
    "dict obs": (fixture_env("mirror"), {}),
    "masks": (fixture_env("sieve"), {"options": {"multi": 1}, "masks": "both"}),
    "fillers": (fixture_env("sieve"), {"autoreset": "next_step", "masks": "packed"}),
    "seats": ("ConnectFour-v0", {"batch_size": 35}),
    "vector envs": (envserver.Vectorized(pendulums), {"autoreset": "next_step"}),
    "discrete obs": ("gym:FrozenLake-v1", {}),
    "dict actions": (lambda: Echo(WHOLE), {}),
    "float64 actions": (lambda: Echo(spaces.Tuple([UNBOUNDED, UNBOUNDED])), {}),
}


@pytest.mark.parametrize("kind", KINDS)
def test_a_rollout_equals_stepping_a_twin_with_its_actions(open_pool, kind):
    env, settings = KINDS[kind]
    count = 70 if isinstance(env, str) and "gym:" not in env else 5
    pool, twin = (open_pool(env, count, **settings) for _ in range(2))
    pool.set_policy(linear(pool))
    pool.reset(seed=3)
    batch = twin.reset(seed=3)
    for steps in (1, 14):
        rollout = pool.rollout(steps)
        batch = assert_twin_agrees(rollout, twin, batch)
    assert len(rollout.ended.steps) and rollout.outputs["value"].shape == (14, count)
    assert plain(pool.last_episodes().lengths) == plain(twin.last_episodes().lengths)


def many_operators():
    """For CartPole. Its rows have 37 floats, so they are aligned in every way."""
    body = """x = MatMul(obs, w) h = Gelu(x) square = Mul(x, x)
              total = ReduceSum(h, last) average = ReduceMean(h, last) norm = ReduceL2(h, last)
              soft = LogSoftmax(h) layer = LayerNormalization(h, scale) log = Log(square)
              narrow = Gemm(h, one) logits = Gemm(layer, two)
              cube = Unsqueeze(h, last) across = Transpose<perm = [0, 2, 1]>(cube)
              attention = MatMul(cube, across) filtered = Conv(cube, kernel)"""
    shapes = {"w": (4, 37), "scale": 37, "one": (37, 1), "two": (37, 2), "kernel": (5, 1, 3)}
    rng = np.random.default_rng(0)
    weights = {name: rng.normal(size=shape).astype(np.float32) for name, shape in shapes.items()}
    outputs = "logits total average norm soft layer log narrow attention filtered"
    return policy("float[envs, 4] obs", outputs, body, last=[1], **weights)


@hypothesis.settings(max_examples=10)
@hypothesis.given(st.integers(1, 600), st.integers(1, 16), st.integers(1, 600))
def test_an_env_s_rollout_depends_on_no_other_env(embedded, count, buffers, others):
    """Nor, then, on how envs are shared among workers."""
    arrays = []
    for size, parts in ((count, min(buffers, count)), (count + others, 1)):
        with embedded.open("CartPole-v1", size, workers=0, buffers=parts) as pool:
            pool.set_policy(many_operators())
            pool.reset(seed=0)
            rollout = pool.rollout(3)
        fields = {"action": rollout.action, "log_prob": rollout.log_prob, **rollout.outputs}
        arrays.append({name: each[:, :count] for name, each in fields.items()})
    assert [name for name, each in arrays[0].items() if (each != arrays[1][name]).any()] == []


def test_choices_follow_the_softmax_of_the_legal_logits(open_pool):
    pool = open_pool(fixture_env("sieve"), 300, options={"actions": 7})
    bias = np.linspace(-1, 1, 7, dtype=np.float32)
    pool.set_policy(linear(pool, scale=0).with_weights({"bias": bias}))
    pool.reset(seed=0)
    rollout = pool.rollout(200)
    masks, actions = rollout.mask.reshape(-1, 7), rollout.action.ravel()
    log_probs = special.log_softmax(np.where(masks, bias, -np.inf), axis=1)
    assert np.abs(rollout.log_prob.ravel() - log_probs[range(len(masks)), actions]).max() < 1e-6
    kinds = masks @ (1 << np.arange(7))
    for kind in np.unique(kinds):
        legal, expected = masks[kinds == kind][0], np.exp(log_probs[kinds == kind]).sum(axis=0)
        counts = np.bincount(actions[kinds == kind], minlength=7)
        assert stats.chisquare(counts[legal], expected[legal], sum_check=False).pvalue > 1e-3


def test_draws_are_independent_across_steps_envs_parts_and_rollouts(open_pool):
    pool = open_pool(fixture_env("mirror"), 200)  # Its parts have 3 and 300 choices.
    pool.set_policy(linear(pool, scale=0))
    pool.reset(seed=0)
    first, second = (pool.rollout(50).action // [1, 100] for _ in range(2))
    pairs = [(first[:-1], first[1:]), (first[:, :-1], first[:, 1:]), (first, second)]
    for a, b in [*pairs, (first[..., 0], first[..., 1])]:
        assert stats.chisquare(np.bincount((3 * a + b).ravel(), minlength=9)).pvalue > 1e-3


def test_gaussian_actions_have_their_mean_and_spread(open_pool):
    pool = open_pool(fixture_env("mirror"), 200, options={"actions": "box"})
    mean, log_std = np.float32([[0.5, -3]]), np.float32([[-1, 0.7]])
    declared, body, _ = reading(pool)
    body += " zero = Sub(x, x) mean = Add(zero, centre) log_std = Add(zero, spread)"
    pool.set_policy(policy(declared, "mean log_std", body, centre=mean, spread=log_std))
    pool.reset(seed=0)
    rollout = pool.rollout(150)
    normal = stats.norm(mean, np.exp(log_std))
    assert np.abs(rollout.log_prob - normal.logpdf(rollout.action).sum(axis=2)).max() < 1e-5
    cells = (normal.cdf(rollout.action) * 10).astype(int) @ [10, 1]
    assert stats.chisquare(np.bincount(cells.ravel(), minlength=100)).pvalue > 1e-3


@pytest.mark.parametrize("autoreset", ["same_step", "next_step"])
def test_recurrent_state_lasts_for_an_episode(open_pool, autoreset):
    pool = open_pool(fixture_env("countdown"), 70, autoreset=autoreset, options={"period": 9})
    pool.set_policy(counter(pool))
    pool.reset(seed=0)
    for steps in (3, 1, 11):
        pool.set_weights({"chosen": 1})
        rollout = pool.rollout(steps)
        assert (rollout.outputs["moves"] == rollout.obs[..., 2]).all()
        assert (rollout.state[:, 0] == rollout.obs[0, :, 2]).all()
        assert (rollout.next_state[:, 0] == rollout.next_obs[:, 2]).all()

    def state_after(change):
        before = pool.rollout(2)
        change()
        after = pool.rollout(1)
        assert before.next_state.any()
        same = before.next_obs[:, 1] == after.obs[0, :, 1]  # The episode's number.
        return after.state[:, 0], before.next_state[:, 0] * same

    evens = np.arange(70) % 2 == 0
    for change in (lambda: pool.step(np.zeros(70)), lambda: pool.reset(where=evens)):
        state, kept = state_after(change)
        assert (state == kept).all() and kept.any() and not kept.all()
    for change in (
        lambda: pool.restore(pool.snapshot()),
        lambda: pool.set_policy(counter(pool)),
        lambda: envserver.evaluate(pool, linear(pool), 1),  # By a policy that has no state.
    ):
        assert not state_after(change)[0].any()


def test_seats_have_their_own_policies_weights_and_states(open_pool):
    pool, twin = (open_pool(fixture_env("roundtable"), 300) for _ in range(2))
    pool.set_policy([counter(pool, 0), counter(pool, 1), linear(pool), counter(pool, 1)])
    with pytest.raises(InvalidRequest, match="seat="):
        pool.set_weights({"chosen": 2})
    pool.set_weights({"chosen": 2}, seat=3)
    pool.reset(seed=0)
    rollout = pool.rollout(12)
    assert_twin_agrees(rollout, twin, twin.reset(seed=0))
    player, envs, moves = rollout.player, np.arange(300), np.zeros((300, 4))
    for seat, actions in enumerate([{0}, {1}, {0, 1, 2, 3}, {2}]):
        assert set(rollout.action[player == seat]) == actions
    assert ((rollout.log_prob != 0) == (player == 2)).all()
    assert not rollout.outputs["value"][player != 2].any()
    for step, seats in enumerate(player):
        assert (rollout.outputs["moves"][step] == moves[envs, seats]).all()
        moves[envs, seats] += seats != 2
        moves[rollout.terminated[step]] = 0
    assert (rollout.next_state[..., 0] == moves).all()


def test_a_policy_s_own_action_may_read_the_mask_and_must_obey_it(open_pool):
    pool = open_pool(fixture_env("sieve"), 70, options={"actions": 70}, masks="packed")
    body = "wide = Cast<to = 1>(mask) action = Arg{}<axis = 1, keepdims = 0>(wide)"
    pool.set_policy(policy("bool[envs, 70] mask", "action", body.format("Max")))
    pool.reset(seed=0)
    rollout = pool.rollout(5)
    masks = np.unpackbits(rollout.mask_bits.view(np.uint8), axis=2, bitorder="little")
    assert (rollout.action == masks.argmax(axis=2)).all() and not rollout.log_prob.any()
    pool.set_policy(policy("bool[envs, 70] mask", "action", body.format("Min")))
    with pytest.raises(InvalidRequest, match="step 0 it gave env 0 an action that its mask does"):
        pool.rollout(5)


def test_calls_out_of_order_and_bad_lengths_change_nothing(open_pool):
    pool, twin = (open_pool("CartPole-v1", 4) for _ in range(2))
    with pytest.raises(CallOrderError, match="set_policy"):
        pool.rollout(2)
    pool.set_policy(linear(pool))
    with pytest.raises(CallOrderError, match="reset"):
        pool.rollout(2)
    pool.async_reset(seed=0)
    with pytest.raises(CallOrderError, match="drain"):
        pool.rollout(2)
    pool.drain()
    with pytest.raises(CallOrderError, match="async_rollout"):
        pool.recv_rollout()
    for steps in (0, -1, 2.0, True, None, 2**40):
        with pytest.raises(InvalidRequest, match="steps must be"):
            pool.rollout(steps)
    with pytest.raises(OutOfCapacity, match="ask for fewer"):
        pool.rollout(2**30)
    assert_twin_agrees(pool.rollout(3), twin, twin.reset(seed=0))
    pool.close()
    for call in (lambda: pool.rollout(1), pool.recv_rollout, lambda: pool.set_weights({})):
        with pytest.raises(CallOrderError, match="closed"):
            call()


def test_pools_that_cannot_roll_out_say_why(open_pool):
    pool = open_pool("CartPole-v1", 4, autoreset="disabled")
    with pytest.raises(InvalidRequest, match='autoreset="same_step"'):
        pool.set_policy(linear(pool))
    pool = open_pool(lambda: Echo(spaces.Tuple([UNBOUNDED, WHOLE])), 2)
    with pytest.raises(InvalidRequest, match="mix whole numbers and floats"):
        pool.set_policy(linear(pool))
    pool = open_pool(lambda: Echo(spaces.Text(5)), 2)
    with pytest.raises(InvalidRequest, match="takes and gives arrays"):
        pool.set_policy(counter(pool))


def test_agents_that_act_at_once_have_rows_draws_and_states_of_their_own(open_pool):
    pool, twin = (open_pool(fixture_env("flock"), 132) for _ in range(2))
    for each in (pool, twin):
        each.set_policy(linear(pool, scale=0))
        each.reset(seed=0)
    rollout = pool.rollout(20)
    assert plain(rollout) == plain(twin.rollout(20))
    both = rollout.alive[:, 0::3] & rollout.alive[:, 2::3]  # They have the same masks.
    assert 0.25 < (rollout.action[:, 0::3] != rollout.action[:, 2::3])[both].mean() < 0.75
    assert_twin_agrees(pool.rollout(20), twin, twin.reset(where=np.zeros(132, bool)))

    pool = open_pool(fixture_env("flock"), 132, masks="off")
    pool.set_policy(counter(pool))
    pool.reset(seed=0)
    rollout = pool.rollout(20)
    ended = rollout.ended
    assert (rollout.outputs["moves"][ended.steps, ended.env_ids] == ended.lengths - 1).all()


def test_a_rollout_feeds_a_replay_as_steps_do(embedded, open_pool):
    replays = [embedded.create_replay(name, 1000, n_step=2) for name in ("rolled", "stepped")]
    pool, twin = (open_pool(fixture_env("countdown"), 5, replay=each.name) for each in replays)
    pool.set_policy(linear(pool))
    pool.reset(seed=0)
    batch = assert_twin_agrees(pool.rollout(9), twin, twin.reset(seed=0))
    with pool.unrecorded():
        pool.async_rollout(4)  # It is received after the block.
    rollout = pool.recv_rollout()
    with twin.unrecorded():
        batch = assert_twin_agrees(rollout, twin, batch)
    assert_twin_agrees(pool.rollout(3), twin, batch)
    pool.close()
    twin.close()
    rows = []
    for replay in replays:
        assert len(replay) == 5 * (9 + 3)
        s = replay.sample(3000)
        rows.append(np.unique(np.c_[s.obs, s.action, s.reward, s.next_obs, s.discount], axis=0))
        replay.delete()
    assert plain(rows[0]) == plain(rows[1])


def test_a_rollout_that_a_reset_stops_leaves_whole_steps_in_a_replay(embedded):
    replay = embedded.create_replay("stopped", 10_000)
    settings = {"workers": 1, "replay": replay.name, "options": {"period": 7}}
    with embedded.open(fixture_env("countdown"), 1, **settings) as pool:
        pool.set_policy(counter(pool))
        pool.reset(seed=0)
        pool.async_rollout(3_000_000)
        eventually(lambda: len(replay))
        pool.reset(seed=0)
        rollout = pool.rollout(20)
        assert (rollout.outputs["moves"] == rollout.obs[..., 2]).all()
    sample = replay.sample(50_000)
    assert (sample.next_obs == sample.obs + np.array([0, 0, 1])).all()
    replay.delete()


def test_evaluate_scores_agents_by_rollouts_as_by_steps(open_pool):
    pool, twin = (open_pool(Patrol, 8, masks="off") for _ in range(2))
    ours = envserver.evaluate(pool, linear(pool), 5, seed=0)
    theirs = envserver.evaluate(twin, lambda _: np.zeros(8, int), 5, seed=0)
    np.testing.assert_array_equal(ours.returns, theirs.returns)
    assert plain(ours.lengths) == plain(theirs.lengths)


@pytest.mark.parametrize("autoreset", ["same_step", "next_step"])
def test_evaluate_scores_each_env_s_first_episodes_by_rollouts(open_pool, autoreset):
    pool = open_pool(fixture_env("countdown"), 6, autoreset=autoreset, options={"period": 20})
    twin = open_pool(fixture_env("countdown"), 6, options={"period": 20})
    pool.set_policy(counter(pool, 1))
    pool.set_weights({"chosen": 0})
    scores = envserver.evaluate(pool, counter(pool, 2), 7, seed=0)
    assert plain(scores) == plain(envserver.evaluate(twin, lambda _: np.full(6, 2), 7, seed=0))
    rollout = pool.rollout(3)
    assert rollout.version == 1 and not rollout.action.any()
