"""Envs of our own in the styles of PufferLib 5.0 (ferry) and of early 4.0; and other versions."""

import shutil
from pathlib import Path

import numpy as np
import pytest

from envserver import InvalidRequest, WorkerCrashed
from envserver.toolchain import compiler

pytestmark = pytest.mark.native

ENVS = Path(__file__).parent / "envs"
FERRY = ENVS / "ocean" / "ferry" / "ferry.h"
TOTAL, TICK, NOISE, ROUTE = range(4)


@pytest.fixture(scope="module")
def ferry():
    return compiler.cached_library(FERRY)


def test_a_5_0_env_matches_a_model_under_the_defaults_of_its_ini_files(embedded):
    rng, rows = np.random.default_rng(0), 3 * 50
    with embedded.open(FERRY, rows, workers=1) as pool:
        batch = pool.reset(seed=0)
        assert batch.mask is None and (batch.obs[:, ROUTE] == len("pier #4")).all()
        totals, ticks, lengths, noise = np.zeros(rows), np.zeros(rows), [], []
        for _ in range(30):
            actions = rng.choice(3, rows, p=[0.45, 0.45, 0.1])
            batch, fares = pool.step(actions), np.array([0.5, 2, -1])[actions]
            totals, ticks = totals + fares, ticks + 1
            landed = np.repeat(actions[::3] == 2, 3)
            ended = landed | (ticks == 7)
            assert batch.reward.tolist() == fares.tolist()
            assert batch.terminated.tolist() == ended.tolist()
            assert batch.truncated.tolist() == (ended & ~landed).tolist()
            assert batch.ended.returns.tolist() == totals[ended].tolist()
            lengths += ticks[ended].tolist()
            totals[ended] = ticks[ended] = 0
            assert batch.obs[:, [TOTAL, TICK]].tolist() == np.stack([totals, ticks], 1).tolist()
            noise.append(batch.obs[0, NOISE])
        assert pool.log() == pytest.approx({"length": np.mean(lengths)})
    assert len(set(noise)) > 20  # The seed 0 would leave the first env's xorshift at 0.


def test_options_replace_defaults_of_every_kind(embedded, ferry):
    options = {"num_agents": 2, "fares": np.array([4, 8, 16]), "route": "a,b", "horizon": "2"}
    with embedded.open(ferry, 2, workers=0, options=options) as pool:
        assert pool.reset(seed=1).obs[:, ROUTE].tolist() == [3, 3]
        assert pool.step([0, 1]).reward.tolist() == [4, 8]
        assert pool.step([0, 1]).ended.lengths.tolist() == [2, 2]


def test_masks_start_open_and_it_does_not_matter_who_allocates(embedded, ferry, tmp_path):
    compiler.build(FERRY, tmp_path / "tides.so", ["-DTIDES", "-DMY_VEC_INIT"])
    with (
        embedded.open(tmp_path / "tides.so", 6, workers=0) as tides,
        embedded.open(ferry, 6, workers=0, buffers=1) as plain,
    ):
        assert tides.reset(seed=2).mask.tolist() == [[True, False, True]] * 6
        plain.reset(seed=2)
        batch = tides.step([0] * 6)
        assert batch.mask.all() and batch.obs.tolist() == plain.step([0] * 6).obs.tolist()


def test_an_ini_file_beside_the_env_is_built_in_and_followed(embedded, tmp_path):
    source, ini = Path(shutil.copy(FERRY, tmp_path)), tmp_path / "ferry.ini"
    (tmp_path / "pufferenv.h").write_text("#error PufferLib's own")
    ini.write_text('[env]\r\nnum_agents=1\r\npaying=0x2\r\nfares=1,2,3\r\nroute="\\"é??/"\r\n')
    with pytest.raises(InvalidRequest, match=r"ferry: it needs options for 'horizon'$"):
        embedded.open(source, workers=0)
    ini.write_text(ini.read_text() + "horizon = 5\n")
    with embedded.open(source, workers=0) as pool:
        assert pool.reset().obs[0, ROUTE] == len('\\"é??/'.encode())
        assert pool.step([1]).reward.tolist() == [4]
    ini.write_text("[env]\nhorizon\n")
    with pytest.raises(InvalidRequest, match=r"ferry\.ini, line 2: expected KEY = VALUE"):
        embedded.open(source, workers=0)


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"horizen": 3}, InvalidRequest, "did you mean 'horizon'"),
        ({"num_bots": 1}, InvalidRequest, "unknown option 'num_bots'"),
        ({"horizon": "long"}, InvalidRequest, "'horizon' must be a number"),
        ({"fares": [1, None]}, InvalidRequest, "'fares' must be a number"),
        ({"num_agents": 6}, InvalidRequest, "more than its `agents` array holds"),
        ({"num_agents": 0}, InvalidRequest, "puf_init must set env->num_agents"),
        ({"fares": [1, 2]}, WorkerCrashed, "(?s)puf_init was killed by SIGABRT.*three fares"),
    ],
)
def test_a_bad_option_is_named(embedded, ferry, options, error, message):
    with pytest.raises(error, match=message):
        embedded.open(ferry, 6, workers=0, options=options)


def test_an_early_4_0_binding_with_pointers_for_each_agent(embedded):
    with embedded.open(ENVS / "early" / "binding.c", 70, workers=0) as pool:
        assert pool.reset(seed=0).obs.tolist() == [[9]] * 70
        batch = pool.step(actions := np.arange(70) % 5)
        assert batch.obs[:, 0].tolist() == batch.reward.tolist() == actions.tolist()


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({"cy_pong.pyx": ""}, "Cython env of PufferLib 2.0 or earlier; envserver hosts"),
        ({"pong.h": "", "cy_pong.pyx": ""}, "Cython env of PufferLib 2.0"),
        ({"pong.h": "", "binding.c": ""}, "3.0 or 4.0 env; give its binding.c"),
        ({"pong.h": ""}, "does not include pufferenv.h"),
        ({"pong.cu": ""}, "GPU env of PufferLib 5.0"),
        ({"pong.h": "#define PUF_BACKEND PUF_GPU"}, "GPU env of PufferLib 5.0"),
        ({"pong.h": '#include "pufferenv.h"\ntypedef float obs_t;'}, "release of PufferLib 5.0"),
        ({"binding.c": "Env *my_vec_init(int *n, Dict *a, Dict *b);"}, "release of PufferLib 4.0"),
        (
            {"pong.h": 'typedef int obs_t;\n#include "pufferenv.h"\nvoid puf_reset(Env6 *e) {}'},
            "(?s)did not compile.*taken for an env of PufferLib 5.0; envserver hosts",
        ),
    ],
)
def test_a_version_that_is_not_hosted_is_named(embedded, tmp_path, files, message):
    for name, text in files.items():
        (tmp_path / name).write_text(text)
    with pytest.raises(InvalidRequest, match=message):
        embedded.open(tmp_path / next(iter(files)), workers=0)
