"""Envs of our own, in the styles of PufferLib 4.0 (relay) and 3.0 (tally)."""

import codecs
import ctypes
import shutil
from pathlib import Path

import numpy as np
import pytest

import envserver
from envserver import InvalidRequest, WorkerCrashed
from envserver.toolchain import compiler
from tests.support import trajectory

pytestmark = pytest.mark.native

ENVS = Path(__file__).parent / "envs"
RELAY, TALLY = ENVS / "relay" / "binding.c", ENVS / "tally" / "binding.c"
RELAY_OPTIONS = {"players": 3, "horizon": 7}
TALLY_OPTIONS = {"observation_shape": 5, "actions": 3, "length": 4}
TOTAL, TICK, NOISE, BONUS, STRIDE = range(5)


@pytest.fixture(scope="module")
def relay(embedded):
    """Its groups of 64 rows end within envs."""
    with embedded.open(RELAY, 3 * 101, workers=2, options=RELAY_OPTIONS) as pool:
        yield pool


def test_agents_rewards_endings_and_silent_restarts_match_a_model(relay):
    rng, rows = np.random.default_rng(0), relay.num_envs
    batch = relay.reset(seed=0)
    relay.log()
    totals, ticks, logged = np.zeros(rows), np.zeros(rows), []
    for _ in range(40):
        actions = np.stack([rng.integers(3, size=rows), rng.random(rows) < 0.1], axis=1)
        batch = relay.step(actions)
        totals, ticks = totals + actions[:, 0], ticks + 1
        won = np.repeat(actions[::3, 1] == 1, 3)
        ended = won | (ticks == 7)
        assert batch.reward.tolist() == actions[:, 0].tolist()
        assert batch.terminated.tolist() == ended.tolist()
        assert batch.truncated.tolist() == (ended & ~won).tolist()
        assert batch.ended.obs is None
        assert batch.ended.returns.tolist() == totals[ended].tolist()
        assert batch.ended.lengths.tolist() == ticks[ended].tolist()
        logged += zip(ticks[::3][ended[::3]], totals[::3][ended[::3]], strict=True)
        totals[ended] = ticks[ended] = 0
        assert batch.obs[:, [TOTAL, TICK]].tolist() == np.stack([totals, ticks], 1).tolist()
        assert batch.mask[:, 3].tolist() == (ticks % 2 == 1).tolist()
    length, total = np.mean(logged, axis=0)
    assert relay.log() == pytest.approx({"length": length, "total": total})
    assert relay.log() == {}


def test_get_and_put_reach_one_value_and_leave_the_rest(relay):
    relay.reset(seed=0)
    relay.put("stride", 5, env_ids=[299])
    relay.put("bonus", 7, env_ids=[297])
    batch = relay.step(np.tile([1, 0], (relay.num_envs, 1)))
    assert batch.obs[296:301, TOTAL].tolist() == [1, 5, 5, 5, 1]
    assert batch.obs[296:301, BONUS].tolist() == [100, 107, 107, 107, 100]
    assert relay.get("stride", [296, 297]).tolist() == [1, 5]
    with pytest.raises(InvalidRequest, match="my_put refused"):
        relay.put("stride", -1)
    with pytest.raises(InvalidRequest, match="no put for 'tick'"):
        relay.put("tick", 3)
    relay.put("stride", 1)
    relay.put("bonus", 0)


def test_a_partial_reset_takes_whole_envs(relay):
    relay.reset(seed=0)
    relay.step(np.tile([1, 0], (relay.num_envs, 1)))
    rows = np.arange(relay.num_envs)
    with pytest.raises(InvalidRequest, match="rows 63 to 65 are the agents of one env"):
        relay.reset(where=rows == 64)
    where = rows // 3 == 21
    assert relay.reset(where=where).obs[:, TICK].tolist() == (~where).tolist()


def test_an_env_with_its_own_stream_ignores_the_workers_and_who_allocates(
    embedded, relay, tmp_path
):
    def run(pool, seed):
        pool.reset(seed=seed)
        return [pool.step(np.zeros((303, 2), int)).obs.tolist() for _ in range(10)]

    compiler.build(RELAY, tmp_path / "relay.so", ["-DMY_VEC_INIT"])
    with embedded.open(tmp_path / "relay.so", 303, workers=1, options=RELAY_OPTIONS) as pool:
        assert run(pool, 3) == run(relay, 3) != run(relay, 4)


