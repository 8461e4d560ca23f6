"""Expected bytes are worked out by hand. benchmarks/memory.py compares with the allocator."""

import json

import pytest
import tensorflow.compat.v1 as tf

import tfhooks
from tests.cli.scripts import write_script
from tests.support.versions import IS_TF1
from tfhooks.cli import main
from tfhooks.core.hardware import GIB, device_named

WIDTH, LAYERS = 1024, 8
WEIGHT, ROW = 4 * WIDTH * WIDTH, 4 * WIDTH
ONE_CORE = "tpu:gb=1,tflops=100"


def mlp(batch, layer=lambda x, weights: tf.tanh(2 * (x @ weights)), dtype=tf.float32, tied=False):
    with tf.Graph().as_default() as graph:
        x = tf.placeholder(dtype, [batch, WIDTH])
        for number in range(LAYERS):
            with tf.variable_scope("layer" if tied else f"layer{number}", reuse=tf.AUTO_REUSE):
                x = layer(
                    x, tf.cast(tf.get_variable("w", [WIDTH, WIDTH], use_resource=True), dtype)
                )
        tf.train.AdamOptimizer().minimize(tf.reduce_sum(tf.cast(x, tf.float32)))
    return graph


def rows_kept(graph, device=ONE_CORE, batch=2**16):
    """For each example, how many rows of float32 are in memory at the peak."""
    memory = tfhooks.estimate_memory(graph, device=device, batch_size=batch).memory
    return round(memory["activations"] / batch / ROW)


def test_weights_and_slots_are_exact_and_tied_weights_count_once():
    for tied, layers in [(False, LAYERS), (True, 1)]:
        memory = tfhooks.estimate_memory(mlp(8, tied=tied), device="A100").memory
        assert memory["weights"] == layers * WEIGHT
        assert memory["optimizer"] == 2 * layers * WEIGHT + 8  # And Adam's two powers.
        assert memory["total"] == memory["weights"] + memory["optimizer"] + memory["activations"]


def test_xla_keeps_one_product_a_layer_and_plain_tensorflow_all_that_gradients_read():
    def gated(x, weights):
        product = x @ weights
        return tf.tanh(product) * tf.sigmoid(product)

    assert LAYERS + 1 <= rows_kept(mlp(None, gated)) <= LAYERS + 4
    assert 3 * LAYERS <= rows_kept(mlp(None, gated), "A100") <= 3 * LAYERS + 4


def test_bfloat16_halves_the_activations():
    assert rows_kept(mlp(None, dtype=tf.bfloat16)) == pytest.approx(
        rows_kept(mlp(None)) / 2, abs=0.5
    )


@pytest.mark.skipif(IS_TF1, reason="TensorFlow 1's recompute_grad needs eager execution")
@pytest.mark.parametrize("device", [ONE_CORE, "A100"])
def test_what_is_computed_again_is_not_kept(device):
    def four_products(x, weights):
        for _ in range(4):
            x = tf.tanh(x @ weights)
        return x

    assert rows_kept(mlp(None, four_products), device) >= 4 * LAYERS
    assert rows_kept(mlp(None, tf.recompute_grad(four_products)), device) <= LAYERS + 8


@pytest.mark.parametrize("device", [ONE_CORE, "A100"])
def test_a_loop_keeps_something_from_each_trip(device):
    def looped(trips):
        def layer(x, weights):
            body = lambda i, x: (i + 1, tf.tanh(x @ weights))  # noqa: E731
            return tf.while_loop(lambda i, _: i < trips, body, (0, x), maximum_iterations=trips)[1]

        return rows_kept(mlp(None, layer), device)

    assert 10 * LAYERS <= looped(20) - looped(10) <= 2.1 * 10 * LAYERS


def test_any_batch_follows_from_one_graph_and_is_shared_by_the_cores():
    def activations(graph, device, batch=None):
        return tfhooks.estimate_memory(graph, device=device, batch_size=batch).memory["activations"]

    expected = activations(mlp(4096), ONE_CORE)
    assert activations(mlp(WIDTH), ONE_CORE, 4096) == expected  # The weights have that size too.
    assert activations(mlp(None), "v3-8", 8 * 4096) == expected
    assert activations(mlp(32 * 4096), "v3-32") == expected


