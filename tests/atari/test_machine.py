"""The hardware on programs that no game has: against ale-py, and under the sanitizers."""

import numpy as np
import pytest

from envserver import InvalidRequest, WorkerCrashed
from tests.atari_oracle import load_ale, open_rom, rom_path, twins
from tests.forging import assert_forgeries_are_harmless

LDA, STA, WSYNC = 0xA9, 0x85, 0x02
LENGTHS = np.array(
    [[2, 2, 2, 2, 2, 2, 2, 2, 1, 2, 1, 2, 3, 3, 3, 3], [2] * 8 + [1, 3] * 2 + [3] * 4]
)
# Jumps, branches and jams.
CONTROL = {0x00, 0x20, 0x40, 0x60, 0x4C, 0x6C, *range(0x10, 0x100, 0x20)} | {
    opcode for opcode in range(2, 0x100, 0x10) if opcode not in (0x82, 0xA2, 0xC2, 0xE2)
}
PLAIN = sorted(set(range(256)) - CONTROL)
# A game for each type of cartridge, among those with no menu to get through.
CARTRIDGES = [
    *("tetris", "assault", "asterix", "road_runner", "elevator_action", "darkchambers"),
    *("montezuma_revenge", "robotank", "pitfall2", "laser_gates"),
]


def random_instruction(rng, tia_share):
    if rng.random() < tia_share:
        register = int(rng.choice([*range(1, 0x15), *range(0x1B, 0x2D), 0x1B, 0x1C, 0x2A, WSYNC]))
        value = [LDA, int(rng.integers(256)) & (0xFD if register == 1 else 0xFF)]
        return (value if register == 1 or rng.random() < 0.5 else []) + [STA, register]
    if rng.random() < 0.2:  # Fold a collision latch, an input or the timer into the RAM.
        source = [0xA5, int(rng.integers(16))] if rng.random() < 0.8 else [0xAD, 0x84, 0x02]
        address = int(rng.integers(0x80, 0x100))
        return [*source, 0x65, address, STA, address]
    opcode = int(rng.choice(PLAIN))
    low = int(rng.integers(0x80, 0x100) if rng.random() < 0.9 else rng.integers(2, 0x40))
    return [opcode, low, int(rng.choice([0, 0, 0xF1, 0x02]))][
        : LENGTHS[opcode >> 4 & 1, opcode & 15]
    ]


def random_program(rng):
    """A loop of random instructions, whose frames are of any length."""
    start = [LDA, 2, STA, 0, STA, WSYNC, STA, WSYNC, LDA, 0, STA, 0]
    body, tia_share = [], rng.choice([0.3, 0.7, 0.95])
    while len(body) < 3900:
        body += random_instruction(rng, tia_share)
        if rng.random() < 0.02:  # Now and then, a branch over one instruction, or a new frame.
            skipped = random_instruction(rng, 1) if rng.random() < 0.97 else start
            body += [int(rng.choice(range(0x10, 0x100, 0x20))), len(skipped), *skipped]
    return bytes([*body, 0x4C, 0x00, 0xF0]).ljust(4092, b"\xea") + b"\x00\xf0\x00\xf0"


@pytest.mark.native
@pytest.mark.parametrize(
    "seed", [*range(3), *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(3, 60))]
)
def test_a_random_program_runs_as_in_ale(embedded, tmp_path, seed):
    """ALE takes the rules from the file's name, and the format from the length of its frames."""
    rng = np.random.default_rng(seed)
    program = random_program(rng)
    for game in ("koolaid", "laser_gates"):
        (tmp_path / f"{game}.bin").write_bytes(program)
    is_pal = load_ale(tmp_path / "koolaid.bin").getScreenDims()[0] == 250
    game = "laser_gates" if is_pal else "koolaid"
    with twins(embedded, game, path=tmp_path / f"{game}.bin") as pair:
        pair.play(40, rng, game_frames=25)


@pytest.mark.native
@pytest.mark.parametrize("game", CARTRIDGES)
def test_no_rom_leaves_the_emulators_memory(embedded, tmp_path, game):
    """Under `make sanitize`; elsewhere it shows that two envs do not disturb each other."""
    rng, real = np.random.default_rng(0), np.frombuffer(rom_path(game).read_bytes(), np.uint8)
    noise = rng.integers(256, size=(3, len(real)), dtype=np.uint8)
    noise[np.isin(noise, list(range(2, 0x100, 0x10)))] = STA  # Jams would end it too soon.
    damaged = np.where(rng.random(len(real)) < 0.004, noise[0], real)
    for number, rom in enumerate(
        [damaged, noise[1], np.zeros_like(real)][: 1 if game == "darkchambers" else 3]
    ):
        path = tmp_path / f"{number}.bin"
        path.write_bytes(rom.tobytes())
        with open_rom(embedded, game, path, 2, {"noop_max": 0}, workers=0) as pool:
            pool.reset(seed=[4, 4])
            for action in rng.integers(pool.action_space.n, size=2):
                obs = pool.step([action, action]).obs
                assert np.array_equal(obs[0], obs[1])
            assert np.array_equal(pool.render(0), pool.render(1))


@pytest.mark.native
@pytest.mark.parametrize("game", ["Pitfall2", "Tutankham"])
def test_forged_states_are_harmless(embedded, game):
    options = {"img_height": 8, "img_width": 8, "stack_num": 1}
    assert_forgeries_are_harmless(
        embedded, f"ALE/{game}-v5", rounds=30, steps=2, own_bytes=110_000, options=options
    )


@pytest.mark.native
@pytest.mark.parametrize("game", ["Pitfall2", "Tutankham", "Klax", "VideoChess"])
def test_a_machine_with_any_bytes_is_refused_or_runs(embedded, game):
    rng, refused = np.random.default_rng(0), 0
    with embedded.open(f"ALE/{game}-v5", 1, workers=0, autoreset="disabled") as pool:
        pool.reset(seed=0)
        honest = pool.get_state()
        ram = honest.tobytes().rindex(pool.get("ram").tobytes())  # The machine starts with it.
        for _ in range(150):
            forged, places = honest.copy(), ram + rng.integers(-8, 420, size=rng.integers(1, 12))
            forged[0, places] = rng.choice([0, 1, 2, 0x7F, 0x80, 0xFF, 159, 160, 250], len(places))
            try:
                pool.set_state(forged)
            except InvalidRequest:
                refused += 1
                pool.reset(seed=0)
                continue
            assert pool.step([0]).obs.shape == (1, 4, 84, 84)
    assert 20 < refused < 130


def test_a_menu_that_never_answers_is_an_error_and_not_a_hang(embedded):
    options = {"repeat_action_probability": 1, "mode": 300}
    with pytest.raises((InvalidRequest, WorkerCrashed), match="menu does not answer"):
        embedded.open("ALE/VideoCube-v5", 1, options=options, workers=0).reset(seed=0)
