"""Which values of an ES_ARRAYS option are one array, and which are several."""

import numpy as np
import pytest

from envserver.worker.hosts.c.options import check_options


@pytest.mark.parametrize(
    ("value", "shapes"),
    [
        ([[1, 2], [3, 4]], [(2, 2)]),
        ([[1, 2], [3]], [(2,), (1,)]),
        ([np.ones(2), np.ones(2)], [(2,), (2,)]),
        ([np.ones((2, 3)), np.ones((2, 4))], [(2, 3), (2, 4)]),
        ([[[1], [2]], [[3, 4], [5, 6]]], [(2, 1), (2, 2)]),
    ],
)
def test_a_list_is_several_arrays_if_it_holds_any_or_is_ragged(value, shapes):
    declared = [{"name": "maps", "kind": "arrays", "dtype": "int32", "help": ""}]
    (arrays,) = check_options(declared, {"maps": value})
    assert [array.shape for array in arrays] == shapes
