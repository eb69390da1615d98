"""Objects are used again only when nobody can tell."""

import weakref

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from envserver._native.unbatch import DictMaker, RowSpreader
from tests.support import plain

pytestmark = pytest.mark.native


def _reshape(rows, place):
    rows[place].resize((3, 2), refcheck=False)


ARRAY_USES = [
    lambda rows, place: None,
    lambda rows, place: rows,
    lambda rows, place: rows[place],
    lambda rows, place: rows[place][1:],
    lambda rows, place: rows[place:],
    lambda rows, place: rows.__setitem__(place, np.zeros((2, 3))[:]),
    lambda rows, place: rows.fill("text"),
    lambda rows, place: rows.setflags(write=False),
    lambda rows, place: rows[place].setflags(write=False),
    lambda rows, place: weakref.ref(rows[place]),
    _reshape,
]
DICT_USES = [
    lambda dicts, row: None,
    lambda dicts, row: dicts,
    lambda dicts, row: dicts[row],
    lambda dicts, row: dicts[row].get("b"),
    lambda dicts, row: dicts[row].update(a="other"),
    lambda dicts, row: dicts[row].update(extra=1),
    lambda dicts, row: dicts[row].update(a=dicts[row].pop("a")),
    lambda dicts, row: dicts[row].clear(),
    lambda dicts, row: dicts.clear(),
]


def seen(kept):
    return plain(kept() if isinstance(kept, weakref.ref) else kept)


@given(st.lists(st.sampled_from(ARRAY_USES), min_size=20, max_size=30))
def test_spread_rows_are_as_new_and_kept_ones_never_change(uses):
    rng, spreader, kept = np.random.default_rng(0), RowSpreader(), []
    for use in uses:
        places = np.sort(rng.permutation(5)[: rng.integers(1, 6)])
        batch = rng.random((len(places), 2, 3))
        wanted = [batch[places == place][0] if place in places else None for place in range(5)]
        rows = spreader.spread(batch, places, 5)
        assert plain(rows) == plain(wanted)
        assert rows.flags.writeable and all(rows[place].flags.writeable for place in places)
        kept.append((held := use(rows, places[0]), seen(held)))
        assert all(seen(held) in (before, None) for held, before in kept)


@given(st.lists(st.sampled_from(DICT_USES), min_size=20, max_size=30))
def test_dicts_are_as_new_and_kept_ones_never_change(uses):
    rng, maker, kept = np.random.default_rng(0), DictMaker(), []
    for use in uses:
        a, b, has_b = rng.random(3), rng.random((3, 2)), rng.random(3) < 0.8
        dicts = maker.make([("a", a, None), ("b", b, has_b)], 3)
        wanted = [[("a", a[row])] + [("b", b[row])] * int(has_b[row]) for row in range(3)]
        assert plain([list(each.items()) for each in dicts]) == plain(wanted)
        kept.append((held := use(dicts, 1), seen(held)))
        assert all(seen(held) == before for held, before in kept)


def test_rows_that_do_not_fit_are_refused():
    with pytest.raises(IndexError):
        RowSpreader().spread(np.zeros((1, 2)), np.array([3]), 3)
    with pytest.raises(ValueError, match="number of rows"):
        DictMaker().make([("a", [1, 2], np.ones(1, bool))], 2)
    with pytest.raises(IndexError):
        DictMaker().make([("a", [1], None)], 2)
