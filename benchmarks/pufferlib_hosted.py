"""PufferLib 3.0's breakout, hosted and in its own process: `python -m benchmarks.pufferlib_hosted`.

The same unedited source runs on both sides, under the same random actions. PufferLib returns views
of its buffers, so the targets are for copy=False; the default, which copies, is shown beside it.
"""

from contextlib import ExitStack

import envserver
from benchmarks.harness import Report
from benchmarks.pufferlib_peer import OCEAN, options_for, pufferlib_modes
from benchmarks.trainer import random_loop

_ENV = "breakout"
_NUM_ENVS = 4096
_IN_PROCESS = "PufferLib, in process"


def main() -> None:
    report, options = Report("pufferlib_hosted"), options_for(_ENV)[_ENV]
    with envserver.connect() as client, ExitStack() as stack:
        contenders = stack.enter_context(pufferlib_modes(_NUM_ENVS, _ENV))
        for copy in (False, True):
            for workers in (1, 2):
                source = OCEAN / _ENV / "binding.c"
                pool = client.open(source, _NUM_ENVS, workers=workers, copy=copy, options=options)
                contenders[f"hosted, {workers=}, {copy=}"] = random_loop(pool).rate
        rates = report.compare(f"{_ENV}, {_NUM_ENVS:,} envs", contenders, rounds=9)
    for workers, target in ((1, 0.95), (2, 1.6)):
        ratio = rates[f"hosted, {workers=}, copy=False"] / rates[_IN_PROCESS]
        report.at_least(f"Hosted {_ENV}, {workers=} / {_IN_PROCESS}", ratio, target)
    report.finish()


if __name__ == "__main__":
    main()
