import pytest
from hypothesis import given
from hypothesis import strategies as st

from tfhooks.core.hardware import peak_flops_of
from tfhooks.core.rates import UNTIMED, Epochs, Span, Stopwatch


def test_a_pause_waits_for_rows_that_lag():
    stopwatch = Stopwatch(0, now=0)
    stopwatch.pause(after_step=2, secs=10)
    for step, now in [(1, 1), (2, 2), (3, 13)]:
        stopwatch.tick(step, now)
    assert (stopwatch.read().secs_per_step, stopwatch.read().overhead_secs) == (1, 10)


def test_accumulated_gradients_count_as_one_step_even_the_first():
    stopwatch = Stopwatch(0, now=0)
    stopwatch.pause(0, UNTIMED)
    for run in range(1, 13):
        stopwatch.tick(run // 4, now=100 + run)
    assert (stopwatch.read().secs_per_step, stopwatch.read().overhead_secs) == (4, 100)


@given(st.lists(st.tuples(st.integers(0, 50), st.floats(0, 100), st.floats(0, 5))))
def test_no_reading_goes_back_whatever_the_step_and_the_clock_do(ticks):
    stopwatch = Stopwatch(0, now=0)
    for step, now, pause in ticks:
        before = stopwatch.read()
        stopwatch.pause(stopwatch.step, pause)
        stopwatch.tick(step, now)
        assert min(stopwatch.read().since(before)) >= 0


def runs_of_two_seconds_after(gaps):
    stopwatch, now = Stopwatch(0, 0.0), 0.0
    for step, gap in enumerate(gaps, start=1):
        now += gap + 2
        stopwatch.gap_secs += gap
        stopwatch.tick(step, now)
    return stopwatch.read()


def test_the_usual_time_between_runs_is_part_of_a_step_and_the_rest_is_overhead():
    span = runs_of_two_seconds_after([60, 1, 1, 1, 30])
    assert (span.secs_per_step, span.overhead_secs) == (3, 59 + 29)


def test_a_machine_that_speeds_up_within_a_long_window_has_no_overhead():
    span = runs_of_two_seconds_after([3] * 700 + [1] * 300)
    assert span.secs_per_step == pytest.approx((5 * 700 + 3 * 300) / 1000, rel=0.01)


@pytest.mark.parametrize(
    ("saves", "expected"),
    [(range(20, 200, 20), 11 * 5), (range(50, 200, 50), 5 * 5), ([10], 5), ([], 0)],
)
def test_regular_pauses_are_expected_again_and_a_single_early_one_is_not(saves, expected):
    """At step 200 of 400, before that step's own save."""
    stopwatch = Stopwatch(0, 0.0)
    for step in saves:
        stopwatch.expect_again(step, 5)
    stopwatch.tick(200, 1000.0)
    assert stopwatch.overhead_until(400) == pytest.approx(expected)


def test_a_loop_that_overshoots_an_epoch_reports_one_epochs_time():
    stopwatch, epochs = Stopwatch(0, now=0), Epochs(150, batch_size=8, step=0)
    stopwatch.tick(200, now=100)
    assert epochs.finish(200, stopwatch.read()) == pytest.approx(
        {"epoch": 4 / 3, "epoch_secs": 75, "epoch_overhead_secs": 0, "epoch_examples_per_sec": 16}
    )
    assert epochs.next_end == 300


@given(st.integers(30, 5000), st.integers(1, 30))
def test_fractional_epochs_end_at_the_step_that_uses_their_last_example(examples, batch):
    epochs = Epochs(examples / batch, batch, step=0)
    for epoch in range(1, 30):
        end = -(-epoch * examples // batch)
        assert epochs.next_end == end
        assert "epoch_secs" in epochs.finish(end, Span(end, end, end, end))


def test_an_epoch_whose_start_was_not_seen_has_no_length():
    stopwatch, epochs = Stopwatch(140, now=0), Epochs(150, batch_size=8, step=140)
    stopwatch.tick(150, now=5)
    assert epochs.finish(150, stopwatch.read()) == {"epoch": 1, "epoch_examples_per_sec": 16}


@pytest.mark.parametrize(
    ("name", "teraflops"),
    [
        ("v2-8", 180),
        ("v3-8", 492),
        ("TPU v4-32", 4400),
        ("v5litepod-4", 788),
        ("v5p-8", 1836),
        ("v6e-1", 918),
        ("a100", 312),
        ("8 x H100", 7916),
        (5e12, 5),
    ],
)
def test_peaks_by_name(name, teraflops):
    assert peak_flops_of(name) == teraflops * 1e12


@pytest.mark.parametrize("name", ["v3", "v9-8", "v3-0", "A10", "", 0])
def test_unknown_hardware_is_refused(name):
    with pytest.raises(ValueError, match="peak_flops"):
        peak_flops_of(name)
