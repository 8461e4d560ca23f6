import gc
import mmap

import numpy as np
import pytest
import tensorflow.compat.v1 as tf

from tests.diagnosis.models import (
    BATCH,
    X,
    Y,
    batches,
    classifier,
    estimator_of,
    found,
    found_in_training,
    the_one,
)
from tfhooks.diagnosis.memory import steady_rise

pytestmark = pytest.mark.usefixtures("scratch")
MB, STEPS = 10**6, 60


def new_memory(size):
    """Pages of its own, since malloc could hand out those that an earlier test has freed."""
    pages = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE)
    np.frombuffer(pages, "uint8")[:] = 1
    return pages


class EachStep(tf.train.SessionRunHook):
    def __init__(self, act):
        self.act = act

    def after_run(self, run_context, run_values):
        self.act()


@pytest.mark.parametrize("is_cached", [False, True])
def test_memory_that_each_step_keeps_is_found_unless_a_cache_may_be_filling(is_cached):
    kept = []
    input_fn = batches(then=lambda examples: (examples.cache() if is_cached else examples).repeat())
    hook = EachStep(lambda: kept.append(new_memory(6 * MB)))
    findings = found_in_training(classifier, input_fn, STEPS, hooks=[hook])
    kept.clear()
    assert [each.kind for each in findings] == ([] if is_cached else ["memory_grows"])
    assert all("spans of 10 steps" in each.problem for each in findings)


def test_memory_that_each_round_keeps_is_found():
    kept = []
    gc.collect()  # What earlier tests left would be freed between two rounds.
    with estimator_of(classifier) as estimator:
        for _ in range(6):
            kept.append(new_memory(70 * MB))
            estimator.train(batches(), steps=1)
    assert "rounds" in the_one(found(), "memory_grows", has_a_line=False).problem


def test_a_shuffle_buffer_has_no_finding():
    def input_fn():
        large = tf.data.Dataset.from_tensor_slices((X, Y)).repeat()
        large = large.map(lambda x, y: (tf.tile(x, [20_000]), y)).shuffle(STEPS * BATCH)
        return large.map(lambda x, y: (x[:4] + 0, y)).batch(BATCH)

    assert found_in_training(classifier, input_fn, STEPS) == []


def test_a_mapped_file_that_is_being_read_has_no_finding():
    with open("data", "wb") as file:
        file.truncate(STEPS * 6 * MB)
    parts = iter(np.memmap("data", mode="r").reshape(STEPS, -1))
    assert found_in_training(steps=STEPS, hooks=[EachStep(lambda: next(parts)[::4096].sum())]) == []


@pytest.mark.parametrize(
    ("megabytes", "rise"),
    [
        ([0, 900, 1000, 1090, 1200, 1300], 100 * MB),
        ([0, 100, 200, 300, 400], None),
        ([0, 900, 901, 2000, 2001, 2002], None),
        ([0, 900, 1300, 1500, 1600, 1650], None),
        ([0, 900, 910, 920, 930, 940], None),
    ],
    ids=["steady", "too early", "one jump", "levelling off", "small"],
)
def test_only_a_large_and_steady_rise_counts(megabytes, rise):
    assert steady_rise([each * MB for each in megabytes]) == rise
