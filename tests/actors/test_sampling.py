"""`sample_legal` against SciPy's softmax and chi-square test."""

import itertools
import os
import subprocess
import sys

import numpy as np
import pytest
from gymnasium.spaces import Box, Discrete, MultiBinary, MultiDiscrete
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from scipy.special import log_softmax
from scipy.stats import chi2_contingency, chisquare

from envserver import InvalidRequest, sample_legal
from tests.games import packed

pytestmark = pytest.mark.native

ALL = np.ones((3, 4), bool)
FLAT = np.zeros((3, 4))


def expected_log_probs(masks, logits):
    return log_softmax(
        np.where(masks, 0.0 if logits is None else logits.astype(float), -np.inf), -1
    )


@pytest.mark.parametrize("weighted", [False, True])
@pytest.mark.parametrize("size", [7, 65, 527])
def test_a_million_samples_are_legal_and_rightly_distributed(size, weighted):
    rng = np.random.default_rng(size)
    mask = rng.random(size) < min(0.6, 40 / size)
    mask[[0, -1]] = True
    logits = rng.normal(size=size).astype(np.float32) if weighted else None
    masks = np.tile(mask, (10_000, 1))
    tiled, forms = (
        logits if logits is None else np.tile(logits, (10_000, 1)),
        [masks, packed(masks)],
    )
    drawn = np.concatenate([sample_legal(form, tiled, rng=rng)[0] for form in forms * 50])
    counts = np.bincount(drawn, minlength=size)
    assert counts[mask].sum() == 1_000_000
    odds = np.exp(expected_log_probs(mask, logits))[mask]
    assert chisquare(counts[mask], odds * 1_000_000).pvalue > 1e-3


def test_rows_parts_and_calls_are_independent():
    rng, space = np.random.default_rng(0), MultiDiscrete([4, 4])
    first, second = (
        sample_legal(np.ones((100_000, 8), bool), rng=rng, space=space)[0] for _ in "ab"
    )
    for a, b in [first.T, (first[:, 0], second[:, 0]), (first[1:, 0], first[:-1, 1])]:
        assert chi2_contingency(np.bincount(4 * a + b).reshape(4, 4)).pvalue > 1e-3


@settings(max_examples=150)
@given(
    nvec=st.lists(st.sampled_from([1, 2, 7, 8, 9, 63, 64, 65, 130]), min_size=1, max_size=4),
    rows=st.integers(0, 35),
    density=st.sampled_from([0, 0.1, 0.9, 1]),
    dtype=st.sampled_from([None, np.float16, np.float32, np.float64]),
    scale=st.sampled_from([1, 1000]),
    seed=st.integers(0, 2**32),
)
def test_both_forms_give_the_same_legal_draw_and_its_log_probability(
    nvec, rows, density, dtype, scale, seed
):
    rng, space = np.random.default_rng(seed), MultiDiscrete(nvec, start=[-2] * len(nvec))
    starts, each = np.cumsum([0, *nvec]), np.arange(rows)[:, None]
    masks = rng.random((rows, sum(nvec))) < density
    masks[each, starts[:-1] + rng.integers(nvec, size=(rows, len(nvec)))] = True
    logits = dtype and (scale * rng.normal(size=masks.shape)).astype(dtype)
    forms = [masks, packed(masks), np.asfortranarray(masks), masks.astype(np.int8)]
    draws = [sample_legal(f, logits, rng=np.random.default_rng(seed), space=space) for f in forms]
    actions, log_probs = draws[0]
    assert (actions.dtype, log_probs.dtype) == (np.int64, np.float32)
    assert all(space.contains(action) for action in actions)
    table = np.hstack(
        [
            expected_log_probs(masks[:, a:b], None if logits is None else logits[:, a:b])
            for a, b in itertools.pairwise(starts)
        ]
    )
    assert_allclose(log_probs, table[each, starts[:-1] + actions + 2].sum(axis=1), atol=1e-5)
    for other in draws[1:]:
        assert_array_equal(other[0], actions)
        assert_array_equal(other[1], log_probs)


def test_extreme_logits_are_exact():
    masks = np.tile([True, True, True, False], (1000, 1))
    for row in ([-np.inf, 0, -np.inf, np.inf], [-1e300, 1e300, 0, 0], [-3e38, 3e38, -3e38, 0]):
        dtype = np.float64 if row[1] > 1e39 else np.float32
        actions, log_probs = sample_legal(masks, np.tile(np.array(row, dtype), (1000, 1)))
        assert (actions == 1).all() and (log_probs == 0).all()


