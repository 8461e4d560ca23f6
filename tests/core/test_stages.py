"""Traces written by hand, in which it is plain who waits for whom."""

import pytest

from tfhooks.core.stages import Span, Stages


def shares(*calls, batches=8):
    """Each call is a stage's path, and its start and length within each second."""
    spans = [
        Span(f"Iterator::{path}", second + start, secs)
        for second in range(batches)
        for path, start, secs in calls
    ]
    found = Stages(spans, batches).shares()
    return {path[-1].name: pytest.approx(share, abs=0.01) for path, share in found.items()}


def test_a_stages_own_time_leaves_out_that_of_its_input():
    found = shares(("Batch", 0, 1), ("Batch::Map", 0.1, 0.9), ("Batch::Map::Range", 0.1, 0.2))
    assert found == {"Batch": 0.1, "Map": 0.7, "Range": 0.2}


def test_work_that_is_done_while_the_job_computes_is_not_waited_for():
    found = shares(
        ("Prefetch", 0.8, 0.2), ("Prefetch::Map", 0, 1), ("Prefetch::Map::Range", 0, 0.7)
    )
    assert found == {"Prefetch": 0, "Map": 1, "Range": 0}


def test_threads_that_work_at_once_share_the_wait():
    # At any moment, one of four threads is reading and the others are in their map.
    maps = [(f"ParallelInterleaveV4[{n}]::Map", 0, 1) for n in range(4)]
    reads = [(f"ParallelInterleaveV4[{n}]::Map::TFRecord", n / 4, 1 / 4) for n in range(4)]
    found = shares(("ParallelInterleaveV4", 0, 1), *maps, *reads)
    assert found == {"ParallelInterleaveV4": 0, "Map": 0.75, "TFRecord": 0.25}


def test_a_call_that_outlasts_the_trace_is_known_by_the_calls_that_it_makes():
    found = shares(("Batch::Filter::Range", 0, 0.1), batches=100)
    assert found == {"Batch": 0, "Filter": 0.9, "Range": 0.1}
