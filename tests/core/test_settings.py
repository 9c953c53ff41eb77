import pytest

from distrl.core.settings import Schedule, advance


def test_a_schedule_is_a_line_that_stops_at_its_floor():
    schedule = Schedule(start=1.0, end=0.2)
    assert [schedule.at(p) for p in (0, 0.5, 1, 3)] == pytest.approx([1.0, 0.6, 0.2, 0.2])


def test_a_number_is_a_constant_and_is_written_back_as_one():
    schedule = Schedule.model_validate(0.3)
    assert (schedule.at(0.7), schedule.model_dump()) == (0.3, 0.3)


def test_progress_is_the_share_of_steps_and_does_not_jump_when_the_run_is_lengthened():
    progress = advance(advance(0.0, 25, 100), 25, 75)
    assert progress == pytest.approx(0.5)
    assert advance(progress, 95, 950) == pytest.approx(0.55)
    assert advance(progress, 2000, 950) == 1.0
