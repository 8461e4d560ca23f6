import pytest
import tensorflow.compat.v1 as tf
from tensorflow.compat.v2 import summary
from tensorflow.compiler.tf2xla.python import xla

from tests.simulator.linear import batches, estimator, model
from tests.support.versions import IS_TF1
from tfhooks.check.computation import Computation
from tfhooks.check.xla import find_problems
from tfhooks.testing import simulate_tpu


class Built(Exception):
    pass


def training_graph(job, input_fn=batches):
    class StopWhenBuilt(tf.train.SessionRunHook):
        def begin(self):
            raise Built(tf.get_default_graph())

    with simulate_tpu(2), pytest.raises(Built) as built:
        job.train(input_fn, steps=1, hooks=[StopWhenBuilt()])
    return built.value.args[0]


@pytest.fixture
def problems_with(tmp_path):
    """The problems of a model whose host_call is sent each `make(loss)`."""

    def find(*makers, machine_code=None):
        def extras(loss):
            values = [tf.reshape(make(loss), [1]) for make in makers]
            return {"host_call": (lambda *_: [], values)}

        graph = training_graph(estimator(tmp_path, model(extras)))
        return find_problems(Computation(graph), machine_code=machine_code)

    return find


def printed(loss):
    with tf.control_dependencies([tf.print(loss)]):
        return tf.identity(loss)


def summarised(loss):
    with tf.control_dependencies([tf.summary.scalar("loss", loss)]):
        return tf.identity(loss)


def through_python(loss):
    return tf.py_func(abs, [loss], tf.float32)


def through_a_string(loss):
    return tf.strings.to_number(tf.reshape(tf.as_string(loss), [1]))


def binned(loss):
    return tf.histogram_fixed_width(loss, [0.0, 1.0], 4)[0]


def sized_by_data(loss):
    return tf.reduce_sum(tf.random.uniform([tf.cast(loss, tf.int32)], name="sized_by_data"))


def in_a_branch(loss):
    return tf.cond(loss > 0, lambda: through_python(loss), lambda: loss)


def in_a_function(loss):
    return tf.function(binned, autograph=False)(loss)


def types(problems):
    return sorted(problem.op_type for problem in problems)


@pytest.mark.parametrize("machine_code", [True, False])
def test_a_model_with_loops_branches_and_checks_compiles(problems_with, machine_code):
    def looped(loss):
        _, result = tf.while_loop(
            lambda i, x: i < 3, lambda i, x: (i + 1, x * x), (0, loss), maximum_iterations=3
        )
        result = tf.cond(loss > 1, lambda: result / 2, lambda: result * 2)
        return tf.gradients(result, loss)[0]

    def checked(loss):
        with tf.control_dependencies([tf.Assert(loss >= 0, ["negative", loss])]):
            return tf.unsorted_segment_sum([loss], [0], 1)

    def with_an_unused_summary(loss):
        tf.summary.scalar("unused", loss)
        return loss

    assert problems_with(looped, checked, with_an_unused_summary, machine_code=machine_code) == []


def test_every_op_without_a_kernel_is_found(problems_with):
    problems = problems_with(printed, summarised, through_python, through_a_string, binned)
    assert types(problems) == [
        "AsString",
        "HistogramFixedWidth",
        "PrintV2",
        "PyFunc",
        "Reshape",
        "ScalarSummary",
        "StringFormat",
        "StringToNumber",
    ]
    assert "XLA has no kernel for Reshape on string." in [problem.reason for problem in problems]


@pytest.mark.parametrize("machine_code", [True, False])
def test_the_compiler_goes_on_past_each_op_that_it_refuses(problems_with, machine_code):
    problems = problems_with(
        sized_by_data, through_python, sized_by_data, machine_code=machine_code
    )
    assert types(problems) == ["PyFunc", "RandomUniform", "RandomUniform"]
    for problem in problems[1:]:
        assert "sized_by_data" in problem.name
        assert "compile-time constant" in problem.reason


def test_a_problem_leads_to_the_function_that_made_it(problems_with):
    callers = {
        problem.op_type: [frame[2] for frame in problem.op.traceback]
        for problem in problems_with(in_a_branch, in_a_function, sized_by_data)
    }
    assert "through_python" in callers["PyFunc"]
    assert "binned" in callers["HistogramFixedWidth"]
    assert "sized_by_data" in callers["RandomUniform"]


def test_a_mask_is_a_problem_where_xla_has_no_dynamic_shapes(problems_with):
    problems = problems_with(lambda loss: tf.reduce_sum(tf.boolean_mask([loss], [loss > 0])))
    assert types(problems) == (["Where"] if IS_TF1 else [])


def test_the_hosts_tables_and_writers_are_out_of_the_cores_reach(problems_with, tmp_path):
    def looked_up(loss):
        with tf.init_scope():
            pairs = tf.lookup.KeyValueTensorInitializer([1], [2], tf.int64, tf.int64)
            table = tf.lookup.StaticHashTable(pairs, -1)
        return table.lookup(tf.cast(loss, tf.int64))

    def written(loss):
        with tf.init_scope():
            writer = summary.create_file_writer(str(tmp_path))
        with writer.as_default(), tf.control_dependencies([summary.write("loss", loss, step=1)]):
            return tf.identity(loss)

    found = types(problems_with(looked_up, written, sized_by_data))
    assert set(found) - {"FlushSummaryWriter"} == {
        "LookupTableFindV2",
        "RandomUniform",
        "WriteSummary",
    }


def test_a_core_may_ask_for_its_number_and_trade_values(problems_with):
    def traded(loss):
        return tf.raw_ops.CollectivePermute(input=loss, source_target_pairs=[[0, 1], [1, 0]])

    assert problems_with(lambda _: xla.replica_id(), traded, machine_code=True) == []


def test_what_is_compiled_outside_may_use_any_op(problems_with):
    assert problems_with(lambda loss: tf.tpu.outside_compilation(printed, loss)) == []


def test_a_graph_for_the_cpu_is_refused():
    with pytest.raises(ValueError, match="nothing that runs on a TPU"):
        find_problems(Computation(tf.Graph()))


def test_the_lists_have_every_difference_between_the_tpus_kernels_and_the_cpus():
    from tensorflow.python.framework.kernels import get_all_registered_kernels

    from tfhooks.check.xla import _NOT_ON_A_TPU, _TPU_ONLY
    from tfhooks.compat.xla import can_compile

    can_compile()
    tpu, cpu = (
        {
            (kernel.op, dtype)
            for kernel in get_all_registered_kernels().kernel
            if kernel.device_type == device
            for dtype in [
                0,
                *(t for each in kernel.constraint for t in each.allowed_values.list.type),
            ]
        }
        for device in ("XLA_TPU_JIT", "XLA_CPU_JIT")
    )
    if not tpu:
        pytest.skip("needs the tensorflow-tpu wheel")
    assert {op for op, _ in tpu - cpu if not _TPU_ONLY.fullmatch(op)} == set()
    assert {dtype for _, dtype in cpu - tpu} == {_NOT_ON_A_TPU[0][1].as_datatype_enum}
