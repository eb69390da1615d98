"""Options -> a trial of one env in a fork -> the spec of a PufferLib env, and its driver."""

import difflib
import hashlib
import math
from collections import defaultdict
from typing import Any

from envserver._native.hosted import Hosted
from envserver.protocol import messages, text
from envserver.protocol.errors import InvalidRequest, WorkerCrashed
from envserver.protocol.spec import EnvSpec, Space, Value
from envserver.shm.layout import Layout
from envserver.worker.forked import Outcome, run_forked
from envserver.worker.hosts.pufferlib.options import NAMES, Settings, read_options

_NUMBER = Space("box", "float64", (), (-math.inf,), (math.inf,))
_BUFFERS = ("observations", "actions", "rewards", "terminals", "action mask")
_REMEDIES = {
    3: ("observation_shape or agents", "actions or agents", "agents", "agents"),
    4: ("OBS_SIZE", "NUM_ATNS", "num_agents", "num_agents", "MY_ACTION_MASK"),
}

_Notes = dict[str, list[str]]  # The lines of trial.c, by their first word.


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
            notes = self._try_out(declared, settings)
        except InvalidRequest as error:
            raise InvalidRequest(f"{declared['name']}: {error}") from None
        except WorkerCrashed as error:  # The server opens the sentence with "a worker".
            raise WorkerCrashed(f"tried out {declared['name']}, and {error}") from None
        agents = int(notes["agents"][0])
        writable = notes["put"]
        self.spec = EnvSpec(
            name=declared["name"],
            observation=settings.observation,
            action=settings.action,
            has_mask=declared["has_mask"],
            values={
                name: Value(_NUMBER, name in notes["get"], name in writable)
                for name in notes["get"] + writable
            },
            options_digest=hashlib.sha256(messages.encode(settings)).hexdigest(),
            state_bytes=declared["env_bytes"] // agents + 16 * settings.action.size,
            row_multiple=agents,
            resets_itself=True,
        )

    def driver(self, layout: Layout) -> object:
        agents, rows = self.spec.row_multiple, layout.plan.total or layout.num_envs
        alone = layout.plan.slots == 1 and rows == layout.num_envs
        return self._library.driver(agents, rows // agents, alone, [*self.spec.values])

    def take_log(self) -> dict[str, tuple[float, float]]:
        """Each field's sum and count since the last call."""
        return self._library.take_log()

    def _try_out(self, declared: dict[str, Any], settings: Settings) -> _Notes:
        sizes = settings.observation.size, settings.action.size
        self._library.configure(settings.kwargs, settings.agents, *sizes, *settings.clip)
        outcome = run_forked(self._library.trial)
        notes: _Notes = defaultdict(list)
        for line in outcome.written.decode(errors="replace").splitlines():
            kind, _, rest = line.partition(" ")
            notes[kind].append(rest)
        _judge(notes, outcome, declared["contract"], settings)
        return notes


def _judge(notes: _Notes, outcome: Outcome, contract: int, settings: Settings) -> None:
    known = [name for name in dict.fromkeys(notes["option"]) if name != "state"]
    known += NAMES[contract]
    unread = [name for name in settings.kwargs if name not in known]
    if missing := list(dict.fromkeys(notes["missing-option"])):
        misspelt = [name for name in unread if difflib.get_close_matches(name, missing)]
        strays = f"; it does not read {', '.join(map(repr, misspelt))}" if misspelt else ""
        raise InvalidRequest(f"it needs options for {', '.join(map(repr, missing))}{strays}")
    if notes["failed-option"]:
        raise InvalidRequest(notes["failed-option"][0])
    if notes["overran"]:
        buffer = int(notes["overran"][0])
        raise InvalidRequest(
            f"{notes['in'][-1]} reaches past the end of its {_BUFFERS[buffer]}, and so into "
            f"another env's; {_REMEDIES[contract][buffer]} is too small"
        )
    if not notes["passed"]:
        raise WorkerCrashed(text.plain(f"{notes['in'][-1]} {outcome.obituary()}", keep="\n\t"))
    if unread:
        raise text.unknown("option", unread[0], known)
    if settings.agents not in (0, int(notes["agents"][0])):
        raise InvalidRequest(f"it has {notes['agents'][0]} agents; leave out the option 'agents'")
