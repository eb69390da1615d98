"""The MuJoCo tasks against Gymnasium's own, on MuJoCo solved to convergence."""

import inspect
from collections import Counter

import gymnasium as gym
import numpy as np
import pytest
from scipy.stats import ks_2samp

import envserver
from envserver._native.library import Library
from envserver.envs import mujoco as family
from envserver.envs import registry
from tests.mujoco_envs import oracle

TOLERANCE = 1e-6

# Between them, a value other than the default for every option of every id.
CHANGED = {
    "frame_skip": 3,
    "forward_reward_weight": -0.7,
    "ctrl_cost_weight": 0.03,
    "contact_cost_weight": 2e-5,
    "impact_cost_weight": 2e-5,
    "uph_cost_weight": 3,
    "reward_dist_weight": 2,
    "reward_control_weight": 0.3,
    "healthy_reward": 2.5,
    "reset_noise_scale": 0.2,
    "main_body": 4,
    "healthy_state_range": (-5, 6),
    "healthy_z_range": [0.5, 1.2],
    "healthy_angle_range": np.array([-np.inf, 0.1]),
    "contact_force_range": (0.5, 30),
    "contact_cost_range": (0.01, 1),
    "impact_cost_range": (0.01, 1),
    "terminate_when_unhealthy": False,
    "exclude_current_positions_from_observation": False,
    "use_contact_forces": True,
    "include_cinert_in_observation": False,
    "include_cvel_in_observation": False,
    "include_qfrc_actuator_in_observation": False,
    "include_cfrc_ext_in_observation": False,
}


def keywords(env):
    return inspect.signature(type(env)).parameters.keys() - {
        "xml_file",
        "default_camera_config",
        "kwargs",
    }


def assert_close(errors):
    assert len(errors["obs"]) > 0
    assert not {name: e.max() for name, e in errors.items() if not e.max() <= TOLERANCE}


