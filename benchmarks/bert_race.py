"""Unedited BERT under `python` and under `tfhooks run`, in processes that take turns."""

from __future__ import annotations

import contextlib
import json
import os
import random
import subprocess
import time
from pathlib import Path
from typing import NamedTuple

import numpy as np
import tensorflow.compat.v1 as tf

import tfhooks

COPIES, ROUNDS, STEPS = 5, 80, 5
LENGTH, PREDICTIONS, VOCABULARY = 32, 5, 1000
CONFIG = {
    "vocab_size": VOCABULARY,
    "hidden_size": 64,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "intermediate_size": 256,
}
FLAGS = f"""--input_file=data.tfrecord --bert_config_file=config.json --max_seq_length={LENGTH}
    --max_predictions_per_seq={PREDICTIONS} --do_train
    --save_checkpoints_steps=100000 --num_train_steps=100000"""
JOB = str(Path(__file__).with_name("bert_job.py"))
RUN = ["-m", "tfhooks", "run"]
PLAIN, WATCHED = [JOB, str(STEPS)], [*RUN, JOB, str(STEPS)]
SIMULATED = [*RUN, "--simulate-tpu=8", JOB, "1", "--use_tpu", "--tpu_name=any"]
SIMULATED += [f"--iterations_per_loop={STEPS}"]


class Measured(NamedTuple):
    """By contender: microseconds a step in each round; median seconds to start, and peak MiB."""

    times: dict[str, np.ndarray]
    cpu_times: dict[str, np.ndarray]
    starts: dict[str, float]
    cpu_starts: dict[str, float]
    peaks: dict[str, float]


def race_berts(
    folder: str,
    contenders: dict[str, list[str]],
    *,
    batch: int,
    copies: int = COPIES,
    rounds: int = ROUNDS,
    config: dict[str, int] = CONFIG,
) -> Measured:
    python = os.environ["BERT_PYTHON"]  # With TensorFlow 1.15, bert-tensorflow and tfhooks.
    _write_data(folder, config)
    # pip compiles what it installs, such as TensorFlow. A checkout would be compiled at each start.
    subprocess.run([python, "-m", "compileall", "-q", *tfhooks.__path__], check=True)
    starts: dict[str, list[tuple[float, float]]] = {name: [] for name in contenders}
    times = {name: np.zeros([2, rounds + 1]) for name in contenders}
    peaks: dict[str, dict[int, float]] = {name: {} for name in contenders}
    with contextlib.ExitStack() as stack:
        log, jobs = stack.enter_context(open(f"{folder}/log", "w")), []
        for copy in range(copies):
            for name, arguments in contenders.items():
                command = [python, *arguments, *FLAGS.split(), f"--output_dir={name}-{copy}"]
                command.append(f"--train_batch_size={batch}")
                pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": log}
                began_at = time.perf_counter()
                job = stack.enter_context(subprocess.Popen(command, cwd=folder, text=True, **pipes))
                line = job.stdout.readline()
                assert line, Path(log.name).read_text()
                starts[name].append((time.perf_counter() - began_at, float(line.split()[1])))
                jobs.append((name, job))
        for number in range(rounds + 1):  # The first warms up.
            random.Random(number).shuffle(jobs)
            for name, job in jobs:
                print(file=job.stdin, flush=True)
                *secs, peaks[name][job.pid] = map(float, job.stdout.readline().split())
                times[name][:, number] += np.array(secs) / (STEPS * copies) * 1e6
    assert "loss" in tfhooks.read_records(f"{folder}/ours-0")[-1].values
    return Measured(
        *({name: each[clock, 1:] for name, each in times.items()} for clock in (0, 1)),
        *({n: np.median(each, axis=0)[clock] for n, each in starts.items()} for clock in (0, 1)),
        {name: np.median(list(each.values())) / 1024 for name, each in peaks.items()},
    )


def _write_data(folder: str, config: dict[str, int]) -> None:
    Path(folder, "config.json").write_text(json.dumps(config))
    draw = np.random.RandomState(0).randint
    with tf.io.TFRecordWriter(f"{folder}/data.tfrecord") as file:
        for _ in range(1000):
            columns = {
                "input_ids": draw(1, VOCABULARY, LENGTH),
                "input_mask": [1] * LENGTH,
                "segment_ids": draw(0, 2, LENGTH),
                "masked_lm_positions": draw(0, LENGTH, PREDICTIONS),
                "masked_lm_ids": draw(1, VOCABULARY, PREDICTIONS),
                "next_sentence_labels": draw(0, 2, 1),
            }
            features = {n: tf.train.Feature(int64_list={"value": v}) for n, v in columns.items()}
            weights = tf.train.Feature(float_list={"value": [1.0] * PREDICTIONS})
            example = tf.train.Example(
                features={"feature": {**features, "masked_lm_weights": weights}}
            )
            file.write(example.SerializeToString())
