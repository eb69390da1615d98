"""Options -> a trial of one env in a fork -> the spec of a PufferLib env, and its driver."""

import difflib
import hashlib
import math
import re
from collections import defaultdict
from collections.abc import Iterable
from typing import Any

from envserver._native.hosted import Hosted
from envserver.protocol import messages, text
from envserver.protocol.errors import InvalidRequest, WorkerCrashed
from envserver.protocol.spec import EnvSpec, Space, Value
from envserver.shm.layout import Layout
from envserver.worker.forked import Outcome, run_forked
from envserver.worker.hosts.pufferlib.options import NAMES, Settings, own_names, read_options

_NUMBER = Space("box", "float64", (), (-math.inf,), (math.inf,))
_BUFFERS = ("observations", "actions", "rewards", "terminals", "action mask")
_REMEDIES = {
    3: ("observation_shape or agents", "actions or agents", "agents", "agents"),
    4: ("OBS_SIZE", "NUM_ATNS", "num_agents", "num_agents", "MY_ACTION_MASK"),
    5: ("OBS_SIZE", "NUM_ATNS", "num_agents", "num_agents", "ACT_SIZES"),
}

_Report = dict[str, list[str]]  # The lines of trial.c, by their first word.


class PufferLibrary:
    """An env that was built on native/pufferlib's headers."""

    def __init__(self, path: str, options: dict[str, Any]) -> None:
        try:
            self._library = Hosted(path)
        except ValueError as error:
            raise InvalidRequest(f"the library is not a usable env: {error}") from None
        declared = self._library.declared()
        try:
            settings = read_options(declared, options)
            report = self._run_trial(declared, settings, options)
        except InvalidRequest as error:
            raise InvalidRequest(f"{declared['name']}: {error}") from None
        except WorkerCrashed as error:  # The server opens the sentence with "a worker".
            raise WorkerCrashed(f"tried out {declared['name']}, and {error}") from None
        agents = int(report["agents"][0])
        writable = report["put"]
        self._keeps_terminals = bool(report["keeps-terminals"])
        self.spec = EnvSpec(
            name=declared["name"],
            observation=settings.observation,
            action=settings.action,
            has_mask=declared["has_mask"],
            values={
                name: Value(_NUMBER, name in report["get"], name in writable)
                for name in report["get"] + writable
            },
            options_digest=hashlib.sha256(messages.encode(settings)).hexdigest(),
            state_bytes=declared["env_bytes"] // agents + 16 * settings.action.size,
            row_multiple=agents,
            has_agents=agents > 1,
            resets_itself=True,
            seeding="strided",
        )

    def driver(self, layout: Layout) -> object:
        agents, rows = self.spec.row_multiple, layout.plan.total or layout.num_envs
        alone = layout.plan.slots == 1 and rows == layout.num_envs
        names = [*self.spec.values]
        return self._library.driver(agents, rows // agents, alone, self._keeps_terminals, names)

    def take_log(self) -> dict[str, tuple[float, float]]:
        """Each field's sum and count since the last call."""
        return {name: sums for name, sums in self._library.take_log().items() if name != "n"}

    def _run_trial(
        self, declared: dict[str, Any], settings: Settings, given: Iterable[str]
    ) -> _Report:
        sizes = settings.observation.size, settings.action.size
        self._library.configure(settings.kwargs, settings.agents, *sizes, *settings.clip)
        outcome = run_forked(self._library.trial)
        report: _Report = defaultdict(list)
        for line in outcome.written.decode(errors="replace").splitlines():
            kind, _, rest = line.partition(" ")
            if declared["contract"] == 5 and kind in ("in", "failed-option"):
                rest = re.sub(r"^(c|my)_(?=init|reset|step)", "puf_", rest)
            report[kind].append(rest)
        report["option"] += own_names(declared)
        _check_report(report, outcome, declared["contract"], settings, given)
        return report


def _check_report(
    report: _Report, outcome: Outcome, contract: int, settings: Settings, given: Iterable[str]
) -> None:
    known = [name for name in dict.fromkeys(report["option"]) if name != "state"]
    known += NAMES[contract]
    unread = [name for name in given if name not in known]
    if missing := list(dict.fromkeys(report["missing-option"])):
        misspelt = [name for name in unread if difflib.get_close_matches(name, missing)]
        strays = f"; it does not read {', '.join(map(repr, misspelt))}" if misspelt else ""
        raise InvalidRequest(f"it needs options for {', '.join(map(repr, missing))}{strays}")
    if report["failed-option"]:
        raise InvalidRequest(report["failed-option"][0])
    if report["overran"]:
        buffer = int(report["overran"][0])
        raise InvalidRequest(
            f"{report['in'][-1]} reaches past the end of its {_BUFFERS[buffer]}, and so into "
            f"another env's; {_REMEDIES[contract][buffer]} is too small"
        )
    if not report["passed"]:
        story = f"{report['in'][-1]} {outcome.describe_death()}"
        raise WorkerCrashed(text.plain(story, keep="\n\t"))
    if unread:
        raise text.unknown("option", unread[0], known)
    if settings.agents not in (0, int(report["agents"][0])):
        raise InvalidRequest(f"it has {report['agents'][0]} agents; leave out the option 'agents'")