def test_a_batch_after_time_and_pairs_of_examples_are_scaled_as_if_built_so():
    def time_first(batch):
        rows = tf.data.Dataset.from_tensors(tf.ones([100, 64])).repeat().batch(batch, True)
        x = tf.data.make_one_shot_iterator(
            rows.map(lambda x: tf.transpose(x, [1, 0, 2]))
        ).get_next()
        return tf.reduce_sum(tf.tanh(tf.reshape(x, [-1, 64]) @ tf.get_variable("w", [64, 64])))

    def contrastive(batch):
        x = tf.placeholder(tf.float32, [batch, 60]) @ tf.get_variable("w", [60, 60])
        return tf.nn.l2_loss(tf.nn.softmax(tf.matmul(x, x, transpose_b=True)) @ x)

    def activations(model, built_for, batch):
        with tf.Graph().as_default() as graph:
            tf.train.GradientDescentOptimizer(1).minimize(model(built_for))
        return tfhooks.estimate_memory(graph, device="A100", batch_size=batch).memory["activations"]

    assert activations(time_first, 8, None) == activations(time_first, 8, 8)
    assert activations(time_first, 8, 4096) > 3 * 4096 * 100 * 64 * 4
    assert activations(contrastive, 8, 4096) == pytest.approx(
        activations(contrastive, 4096, None), rel=0.01
    )


def test_the_largest_batch_is_the_last_that_fits_and_the_tight_one_fills_the_capacity():
    def report(batch):
        return tfhooks.estimate_memory(graph, device="v2-8", batch_size=batch)

    graph = mlp(64)
    fitting, largest = report(64).max_batch_size, report(64).tight_batch_size
    assert fitting % 8 == largest % 8 == 0
    assert (report(fitting).verdict, report(fitting + 8).verdict) == ("fits", "tight")
    assert report(largest).memory["total"] <= 7.48 * GIB < report(largest + 8).memory["total"]
    verdicts = [report(int(largest * share)).verdict for share in (0.7, 0.9, 1.2, 1.4)]
    assert verdicts == ["fits", "tight", "tight", "no"]
    assert report(800).min_step_secs == pytest.approx(
        (tfhooks.count_flops(mlp(800)).total + 7 * tfhooks.count_flops(graph).optimizer) / 180e12,
        rel=1e-3,
    )


def test_variables_that_do_not_fit_are_a_no_with_no_doubt():
    report = tfhooks.estimate_memory(mlp(8), device="gpu:gb=0.09,tflops=1")
    assert (report.verdict, report.max_batch_size) == ("no", 0)


@pytest.mark.parametrize(("size", "padded"), [(1000, 1000), (1001, 1008), (3, 8)])
def test_a_tpu_pads_an_axis(size, padded):
    with tf.Graph().as_default() as graph:
        tf.reduce_sum(tf.placeholder(tf.float32, [1024, size]))
    assert tfhooks.estimate_memory(graph, device=ONE_CORE).padding == 4 * 1024 * (padded - size)
    assert tfhooks.estimate_memory(graph, device="A100").padding == 0


def test_the_table_has_layers_and_the_line_of_the_largest_tensor():
    shown = str(tfhooks.estimate_memory(mlp(4096), device=ONE_CORE))
    assert ["layer3", "4.0", "8.0", "16.0"] in [line.split() for line in shown.splitlines()]
    assert "float32[4096, 1024]" in shown
    assert "test_memory.py:" in shown


def test_unknown_shapes_are_listed_and_make_the_total_a_lower_bound():
    report = tfhooks.estimate_memory(mlp(None), device="A100")
    assert "layer0/Tanh" in report.unknown
    assert (report.batch_size, report.max_batch_size) == (None, None)
    assert "lower bound" in str(report)


@pytest.mark.parametrize(
    ("gigabytes", "expected"), [(80, ("unknown", None, None)), (0.001, ("no", 0, 0))]
)
def test_a_lower_bound_never_fits(gigabytes, expected):
    with tf.Graph().as_default() as graph:
        weights = tf.get_variable("w", [WIDTH, WIDTH])
        known, padded = (
            tf.placeholder(tf.float32, shape) for shape in ([8, WIDTH], [8, None, WIDTH])
        )
        loss = tf.reduce_sum(tf.tanh(known @ weights)) + tf.reduce_sum(tf.tanh(padded * weights[0]))
        tf.train.GradientDescentOptimizer(1).minimize(loss)
    report = tfhooks.estimate_memory(graph, device=f"gpu:gb={gigabytes},tflops=1")
    assert (report.verdict, report.max_batch_size, report.tight_batch_size) == expected


