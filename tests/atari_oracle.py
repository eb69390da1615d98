"""One of our games and ale-py's, played frame by frame side by side."""

import contextlib

import ale_py
import numpy as np

from envserver.envs import atari

ale_py.ALEInterface.setLoggerMode(ale_py.LoggerMode.Error)

IDS = {rom: name for name, rom in atari.GAMES.items()}
COUNTS = ("lives", "frame_number", "episode_frame_number")
SINGLE_FRAMES = {
    "frameskip": 1,
    "obs_type": "ram",
    "stack_num": 1,
    "noop_max": 0,
    "use_fire_reset": False,
    "reward_clipping": False,
    "full_action_space": True,
}


def rom_path(game):
    return atari.rom_directory() / f"{game}.bin"


def open_rom(client, game, path, num_envs=1, options=None, **settings):
    """Any ROM, on the hardware and under the rules of `game`."""
    options = {"game": game, "rom": str(path), "any_rom": True} | (options or {})
    return client.open(str(atari.LIBRARY), num_envs, options=options, **settings)


class Twins:
    """Every call checks that RAM, screen, reward, lives, ending and frame numbers agree."""

    def __init__(self, pool, ale, seed):
        self.pool, self.ale = pool, ale
        self.legal = ale.getLegalActionSet()
        self.over, self.endings, self.rewards = False, 0, set()
        ale.reset_game()
        self._compare(pool.reset(seed=seed))

    def reset(self):
        self.ale.reset_game()
        self._compare(self.pool.reset())

    def act(self, action):
        self._compare(self.pool.step([action]), self.ale.act(self.legal[action]))

    def write(self, changes):
        for address, value in changes.items():
            self.ale.setRAM(address, value)
        self.pool.put("ram", self.ale.getRAM())

    def play(self, frames, rng, game_frames=None):
        """Random actions, each held a while. A game is reset when over, or after `game_frames`."""
        actions = np.repeat(rng.integers(len(self.legal), size=frames), rng.integers(1, 16, frames))
        for frame, action in enumerate(actions[:frames].tolist(), 1):
            self.act(action)
            if self.over or (game_frames and frame % game_frames == 0):
                self.reset()

    def _compare(self, batch, reward=None):
        """Plain comparisons, since this runs millions of times."""
        ale, info = self.ale, batch.info
        self.over, reward, lives = reward is not None and ale.game_over(), reward or 0, ale.lives()
        theirs = reward, self.over, lives, ale.getFrameNumber(), ale.getEpisodeFrameNumber()
        ours = batch.exact_reward, batch.terminated, *(info[name] for name in COUNTS)
        ours = tuple(each.item() for each in ours)
        ram, screen = batch.obs[0, 0], self.pool.get("screen")[0]
        if ours != theirs or ram.tobytes() != ale.getRAM().tobytes():
            raise AssertionError(f"{ours} and {theirs}; RAM {np.argwhere(ram != ale.getRAM())}")
        if screen.tobytes() != ale.getScreen().tobytes():
            raise AssertionError(f"{ours}: pixels {np.argwhere(screen != ale.getScreen())}")
        self.endings += self.over
        self.rewards.add(reward)


def load_ale(path, seed=0, stickiness=0.0):
    ale = ale_py.ALEInterface()
    ale.setInt("random_seed", seed)
    ale.setFloat("repeat_action_probability", stickiness)
    ale.loadROM(str(path))
    return ale


@contextlib.contextmanager
def twins(client, game, seed=0, stickiness=0.25, path=None, **switches):
    """`switches` are the mode and the difficulty; `path` is a ROM in place of the game's own."""
    ale = load_ale(path or rom_path(game), seed, stickiness)
    for name, number in switches.items():
        getattr(ale, f"set{name.title()}")(number)
    options = SINGLE_FRAMES | switches | {"repeat_action_probability": stickiness}
    settings = {"options": options, "workers": 0, "autoreset": "disabled"}
    opened = (
        open_rom(client, game, path, **settings) if path else client.open(IDS[game], 1, **settings)
    )
    with opened as pool:
        yield Twins(pool, ale, seed)
