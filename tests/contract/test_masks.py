"""Action masks, against those that tests/games.py works out from each observation."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from envserver import CallOrderError, InvalidRequest, WorkerCrashed, sample_legal
from tests.games import MODES, packed, sieve_masks

pytestmark = pytest.mark.native


def shown_masks(obs, nvec):
    """An env that awaits its reset with nothing legal shows everything as legal."""
    masks = sieve_masks(obs, nvec)
    return masks | ~masks.any(axis=1, keepdims=True)


def check(batch, nvec):
    assert_array_equal(batch.mask, shown_masks(batch.obs, nvec), strict=True)
    assert_array_equal(batch.mask_bits, packed(batch.mask), strict=True)
    assert_array_equal(batch.ended.mask, sieve_masks(batch.ended.obs, nvec), strict=True)
    assert_array_equal(batch.ended.mask_bits, packed(batch.ended.mask), strict=True)


def play_and_check(pool, nvec):
    rng, batch, ended = np.random.default_rng(0), pool.reset(seed=0), 0
    for step in range(12):
        check(batch, nvec)
        assert_array_equal(pool.action_masks(), batch.mask, strict=True)
        assert_array_equal(pool.action_mask_bits(), batch.mask_bits, strict=True)
        masks = batch.mask if step % 2 else batch.mask_bits
        batch = pool.step(sample_legal(masks, rng=rng, space=pool.action_space)[0])
        ended += len(batch.ended.rows)
        where = rng.random(pool.num_envs) < (0.3 if step % 3 == 0 else 0)
        if pool.plan.autoreset == "disabled":
            where |= batch.terminated | batch.truncated
        if where.any():
            check(batch, nvec)
            batch = pool.reset(where=where)
    assert ended > pool.num_envs


@pytest.mark.parametrize("actions", [1, 7, 63, 64, 65, 527])
def test_dense_and_packed_masks_agree(client, actions):
    pool = client.open("sieve", 70, masks="both", workers=1, options={"actions": actions})
    play_and_check(pool, [actions])


@pytest.mark.parametrize("multi", [False, True])
@pytest.mark.parametrize("mode", MODES)
def test_a_mask_belongs_to_the_observation_beside_it(client, mode, multi):
    settings = {"autoreset": mode, "max_episode_steps": 3, "options": {"multi": multi}}
    pool = client.open("sieve", 11, masks="both", workers=2, copy=not multi, **settings)
    play_and_check(pool, [5, 3, 70] if multi else [5])


def test_masks_follow_buffers_and_snapshots(client):
    pool = client.open("sieve", 9, masks="both", buffers=3, workers=1)
    pool.async_reset(seed=0)
    for _ in range(10):
        check(batch := pool.recv(), [5])
        pool.send(batch.buffer, batch.mask.argmax(axis=1))
    with pytest.raises(CallOrderError, match="drain"):
        pool.action_masks()
    pool.drain()
    blob, masks = pool.snapshot(), pool.action_masks()
    pool.reset()
    check(batch := pool.restore(blob), [5])
    assert_array_equal(batch.mask, masks)


@pytest.mark.parametrize("masks", [None, "dense", "packed", "off"])
def test_a_form_that_is_off_is_absent_and_says_how_to_turn_it_on(client, masks):
    pool = client.open("sieve", 4, masks=masks, workers=1)
    expected = sieve_masks((batch := pool.reset()).obs, [5])
    for form, shown, read, wanted in [
        ("dense", batch.mask, pool.action_masks, expected),
        ("packed", batch.mask_bits, pool.action_mask_bits, packed(expected)),
    ]:
        if form == (masks or "dense"):
            assert_array_equal(shown, wanted)
            out = np.zeros_like(wanted)
            assert read(out) is out
            assert_array_equal(out, wanted)
        else:
            assert shown is None
            with pytest.raises(InvalidRequest, match=f'masks="{form}" or "both"'):
                read()
    illegal = expected.argmin(axis=1)
    if masks == "off":
        assert_array_equal(pool.step(illegal).reward, illegal)
    else:
        with pytest.raises(InvalidRequest, match="illegal"):
            pool.step(illegal)


def test_an_unfit_out_array_is_refused_with_one_that_fits(client):
    pool = client.open("sieve", 4, masks="both", workers=1, options={"actions": 65})
    with pytest.raises(CallOrderError, match="reset"):
        pool.action_masks()
    pool.reset()
    frozen = np.broadcast_to(False, (4, 65))
    for out in (np.empty((4, 64), bool), np.empty((4, 65), np.uint8), frozen, []):
        with pytest.raises(InvalidRequest, match=r"np.empty\(\(4, 65\), np.bool\)"):
            pool.action_masks(out=out)
    for out in (np.empty((4, 1), np.uint64), np.empty((4, 2), np.int64)):
        with pytest.raises(InvalidRequest, match=r"np.empty\(\(4, 2\), np.uint64\)"):
            pool.action_mask_bits(out=out)


def test_an_env_without_masks_says_so(client):
    with pytest.raises(InvalidRequest, match="mask"):
        client.open("countdown", 2, masks="dense", workers=1)
    pool = client.open("countdown", 2, workers=1)
    assert pool.reset().mask is None
    with pytest.raises(InvalidRequest, match="has no action masks"):
        pool.action_masks()


@pytest.mark.parametrize("multi", [False, True])
def test_an_illegal_action_is_named_and_steps_nothing(client, multi):
    pool = client.open("sieve", 6, workers=2, options={"actions": 300, "multi": multi})
    first = pool.reset()
    actions = sample_legal(first.mask, space=pool.action_space)[0]
    bad, last_part = actions.copy(), first.mask[4, -70 if multi else 0 :]
    bad.reshape(6, -1)[4, -1] = choice = np.flatnonzero(~last_part)[-1]
    message = rf"action {choice} {'.part 2. ' if multi else ''}for env 4 is illegal"
    with pytest.raises(InvalidRequest, match=message):
        pool.step(bad)
    with pytest.raises(InvalidRequest, match=message):
        pool.send(1, bad[pool.buffer_slices[1]])
    assert not pool.in_flight
    assert_array_equal(pool.reset(where=np.zeros(6, bool)).obs, first.obs)
    assert_array_equal(pool.step(actions).reward, actions.reshape(6, -1)[:, 0])


def test_the_action_that_a_next_step_reset_ignores_need_not_be_legal(client):
    pool = client.open("sieve", 4, autoreset="next_step", max_episode_steps=1, workers=1)
    batch = pool.step(pool.reset().mask.argmax(axis=1))
    assert not batch.mask[1:].all(axis=1).any()
    assert pool.step(batch.mask.argmin(axis=1)).obs[:, 1:].tolist() == [[1, 0]] * 4


@pytest.mark.parametrize(("step", "multi"), [(0, False), (1, False), (1, True)])
def test_a_live_env_with_no_legal_action_is_reported(client, step, multi):
    options = {"stuck_env": 3, "stuck_step": step, "multi": multi}
    pool = client.open("sieve", 4, workers=1, options=options)
    with pytest.raises(WorkerCrashed, match="env 3 has no legal action"):
        pool.step(sample_legal(pool.reset().mask, space=pool.action_space)[0])


@pytest.mark.parametrize("mode", MODES)
def test_a_vector_env_gives_masks_in_info(make_vec, mode):
    with make_vec("sieve", 6, autoreset_mode=mode, max_episode_steps=3, workers=1) as envs:
        obs, info = envs.reset(seed=0)
        for _ in range(8):
            assert_array_equal(info["action_mask"], shown_masks(obs, [5]))
            assert info["_action_mask"].all()
            obs, _, terminated, truncated, info = envs.step(info["action_mask"].argmax(axis=1))
            if (over := terminated | truncated).any() and mode == "same_step":
                final = sieve_masks(np.stack(info["final_obs"][over]), [5])
                assert_array_equal(info["final_info"]["action_mask"][over], final)
            elif over.any() and mode == "disabled":
                obs, info = envs.reset(options={"reset_mask": over})
