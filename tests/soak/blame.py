"""Which harm each kill explains. Any other harm fell on a bystander."""

from dataclasses import dataclass

_EXPIRY_SECONDS = 30.0


@dataclass
class _Excuse:
    harm: str
    at: float
    count: int
    quote: str  # What the error must say.


class Excuses:
    """Those of one trainer."""

    def __init__(self):
        self._open = []

    def worker_killed(self, at, pid, envs):
        self._open.append(_Excuse("WorkerCrashed in step", at, 1, f"(pid {pid})"))
        self._open.append(_Excuse("WorkerCrashed in close", at, 1, f"(pid {pid})"))
        self._open.append(_Excuse("restarted", at, envs, ""))

    def gateway_killed(self, at):
        self._open.append(_Excuse("ServerUnavailable in any", at, 1, "tcp://"))

    def replay_killed(self, at):
        self._open.append(_Excuse("WorkerCrashed in add", at, 1, "may or may not"))

    def covers(self, event):
        """Whether a kill explains a trainer's "error" or "restarted". Each does so only once."""
        harm = event["kind"] if "envs" in event else f"{event['name']} in {event['during']}"
        owed = event.get("envs", 1)
        self._open = [x for x in self._open if x.count and event["at"] < x.at + _EXPIRY_SECONDS]
        for each in self._open:
            if (
                each.harm == harm
                and each.at < event["at"]
                and each.quote in event.get("message", "")
            ):
                paid = min(owed, each.count)
                owed, each.count = owed - paid, each.count - paid
        return not owed
