"""Ids, ROMs, and what every built-in env offers."""

import ast
import gc
import re
import subprocess
import sys

import ale_py
import gymnasium
import numpy as np
import psutil
import pytest

import envserver
from envserver import InvalidRequest
from envserver.envs import atari, registry
from tests.atari_oracle import SINGLE_FRAMES, load_ale, rom_path
from tests.remote_support import listening_server
from tests.support import trajectory

gymnasium.register_envs(ale_py)

RAW = SINGLE_FRAMES | {"obs_type": "screen", "img_height": 0, "img_width": 0, "grayscale": False}


def test_the_ids_are_ale_pys(embedded):
    theirs = {
        name: spec.kwargs["game"] for name, spec in gymnasium.registry.items() if "ALE/" in name
    }
    assert theirs == atari.GAMES and len(theirs) == 104
    assert set(theirs) <= set(embedded.envs())


@pytest.mark.parametrize("game", ["pong", "air_raid"])
def test_raw_frames_and_pictures_are_ales_screen(embedded, game):
    ale, name = load_ale(rom_path(game), 0, 0.25), f"ALE/{game.title().replace('_', '')}-v5"
    ale.reset_game()
    with embedded.open(name, 1, workers=0, options=RAW) as pool:
        pool.reset(seed=0)
        for _ in range(5):
            ale.act(0)
            assert np.array_equal(pool.step([0]).obs[0, 0], ale.getScreenRGB())
            assert np.array_equal(pool.render(0), ale.getScreenRGB())


@pytest.mark.native
@pytest.mark.parametrize("game", ["Breakout", "VideoCheckers", "JourneyEscape", "Pitfall2"])
def test_a_state_resumes_exactly_in_another_env(embedded, game):
    """Steps that the time limit stops on their last frame show pictures from before the state."""
    settings = {"options": {"max_num_frames_per_episode": 44}, "workers": 0}
    name = f"ALE/{game}-v5"
    with embedded.open(name, 2, **settings) as pool, embedded.open(name, 2, **settings) as other:
        trajectory(pool, 10)
        states, blob = pool.get_state(), pool.snapshot()
        expected = trajectory(pool, 15, start=pool.reset(where=np.zeros(2, bool)))
        assert trajectory(other, 15, start=other.restore(blob)) == expected
        other.reset(seed=9)
        assert trajectory(other, 15, start=other.set_state(states)) == expected


def test_a_state_of_another_game_is_refused(embedded):
    with embedded.open("ALE/Pong-v5", 1, workers=0) as pong:
        pong.reset(seed=0)
        state = pong.get_state()
    with embedded.open("ALE/Boxing-v5", 1, workers=0) as boxing:
        boxing.reset(seed=0)
        with pytest.raises(InvalidRequest):
            boxing.set_state(state)


def test_workers_and_buffers_do_not_change_a_run(embedded):
    options, runs = {"episodic_life": True}, set()
    for layout in ({"workers": 0}, {"workers": 2, "buffers": 2}):
        with embedded.open("ALE/Breakout-v5", 5, options=options, **layout) as pool:
            runs.add(trajectory(pool, 90))
    assert len(runs) == 1


def test_unseeded_envs_differ(embedded):
    with embedded.open("ALE/Pong-v5", 8, workers=0) as pool:
        assert len(set(pool.reset().info["episode_frame_number"].tolist())) > 1


def test_check_finds_no_fault():
    command = [sys.executable, "-m", "envserver", "check", "ALE/Breakout-v5", "--steps", "20"]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0 and "No faults found" in done.stdout, done.stdout + done.stderr


