import resource

import numpy as np
import pytest
import tensorflow.compat.v1 as tf

import tfhooks
from tests.support.events import load_events, load_scalars
from tests.support.jobs import wait_until
from tests.support.regression import (
    BATCH,
    PATHS,
    Job,
    X,
    Y,
    numpy_steps,
    sliced_broadcast,
    start_at,
)
from tfhooks.host_call import summaries
from tfhooks.writers import tensorboard


def hook_if_plain(path, model):
    needs_one = path == "plain" or not model.training
    return [tfhooks.LoggingHook(model.metrics, writers=[])] if needs_one else []


def job(path, folder, add_values, every_n_steps=2, **options):
    def watch(model):
        add_values(model)
        return hook_if_plain(path, model)

    builder = {"logdir": folder / "log", "every_n_steps": every_n_steps}
    return Job(path, folder, watch, builder=builder, **options)


def histograms(logdir, tag):
    events = load_events(logdir)
    assert events.SummaryMetadata(tag).plugin_data.plugin_name == "histograms"
    return {event.step: tf.make_ndarray(event.tensor_proto) for event in events.Tensors(tag)}


def assert_histogram_of(values, buckets):
    values = values[np.isfinite(values)]
    edges = [*buckets[:, 0], buckets[-1, 1]]
    assert (edges[0], edges[-1]) == (values.min(), values.max())
    np.testing.assert_array_equal(buckets[1:, 0], buckets[:-1, 1])
    counts = np.bincount(np.searchsorted(buckets[:, 0], values, side="right") - 1)
    np.testing.assert_array_equal(buckets[:, 2], counts)


def decode(image):
    with tf.Graph().as_default(), tf.Session() as session:
        return session.run(tf.image.decode_png(image.encoded_image_string))


@pytest.mark.parametrize("path", PATHS)
def test_the_host_call_writes_the_steps_that_are_multiples(tmp_path, path):
    def add_values(model):
        model.metrics.scalar("loss", model.loss)
        model.metrics.accuracy("positive", model.labels > 0, model.labels > -100)
        model.metrics.ratio("never", 1, 0)

    job(path, tmp_path, add_values).train(5).train(2)
    steps = numpy_steps(6)
    assert load_scalars(tmp_path / "log") == {
        "loss": [(n, pytest.approx(steps[n].loss, rel=1e-4)) for n in (2, 4, 6)],
        "positive": [(n, pytest.approx(np.mean(steps[n].labels > 0))) for n in (2, 4, 6)],
    }


@pytest.mark.parametrize("path", ["plain", 2])
def test_a_large_tensor_is_binned_in_slices_and_each_value_counts_once(tmp_path, path):
    values = np.random.RandomState(0).randn(3, 301, 77).astype("float32")
    values[1, -1, 2] = np.nan

    def add_values(model):
        initializer = tf.constant_initializer(values)
        large = tf.get_variable("large", values.shape, initializer=initializer, trainable=False)
        model.metrics.histogram("large", large)

    job(path, tmp_path, add_values).train(2)
    assert_histogram_of(values.ravel(), histograms(tmp_path / "log", "large")[2])


def test_histograms_are_exact_and_the_same_for_any_number_of_cores(tmp_path):
    def spoilt(labels, where):
        return where(labels > 2, labels * np.inf, where(labels < -2, labels * np.nan, labels))

    def add_values(model):
        model.metrics.histogram("labels", model.labels)
        model.metrics.histogram("narrow", 1000 + model.labels / 1024)
        model.metrics.histogram("spoilt", spoilt(model.labels, tf.where))
        model.metrics.histogram("constant", model.labels * 0)
        model.metrics.histogram("nothing", model.labels * np.nan)
        model.metrics.histogram("weights", model.weights)

    labels = numpy_steps(2)[2].labels
    expected = {
        "labels": labels,
        "narrow": 1000 + labels / 1024,
        "spoilt": spoilt(labels, np.where),
        "constant": labels * 0,
    }
    first = {}
    for path in ["plain", "cpu", 3, 8]:
        job(path, tmp_path / str(path), add_values).train(3)
        logdir = tmp_path / str(path) / "log"
        for tag, values in expected.items():
            [(step, buckets)] = histograms(logdir, tag).items()
            assert step == 2
            assert_histogram_of(values, buckets)
            np.testing.assert_array_equal(buckets, first.setdefault(tag, buckets))
        assert histograms(logdir, "nothing")[2].shape == (0, 3)
        weights = histograms(logdir, "weights")[2]
        assert weights[:, 2].sum() == 5
        assert weights[-1, 1] == pytest.approx(numpy_steps(2)[2].weights.max(), rel=1e-4)
    assert 32 <= len(first["labels"]) <= 65


@pytest.mark.parametrize("path", ["plain", "cpu", 8])
def test_images_are_the_batchs_first_also_across_cores(tmp_path, path):
    def add_values(model):
        grey = tf.cast(tf.abs(model.labels) * 20, tf.uint8)
        images = tf.tile(tf.reshape(grey, [-1, 1, 1, 1]), [1, 2, 4, 3])
        model.metrics.image("grey", images, max_outputs=5)

    job(path, tmp_path, add_values).train(2)
    events = load_events(tmp_path / "log")
    assert sorted(events.Tags()["images"]) == [f"grey/image/{i}" for i in range(5)]
    for i, label in enumerate(numpy_steps(2)[2].labels[:5]):
        [image] = events.Images(f"grey/image/{i}")
        np.testing.assert_array_equal(decode(image), np.full((2, 4, 3), int(abs(label) * 20)))


