import threading
import time

import pytest

from raypath.errors import InputError
from raypath.storage import files, lease
from raypath.storage.lease import leased


@pytest.fixture(autouse=True)
def _quick_and_patient(monkeypatch):
    monkeypatch.setattr(lease, "_BEAT_S", 0.02)
    monkeypatch.setattr(lease, "_BEATS_UNTIL_DEAD", 3000)


def test_a_second_job_is_turned_away_until_the_first_has_left(tmp_path):
    with leased(str(tmp_path)):
        with pytest.raises(InputError, match="in use by another raypath job"), leased(str(tmp_path)):
            pass
        assert len(files.names_below(str(tmp_path))) == 1
    with leased(str(tmp_path)):
        pass
    assert files.names_below(str(tmp_path)) == []


def test_a_dead_jobs_marker_is_cleared(tmp_path, monkeypatch):
    monkeypatch.setattr(lease, "_BEATS_UNTIL_DEAD", 4)
    files.write_json(f"{tmp_path}/cache/running/0-dead.json", {"machine": "gone", "holds": True, "beats": 7})
    with leased(str(tmp_path)):
        assert not (tmp_path / "cache/running/0-dead.json").exists()


@pytest.mark.parametrize("attempt", range(5))
def test_of_jobs_that_come_at_once_exactly_one_gets_in(tmp_path, attempt):
    together, outcomes = threading.Barrier(4), []

    def job():
        together.wait()
        try:
            with leased(str(tmp_path)):
                outcomes.append("in")
                while len(outcomes) < 4:
                    time.sleep(0.01)
        except InputError:
            outcomes.append("refused")

    jobs = [threading.Thread(target=job) for _ in range(4)]
    for step in (threading.Thread.start, threading.Thread.join):
        for thread in jobs:
            step(thread)
    assert sorted(outcomes) == ["in", "refused", "refused", "refused"]
