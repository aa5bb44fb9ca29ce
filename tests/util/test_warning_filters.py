import threading
import warnings
from concurrent.futures import ThreadPoolExecutor

import pytest

from fxquant.util.warning_filters import ignored, raised


class Special(UserWarning):
    pass


def texts(caught):
    return [str(each.message) for each in caught]


@pytest.mark.parametrize("block", [ignored, raised])
def test_other_threads_and_categories_are_left_alone(block, recwarn):
    before = list(warnings.filters)
    with block(UserWarning), ThreadPoolExecutor(1) as pool:
        pool.submit(warnings.warn, "theirs", Special).result()
        warnings.warn("another kind", RuntimeWarning, stacklevel=1)
    warnings.warn("afterwards", Special, stacklevel=1)
    assert texts(recwarn) == ["theirs", "another kind", "afterwards"]
    assert warnings.filters == before


def test_the_inner_block_wins(recwarn):
    with ignored():
        with raised(UserWarning), pytest.raises(Special):
            warnings.warn("inner", Special, stacklevel=1)
        warnings.warn("outer", Special, stacklevel=1)
    assert not recwarn


def test_a_warning_that_was_shown_before_is_still_raised(recwarn):
    def warn():
        warnings.warn("again", Special, stacklevel=1)

    warnings.simplefilter("default")
    warn()
    with raised(Special), pytest.raises(Special):
        warn()


def test_blocks_that_overlap_leave_nothing_behind(recwarn):
    before, entered, leave = list(warnings.filters), threading.Event(), threading.Event()

    def other():
        with ignored():
            entered.set()
            leave.wait(10)
            warnings.warn("still ignored", Special, stacklevel=1)

    with ThreadPoolExecutor(1) as pool:
        with raised(Special):
            done = pool.submit(other)
            entered.wait(10)
        leave.set()
        done.result()
    assert (texts(recwarn), warnings.filters) == ([], before)


def test_a_copy_of_the_filters_does_not_keep_a_block_alive(recwarn):
    with ignored():
        copied = list(warnings.filters)
    warnings.filters[:] = copied
    warnings.warn("shown", Special, stacklevel=1)
    assert texts(recwarn) == ["shown"]
