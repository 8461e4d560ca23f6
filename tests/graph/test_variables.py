import numpy as np
import pytest
import tensorflow.compat.v1 as tf

from tfhooks.graph.variables import squared_sums, weights_in


@pytest.mark.parametrize("value", [np.nan, np.inf, -np.inf])
def test_only_the_sum_that_stands_for_a_spoilt_tensor_is_not_finite(value):
    # Two of the float16 tensors would overflow if they were added up as they are.
    arrays = [np.full(shape, 6e4, dtype) for shape in ([], [3], [3], [2, 3]) for dtype in "efd"]
    with tf.Graph().as_default(), tf.Session() as session:
        tensors = [tf.placeholder(each.dtype, each.shape) for each in arrays]
        sums, groups = zip(*squared_sums(tensors))
        assert len(sums) < len(arrays)
        for spoilt, array in enumerate(arrays):
            feed = {t.name: each for t, each in zip(tensors, arrays)}
            feed[tensors[spoilt].name] = array.copy()
            feed[tensors[spoilt].name].flat[-1] = value
            are_finite = np.isfinite(session.run(sums, feed)).tolist()
            assert are_finite == [spoilt not in group for group in groups]


def test_the_working_slices_of_a_mesh_weight_are_no_weights_of_their_own():
    with tf.Graph().as_default() as graph:
        saved = [tf.get_variable(name, [2]) for name in ("kernel", "my_slice_1")]
        tf.get_variable("kernel_slice_0", [1], collections=[tf.GraphKeys.LOCAL_VARIABLES])
        assert [each.name for each in weights_in(graph)] == [each.name for each in saved]
