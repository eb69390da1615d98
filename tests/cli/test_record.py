"""`envserver record`."""

import itertools

import numpy as np
import pytest
from PIL import Image, ImageSequence
from typer.testing import CliRunner

from envserver import InvalidRequest
from envserver.cli import record
from envserver.cli.main import app
from tests.support import fixture_env, running_server


def run(*arguments):
    return CliRunner().invoke(app, ["record", *map(str, arguments)], catch_exceptions=False)


def frames_of(path):
    with Image.open(path) as gif:
        return [np.array(frame.convert("RGB"), int) for frame in ImageSequence.Iterator(gif)]


def test_a_game_is_shown_stone_by_stone_up_to_its_last(client, tmp_path):
    out = tmp_path / "a game é.GIF"
    assert "41 frames" in run("ConnectFour-v0", out, "--steps", 40, "--fps", 5).output
    frames = frames_of(out)
    stones = [(np.abs(f - frames[0])[32::64, 32::64].sum(axis=2) > 30).sum() for f in frames]
    with client.open("ConnectFour-v0", 1, autoreset="next_step") as pool:
        pool.reset()
        assert np.abs(frames[0] - pool.render()).mean() < 1
        record.play(pool, 40, seed=0)
        length = pool.last_episodes().lengths[0]
    assert [stones[at - 1] for at in range(1, 41) if not stones[at]][-1] == length
    assert all(after in (0, before + 1) for before, after in itertools.pairwise(stones))
    with Image.open(out) as gif:
        assert (gif.info["duration"], gif.info["loop"]) == (200, 0)


def test_a_seed_fixes_the_film(tmp_path):
    films = []
    for seed in (1, 1, 2):
        run("Pendulum-v1", tmp_path / "out.gif", "--steps", 3, "--seed", seed)
        films.append((tmp_path / "out.gif").read_bytes())
    assert films[0] == films[1] != films[2]


def test_a_gymnasium_env_is_recorded(tmp_path):
    run("gym:CartPole-v1", tmp_path / "out.gif", "--steps", 5)
    assert frames_of(tmp_path / "out.gif")[-1].shape == (400, 600, 3)


def test_a_factory_that_the_operator_added_is_recorded(tmp_path):
    with running_server("--env=pole=gymnasium.envs.classic_control:CartPoleEnv") as server:
        run("pole", tmp_path / "out.gif", "--steps", 2, "--address", server.address)
    assert frames_of(tmp_path / "out.gif")[-1].shape == (400, 600, 3)


@pytest.mark.parametrize(
    ("env", "name", "flags", "message"),
    [
        ("CartPole-v1", "out.mp4", [], r"must end in \.gif"),
        ("CartPole-v1", "nowhere/out.gif", [], "directory does not exist"),
        ("CartPole-v1", "old.gif", ["--steps", 9999], "--steps may be at most 4472"),
        ("Cartpole", "old.gif", [], "CartPole-v1"),
        (fixture_env("countdown"), "old.gif", [], "cannot render"),
    ],
    ids=["suffix", "directory", "size", "name", "no-pictures"],
)
def test_a_refusal_names_its_cause_and_writes_nothing(tmp_path, env, name, flags, message):
    (old := tmp_path / "old.gif").write_text("kept")
    with pytest.raises(InvalidRequest, match=message):
        run(env, tmp_path / name, *flags)
    assert list(tmp_path.iterdir()) == [old] and old.read_text() == "kept"
