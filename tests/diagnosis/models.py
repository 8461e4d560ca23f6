"""Small models with a planted mistake or with none, and what the rules find in them.

A line that a finding must blame ends with the comment `# here`.
"""

import contextlib

import numpy as np
import tensorflow.compat.v1 as tf

import tfhooks
from tfhooks.diagnosis.hook import RulesHook
from tfhooks.diagnosis.kinds import FROM_A_GRAPH
from tfhooks.diagnosis.rule import Model
from tfhooks.graph.gradients import Updates
from tfhooks.job.job import current_job
from tfhooks.job.training import training_in

BATCH, WIDTH, CLASSES = 16, 4, 3
EXAMPLES = 50 * BATCH
X = np.random.RandomState(0).randn(EXAMPLES, WIDTH).astype("float32")
Y = X[:, :CLASSES].argmax(axis=1).astype("int32")


def keras():
    """The Keras that works in an Estimator."""
    try:
        import tf_keras
    except ImportError:
        return tf.keras
    return tf_keras


def dense(x, units=CLASSES, name=None):
    with tf.variable_scope(name, "dense", use_resource=True):
        kernel = tf.get_variable("kernel", [x.shape.as_list()[-1], units])
        return tf.matmul(x, kernel) + tf.get_variable("bias", [units])


def cross_entropy(y, logits):
    return tf.losses.sparse_softmax_cross_entropy(y, logits)


def classifier(x, y):
    return cross_entropy(y, dense(x))


def model_fn_of(model):
    """`model(x, y)` returns its loss, or that and a function from an optimizer to the train op.

    Its `loaders`, if it has any, are called where a TPU allows a checkpoint to be loaded.
    """

    def model_fn(features, labels, mode, params):
        if mode == "infer":
            model(features, tf.zeros([BATCH], tf.int32))
            return tf.estimator.EstimatorSpec(mode, predictions=features)
        made = model(features, labels)
        loss, train = made if isinstance(made, tuple) else (made, None)
        train_op = None
        if mode == "train":
            optimizer = tf.train.GradientDescentOptimizer(0.1)
            if params.get("use_tpu"):
                optimizer = tf.tpu.CrossShardOptimizer(optimizer)
            step = tf.train.get_or_create_global_step()
            train_op = train(optimizer) if train else optimizer.minimize(loss, step)
        loaders = getattr(model, "loaders", [])

        def scaffold_fn():
            for load in loaders:
                load()
            return tf.train.Scaffold()

        if params.get("use_tpu"):
            spec = tf.estimator.tpu.TPUEstimatorSpec
            return spec(mode, loss=loss, train_op=train_op, scaffold_fn=scaffold_fn)
        return tf.estimator.EstimatorSpec(
            mode, loss=loss, train_op=train_op, scaffold=scaffold_fn()
        )

    return model_fn


def found_in_graph(model, mode="train", batch=BATCH):
    """The findings of the rules that need no session."""
    with tf.Graph().as_default():
        x, y = tf.placeholder(tf.float32, [batch, WIDTH]), tf.placeholder(tf.int32, [batch])
        updates, job = Updates(), current_job(None, mode)
        with updates.noting():
            spec = model_fn_of(model)(x, y, mode, {})
        rules = RulesHook(FROM_A_GRAPH, Model(spec, {"features": x, "labels": y}, updates, job))
        rules.begin()
        rules.after_create_session(None, None)
    assert len(rules.active) == sum(mode in rule.modes for rule in FROM_A_GRAPH)
    return list(job.training.run.findings)


def batches(x=X, y=Y, then=lambda examples: examples.repeat()):
    def input_fn(params):
        examples = then(tf.data.Dataset.from_tensor_slices((x, y)))
        return examples.batch(params.get("batch_size", BATCH), drop_remainder=True)

    return input_fn


@contextlib.contextmanager
def estimator_of(model, cores=0, folder="model", records=None, **arguments):
    """An instrumented Estimator, on simulated cores if there are any."""
    writers = [(records if records is not None else {}).__setitem__]
    model_fn = tfhooks.instrument(model_fn_of(model), writers=writers, every_n_steps=5)
    if not cores:
        yield tf.estimator.Estimator(model_fn, folder, **arguments)
        return
    tpu, sizes = tf.estimator.tpu, {"train_batch_size": BATCH, "eval_batch_size": BATCH}
    config = tpu.RunConfig(tpu.TPUConfig(5), model_dir=folder)
    with tfhooks.testing.simulate_tpu(cores):
        yield tpu.TPUEstimator(model_fn, config=config, **sizes, **arguments)


def found(folder="model"):
    return list(training_in(folder).run.findings)


def found_in_training(model=classifier, input_fn=None, steps=2, cores=0, hooks=(), **arguments):
    with estimator_of(model, cores, **arguments) as estimator:
        estimator.train(input_fn or batches(), steps=steps, hooks=hooks)
    return found()


def the_one(findings, kind, *, has_a_line=True):
    assert [each.kind for each in findings] == [kind]
    assert findings[0].source.endswith("# here") if has_a_line else findings[0].place is None
    return findings[0]


def cases(functions):
    """A decorator that adds a model to this list."""
    return lambda function: functions.append(function) or function
