"""All the games against ale-py, frame by frame."""

import re
from pathlib import Path

import numpy as np
import pytest

from envserver import InvalidRequest
from tests.atari_oracle import IDS, load_ale, rom_path, twins

SOURCES = Path(__file__).parents[2] / "native" / "envs" / "atari"
ROWS = dict(
    re.findall(r"^GAME\((\w+), \w+,(.*?)\)$", (SOURCES / "games.def").read_text(), re.M | re.S)
)
SPECIAL = (SOURCES / "special_rules.h").read_text()
EDGES = [0, 0, 1, 2, 5, 0x09, 0x10, 0x80, 0x99, 0x99, 0xFE, 0xFF]

# Endings that take more bytes at once than chance would set.
ENDINGS = {
    "backgammon": [
        dict.fromkeys(range(28), 0) | {0: 256 - 15, 1: 15},
        dict.fromkeys(range(28), 0) | {14: 15, 1: 256 - 15},
    ],
    "klax": [dict.fromkeys(range(51, 76), 1) | {40: 4}],
    "pitfall2": [{71: 0x19, 72: 0x90, 73: 0}],
    "othello": [{64: 0}],
    "tic_tac_toe_3d": [dict.fromkeys(range(26, 90), 1)],
    "video_checkers": [dict.fromkeys(range(35), 0x10), dict.fromkeys(range(35), 0x90)],
    "video_cube": [dict.fromkeys(range(32, 86), 0x36)],
}


def rules_text(game):
    """The game's row, and the functions that it names."""
    named = set(re.findall(r"\.amend = (\w+)", ROWS[game]) + re.findall(r"(\w+)\(m\b", ROWS[game]))
    bodies = re.split(r"\n(?=AMEND|static)", SPECIAL)
    return ROWS[game].split('"')[0] + "".join(
        body for body in bodies if named & set(re.findall(r"\w+", body.split("{")[0]))
    )


def telling_writes(game, rng):
    """Yields changes to the bytes that the rules read, mostly to values that they look for."""
    text = rules_text(game)
    calls = re.findall(r"(?:\b[A-Z_]+\(|\(m, )([\d, ]+)\)", text)
    values = {int(at): [] for call in calls for at in call.split(",")}
    for kind, at, number in re.findall(r"(\w+)\((\d+)\) (?:[=!>]=|[>&]) (0x\w+|\d+)", text):
        wanted = int(number, 16 if kind == "BCD" else 0) << (4 if kind == "HI" else 0)
        values.setdefault(int(at), []).extend([wanted % 256] * 3 + [(wanted + 1) % 256])
    numbers = [int(each, 0) % 256 for each in re.findall(r"\b(?:0x[0-9a-f]{2}|\d+)\b", text)]
    while True:
        share, same = rng.choice([0.3, 1]), rng.choice([0, 0x99, -1], p=[0.15, 0.15, 0.7])
        yield {
            at: int(same if same >= 0 else rng.choice(_pick([own, own, EDGES, numbers], rng)))
            for at, own in values.items()
            if rng.random() < share
        }


def _pick(choices, rng):
    return choices[rng.integers(len(choices))] or EDGES


def play_with_writes(pair, game, rounds, rng):
    writes = telling_writes(game, rng)
    for _ in range(rounds):
        pair.write(next(writes))
        pair.play(int(rng.choice([1, 1, 2, 8])), rng)


@pytest.mark.parametrize("game", IDS)
def test_a_short_game_equals_ale(embedded, game):
    rng = np.random.default_rng(0)
    with twins(embedded, game, seed=3) as pair:
        pair.play(80, rng, game_frames=60)
        play_with_writes(pair, game, 5, rng)
        listed = re.findall(r'"([\d,-]+)"', ROWS[game])
        assert numbers_in(listed[0]) == [each.value for each in pair.ale.getMinimalActionSet()]
        modes = [
            mode for mode in pair.ale.getAvailableModes() if game != "video_cube" or mode < 100
        ]
        assert numbers_in(listed[1]) == modes
        assert numbers_in(listed[2]) == pair.ale.getAvailableDifficulties()


