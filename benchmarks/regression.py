"""This checkout beside another version: `python -m benchmarks.regression PYTHON [CASE...]`.

PYTHON is an interpreter that has the other envserver installed. Each version runs in a process of
its own, through the documented interface alone, and the two take turns.
"""

import argparse
import sys
import tempfile
from contextlib import ExitStack
from pathlib import Path

from benchmarks.child import running_child
from benchmarks.harness import ROOT, Report
from benchmarks.regression_cases import CASES


def main() -> None:
    """Each case should keep 95% of the other version's speed."""
    parser = argparse.ArgumentParser(prog="python -m benchmarks.regression")
    parser.add_argument("python", type=Path)
    parser.add_argument("cases", nargs="*", metavar="CASE", help=", ".join(CASES))
    arguments = parser.parse_args()
    report = Report("regression", *arguments.cases)
    versions = {"this": Path(sys.executable), "other": arguments.python.absolute()}
    with tempfile.TemporaryDirectory() as name:  # It has no envserver to hide the other's.
        (Path(name) / "benchmarks").symlink_to(ROOT / "benchmarks")
        for case in arguments.cases or CASES:
            with ExitStack() as stack:
                contenders = {}
                for version, python in versions.items():
                    child = stack.enter_context(
                        running_child(
                            "benchmarks.regression_cases",
                            case,
                            python=python,
                            cwd=Path(name),
                            root=Path(name),
                        )
                    )
                    contenders[version] = lambda s, c=child: c.ask(seconds=s) or c.answer()
                rates = report.compare(case, contenders, rounds=31, seconds=0.05, unit="a second")
            report.at_least(case, 100 * rates["this"] / rates["other"], 95, "%")
    report.finish()


if __name__ == "__main__":
    main()
