"""The envs in PufferLib 3.0.0's source package, which is fetched into build/ and never edited."""

import numpy as np
import pytest
from gymnasium.vector.utils import batch_space

import envserver
from benchmarks import pufferlib_peer as peer
from envserver.toolchain import compiler

pytestmark = [pytest.mark.download, pytest.mark.timeout(900)]

# docs/reference/pufferlib.md says why four are absent.
ENVS = """
    blastar boids breakout cartpole checkers connect4 convert cpr drone enduro go grid moba
    nmmo3 pacman pong rware school snake squared target template terraform tetris tower_climb
    trash_pickup tripletriad
""".split()  # noqa: SIM905


@pytest.fixture(scope="module")
def options():
    return peer.options_for(*ENVS)


@pytest.fixture(scope="module")
def client(options):
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(peer.SOURCE / "pufferlib")  # moba reads its map from resources/.
        with envserver.connect() as client:
            yield client


@pytest.mark.parametrize("name", ENVS)
def test_it_builds_and_steps(client, options, name, tmp_path):
    env = peer.OCEAN / name / "binding.c"
    if name == "school":  # It steps with raylib's quaternions.
        real = [f"-I{peer.RAYLIB / 'include'}"], [peer.RAYLIB / "lib" / "libraylib.a"]
        compiler.build(env, env := tmp_path / "school.so", *real)
    with client.open(env, 2 * options[name]["agents"], workers=1, options=options[name]) as pool:
        space = batch_space(pool.action_space, pool.num_envs)
        space.seed(0)
        seen = {pool.reset(seed=0).obs.tobytes()}
        seen |= {pool.step(space.sample()).obs.tobytes() for _ in range(200)}
        assert len(seen) > 1


@pytest.mark.parametrize(
    ("name", "seed"), [("squared", 0), ("cartpole", 3), ("breakout", 7), ("pong", 1), ("target", 2)]
)
def test_one_workers_trajectory_is_that_of_pufferlibs_own_binding(
    client, options, name, seed, tmp_path
):
    count, settings = 70, options[name]
    source, rows = peer.OCEAN / name / "binding.c", count * settings["agents"]
    with client.open(source, rows, workers=1, options=settings) as pool:
        space = batch_space(pool.action_space, rows)
        space.seed(0)
        actions = [space.sample() for _ in range(1000)]
        batches = [pool.reset(seed=seed), *map(pool.step, actions)]
    np.save(tmp_path / "actions.npy", actions)
    peer.compile_binding(name)
    files = [str(tmp_path / file) for file in ("actions.npy", "theirs.npz")]
    peer.in_its_venv("tests.pufferlib.their_binding", name, str(count), str(seed), *files)
    theirs = np.load(files[1])
    np.testing.assert_array_equal([batch.obs for batch in batches], theirs["obs"], strict=True)
    np.testing.assert_array_equal([batch.reward for batch in batches[1:]], theirs["reward"])
    np.testing.assert_array_equal([batch.terminated for batch in batches[1:]], theirs["terminated"])
    assert theirs["reward"].any()


def test_cartpoles_unreported_restart_ends_an_episode(client, options):
    with client.open(peer.OCEAN / "cartpole" / "binding.c", 8, options=options["cartpole"]) as pool:
        batch = pool.reset(seed=0)
        for _ in range(200):
            batch = pool.step((batch.obs[:, 2] + batch.obs[:, 3] > 0).astype(int))
        assert (batch.terminated & batch.truncated).all()
        assert batch.ended.lengths.tolist() == [200] * 8
        assert pool.log()["episode_length"] == 200
