"""The Atari 2600 games: one library, and a ROM from the installed ale-py for each id."""

import os
import re
from importlib.util import find_spec
from pathlib import Path

from envserver.protocol import values
from envserver.protocol.errors import InvalidRequest
from envserver.protocol.spec import Source
from envserver.toolchain.compiler import NATIVE_DIRECTORY

LIBRARY = NATIVE_DIRECTORY / "envs" / "atari" / "atari.so"

_ROMS = """
    adventure air_raid alien amidar assault asterix asteroids atlantis atlantis2 backgammon
    bank_heist basic_math battle_zone beam_rider berzerk blackjack bowling boxing breakout carnival
    casino centipede chopper_command crazy_climber crossbow darkchambers defender demon_attack
    donkey_kong double_dunk earthworld elevator_action enduro entombed et fishing_derby flag_capture
    freeway frogger frostbite galaxian gopher gravitar hangman haunted_house hero human_cannonball
    ice_hockey jamesbond journey_escape kaboom kangaroo keystone_kapers king_kong klax koolaid krull
    kung_fu_master laser_gates lost_luggage mario_bros miniature_golf montezuma_revenge mr_do
    ms_pacman name_this_game othello pacman phoenix pitfall pitfall2 pong pooyan private_eye qbert
    riverraid road_runner robotank seaquest sir_lancelot skiing solaris space_invaders space_war
    star_gunner superman surround tennis tetris tic_tac_toe_3d time_pilot trondead turmoil tutankham
    up_n_down venture video_checkers video_chess video_cube video_pinball wizard_of_wor word_zapper
    yars_revenge zaxxon
"""
GAMES = {f"ALE/{rom.title().replace('_', '')}-v5": rom for rom in _ROMS.split()}
"""The name of each id's ROM."""

_OTHER_ID = re.compile(r"(ALE/)?([A-Z0-9]+?)(-ram)?(NoFrameskip|Deterministic)?-v([045])", re.I)
_UNWRAPPED = {"stack_num": 1, "noop_max": 0, "use_fire_reset": False, "reward_clipping": False}
_RAW_SCREEN = {"grayscale": False, "maxpool": False, "img_height": 0, "img_width": 0}
_NOT_OPTIONS = {
    "autoreset_mode": "give it to make_vec itself, or autoreset= to open",
    "batch_size": "give it to open itself",
    "num_threads": "give workers= to make_vec or open",
    "thread_affinity_offset": "workers place themselves",
}


def names() -> list[str]:
    return list(GAMES) if rom_directory() else []


def find(name: str, options: bytes) -> Source | None:
    if name not in GAMES:
        _explain_other_id(name)
        return None
    directory = rom_directory()
    if not directory:
        raise InvalidRequest(
            f"{name} needs the ROMs that come with ale-py: pip install 'envserver[atari]' where "
            "the server runs, or start its compose service with ENVSERVER_PACKAGES=ale-py"
        )
    for option, remedy in _NOT_OPTIONS.items():
        if option in values.entries(options):
            raise InvalidRequest(f"{option} is not an option of the game; {remedy}")
    rom = str(directory / f"{GAMES[name]}.bin")
    fixed: dict[str, int | float | str] = {"game": GAMES[name], "rom": rom, "any_rom": 0}
    return Source(
        "c", str(LIBRARY), name=name, fixed=fixed, defaults={"mode": -1, "difficulty": -1}
    )


def rom_directory() -> Path | None:
    """Where ale-py would look. The package is not imported."""
    if chosen := os.environ.get("ALE_ROMS_DIR"):
        return Path(chosen).absolute()
    package = find_spec("ale_py")
    return Path(package.origin).parent / "roms" if package and package.origin else None


def _explain_other_id(name: str) -> None:
    """Refuse EnvPool's and Gym's older ids of our games, and say how to get the same from ours."""
    bare_name = re.sub(r"^ale/|[ _-]", "", name[:100].lower())
    for each, rom in GAMES.items():
        if bare_name == rom.replace("_", ""):
            raise InvalidRequest(f"{name!r} is the name of a game; its id is {each!r}")
    parts = _OTHER_ID.fullmatch(name[:100])
    ours = parts and {each.lower(): each for each in GAMES}.get(f"ale/{parts[2].lower()}-v5")
    if not parts or not ours:
        return
    namespaced, _, ram, pace, version = parts.groups()
    if namespaced and not ram:
        return
    sticky: dict[str, object] = {"repeat_action_probability": 0.25 if version == "0" else 0}
    if version == "5" and ram:
        advice = f"options={ {'obs_type': 'ram'} | _UNWRAPPED }"
    elif version == "5":
        advice = f"options={sticky | {'reward_clipping': False}} for EnvPool's settings"
    else:
        skip = {"frameskip": 1 if (pace or "").lower() == "noframeskip" else 4}
        bare = sticky | skip | _UNWRAPPED | ({"obs_type": "ram"} if ram else _RAW_SCREEN)
        advice = f"options={bare} for the bare game, whose observations have a first axis of 1"
        if not pace:
            advice += " and which skips 4 frames, not 2 to 4 at random"
        if not ram:
            advice += f"; or with options={sticky} in place of the usual wrappers"
    raise InvalidRequest(
        f"{name!r} is not built in; use {ours!r} with {advice}. For a Gymnasium env, write gym:ID."
    )