@pytest.mark.parametrize(
    ("name", "words"),
    [
        ("Pong-v5", "'repeat_action_probability': 0, 'reward_clipping': False"),
        ("PongNoFrameskip-v4", "'repeat_action_probability': 0, 'frameskip': 1"),
        ("PongNoFrameskip-v0", "'repeat_action_probability': 0.25"),
        ("ALE/Pong-ram-v5", "'obs_type': 'ram'"),
        ("Pong-v4", "'grayscale': False"),
        ("Pong-ram-v4", "'obs_type': 'ram'"),
    ],
)
def test_another_librarys_id_is_answered_with_options_that_work(embedded, name, words):
    with pytest.raises(InvalidRequest, match=r"use 'ALE/Pong-v5' with options=") as caught:
        embedded.open(name, 1)
    assert words in str(caught.value)
    for options in re.findall(r"\{.*?\}", str(caught.value)):
        embedded.open("ALE/Pong-v5", 1, workers=0, options=ast.literal_eval(options)).close()


@pytest.mark.parametrize("name", ["ms_pacman", "mspacman", "MsPacman", "ALE/MsPacman"])
def test_a_games_name_is_answered_with_its_id(embedded, name):
    with pytest.raises(InvalidRequest, match="its id is 'ALE/MsPacman-v5'"):
        embedded.open(name, 1)


def test_a_mode_or_difficulty_of_none_is_the_games_default(embedded):
    unset, plain = (
        embedded.open("ALE/Pong-v5", 1, workers=0, options=options)
        for options in ({"mode": None, "difficulty": None}, {})
    )
    unset.reset(seed=0), plain.reset(seed=0)
    assert unset.snapshot() == plain.snapshot()


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"continuous": True}, "write gym:"),
        ({"num_threads": 2}, "workers="),
        ({"autoreset_mode": "SameStep"}, "make_vec itself"),
        ({"obs_type": "rgb"}, "grayscale=False"),
        ({"frameskip": 0}, "frameskip"),
        ({"frameskip": None}, "frameskip"),
        ({"rom": "/etc/passwd"}, "unknown option"),
        ({"any_rom": True}, "unknown option"),
    ],
)
def test_a_wrong_option_is_refused(embedded, options, words):
    with pytest.raises(InvalidRequest, match=words):
        embedded.open("ALE/Pong-v5", 1, options=options, workers=0)


@pytest.mark.parametrize(
    ("change", "words"),
    [
        (lambda rom: rom[:-1] + b"\0", "not the ROM that ale-py"),
        (lambda rom: rom * 50, "not the ROM that ale-py"),
        (None, "cannot read the ROM"),
    ],
)
def test_an_altered_or_missing_rom_is_refused(tmp_path, monkeypatch, change, words):
    if change:
        (tmp_path / "pong.bin").write_bytes(change(rom_path("pong").read_bytes()))
    monkeypatch.setenv("ALE_ROMS_DIR", str(tmp_path))
    with envserver.connect() as client, pytest.raises(InvalidRequest, match=words):
        client.open("ALE/Pong-v5", 1, workers=0)


def test_without_ale_py_the_error_says_what_to_install(monkeypatch):
    monkeypatch.setitem(sys.modules, "ale_py", None)
    assert "ALE/Pong-v5" not in registry.names()
    with pytest.raises(InvalidRequest, match=r"pip install 'envserver\[atari\]'"):
        registry.find("ALE/Pong-v5")


def test_a_pool_in_the_trainers_process_gives_its_memory_back(embedded):
    def resident_after(pools):
        for _ in range(pools):
            embedded.open("ALE/Crossbow-v5", 1, workers=0).close()
        gc.collect()
        return psutil.Process().memory_info().rss

    before = resident_after(10)
    assert resident_after(30) - before < 30 * 150_000  # Its decoded ROM alone is 280 kB.


def test_a_remote_pool_equals_a_local_one(embedded):
    settings = {"options": {"life_loss_info": True, "max_num_frames_per_episode": 300}}
    with embedded.open("ALE/Breakout-v5", 2, workers=0, **settings) as pool:
        expected = trajectory(pool, 90)
    with listening_server() as server, envserver.connect(**server.where) as client:
        assert trajectory(client.open("ALE/Breakout-v5", 2, **settings), 90) == expected
