"""Options -> a trial of one env in a fork -> the spec of a PufferLib env, and its driver."""

import difflib
import hashlib
import json
import math
import mmap
import re
from collections import defaultdict
from typing import Any

from envserver._native.hosted import Hosted
from envserver.protocol import messages, text
from envserver.protocol.errors import InvalidRequest, WorkerCrashed
from envserver.protocol.spec import EnvSpec, Space, Value
from envserver.shm.layout import Layout
from envserver.worker.forked import run_forked
from envserver.worker.host import Host
from envserver.worker.hosts.pufferlib.options import NAMES, Settings, read_options

_NUMBER = Space("box", "float64", (), (-math.inf,), (math.inf,))
_BUFFERS = ("observations", "actions", "rewards", "terminals", "action mask")
_REMEDIES = {
    3: ("observation_shape or agents", "actions or agents", "agents", "agents"),
    4: ("OBS_SIZE", "NUM_ATNS", "num_agents", "num_agents", "MY_ACTION_MASK"),
    5: ("OBS_SIZE", "NUM_ATNS", "num_agents", "num_agents", "ACT_SIZES"),
}

_Report = dict[str, list[str]]  # The lines of trial.c, by their first word.


class PufferHost(Host):
    """An env that was built on native/pufferlib's headers."""

    def __init__(self, path: str, options: dict[str, Any]) -> None:
        try:
            self._library = Hosted(path)
        except ValueError as error:
            raise InvalidRequest(f"the library is not a usable env: {error}") from None
        declared = self._library.declared()
        try:
            settings = read_options(declared, options)
            report = _run_trial(self._library, settings, options)
        except InvalidRequest as error:
            raise InvalidRequest(f"{declared['name']}: {error}") from None
        except WorkerCrashed as error:  # The server opens the sentence with "a worker".
            raise WorkerCrashed(f"tried out {declared['name']}, and {error}") from None
        agents = int(report["agents"][0])
        self._keeps_terminals = bool(report["keeps-terminals"])
        self.spec = EnvSpec(
            name=declared["name"],
            observation=settings.observation,
            action=settings.action,
            has_mask=declared["has_mask"],
            values={
                name: Value(_NUMBER, name in report["get"], name in report["put"])
                for name in report["get"] + report["put"]
            },
            options_digest=hashlib.sha256(messages.encode(settings)).hexdigest(),
            state_bytes=declared["env_bytes"] // agents + 16 * settings.action.size,
            row_multiple=agents,
            has_agents=agents > 1,
            resets_itself=True,
            seeding="strided",
        )

    def driver(self, memory: mmap.mmap, layout: Layout) -> object:
        agents, rows = self.spec.row_multiple, layout.plan.total or layout.num_envs
        alone = layout.plan.slots == 1 and rows == layout.num_envs
        names = [*self.spec.values]
        return self._library.driver(agents, rows // agents, alone, self._keeps_terminals, names)

    def take_log(self) -> dict[str, tuple[float, float]]:
        return {name: sums for name, sums in self._library.take_log().items() if name != "n"}


def _run_trial(library: Hosted, settings: Settings, given: dict[str, Any]) -> _Report:
    """It raises whatever fault the trial shows."""
    declared, sizes = library.declared(), (settings.observation.size, settings.action.size)
    library.configure(settings.kwargs, settings.agents, *sizes, *settings.clip)
    outcome, contract = run_forked(library.trial), declared["contract"]
    report: _Report = defaultdict(list)
    for line in outcome.written.decode(errors="replace").splitlines():
        kind, _, rest = line.partition(" ")
        if contract == 5 and kind in ("in", "failed-option"):
            rest = re.sub(r"^(c|my)_(?=init|reset|step)", "puf_", rest)
        report[kind].append(rest)
    report["option"] += json.loads(declared["defaults"]).get("own", ())  # Those of its .ini file.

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
    return report
