import pytest
import tensorflow.compat.v1 as tf

from tfhooks.script.interceptor import intercepting


def input_fn(params):
    return tf.data.Dataset.from_tensors([1.0]).repeat(9)


def model_fn(features, mode, params):
    step = tf.train.get_global_step()
    return tf.estimator.EstimatorSpec(mode, features, tf.constant(0.0), step.assign_add(1))


def plain():
    return tf.estimator.Estimator(model_fn, "model")


def for_a_tpu():
    config = tf.estimator.tpu.RunConfig(model_dir="model")
    return tf.estimator.tpu.TPUEstimator(model_fn, config=config, use_tpu=False)


def test_a_call_goes_through_each_handler_and_may_proceed_twice():
    seen = []

    class Twice:
        def train(self, call):
            call.proceed(steps=2)
            return call.proceed()

    class Notes:
        def train(self, call):
            seen.append((call.arguments["steps"], call.arguments["max_steps"]))
            return call.proceed()

    estimator, real = plain(), tf.estimator.Estimator.train
    with intercepting(Notes()), intercepting(Twice(), object()):
        assert estimator.train(input_fn, None, 3) is estimator
        assert estimator.get_variable_value("global_step") == 5
    assert seen == [(2, None), (3, None)]
    assert tf.estimator.Estimator.train is real


@pytest.mark.parametrize("make", [plain, for_a_tpu])
def test_predict_is_handled_when_it_is_first_read(make):
    seen = []

    class Notes:
        def predict(self, call):
            seen.append(call.estimator)
            return call.proceed()

    estimator = make()
    with intercepting(Notes()):
        predictions = estimator.predict(input_fn)
        assert seen == []
        assert list(predictions) == [1.0] * 9
    assert seen == [estimator]


@pytest.mark.parametrize(
    "name", ["export_saved_model", "export_savedmodel", "experimental_export_all_saved_models"]
)
def test_every_way_to_export_has_one_handler(name):
    class Handler:
        def export_saved_model(self, call):
            return call.arguments["export_dir_base"]

    with intercepting(Handler()):
        assert getattr(for_a_tpu(), name)("exports", None) == "exports"


def test_wrong_arguments_get_pythons_own_error():
    with intercepting(), pytest.raises(TypeError, match=r"train\(\) got an unexpected keyword"):
        plain().train(input_fn, epochs=1)
