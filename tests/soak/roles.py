"""The soak's trainers: how each one reaches the server, and what it opens."""

from dataclasses import dataclass, field

REPLAY, N_STEP, GAMMA, CAPACITY = "shared", 3, 0.5, 20_000
SIEVE_ACTIONS = 70  # More than one word of packed mask.

SERVED = {
    "python": "tests.soak.envs:SeededCountdown",
    "agents": "tests.multi_agent:Flock",
    "text": "tests.python_envs:Parrot",
    "vector": "tests.soak.envs:CARTPOLES",
}
TWINNED = ("ALE/Breakout-v5", "Hopper-v5", "Ant-v5", "agents", "text", "vector")


@dataclass(frozen=True)
class Role:
    transport: str
    env: str | None  # None: it has no pool. "twinned": each of TWINNED in turn.
    num_envs: int = 0
    settings: dict = field(default_factory=dict)
    overlaps: bool = False  # It uses send and recv, not step.
    rolls_out: bool = False  # Its workers run a policy, with a step between some rollouts.
    learns: bool = False  # It samples rows and sequences, updates priorities and adds rows.
    spared: bool = False  # Neither it nor its workers are killed, and it keeps one pool throughout.


_RESTART = {"on_crash": "restart"}
_NEXT_STEP = {"autoreset": "next_step"}
_LIMITED = {"max_episode_steps": 3}
_FEEDS = {"options": {"actions": SIEVE_ACTIONS}, "replay": REPLAY}

ROLES = {
    "local-c": Role("shm", "countdown", 300, _RESTART | _LIMITED | {"copy": False}, overlaps=True),
    "remote-c": Role("tcp", "countdown", 131, _RESTART | _NEXT_STEP, overlaps=True),
    "local-python": Role("shm", "python", 9, _RESTART | _NEXT_STEP),
    "remote-python": Role("tcp", "python", 8, _LIMITED),
    "local-masks": Role("shm", "sieve", 256, _FEEDS | {"masks": "both"}, overlaps=True),
    "remote-masks": Role("tcp", "sieve", 64, _FEEDS | _RESTART | {"masks": "packed"}, learns=True),
    "two-links": Role("shm+tcp", "countdown", 50, {"buffers": 3}, overlaps=True),
    "rollouts": Role("shm+tcp", "countdown", 40, _RESTART | _LIMITED, rolls_out=True),
    "first-ready": Role("shm", "countdown", 24, _RESTART | _LIMITED | {"batch_size": 8}),
    "remote-first-ready": Role("tcp", "countdown", 12, _NEXT_STEP | {"batch_size": 3}),
    "local-twins": Role("shm", "twinned", 12, {"max_episode_steps": 40}),
    "remote-twins": Role("tcp", "twinned", 6, _NEXT_STEP),
    "learner": Role("shm", None, learns=True),
    "bystander": Role("shm", "countdown", 64, _LIMITED, spared=True),
}