def numbers_in(text):
    spans = [[int(end) for end in span.split("-")] for span in text.split(",")]
    return [number for span in spans for number in range(span[0], span[-1] + 1)]


@pytest.mark.slow
@pytest.mark.parametrize("stickiness", [0, 0.25])
@pytest.mark.parametrize("game", IDS)
def test_20000_frames_equal_ale(embedded, game, stickiness):
    """Half of them with sticky actions."""
    seed = int(stickiness * 100)
    with twins(embedded, game, seed, stickiness) as pair:
        pair.play(10_000, np.random.default_rng(seed), game_frames=9_000)


@pytest.mark.slow
@pytest.mark.parametrize("game", IDS)
def test_scores_lives_and_endings_equal_ale_under_written_ram(embedded, game):
    rng = np.random.default_rng(1)
    with twins(embedded, game) as pair:
        for number, ending in enumerate(ENDINGS.get(game, [])):
            pair.play(40, rng)
            for _ in range(600):
                if pair.endings == number:
                    pair.write(ending)
                    pair.play(1, rng)
            assert pair.endings == number + 1
        for _ in range(4):
            pair.play(150, rng)
            play_with_writes(pair, game, 40, rng)
            pair.reset()
        for _ in range(30):
            if not pair.endings or len(pair.rewards) < 2:
                play_with_writes(pair, game, 40, rng)
                pair.reset()
                pair.play(150, rng)
        for _ in range(20):  # A few games overwrite at once whatever their rules read.
            if not pair.endings or len(pair.rewards) < 2:
                pair.play(1000, rng)
        assert pair.endings and len(pair.rewards) > 1


@pytest.mark.parametrize(
    ("game", "mode", "difficulty"),
    [
        ("adventure", 2, 3),
        ("breakout", 44, 1),
        ("double_dunk", 13, 0),
        ("video_checkers", 12, 0),
        ("video_cube", 302, 1),
    ],
)
def test_a_mode_and_difficulty_equal_ale(embedded, game, mode, difficulty):
    with twins(embedded, game, 5, mode=mode, difficulty=difficulty) as pair:
        pair.play(60, np.random.default_rng(0), game_frames=40)


@pytest.mark.slow
@pytest.mark.parametrize("game", IDS)
def test_every_mode_and_difficulty_equals_ale(embedded, game):
    ale, rng = load_ale(rom_path(game)), np.random.default_rng(2)
    modes, difficulties = ale.getAvailableModes(), ale.getAvailableDifficulties()
    modes = modes[::19] if game == "video_cube" else modes
    for turn in range(max(len(modes), len(difficulties))):
        mode, difficulty = modes[turn % len(modes)], difficulties[turn % len(difficulties)]
        with twins(embedded, game, turn, mode=mode, difficulty=difficulty) as pair:
            pair.play(300, rng, game_frames=250)


@pytest.mark.parametrize(
    ("option", "words"), [("mode", "no mode 2; it has 0,1"), ("difficulty", "it has 0,1")]
)
def test_a_mode_or_difficulty_that_the_game_lacks_is_refused(embedded, option, words):
    with pytest.raises(InvalidRequest, match=words):
        embedded.open(
            "ALE/Kangaroo-v5" if option == "mode" else "ALE/Qbert-v5", 1, options={option: 2}
        )


@pytest.mark.parametrize(
    ("game", "score", "lives"),
    [
        ("space_invaders", (104, 102), 73),
        ("asteroids", (62, 61), 60),
        ("galaxian", (46, 45, 44), 57),
    ],
)
def test_a_score_that_wraps_and_an_extra_life_equal_ale(embedded, game, score, lives):
    with twins(embedded, game) as pair:
        pair.write(dict.fromkeys(score, 0x99))
        pair.act(0)
        had, pair.rewards = pair.ale.lives(), set()
        pair.write(dict.fromkeys(score, 0) | {lives: int(pair.ale.getRAM()[lives]) + 0x11})
        pair.act(0)
        assert pair.rewards <= {1, 10} and pair.ale.lives() > had
