"""PufferLib 3.0's breakout, hosted and in its own process: `python -m benchmarks.pufferlib_hosted`.

The same unedited source runs on both sides, under the same random actions. Each side, its trainer
included, is given the same one core, and then the same two. PufferLib returns views of its buffers,
so the targets are for copy=False; the default, which copies, is shown beside it.
"""

from contextlib import ExitStack
from typing import Any

import envserver
from benchmarks.harness import Report, counted
from benchmarks.pufferlib_peer import OCEAN, options_for, pufferlib_modes
from benchmarks.serving import confined_to
from benchmarks.trainer import random_loop

_SOURCE = OCEAN / "breakout" / "binding.c"
_NUM_ENVS = 4096


def compare(report: Report, options: dict[str, Any], cores: int, target: float) -> None:
    with confined_to(cores), envserver.connect() as client, ExitStack() as stack:
        contenders = stack.enter_context(pufferlib_modes(_NUM_ENVS, "breakout"))
        for copy in (False, True):
            pool = client.open(_SOURCE, _NUM_ENVS, workers=cores, copy=copy, options=options)
            contenders[f"envserver, {copy=}"] = random_loop(pool).rate
        case = counted(cores, "core")
        report.compare(f"breakout, {counted(_NUM_ENVS)}, {case}", contenders)
    views = report.versus(f"{case}, `copy=False`", ours="envserver, copy=False", target=target)
    report.publish(views, headline=case)
    report.row(f"{case}, `copy=True`", ours="envserver, copy=True")


def main() -> None:
    report, options = Report("pufferlib_hosted"), options_for("breakout")["breakout"]
    for cores, target in ((1, 0.95), (2, 1.6)):
        compare(report, options, cores, target)
    report.finish()


if __name__ == "__main__":
    main()
