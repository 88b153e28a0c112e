from hypothesis import given
from hypothesis import strategies as st

from raypath.pages.report.charts import Axis, polyline


@given(st.lists(st.floats(-30, 30) | st.just(float("nan")), max_size=6))
def test_an_axis_holds_every_defined_value_between_a_few_ticks(values):
    axis = Axis.around(values)
    assert 2 <= len(axis.ticks) <= 6
    assert all(0 <= axis.percent(value) <= 100 for value in values if value == value)


def test_ticks_are_round_and_scores_end_at_one():
    assert Axis.around([0.31, 1]).ticks == (0.2, 0.4, 0.6, 0.8, 1)
    assert Axis.around([-0.04, 0.3]).ticks == (-0.1, 0, 0.1, 0.2, 0.3)


def test_a_curve_keeps_its_corners_and_rises_up_the_page():
    assert polyline([0, 0, 0.25, 0.5, 0.75, 1], [0, 0.8, 0.8, 0.8, 0.8, 0.8]) == "0.0,100.0 0.0,20.0 100.0,20.0"
