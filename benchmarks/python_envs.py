"""Python envs, beside Gymnasium's vector envs: `python -m benchmarks.python_envs [CASE...]`.

All three contenders step the same Gymnasium env through the same interface. envserver runs under
its defaults; Gymnasium's have their env checker and their copy of the observations off.
"""

from contextlib import ExitStack

import ale_py
import gymnasium

import envserver
from benchmarks import python_costs
from benchmarks.harness import Report, chosen_cases
from benchmarks.peers import CARTPOLE, vector_env

PONG = "ALE/Pong-v5"
ASYNC, SYNC = "AsyncVectorEnv", "SyncVectorEnv"

# An env, how many, and the least ratio to a peer.
CASES = {
    "few": (CARTPOLE, 16, {ASYNC: 8}),
    "many": (CARTPOLE, 256, {SYNC: 1}),
    "pong": (PONG, 16, {ASYNC: 1}),
    "infos": ("Taxi-v4", 64, {}),
}
COSTS = {"share": python_costs.worker_share, "opening": python_costs.opening}
_MOST_PROCESSES = 16


def compare(report: Report, env: str, num_envs: int, targets: dict[str, int]) -> None:
    modes = {SYNC: "sync"} | ({ASYNC: "async"} if num_envs <= _MOST_PROCESSES else {})
    with ExitStack() as stack:
        contenders = {}
        for name, mode in modes.items():
            theirs = gymnasium.make_vec(
                env, num_envs, mode, vector_kwargs={"copy": False}, disable_env_checker=True
            )
            contenders[name] = stack.enter_context(vector_env(theirs))
        ours = envserver.make_vec(f"gym:{env}", num_envs)
        contenders["envserver"] = stack.enter_context(vector_env(ours))
        report.compare(f"`gym:{env}`, {num_envs} envs", contenders, rounds=7)
    for peer, target in targets.items():
        report.versus(peers=peer, target=target)
    report.row()


def main() -> None:
    """Run the named cases, or all. Only a whole run replaces build/benchmarks/python_envs.json."""
    names = chosen_cases("python_envs", [*CASES, *COSTS])
    gymnasium.register_envs(ale_py)
    report = Report("python_envs", *names)
    for name in names or [*CASES, *COSTS]:
        if name in COSTS:
            COSTS[name](report)
        else:
            compare(report, *CASES[name])
    report.finish()


if __name__ == "__main__":
    main()
