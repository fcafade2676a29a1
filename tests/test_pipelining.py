import threading

import pytest

from nvs.pipelining import map_ahead


def test_results_come_in_order_from_another_thread_and_only_a_few_ahead():
    drawn = []
    items = (drawn.append(number) or number for number in range(20))
    for number, (result, thread) in enumerate(map_ahead(lambda item: (item, threading.get_ident()), items)):
        assert result == number and len(drawn) <= number + 3 and thread != threading.get_ident()
    assert len(drawn) == 20


def test_an_error_reaches_the_caller_and_leaves_no_thread():
    before = set(threading.enumerate())
    with pytest.raises(ZeroDivisionError):
        list(map_ahead(lambda item: 1 / item, [2, 1, 0, 1, 2, 3, 4]))
    assert set(threading.enumerate()) <= before
