"""What the worker's loop needs from an env, whatever language that is in."""

import abc
import mmap

from envserver._native.runner import Runner
from envserver.protocol import calls, text, values
from envserver.protocol.errors import InvalidRequest
from envserver.protocol.messages import Answer
from envserver.protocol.spec import EnvSpec
from envserver.shm.layout import Layout


class Host(abc.ABC):
    """A loaded env. Methods raise InvalidRequest or EnvFailed for the trainer to see."""

    spec: EnvSpec
    assumed_cost_ns = 0.0  # Of one env's step, for a kind that must not be timed.

    @abc.abstractmethod
    def driver(self, memory: mmap.mmap, layout: Layout) -> object:
        """A capsule that holds an es_driver for this worker's envs."""

    def carry_out(self, call: calls.Call, runner: Runner) -> Answer:
        """Any call that the runner cannot answer alone."""
        if isinstance(call, calls.Log):
            return Answer(payloads=(values.pack(self.take_log()),))
        if isinstance(call, calls.ReadTable):
            raise text.unknown("table", call.name, self.spec.tables)
        raise InvalidRequest(f"{type(call).__name__} is not a call that {self.spec.name} takes")

    def take_log(self) -> dict[str, tuple[float, float]]:
        """Each field's sum and count since the last call."""
        return {}

    def take_exception(self) -> BaseException | None:
        """What env code raised, if that is why the runner last failed."""
        return None
