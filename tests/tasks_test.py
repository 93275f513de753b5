"""The size classes that rows are padded to."""

import numpy as np
import pytest

from ppd_icl.tasks import padded_size


@pytest.mark.parametrize("is_fine", [False, True])
def test_a_table_gets_the_least_size_class_that_holds_it(is_fine):
    rows = np.arange(1, 4097)
    sizes = np.array([padded_size(int(n), is_fine) for n in rows])
    classes = np.unique(sizes)
    np.testing.assert_array_equal(sizes, classes[np.searchsorted(classes, rows)])
    assert len(classes) <= (41 if is_fine else 17)


def test_fine_classes_add_under_half_to_cubic_work_from_512_rows_on():
    assert max((padded_size(n, True) / n) ** 3 for n in range(512, 5000)) < 1.5
