"""What unedited BERT pays, while it is healthy, for being told where a NaN began."""

from __future__ import annotations

import statistics
import tempfile
from pathlib import Path

from benchmarks.bert_race import CONFIG, JOB, PLAIN, RUN, STEPS, WATCHED, Measured, race_berts
from benchmarks.harness import Result, show, slower

OFF = [*RUN, "--ignore=not_finite"]
WITHOUT = [*OFF, JOB, str(STEPS)]
EVERY_OP = [*OFF, "--rule=every_op:EveryOp", JOB, str(STEPS)]
# BERT-Small. In the tiny one, nearly all memory is TensorFlow's own.
SMALL = {
    **CONFIG,
    "vocab_size": 30522,
    "hidden_size": 512,
    "num_hidden_layers": 4,
    "num_attention_heads": 8,
    "intermediate_size": 2048,
}


def step_and_start(folder: str) -> list[Result]:
    contenders = {"none": PLAIN, "ours": WATCHED, "without": WITHOUT}
    measured = race_berts(folder, contenders, batch=8, copies=4, rounds=60)
    assert "switched off" not in Path(folder, "log").read_text()
    return [
        *_costs("tfhooks run, with all findings", measured, "ours", step_target=3),
        *_costs("the search for a NaN alone", measured, "ours", less="without"),
    ]


def every_op(folder: str) -> list[Result]:
    measured = race_berts(folder, {"none": PLAIN, "ours": EVERY_OP}, batch=8, copies=1, rounds=20)
    assert "switched off" not in Path(folder, "log").read_text()
    return _costs("checking every op at every step", measured, "ours")


def peak_memory(folder: str) -> list[Result]:
    """With the small batch the weights take most of it, and with the large one the activations."""
    results = []
    contenders = {"none": [JOB, "2"], "ours": [*RUN, JOB, "2"], "without": [*OFF, JOB, "2"]}
    # The order in which two threads update the weights moves a peak by several tensors.
    for batch, times in [(2, 5), (96, 1)]:
        runs = [
            race_berts(
                tempfile.mkdtemp(dir=folder),
                contenders,
                batch=batch,
                copies=1,
                rounds=1,
                config=SMALL,
            ).peaks
            for _ in range(times)
        ]
        peaks = {name: statistics.median(run[name] for run in runs) for name in contenders}
        for work, less in [("tfhooks run", "none"), ("the search for a NaN alone", "without")]:
            work += f": the peak memory of BERT-Small, with a batch of {batch}"
            results.append(_more(work, peaks, "ours", less, "{:,.0f} MiB", 5))
    return results


def _costs(
    work: str, measured: Measured, name: str, *, less: str = "none", step_target: float = 2
) -> list[Result]:
    """What `name` takes beyond `less`, as a share of what plain `python` takes."""
    results = [_more(f"{work}: the peak memory", measured.peaks, name, less, "{:,.0f} MiB", 5)]
    for clock, times, starts in [
        ("wall", measured.times, measured.starts),
        ("CPU", measured.cpu_times, measured.cpu_starts),
    ]:
        pair = {"none": times["none"], "ours": times["none"] + times[name] - times[less]}
        results.append(slower(f"{work}: a step, {clock} time", "python", pair, step_target))
        start = f"{work}: the start, {clock} time"
        results.append(_more(start, starts, name, less, "{:.1f} s", 10))
    return results


def _more(
    work: str, figures: dict[str, float], name: str, less: str, form: str, target: float
) -> Result:
    share = 100 * (figures[name] - figures[less]) / figures["none"]
    result = f"{share:+.1f}%, to {form.format(figures['none'])}"
    return Result(work, "python", result, f"{target}%", share < target)


if __name__ == "__main__":
    show([step_and_start, every_op, peak_memory])