def test_a_short_batch_and_a_repeated_step_in_a_hand_written_loop(tmp_path):
    with tf.Graph().as_default():
        increment, images = (
            tf.placeholder(tf.int64, []),
            tf.placeholder(tf.float32, [None, 1, 2, 1]),
        )
        train_op = tf.assign_add(tf.train.get_or_create_global_step(), increment)
        metrics = tfhooks.HostCallBuilder(tmp_path, every_n_steps=1)
        metrics.image("x", images)
        metrics.build(train_op)
        with tf.train.MonitoredTrainingSession(hooks=[tfhooks.LoggingHook(metrics)]) as session:
            for step in [0, 1, 0, 1, 0]:
                session.run(train_op, {increment: step, images: [[[[0.0], [0.5]]]]})
    events = load_events(tmp_path)
    assert events.Tags()["images"] == ["x/image/0"]
    assert [image.step for image in events.Images("x/image/0")] == [1, 2]
    assert decode(events.Images("x/image/0")[0]).ravel().tolist() == [0, 255]


@pytest.mark.parametrize("path", PATHS)
def test_an_evaluation_writes_one_record_and_its_first_batchs_pictures(tmp_path, path):
    def add_values(model):
        model.metrics.scalar("loss", model.loss)
        model.metrics.histogram("labels", model.labels)

    job(path, tmp_path, add_values, every_n_steps=100).train(3).evaluate()
    loss = np.mean((X @ numpy_steps(3)[3].weights - Y) ** 2)
    logdir = tmp_path / "log" / "eval"
    assert load_scalars(logdir) == {"eval/loss": [(3, pytest.approx(loss, rel=1e-4))]}
    assert len(load_events(logdir).Tensors("eval/labels")) == 1
    assert_histogram_of(Y[0], histograms(logdir, "eval/labels")[3])


@pytest.mark.parametrize("path", PATHS)
def test_a_full_disk_loses_only_the_summaries_of_its_time(tmp_path, path, log):
    usual = resource.getrlimit(resource.RLIMIT_FSIZE)

    class FillDisk(tf.train.SessionRunHook):
        def after_run(self, run_context, run_values):
            step = run_context.session.run(tf.train.get_global_step())
            # TensorBoard 1.15's reader raises for a folder that has no event file yet.
            wait_until(lambda: step != 3 or any(tmp_path.glob("log/*tfevents*")))
            wait_until(lambda: step != 3 or load_scalars(tmp_path / "log"))
            wait_until(lambda: step != 9 or log)
            resource.setrlimit(resource.RLIMIT_FSIZE, (0, usual[1]) if 3 <= step < 9 else usual)

    try:
        watched = job(path, tmp_path, lambda model: model.metrics.scalar("loss", model.loss))
        watched.train(12, hooks=[FillDisk()])
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, usual)
    losses = dict(load_scalars(tmp_path / "log")["loss"])
    assert {2, 10, 12} <= set(losses) <= {2, 6, 8, 10, 12}  # A TPU's rows may lag its loop.
    assert losses == pytest.approx({n: numpy_steps(12)[n].loss for n in losses}, rel=1e-4)
    assert ["Summaries cannot be written" in line for line in log] == [True]


def test_an_object_store_gets_the_last_summaries_with_no_hook(tmp_path, monkeypatch):
    for module in (summaries, tensorboard):
        monkeypatch.setattr(module, "is_local", lambda path: False)
    monkeypatch.setattr(summaries, "FLUSH_SECS", 0.2)
    kept = []  # A file would also be flushed by the garbage collector.

    def add_values(model):
        kept.append(model)
        model.metrics.scalar("loss", model.loss)

    job("cpu", tmp_path, add_values).train(4)
    wait_until(lambda: len(load_scalars(tmp_path / "log").get("loss", ())) == 2)


def test_an_unwritable_logdir_is_refused(tmp_path):
    (tmp_path / "log").write_text("a file")
    with pytest.raises(OSError, match=r'Cannot write to ".*log"'):
        job("cpu", tmp_path, lambda model: None).train(1)


@pytest.mark.parametrize(
    ("kind", "shape", "message"),
    [
        ("image", [8, 8, 3], r"\[batch, height, width, channels\]"),
        ("image", [1, 8, 8, 2], "1, 3 or 4 channels"),
        ("image", [1, None, 8, 3], "fixed height and width"),
        ("image", [8, 1024, 1024, 3], "limit of 4,194,304. Lower max_outputs"),
        ("histogram", [2**16, 2**15], "limit of 1,073,741,824"),
    ],
)
def test_pictures_that_cannot_be_sent_are_refused_at_once(tmp_path, kind, shape, message):
    with tf.Graph().as_default(), pytest.raises(ValueError, match=f'"x".*{message}'):
        getattr(tfhooks.HostCallBuilder(tmp_path), kind)("x", tf.placeholder(tf.float32, shape))


def test_sliced_broadcast_input_gives_all_cores_integers_and_pictures(tmp_path):
    def add_values(model):
        model.metrics.scalar("count", tf.cast(tf.size(model.labels), tf.int64), reduce="sum")
        model.metrics.histogram("labels", model.labels)

    start_at(tmp_path, 2**40)  # A float32 would round the steps.
    job(4, tmp_path, add_values, tpu_config=sliced_broadcast()).train(2)
    assert load_scalars(tmp_path / "log") == {"count": [(2**40 + 2, BATCH)]}
    labels = Y[(2**40 + 1) % len(Y)]
    assert_histogram_of(labels, histograms(tmp_path / "log", "labels")[2**40 + 2])
