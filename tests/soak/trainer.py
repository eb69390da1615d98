"""One trainer of the soak: `python -m tests.soak.trainer ROLE SEED LEASE IPC TCP`.

It closes its client and opens another every LEASE seconds, on average.
It checks all that it receives, carries on after errors as the docs say to, and reports on standard
output, a line of JSON at a time. It does not know who was killed, so it cannot excuse an error.
A byte on standard input makes it rest, and the next sets it going; the end of input ends it.
"""

import faulthandler
import importlib
import itertools
import json
import os
import select
import signal
import sys
import time

import numpy as np

import envserver
from tests.soak import laws
from tests.soak.roles import REPLAY, ROLES, TWINNED
from tests.soak.twins import TwinLaw

_REPORT_SECONDS = 0.2
_SAMPLE_ROWS = 128
_SEQUENCES, _SEQUENCE_STEPS = 16, 3


def report(kind, **details):
    print(json.dumps({"kind": kind, "at": time.monotonic(), **details}), flush=True)


def report_error(during, error):
    report("error", during=during, name=type(error).__name__, message=str(error))


class Player:
    """Steps one pool."""

    def __init__(self, client, name, rng, env, law):
        self._role, self._rng = ROLES[name], rng
        role = self._role
        label = f"{name} {os.getpid()}"
        self._pool = client.open(env, role.num_envs, workers=2, label=label, **role.settings)
        assert self._pool.transport == role.transport
        self._law = law
        self._sent = None  # Actions, by buffer or first-ready env; None until a reset.
        self._version = None  # Of its policy's weights, once it has one.

    def play(self):
        """Returns the number of batches that it checked."""
        try:
            if self._sent is None:
                return self._reset()
            if self._role.rolls_out and self._rng.random() < 0.8:
                return self._roll_out()
            if "batch_size" in self._role.settings:
                return self._take_first_ready()
            return self._overlap() if self._role.overlaps else self._step()
        except envserver.WorkerCrashed as error:
            report_error("step", error)
            self._law.interrupted()
            self._sent = None
            return 0

    def _reset(self):
        self._law.check_reset(self._note(self._pool.reset(seed=0)))
        self._sent = {}
        return 1

    def _step(self):
        actions = self._law.actions(slice(None), self._rng)
        self._law.check_step(slice(None), actions, self._note(self._pool.step(actions)))
        return 1

    def _roll_out(self):
        from tests.policies import linear  # Only this role pays for importing ONNX.

        pool, steps = self._pool, int(self._rng.integers(1, 200))
        if self._version is None:
            pool.set_policy(linear(pool, scale=0))
            self._version = 0
        pool.async_rollout(steps)
        pool.set_weights({"bias": np.full(3, self._version + 1)})
        self._version += 1
        rollout = self._note(pool.recv_rollout())
        laws.expect("version", rollout.version, self._version - 1)
        laws.expect(
            "value", rollout.outputs["value"], np.full((steps, pool.num_envs), 3 * rollout.version)
        )
        self._law.check_rollout(steps, rollout)
        return steps

    def _overlap(self):
        pool = self._pool
        for buffer, rows in enumerate(pool.buffer_slices):
            if buffer not in self._sent:
                self._sent[buffer] = self._law.actions(rows, self._rng)
                pool.send(buffer, self._sent[buffer])
        batch, oldest = self._note(pool.recv()), next(iter(self._sent))
        laws.expect("buffer", batch.buffer, oldest)
        self._law.check_step(pool.buffer_slices[oldest], self._sent.pop(oldest), batch)
        return 1

    def _take_first_ready(self):
        pool, size = self._pool, self._role.settings["batch_size"]
        if not self._sent:
            self._sent = dict(enumerate(self._law.actions(slice(None), self._rng)))
            pool.send(None, list(self._sent.values()))
        batch = self._note(pool.recv())
        ids = batch.env_ids
        laws.expect("the batch's size", len(set(ids)), size)
        self._law.check_step(ids, np.array([self._sent[each] for each in ids]), batch)
        actions = self._law.actions(ids, self._rng)
        self._sent.update(zip(ids, actions, strict=True))
        pool.send(batch.buffer, actions)
        return 1

    def _note(self, batch):
        if batch.restarted is not None and batch.restarted.any():
            report("restarted", envs=int(batch.restarted.sum()))
        return batch


