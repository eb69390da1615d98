"""The actor loop gives on a device what it gives on the host."""

import numpy as np
import pytest

from envserver import Actors, sample_legal
from tests.games import MODES
from tests.gpu.rigs import fetched
from tests.support import plain


@pytest.mark.parametrize("mode", MODES)
def test_seats_and_experience_match_a_host_pool(client, rig, mode):
    def play(put, **settings):
        rng, parts = np.random.default_rng(0), []

        def policy(batch):
            logits = put(rng.normal(size=(len(batch.env_ids), 7)))
            return put(sample_legal(batch.mask, logits, rng=rng)[0])

        with client.open("ConnectFour-v0", 6, workers=1, autoreset=mode, **settings) as pool:
            actors = Actors(pool, [policy, policy], 2, on_experience=parts.append).start()
            actors.join()
        return parts, actors.returns.tolist()

    parts, returns = play(rig.put, device=rig.device, copy=False, staging="trainer")
    expected_parts, expected_returns = play(np.asarray)
    assert isinstance(parts[0].next_obs, rig.cupy.ndarray)
    assert plain([fetched(part) for part in parts]) == plain(expected_parts)
    assert returns == expected_returns
