import threading

import pytest

from flowsieve.common import Reloader, get_file_version, is_file_settled, write_atomically
from tests.support import FakeClock, wait_until


@pytest.fixture
def path(tmp_path):
    write_atomically(tmp_path / "number", b"1")
    return tmp_path / "number"


def create_reloader(path, *arguments, **options):
    return Reloader(lambda: int(path.read_text()), lambda: get_file_version(path), *arguments, **options)


def test_reloader_loads_a_change_after_the_poll_interval(path):
    clock = FakeClock()
    reloader = create_reloader(path, 5, clock=clock)
    write_atomically(path, b"22")
    assert not reloader.poll_for_update()
    clock.advance_time(5)
    assert reloader.poll_for_update()
    assert reloader.current == 22
    clock.advance_time(5)
    assert not reloader.poll_for_update()


def test_reloader_keeps_last_good_value_until_the_file_is_fixed(path):
    reloader = create_reloader(path)
    write_atomically(path, b"invalid")
    assert reloader.poll_for_update()
    assert reloader.current == 1
    assert isinstance(reloader.error, ValueError)
    assert not reloader.poll_for_update()
    write_atomically(path, b"22")
    assert reloader.poll_for_update()
    assert (reloader.current, reloader.error) == (22, None)


def test_reloader_keeps_current_value_when_accept_raises(path):
    reloader = create_reloader(path)
    write_atomically(path, b"00")
    assert reloader.poll_for_update(accept=lambda divisor: 1 // divisor)
    assert reloader.current == 1
    assert isinstance(reloader.error, ZeroDivisionError)


def test_reloader_postpones_an_unsettled_file(path):
    settle_times = iter([3600, 0])
    reloader = create_reloader(path, is_settled=lambda: is_file_settled(path, next(settle_times)))
    write_atomically(path, b"22")
    assert not reloader.poll_for_update()
    assert reloader.poll_for_update()
    assert reloader.current == 22


def test_reloader_does_not_wait_for_a_background_load(path):
    load_permits = threading.Semaphore(1)

    def load_number():
        assert load_permits.acquire(timeout=60)
        return int(path.read_text())

    reloader = Reloader(load_number, lambda: get_file_version(path), in_background=True)
    write_atomically(path, b"22")
    assert not reloader.poll_for_update()
    assert reloader.is_loading
    load_permits.release()
    wait_until(reloader.poll_for_update)
    assert (reloader.current, reloader.is_loading) == (22, False)
