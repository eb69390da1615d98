"""How envs are split, where fields lie, and how many workers a pool gets."""

import itertools

from hypothesis import given, settings
from hypothesis import strategies as st

from envserver.protocol.messages import Open
from envserver.protocol.planning import choose_workers, make_plan
from envserver.protocol.spec import EnvSpec, Space
from envserver.server.budget import Budget
from envserver.server.settings import Settings
from envserver.shm.layout import Layout


def spec(**fields):
    observation = Space("box", "float32", (4,), (-1,), (1,))
    action = Space("discrete", "int64", (), (0,), (1,))
    return EnvSpec(name="e", observation=observation, action=action, **fields)


@settings(max_examples=300)
@given(
    envs=st.integers(1, 40) | st.integers(1, 50_000),
    buffers=st.integers(1, 16),
    workers=st.integers(1, 20),
    agents=st.sampled_from([1, 1, 3]),
)
def test_every_env_has_one_place_and_every_worker_a_fair_share(envs, buffers, workers, agents):
    request = Open(env="e", num_envs=envs * agents, buffers=buffers)
    layout = Layout(make_plan(request, spec(row_multiple=agents), workers))
    runs = [run for buffer in layout.runs for run in buffer]
    assert [run.row for run in runs] == [0, *itertools.accumulate(r.count for r in runs)][:-1]
    assert all(run.index == run.row and run.count % agents == 0 for run in runs)
    totals = [sum(counts) for counts in zip(*layout.plan.runs, strict=True)]
    assert (len(layout.runs), len(totals)) == (min(buffers, envs), min(workers, envs))
    assert sum(totals) == envs * agents and min(totals) > 0
    assert max(totals) <= 1.5 * min(totals) + agents
    ends = [column.offset + column.row_bytes * envs * agents for column in layout.columns.values()]
    starts = [column.offset for column in layout.columns.values()]
    assert all(start % 128 == 0 for start in starts)
    assert all(end <= start for end, start in zip(ends, [*starts[1:], layout.size], strict=True))


def test_workers_follow_the_cost_of_a_step():
    def workers(cost_ns, share, cores):
        return choose_workers(Open(env="e", num_envs=8192), spec(), cost_ns, share, cores)

    assert [workers(2, 2, 2), workers(2, 32, 64)] == [1, 1]
    assert [workers(50, 2, 2), workers(10_000, 32, 64)] == [2, 32]
    assert 4 < workers(30, 32, 64) < 32
    assert choose_workers(Open(env="e", num_envs=8192, replay="r"), spec(), 2, 2, 2) == 2


def test_the_first_of_eight_trainers_leaves_cores_for_the_rest():
    budget, shares = Budget(Settings(socket="", cores=64)), []
    for trainer in range(8):
        budget.admit(trainer, Open(env="e", num_envs=1))
        shares.append(budget.core_share())
    assert shares[0] == 32 and shares[-1] == 8 and shares == sorted(shares, reverse=True)