class Learner:
    """Samples the replay, sets priorities, and adds rows that obey the same law as the workers'."""

    def __init__(self, client, law, rng):
        self._replay, self._law, self._rng = client.replay(REPLAY), law, rng

    def learn(self):
        """Returns the number of samples that it checked."""
        obs = self._rng.integers(1000, 2000, (4, 3), np.int32)
        obs[:, 2] %= laws.length(obs)
        try:
            self._replay.add(**laws.sieve_rows(obs, laws.most_steps(obs)))
        except envserver.WorkerCrashed as error:
            report_error("add", error)
        sample = self._replay.sample(_SAMPLE_ROWS, min_size=1)
        laws.expect("the sample's size", len(sample.ids), _SAMPLE_ROWS)
        self._law.check(sample)
        self._replay.update(sample.ids, self._rng.uniform(0, 2, _SAMPLE_ROWS))
        laws.check_sequences(self._replay.sample_sequences(_SEQUENCES, _SEQUENCE_STEPS, min_size=1))
        return 2


class Trainer:
    def __init__(self, name, seed, lease, ipc, tcp):
        self._lease = float(lease)
        self._name, self._role = name, ROLES[name]
        self._rng = np.random.default_rng(int(seed))
        self._addresses = [{"shm": ipc, "tcp": tcp}[x] for x in self._role.transport.split("+")]
        self._replay_law = laws.ReplayLaw()
        if self._role.rolls_out:  # Now, or the census could take the import for growth.
            importlib.import_module("tests.policies")
        if self._role.env == "twinned":  # All at once, so that the trainer never grows later.
            self._own = envserver.connect()
            twins = [(env, TwinLaw(self._own, env, self._role)) for env in TWINNED]
            self._rng.shuffle(twins)
            self._turns = itertools.cycle(twins)
            self._lease /= len(twins)
        else:
            self._turns = ((self._role.env, laws.PoolLaw(self._role)) for _ in itertools.count())

    def run(self):
        os.nice(10)  # So that a killed process starts again quickly, and kills can come often.
        while True:
            try:
                with envserver.connect(self._addresses, timeout=30) as client:
                    player = self._train(client)
                    if self._rng.random() < 0.5:
                        player = None  # Its pool is collected, not closed.
                del player
            except envserver.ServerUnavailable as error:
                report_error("any", error)
            except envserver.WorkerCrashed as error:
                report_error("close", error)
            if _is_called():
                _rest()

    def _train(self, client):
        """Until it is time for another pool, or to rest. Returns its player, if it has one."""
        role, rng = self._role, self._rng
        player = role.env and Player(client, self._name, rng, *next(self._turns))
        learner = role.learns and Learner(client, self._replay_law, rng)
        while role.spared or rng.random() > _REPORT_SECONDS / self._lease:
            batches = samples = 0
            began = time.monotonic()
            while time.monotonic() < began + _REPORT_SECONDS:
                batches += player.play() if player else 0
                samples += learner.learn() if learner else 0
                if rng.random() < 0.05:  # Long enough for the other side to fall asleep.
                    time.sleep(rng.uniform(0, 0.01))
            if batches or samples:
                report("progress", began=began, batches=batches, samples=samples)
            if _is_called():
                if not role.spared:
                    break
                _rest()
        return player


def _is_called():
    return bool(select.select([sys.stdin], [], [], 0)[0])


def _rest():
    if not os.read(0, 1):
        sys.exit()
    report("resting")
    if not os.read(0, 1):
        sys.exit()


if __name__ == "__main__":
    faulthandler.register(signal.SIGUSR1)
    Trainer(*sys.argv[1:]).run()