def test_rand_is_seeded_as_pufferlib_seeds_it(embedded):
    libc, first = ctypes.CDLL(None), []
    for env in range(6):
        libc.srand(5 * 6 + env)
        first.append(libc.rand())
    with embedded.open(TALLY, 6, workers=1, options=TALLY_OPTIONS | {"seed": 2}) as pool:
        obs = pool.reset(seed=5).obs
        assert obs[:, 1].tolist() == first
        assert obs[:, 3:].tolist() == [[2 * 6 + env, 42] for env in range(6)]
        assert pool.step([0] * 6).obs[:, 1].tolist() == [libc.rand() for _ in range(6)]
        assert trajectory(pool, 8, seed=1) == trajectory(pool, 8, seed=1)


def test_no_two_workers_or_unseeded_pools_share_a_stream(embedded):
    drawn = []
    for _ in range(2):
        with embedded.open(TALLY, 2, workers=2, options=TALLY_OPTIONS) as pool:
            drawn += pool.reset().obs[:, 1].tolist()
            pool.reset(seed=0)
            assert len(set(pool.step([0, 0]).obs[:, 1])) == 2
    assert len(set(drawn)) == 4


def test_a_restart_in_the_step_after_an_ending_is_no_episode(embedded):
    options = {"observation_shape": 5, "box_actions": 1, "length": 4}
    with embedded.open(TALLY, 1, options=options) as pool:
        pool.reset(seed=0)
        pool.put("length", 3)
        assert pool.get("length").tolist() == [3]
        batches = [pool.step([[9.0]]) for _ in range(12)]
    assert batches[0].obs[0, 2] == 1  # Clipped, as the env's Python class would have.
    assert [batch.terminated[0] for batch in batches] == [False, False, True, False] * 3
    assert not any(batch.truncated[0] for batch in batches)
    assert [length for batch in batches for length in batch.ended.lengths] == [3, 3, 3]


@pytest.mark.parametrize("length, inline_restart", [(10, 0), (10, 1), (1, 1)])
def test_a_terminal_that_is_never_cleared_ends_one_episode(embedded, length, inline_restart):
    options = dict(observation_shape=1, actions=2, length=length, inline_restart=inline_restart)  # noqa: C408
    with embedded.open(ENVS / "sticky" / "binding.c", 70, workers=1, options=options) as pool:
        scores = envserver.evaluate(pool, lambda batch: [0] * 70, 3, seed=0)
    assert scores.returns.tolist() == scores.lengths.tolist() == [[length] * 3] * 70


@pytest.mark.parametrize(
    ("env", "options", "settings", "message"),
    [
        (RELAY, {}, {}, "relay: it needs options for 'players', 'horizon'"),
        (RELAY, {"players": 3, "horizen": 7}, {}, "for 'horizon'; it does not read 'horizen'"),
        (RELAY, RELAY_OPTIONS | {"basis": 1}, {}, "unknown option 'basis'; did you mean 'base'"),
        (RELAY, RELAY_OPTIONS | {"base": "x"}, {}, "'base' must be a number"),
        (RELAY, RELAY_OPTIONS | {"players": 0}, {}, "must set env->num_agents"),
        (RELAY, RELAY_OPTIONS | {"players": 4}, {}, "must be a multiple of 4"),
        (RELAY, RELAY_OPTIONS, {"autoreset": "next_step"}, "needs same-step autoreset"),
        (RELAY, RELAY_OPTIONS, {"max_episode_steps": 5}, "leave out max_episode_steps"),
        (TALLY, {"length": 4}, {}, "copy them from its Python class"),
        (TALLY, TALLY_OPTIONS | {"observation_shape": 4}, {}, "observation_shape or agents is too"),
        (TALLY, TALLY_OPTIONS | {"actions": [2, 0]}, {}, "'actions' must be a whole number from 1"),
        (TALLY, TALLY_OPTIONS | {"length": -1}, {}, "tally: length must be positive"),
    ],
)
def test_what_would_go_wrong_silently_is_refused(embedded, env, options, settings, message):
    with pytest.raises(InvalidRequest, match=message):
        embedded.open(env, 6, options=options, workers=1, **settings)


def test_a_crash_in_my_init_arrives_with_its_output(embedded):
    with pytest.raises(WorkerCrashed, match=r"my_init was killed by SIGSEGV.*\nabout to crash"):
        embedded.open(TALLY, options=TALLY_OPTIONS | {"length": -2})


def test_make_vec_takes_a_binding_as_windows_saves_it(tmp_path):
    directory = shutil.copytree(RELAY.parent, tmp_path / 'my "relay" é')
    for path in directory.iterdir():
        path.write_bytes(codecs.BOM_UTF8 + path.read_bytes().replace(b"\n", b"\r\n"))
    source = directory / "binding.c"
    envs = envserver.make_vec(source, 3, autoreset_mode="same_step", options=RELAY_OPTIONS)
    envs.reset(seed=0)
    *_, terminated, _, info = envs.step(np.ones((3, 2), int))
    assert envs.pool.plan.spec.name == directory.name
    envs.close()
    assert terminated.all()
    assert "final_obs" not in info
