"""Starting, pausing, stopping and failing."""

import itertools
import logging
import queue
import subprocess
import sys
import threading
import time

import numpy as np
import pytest

from envserver import Actors, CallOrderError, InvalidRequest, WorkerCrashed, evaluate
from tests.games import MODES
from tests.support import SEGFAULT, eventually, fixture_env


def zeros(batch):
    return np.zeros(len(batch.env_ids), np.int64)


def open_countdown(client, **settings):
    return client.open(fixture_env("countdown"), 6, workers=1, **settings)


@pytest.fixture(scope="module")
def pool(embedded):
    with open_countdown(embedded) as pool:
        yield pool


@pytest.mark.parametrize("on_experience", [None, id])
def test_no_policy_call_runs_while_paused(pool, on_experience):
    inside, calls = threading.Event(), []

    def policy(batch):
        inside.set()
        time.sleep(0.0005)
        calls.append(batch.buffer)
        inside.clear()
        return zeros(batch)

    with Actors(pool, policy, on_experience=on_experience) as actors:
        for _ in range(40):
            inside.wait()
            actors.pause()
            assert not inside.is_set()
            before = len(calls)
            assert pool.get("step").shape == (6,)
            time.sleep(0.001)
            assert len(calls) == before and not inside.is_set()
            actors.resume()
    assert calls == [call % 2 for call in range(actors.loops)]
    assert actors.steps == 3 * actors.loops


def test_pause_does_not_wait_for_a_callback_that_waits_for_the_trainer(pool):
    inbox = queue.Queue(1)
    actors = Actors(pool, zeros, 3, on_experience=lambda each: inbox.put(each)).start()
    eventually(lambda: actors.steps == 6)
    actors.pause()
    actors.resume()
    assert not actors.stop(timeout=0.01)
    steps = 0
    while actors.running or not inbox.empty():
        steps += 0 if inbox.empty() else len(inbox.get().action)
    assert steps == actors.steps == 3 * actors.loops


def test_every_call_works_from_every_state(pool):
    for calls in itertools.product(["start", "pause", "resume", "stop", "join"], repeat=4):
        actors, fresh = Actors(pool, zeros, 2), True
        for call in calls:
            if call == "start" and not fresh:
                with pytest.raises(CallOrderError, match="run once"):
                    actors.start()
            else:
                getattr(actors, call)()
            fresh &= call not in ("start", "stop")
        assert actors.stop() and actors.join() and not actors.running and not pool.in_flight


def test_join_waits_through_another_threads_pause(pool):
    actors = Actors(pool, zeros, 2)
    actors.pause()
    assert not actors.start().join()
    (other := threading.Thread(target=actors.pause)).start()
    other.join()
    actors.resume()
    assert actors.loops == 0 and np.isnan(actors.returns).all()
    threading.Timer(0.05, actors.resume).start()
    assert actors.join() and actors.episodes == 12


@pytest.mark.parametrize("inner_thread", [False, True])
def test_a_pause_holds_until_its_own_resume(pool, inner_thread):
    def look():
        actors.pause()
        actors.resume()

    with Actors(pool, zeros) as actors:
        actors.pause()
        other = threading.Thread(target=look)
        (other.start(), other.join()) if inner_thread else look()
        loops = actors.loops
        time.sleep(0.1)
        assert actors.loops == loops
        actors.resume()
        eventually(lambda: actors.loops > loops)


def test_a_policy_may_pause_and_stop_its_own_loop(pool):
    def policy(batch):
        actors.pause() if actors.loops == 4 else actors.loops == 8 and actors.stop()
        return zeros(batch)

    actors = Actors(pool, policy)
    assert not actors.start().join(0.05)
    eventually(lambda: actors.loops == 5)
    actors.resume()
    assert actors.join() and actors.loops == 9


@pytest.mark.parametrize("mode", MODES)
def test_a_loop_carries_on_from_where_the_pool_stands_and_counts_real_steps(client, mode):
    with open_countdown(client, autoreset=mode, options={"period": 9}) as pool:
        parts = []
        for on_experience in (parts.append, parts.append):
            with Actors(pool, zeros, on_experience=on_experience) as actors:
                eventually(lambda: actors.loops > 7)
        rows = np.concatenate([part.obs for part in parts]).tolist()
        for env in range(6):
            own = [row for row in rows if row[0] == env]
            steps = ([env, e, t] for e in itertools.count() for t in range((env + e) % 9 + 1))
            assert own == list(itertools.islice(steps, len(own)))
        with Actors(pool, zeros) as actors:
            eventually(lambda: actors.loops > 50)
        now = pool.reset(where=np.zeros(6, bool)).obs.tolist()
    played = sum(t + sum((env + e) % 9 + 1 for e in range(episode)) for env, episode, t in now)
    assert actors.steps == played - len(rows)


