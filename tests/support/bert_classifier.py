"""BERT's own classifier and input pipeline, tiny, on sentences of random tokens."""

import numpy as np
import tensorflow.compat.v1 as tf
from bert import modeling, run_classifier

LENGTH, VOCABULARY, BATCH = 4, 20, 32
CONFIG = modeling.BertConfig(VOCABULARY, 8, 1, 2, 8, max_position_embeddings=LENGTH)


def classifier(model_dir, init_checkpoint, use_tpu, wrap=lambda model_fn: model_fn):
    arguments = {"use_tpu": use_tpu, "use_one_hot_embeddings": use_tpu}
    model_fn = run_classifier.model_fn_builder(CONFIG, 2, init_checkpoint, 1e-3, 99, 9, **arguments)
    tpu, sizes = tf.estimator.tpu, {"train_batch_size": BATCH, "eval_batch_size": BATCH}
    config = tpu.RunConfig(tpu.TPUConfig(10), model_dir=model_dir)
    return tpu.TPUEstimator(wrap(model_fn), config=config, use_tpu=use_tpu, **sizes)


def sentences(labels, is_training=True):
    tokens = np.random.RandomState(0).randint(VOCABULARY, size=[len(labels), LENGTH]).tolist()
    features = [
        run_classifier.InputFeatures(ids, [1] * LENGTH, [0] * LENGTH, int(label))
        for ids, label in zip(tokens, labels)
    ]
    return run_classifier.input_fn_builder(features, LENGTH, is_training, drop_remainder=True)


def save_body(path, scope):
    """A checkpoint of the encoder, whose names begin with `scope` in place of "bert"."""
    with tf.Graph().as_default(), tf.Session() as session:
        modeling.BertModel(CONFIG, False, tf.zeros([1, LENGTH], tf.int32), scope=scope)
        session.run(tf.global_variables_initializer())
        return tf.train.Saver().save(session, path)
