"""An EnvPool id and its options -> the pool's spec, and where each of EnvPool's arrays goes.

EnvPool's arrays have a row for each env, or for each player where their shape starts with -1. If
an env of several players says whose move it is, they are seats. Otherwise they are agents.
"""

import hashlib
import importlib
import importlib.util
from typing import Any

from envserver.protocol import text, values
from envserver.protocol.spec import MAX_LEAVES, EnvSpec, InfoField
from envserver.worker.hosts.gymnasium import spaces
from envserver.worker.hosts.gymnasium.faults import Fault
from envserver.worker.hosts.gymnasium.making import Maker

PLAYER, MASK = "info:current_player", "info:legal_action_mask"
IDS = ("env_id", "players.env_id")

_MOST_ARRAYS = MAX_LEAVES + 16  # Of observations and infos together, that a batch can hold.
_NOT_INFOS = (*IDS, "elapsed_step")  # EnvPool's own count takes the place of an env's.
_NO_LIMIT = 2**31 - 1
_SET_BY_THE_POOL = {
    "num_envs": "num_envs=",
    "batch_size": "batch_size=",
    "num_threads": "workers=",
    "thread_affinity_offset": "workers=",
    "max_episode_steps": "max_episode_steps=",
    "seed": "reset(seed=...)",
    "env_seed": "reset(seed=...)",
}


class Task:
    def __init__(self, maker: Maker) -> None:
        source, options = maker.source, maker.options
        if not importlib.util.find_spec("envpool"):
            raise Fault("needs the package envpool; install it where the server runs")
        self._package, self._maker = importlib.import_module("envpool"), maker
        if source.target not in (known := self._package.list_all_envs()):
            raise text.unknown("EnvPool id", source.target, known)
        for name in options.keys() & _SET_BY_THE_POOL.keys():
            raise Fault(f"takes no option {name!r} here; use the pool's {_SET_BY_THE_POOL[name]}")
        self._options = dict(options)
        if (limit := source.max_episode_steps) is not None:
            self._options["max_episode_steps"] = min(limit or _NO_LIMIT, _NO_LIMIT)
        own = self._package.make_spec(source.target, **self._options)
        self.arrays = own.state_array_spec
        self.players: int = own.config.max_num_players
        self.takes_turns = self.players > 1 and PLAYER in self.arrays
        self.observation = spaces.observation_space(own.observation_space)
        actions = [each for name, each in own.action_array_spec.items() if name not in IDS]
        if len(actions) != 1:
            raise Fault(f"has {len(actions)} arrays in an action, and EnvPool's envs may have one")
        self.action = spaces.action_space(own.action_space)
        self.action_dtype, self.action_is_per_player = actions[0].dtype, _per_player(actions[0])
        self.action_shape = tuple(actions[0].shape)[self.action_is_per_player :]
        seen = {_path(name): name for name in self.arrays if name.startswith("obs")}
        ends = spaces.ends(self.observation)
        self.leaves = [seen[path] for path, _ in ends] if len(seen) > 1 else list(seen.values())
        infos = [name for name in self.arrays if name.startswith("info:")]
        self.infos = ["elapsed_step", *(name for name in infos if name[5:] not in _NOT_INFOS)]
        if len(self.leaves) + len(self.infos) > _MOST_ARRAYS:
            raise Fault(f"has more than {_MOST_ARRAYS} arrays in its observation and info")

    def describe(self) -> EnvSpec:
        """Under an adapter the env decides what a masked action does, unless `masks` was given."""
        agents = 1 if self.takes_turns else self.players
        wants_masks = not self._maker.adapter or self._maker.source.masks not in (None, "off")
        return EnvSpec(
            name=self._maker.source.target,
            observation=self.observation,
            action=self.action,
            seats=self.players if self.takes_turns else 1,
            has_mask=MASK in self.arrays and wants_masks,
            row_multiple=agents,
            has_agents=agents > 1,
            options_digest=hashlib.sha256(values.pack(sorted(self._options.items()))).hexdigest(),
            seeding="consecutive",
            partial_resets="unseeded",
            why_no_states="EnvPool gives no way to save an env's state",
            info=tuple(map(self._info_field, self.infos)),
        )

    def is_per_player(self, name: str) -> bool:
        return _per_player(self.arrays[name])

    def make(self, seeds: list[int], batch_size: int) -> Any:
        """Its one thread is busy just while this worker waits for it."""
        sizes = {"num_envs": len(seeds), "batch_size": batch_size, "num_threads": 1}
        return self._package.make_gymnasium(
            self._maker.source.target, seed=seeds, **sizes, **self._options
        )

    def _info_field(self, name: str) -> InfoField:
        array = self.arrays[name]
        shape = tuple(array.shape)[_per_player(array) :]
        if min(shape, default=0) < 0:
            raise Fault(f"has no fixed size for its {name}")
        by_seat = (self.players,) * (self.takes_turns and _per_player(array))
        return InfoField(name.removeprefix("info:"), array.dtype.name, by_seat + shape, False)


def _per_player(array: Any) -> bool:
    return tuple(array.shape[:1]) == (-1,)


def _path(name: str) -> spaces.Path:
    return tuple(name.replace(":", ".").split(".")[1:])