def test_other_shapes_and_spaces():
    action, log_prob = sample_legal([0, 0, 1])
    assert (action.shape, action, log_prob) == ((), 2, 0)
    assert sample_legal(np.ones((2, 3, 4), bool), np.zeros((2, 3, 4)))[0].shape == (2, 3)
    assert sample_legal([[0, 1, 0]], space=Discrete(3, start=-5))[0].tolist() == [-4]
    assert sample_legal([[0, 1, 1, 0]], space=MultiBinary(2))[0].tolist() == [[1, 0]]
    grid = MultiDiscrete([[1, 2], [2, 1]])
    assert sample_legal([[1, 0, 1, 1, 0, 1]], space=grid)[0].tolist() == [[[0, 1], [0, 0]]]


def test_draws_without_a_generator_differ():
    masks = np.ones((100, 4), bool)
    assert (sample_legal(masks)[0] != sample_legal(masks)[0]).any()


def test_every_vector_width_draws_alike():
    program = (
        "import numpy as np, envserver; r = np.random.default_rng(0);"
        "m, x = r.random((99, 70)) < .5, r.normal(size=(99, 70));"
        "print([a.tolist() for y in (None, x) for a in envserver.sample_legal(m, y, rng=r)])"
    )
    outputs = {
        subprocess.check_output(
            [sys.executable, "-c", program], env=os.environ | {"ENVSERVER_VECTOR_WIDTH": width}
        )
        for width in ("baseline", "avx2", "avx512")
    }
    assert len(outputs) == 1


def test_a_fault_is_found_in_any_row():
    masks, logits = np.ones((35, 3), bool), np.zeros((35, 3))
    for row in range(35):
        with pytest.raises(InvalidRequest, match=f"row {row} of the masks"):
            sample_legal(changed(masks, row, False), logits)
        for value in (np.nan, np.inf, -np.inf):
            with pytest.raises(InvalidRequest, match=f"row {row} of the logits"):
                sample_legal(masks, changed(logits, row, value))


def changed(array, index, value):
    array = array.copy()
    array[index] = value
    return array


@pytest.mark.parametrize(
    ("masks", "logits", "keywords", "message"),
    [
        (changed(ALL, 1, False), None, {}, "row 1 of the masks has no legal action"),
        (packed(changed(ALL, 2, False)), FLAT, {}, "row 2 of the masks has no legal action"),
        (ALL, changed(FLAT, (2, 3), np.nan), {}, "row 2 of the logits holds NaN"),
        (changed(ALL, (1, 0), False), changed(FLAT, (1, 0), np.nan), {}, "row 1 .* NaN"),
        (ALL, changed(FLAT, (1, 3), np.inf), {}, r"row 1 .* \+inf"),
        (ALL, changed(FLAT, 0, -np.inf), {}, "row 0 .* -inf to every legal action"),
        (ALL, FLAT[:, :3], {}, r"for 3 logits must have shape \(3, 3\), not \(3, 4\)"),
        (ALL, FLAT[:2], {}, "a row for each mask"),
        (packed(ALL), FLAT[:, :3], {}, "row 0 .* past the last action"),
        (packed(ALL), np.zeros((3, 65)), {}, r"must have shape \(3, 2\)"),
        (packed(ALL).view(np.int64), None, {}, "packed ones are uint64"),
        (changed(FLAT, 0, -np.inf), None, {}, "only 0 .illegal. and 1"),
        (None, None, {}, 'masks="dense"'),
        (ALL[:, :0], None, {}, "rows, actions"),
        (ALL, None, {"rng": 0}, "default_rng"),
        (ALL, None, {"space": Discrete(5)}, r"must have shape \(3, 5\)"),
        (ALL, FLAT[:, :3], {"space": Discrete(4)}, "needs 4 logits"),
        (ALL, None, {"space": Box(0, 1)}, "Discrete, MultiDiscrete"),
    ],
)
def test_bad_input_is_refused_with_its_cause(masks, logits, keywords, message):
    with pytest.raises(InvalidRequest, match=message):
        sample_legal(masks, logits, **keywords)