@pytest.mark.parametrize(("device", "shown_mib"), [("T4", 15_360), ("L4", 23_034)])
def test_a_table_fits_a_gpu_only_well_within_what_nvidia_smi_shows(device, shown_mib):
    def verdict(mib):
        with tf.Graph().as_default() as graph:
            table = tf.get_variable("table", [mib * 1024 // 2, 256], use_resource=True)
            rows = tf.nn.embedding_lookup(table, tf.placeholder(tf.int32, [64]))
            tf.train.MomentumOptimizer(0.1, 0.9).minimize(tf.nn.l2_loss(rows))  # It has one slot.
        return tfhooks.estimate_memory(graph, device=device).verdict

    assert (verdict(shown_mib // 2), verdict(shown_mib - 1024)) == ("fits", "no")


@pytest.mark.skipif(IS_TF1, reason="needs eager execution")
def test_a_concrete_function_has_the_variables_that_it_captures():
    weights = tf.compat.v2.Variable(tf.zeros([WIDTH, WIDTH]))
    function = tf.function(lambda x: x @ weights).get_concrete_function(tf.TensorSpec([8, WIDTH]))
    assert tfhooks.estimate_memory(function, device="T4").memory["weights"] == WEIGHT


@pytest.mark.parametrize(
    ("name", "cores", "gibibytes", "teraflops"),
    [
        ("TPU v3-8", 8, 15.48, 492),
        ("v4-8", 4, 30.75, 1100),
        ("tpu7x-8", 8, 96, 4 * 2307),
        ("8xH200", 8, 138_533 / 1024, 8 * 989.5),
        ("A100-80GB", 1, 79_188 / 1024, 312),
        ("gpu: tflops=165, gb=24, cores=2", 2, 24, 330),
    ],
)
def test_devices(name, cores, gibibytes, teraflops):
    device = device_named(name)
    found = device.cores, device.capacity / GIB, device.peak_flops / 1e12
    assert found == pytest.approx((cores, gibibytes, teraflops))


class TestCommands:
    # 100 MB for each example, of which a core has 3.
    MODEL = """
        wide = features[:, :1] @ tf.get_variable("wide", [1, 25_000_000], use_resource=True)
        loss += tf.reduce_mean(tf.square(wide))"""

    @pytest.fixture(autouse=True)
    def in_a_scratch_folder(self, tmp_path, monkeypatch):
        monkeypatch.chdir(tmp_path)

    def run(self, capsys, line, estimator="on_tpu()", before=""):
        script = write_script(
            f"{before}print('noise'); {estimator}.train(input_fn, steps=50)", self.MODEL
        )
        return (main([*line.split(), script]), *capsys.readouterr())

    @pytest.mark.parametrize("estimator", ["on_tpu()", "on_tpu(False)", "plain()"])
    def test_plan_prints_only_json_and_the_same_for_any_estimator(self, estimator, capsys):
        code, out, _ = self.run(capsys, f"plan --json --device v3-8 --device {ONE_CORE}", estimator)
        large, small = json.loads(out)
        assert (code, large["verdict"], small["verdict"], large["batch_size"]) == (
            0,
            "fits",
            "no",
            24,
        )
        assert large["memory"]["weights"] == pytest.approx(1e8, rel=1e-3)
        assert large["memory"]["activations"] == pytest.approx(8e8 + 1e8, rel=1e-3)  # 3 pads to 8.
        assert large["min_job_secs"] == 50 * large["min_step_secs"]

    def test_check_fails_on_a_no_with_the_largest_batch(self, capsys):
        assert self.run(capsys, "check")[0] == 0
        code, out, _ = self.run(capsys, "check --device tpu:gb=1.25,tflops=1")
        assert (code, "The largest batch that would fit is about 8." in out) == (1, True)

        code, out, _ = self.run(capsys, "check", before="BATCH = 8192; ")
        assert (code, "of a v4-16, the largest TPU of 8 cores" in out) == (1, True)

    @pytest.mark.parametrize("command", ["plan", "check"])
    def test_an_unknown_device_lists_the_known_ones(self, command, capsys):
        code, out, err = self.run(capsys, f"{command} --device v9-8")
        assert (code, out, "noise" in err) == (2, "", False)
        assert all(name in err for name in ("v3", "tpu7x", "B200", "L4", "gb=24"))