def assert_same_starts(pool, env):
    ours = []
    for seed in range(-(-600 // pool.num_envs)):
        pool.reset(seed=seed)
        ours.extend(pool.get("state"))
    theirs = [(env.reset(seed=seed), env.state_vector())[1] for seed in range(600)]
    assert ks_2samp(ours, theirs, method="asymp").pvalue.min() > 1e-5
    # All the velocities together tell a uniform noise from a normal one of like spread.
    speeds = [np.array(states)[:, env.model.nq :].ravel() for states in (ours, theirs)]
    assert ks_2samp(*speeds, method="asymp").pvalue > 1e-4


def fall_from_rest(env):
    """With no noise, limbs stay exactly upright, level or parallel."""
    states = [np.concatenate([env.init_qpos, env.init_qvel])]
    oracle.place(env, states[0])
    for _ in range(30):
        env.step(np.zeros(env.model.nu))
        states.append(env.state_vector())
    return np.array(states)


def test_the_built_in_ids():
    assert family.names() == sorted(oracle.IDS)


@pytest.mark.parametrize("name", ["Hopper-v5", "Walker2d-v5", "Ant-v5", "Humanoid-v5"])
def test_the_states_that_are_compared_have_falls_limits_and_contacts(visited, name):
    env, seen = oracle.gymnasium_env(name), Counter()
    for state in visited(name)[0]:
        oracle.place(env, state)
        on_floor = env.data.contact.geom1 == 0
        seen.update(fallen=int(not env.is_healthy), standing=int(env.is_healthy))
        seen.update(limit=int(env.data.nl > 0), floor=int(on_floor.any()))
        if name == "Humanoid-v5":
            seen.update(itself=int(not on_floor.all()))
    assert min(seen.values()) >= 5, seen


@pytest.mark.parametrize("name", oracle.IDS)
def test_a_task_under_its_defaults(client, visited, name):
    env, (states, actions) = oracle.gymnasium_env(name), visited(name)
    with client.open(name, 120, autoreset="next_step", workers=0) as pool:
        assert pool.observation_space == env.observation_space
        assert pool.action_space == env.action_space
        assert pool.plan.max_episode_steps == gym.spec(name).max_episode_steps
        assert_close(oracle.step_errors(pool, env, states, actions))
        # A second step starts from the positions that the first one left behind.
        assert_close(oracle.step_errors(pool, env, states[:60], actions, actions[::-1]))
        assert_close(oracle.step_errors(pool, env, fall_from_rest(env), 0 * actions))
        assert_same_starts(pool, env)


@pytest.mark.parametrize("name", oracle.IDS)
def test_a_task_under_other_options(client, visited, name):
    declared = {option["name"] for option in Library(registry.find(name).target).options()}
    assert declared == keywords(oracle.gymnasium_env(name))
    flags = sorted(key for key in declared if isinstance(CHANGED[key], bool))
    states, actions = visited(name)
    for flag in flags or [None]:  # One at a time, so that none can stand in for another.
        options = {key: CHANGED[key] for key in declared if key == flag or key not in flags}
        env = oracle.gymnasium_env(name, **options)
        with client.open(name, 30, autoreset="next_step", workers=0, options=options) as pool:
            assert pool.observation_space == env.observation_space
            assert_close(oracle.step_errors(pool, env, states[:30], actions))
            if flag in (None, *flags[:1]):
                assert_same_starts(pool, env)


@pytest.mark.filterwarnings("ignore:.*out of date")
@pytest.mark.parametrize("name", oracle.IDS)
def test_make_vec_gives_what_gymnasium_gives_from_the_same_start(name):
    theirs = gym.make_vec(name, 2, "sync")
    with envserver.make_vec(name, 2, workers=0) as ours:
        assert ours.metadata["render_fps"] == theirs.metadata["render_fps"]
        assert ours.pool.get("dt") == [theirs.envs[0].unwrapped.dt]
        obs, info = ours.reset(seed=0)
        _, their_info = theirs.reset(seed=0)
        assert {key: (x.dtype, x.shape) for key, x in info.items()} == {
            key: (x.dtype, x.shape) for key, x in their_info.items()
        }
        for i, state in enumerate(ours.pool.get("state")):
            oracle.converge(env := theirs.envs[i].unwrapped)
            oracle.place(env, state)
            np.testing.assert_allclose(obs[i], env._get_obs(), atol=1e-12)
            for key, value in env._get_reset_info().items():
                np.testing.assert_allclose(info[key][i], value, atol=1e-12)

        action = np.full(ours.action_space.shape, 0.3, np.float32)
        (*results, info), (*expected, their_info) = ours.step(action), theirs.step(action)
    assert info.keys() == their_info.keys()
    for got, wanted in zip(
        [*results, *map(info.get, their_info)], [*expected, *their_info.values()], strict=True
    ):
        np.testing.assert_allclose(got, wanted, atol=TOLERANCE, strict=True)


@pytest.mark.parametrize("name", ["Hopper-v5", "Ant-v5", "Humanoid-v5"])
def test_the_solver_converges_from_tangled_and_buried_poses(client, name):
    env, rng = oracle.gymnasium_env(name, frame_skip=1), np.random.default_rng(0)
    states = np.tile(np.concatenate([env.init_qpos, env.init_qvel]), (100, 1))
    states += rng.uniform(-1.5, 1.5, states.shape)
    states[:, 1 if name == "Hopper-v5" else 2] = rng.uniform(-0.1, 0.5, 100)
    with client.open(
        name, 100, autoreset="next_step", workers=0, options={"frame_skip": 1}
    ) as pool:
        errors = oracle.step_errors(pool, env, states, oracle.random_actions(pool, rng))
    assert_close(errors)


def test_a_foot_that_has_passed_through_the_torso(client):
    """Their axes cross, so the points that are closest give no normal."""
    qpos = [0.83, 0.9524, -2.1934, -1.5014, -2.6345, -0.7861]
    states = np.array([[*qpos, 0.99, -0.43, 0.98, 6.96, -3.37, -0.78]])
    with client.open("Hopper-v5", 1, autoreset="next_step", workers=0) as pool:
        env = oracle.gymnasium_env("Hopper-v5")
        assert_close(oracle.step_errors(pool, env, states, np.zeros((1, 3), np.float32)))


def test_a_foot_that_lies_along_the_torso(client):
    """Capsules that are parallel within 1e-4 have two contacts."""
    rng = np.random.default_rng(0)
    states = np.zeros((200, 12))
    states[:, 1:5] = rng.uniform(-0.15, 0.15, (200, 4)) + np.array([1, 0, -1.71, -2.2])
    states[:, 5] = -1.5 * np.pi - states[:, 3] - states[:, 4] + rng.uniform(-2e-4, 2e-4, 200)
    env, doubled = oracle.gymnasium_env("Hopper-v5"), 0
    for state in states:
        oracle.place(env, state)
        doubled += env.data.contact.geom.tolist().count([1, 4]) == 2
    assert doubled > 30
    with client.open("Hopper-v5", 200, autoreset="next_step", workers=0) as pool:
        assert_close(oracle.step_errors(pool, env, states, np.zeros((200, 3), np.float32)))


@pytest.mark.slow
@pytest.mark.timeout(3600)
@pytest.mark.parametrize("name", oracle.IDS)
def test_one_step_from_100_000_states(client, name):
    """With -s it prints the errors, and those of a tenth of the states on the default solver."""
    states, actions = oracle.visited(client, name, 100_000, 400)
    with client.open(name, 1000, autoreset="next_step", workers=0) as pool:
        env = oracle.gymnasium_env(name)
        converged = oracle.step_errors(pool, env, states, actions)
        # Where the two are furthest apart, MuJoCo runs all its iterations, which is slow.
        furthest = np.argsort(oracle.largest(converged))[-100:]
        env.model.opt.tolerance, env.model.opt.ls_tolerance = 0, 1e-6
        again = oracle.step_errors(pool, env, states[furthest], actions[furthest])
        for field, errors in converged.items():
            errors[furthest] = again[field]
        stock = oracle.gymnasium_env(name, converged=False)
        default = oracle.step_errors(pool, stock, states[:10_000], actions)
    for label, errors in (("converged", converged), ("default", default)):
        worst = oracle.largest(errors)
        print(
            f"\n{name}, {label}: median {np.median(worst):.1e}, largest {worst.max():.1e}, "
            f"{(worst > TOLERANCE).sum()} over {TOLERANCE}, "
            f"{np.count_nonzero(errors['ending'])} with another ending"
        )
    assert_close(converged)
