import os
import signal
import sys

import pytest

import patchsweep as ps
from patchsweep import forks

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="only Linux forks")
PARENT, ITEMS = os.getpid(), range(1000)


@pytest.fixture(autouse=True)
def _two_cores(monkeypatch):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: {0, 1})


def test_results_come_in_order_from_other_processes():
    values, processes = zip(*forks.each(lambda item: (item * item, os.getpid()), ITEMS), strict=True)
    assert values == tuple(item * item for item in ITEMS) and PARENT not in processes


def test_a_few_items_stay_here():
    assert {*forks.each(lambda _: os.getpid(), ITEMS[:100])} == {PARENT}


def test_the_first_bad_item_raises_its_own_error():
    def work(item):
        if item >= 300:
            raise ps.Error(f"item {item} is bad")

    with pytest.raises(ps.Error, match="item 300 is bad"):
        list(forks.each(work, ITEMS))


def test_what_a_killed_process_leaves_is_done_here():
    def work(item):
        if item == 500 and os.getpid() != PARENT:
            os.kill(os.getpid(), signal.SIGKILL)
        return item

    assert [*forks.each(work, ITEMS)] == [*ITEMS]