def test_loops_run_side_by_side_but_not_on_one_pool(client, pool):
    with open_countdown(client) as other, Actors(pool, zeros) as first:
        second = Actors(other, zeros, 50).start()
        for call in (Actors, evaluate):
            with pytest.raises(CallOrderError, match="Actors are running this pool"):
                call(pool, zeros, 1)
        assert second.join() and first.running
    assert second.lengths.tolist() == (np.add.outer(range(6), range(50)) % 4 + 1).tolist()


@pytest.mark.parametrize("call", ["pause", "resume", "stop", "join"])
def test_a_policys_exception_surfaces_in_the_caller(pool, call, caplog):
    def policy(batch):
        return zeros(batch) + 0 // (5 - actors.loops)

    actors = Actors(pool, policy)
    actors.start()
    eventually(lambda: not actors.running)
    with pytest.raises(ZeroDivisionError) as caught:
        getattr(actors, call)()
    assert caught.traceback[-1].name == "policy" and "ZeroDivisionError" in caplog.text
    assert actors.stop()
    with pytest.raises(ZeroDivisionError):
        actors.join()
    assert len(pool.step([0] * 6).obs) == 6


def test_other_failures_surface_too(client, pool):
    with pytest.raises(InvalidRequest, match="action 7 for env 0"):
        Actors(pool, lambda batch: zeros(batch) + 7).start().join()
    with pytest.raises(TypeError, match="len"):
        Actors(pool, zeros, on_experience=len).start().join()
    with client.open(fixture_env("faulty"), 2, workers=1) as faulty:
        with pytest.raises(WorkerCrashed, match="SIGSEGV"):
            Actors(faulty, lambda batch: zeros(batch) + SEGFAULT).start().join()
        faulty.reset()
        actors = Actors(faulty, zeros).start()
    with pytest.raises(CallOrderError, match="closed"):
        actors.join()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((None,), "policy must be a function"),
        ((zeros, 0), "at least 1"),
        ((zeros, 1.5), "an integer"),
        ((zeros, 10**12), "at most"),
    ],
)
def test_bad_arguments_are_refused(pool, arguments, message):
    with pytest.raises(InvalidRequest, match=message):
        Actors(pool, *arguments)


def test_debug_logging_traces_the_phases(embedded, caplog):
    """On a new pool, whose first step ends an episode."""
    with open_countdown(embedded) as pool, caplog.at_level(logging.DEBUG, "envserver.actors"):
        Actors(pool, zeros, 1, on_experience=id).start().join()
    phases = ["observed", "calling the policy", "acting", "finished episodes", "handing", "ended"]
    places = [caplog.text.index(phase) for phase in phases]
    assert places == sorted(places)


def test_a_program_may_end_with_its_loop_running():
    program = (
        "import time, envserver; pool = envserver.connect().open('CartPole-v1', 2, workers=1);"
        "envserver.Actors(pool, lambda batch: [0]).start(); time.sleep(0.1)"
    )
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, timeout=60)
    assert (done.returncode, done.stderr) == (0, b"")


@pytest.mark.parametrize("mode", MODES)
def test_stopping_with_a_full_queue_ends_and_loses_no_step(embedded, mode):
    inbox = queue.Queue(1)
    with open_countdown(embedded, autoreset=mode, buffers=3) as pool:
        actors = Actors(pool, zeros, on_experience=inbox.put).start()
        eventually(lambda: inbox.full() and actors.loops > 1)
        assert actors.stop(timeout=20)
    assert sum(len(each.env_ids) for each in inbox.queue) == actors.steps > 0
    assert inbox.maxsize == 1


def test_two_loops_that_fill_one_queue_both_stop(embedded, pool):
    inbox = queue.Queue(2)
    with open_countdown(embedded) as other:
        both = [Actors(each, zeros, on_experience=inbox.put).start() for each in (pool, other)]
        eventually(lambda: inbox.full() and all(actors.steps for actors in both))
        assert all(actors.stop(timeout=20) for actors in both)
    assert sum(len(each.env_ids) for each in inbox.queue) == sum(each.steps for each in both)
    assert inbox.maxsize == 2
