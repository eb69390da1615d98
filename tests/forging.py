"""Seeded fuzzing of an env with forged snapshots whose checksums are valid.

Call `assert_forgeries_are_harmless` from a test that is marked `native`, so that it also runs under
AddressSanitizer and UBSan.
"""

import hashlib
import struct

import msgspec
import numpy as np
from gymnasium.vector.utils import batch_space

from envserver import InvalidRequest
from envserver.pool.snapshots import MAGIC

VICTIM, NEIGHBOURS = 1, [0, 2]
_HEADER = len(MAGIC) + 1
_EDGE_BYTES = 64  # The runner's counts come first, and many envs' last fields are their counters.
_INTEGERS = [-(2**31), -2, -1, 0, 1, 2, 7, 20, 21, 64, 255, 1000, 2**31 - 1]
_FLOATS = [np.nan, np.inf, -np.inf, 1e300, -1e30, 1e16, -1e9, 1e3, -5, 1e-320]
_WORDS = [
    *(struct.pack("i", each) for each in _INTEGERS),
    *(struct.pack("q", each) for each in [*_INTEGERS, 2**63 - 1, 2**61 - 1, -(2**63)]),
    *(struct.pack("d", each) for each in _FLOATS),
    *(struct.pack("f", each) for each in (np.nan, np.inf, -1e30)),
]


def entries_of(blob):
    return _body(blob)["entries"]


def with_entry(blob, env_id, entry):
    """The snapshot with one env's entry replaced, and a checksum to match."""
    body = _body(blob)
    body["entries"][env_id] = bytes(entry)
    packed = msgspec.msgpack.encode(body)
    return blob[:_HEADER] + hashlib.sha256(packed).digest() + packed


def _body(blob):
    return msgspec.msgpack.decode(blob[_HEADER + hashlib.sha256().digest_size :])


def mutate(entry, other, own_bytes, rng):
    """One to three changes, most of them within the env's own state, which ends the entry."""
    forged = bytearray(entry)
    for _ in range(rng.integers(1, 4)):
        size = len(forged)
        spans = [(0, _EDGE_BYTES), (0, size), (size - _EDGE_BYTES, size), (size - own_bytes, size)]
        start, stop = spans[rng.choice(4, p=[0.15, 0.15, 0.2, 0.5])]
        at = int(rng.integers(max(start, 0), min(stop, size)))
        match rng.choice(["word", "bit", "noise", "splice", "size"], p=[0.5, 0.2, 0.1, 0.15, 0.05]):
            case "word":
                word = _WORDS[rng.integers(len(_WORDS))]
                at = max(0, at - (at - size) % len(word))  # Aligned as the env's state is.
                forged[at : at + len(word)] = word
            case "bit":
                forged[at] ^= 1 << rng.integers(8)
            case "noise":
                forged[at : at + 16] = rng.bytes(min(16, size - at))
            case "splice":
                forged[at:] = other[at:]
            case "size":
                forged[at + 1 :] = rng.bytes(rng.integers(64))
    return forged


def assert_forgeries_are_harmless(
    client, env, *, rounds=150, steps=25, own_bytes=None, in_space=True, seed=0, **settings
):
    """Each forgery is refused, or else plays on: no crash, no NaN, and no harm to its neighbours.

    `own_bytes` is the size of what the env itself saves, by default that of its state. `in_space`
    says that its observations never leave their space. `settings` go to `open`.
    Returns how many forgeries were refused.
    """
    rng, refused = np.random.default_rng(seed), 0
    settings = {"autoreset": "next_step", "workers": 1, "buffers": 1} | settings
    with client.open(env, 3, **settings) as pool:
        batch, honest = pool.reset(seed=seed), []
        for _ in range(4):
            batch = _play(pool, batch, int(rng.integers(1, steps + 1)), seed)[-1]
            honest.append(pool.snapshot())
        expected = [_neighbours(_play(pool, pool.restore(blob), steps, seed)) for blob in honest]
        entries = [entries_of(blob)[VICTIM] for blob in honest]
        own_bytes = own_bytes or pool.plan.spec.state_bytes
        for number in range(rounds):
            first, second = rng.integers(len(honest), size=2)
            entry = mutate(entries[first], entries[second], own_bytes, rng)
            try:
                batch = pool.restore(with_entry(honest[first], VICTIM, entry))
            except InvalidRequest:
                refused += 1
                batch = pool.reset(seed=seed)
                assert pool.observation_space.contains(_row(batch.obs, VICTIM)), number
                continue
            if pool.plan.spec.render_shape and number % 8 == 0:
                pool.render(VICTIM)
            for name, value in pool.plan.spec.values.items():
                assert not value.readable or np.isfinite(pool.get(name)).all(), number
            batches = _play(pool, batch, steps, seed)
            assert _neighbours(batches) == expected[first], number
            for each in batches:
                assert all(np.isfinite(part).all() for part in [*_leaves(each.obs), each.reward])
                assert not in_space or pool.observation_space.contains(_row(each.obs, VICTIM))
    return refused


def _play(pool, batch, steps, seed):
    """`batch`, and those that follow under seeded legal actions."""
    space, rng, batches = batch_space(pool.action_space, 3), np.random.default_rng(seed), [batch]
    space.seed(seed)
    for _ in range(steps):
        if (mask := batches[-1].mask) is None:
            batches.append(pool.step(space.sample()))
        else:
            batches.append(pool.step(np.argmax(mask * rng.uniform(1, 2, mask.shape), axis=1)))
    return batches


def _leaves(obs):
    return list(obs.values()) if isinstance(obs, dict) else [obs]


def _row(obs, row):
    if isinstance(obs, dict):
        return {name: _row(part, row) for name, part in obs.items()}
    return obs[row, ...]


def _neighbours(batches):
    parts = (part for each in batches for part in [*_leaves(each.obs), each.reward])
    return hashlib.sha256(b"".join(part[NEIGHBOURS].tobytes() for part in parts)).hexdigest()
