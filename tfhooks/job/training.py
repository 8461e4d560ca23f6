"""One model's life in one `model_dir`, across sessions, rounds and restarts."""

from __future__ import annotations

import atexit
import contextlib
import os
import re
import sys
import time
import uuid
from typing import Hashable, Iterable

import tensorflow.compat.v1 as tf

from tfhooks.checkpoints import checkpoints_in, fingerprint, step_in_name, step_within
from tfhooks.core.budget import TimeBudget
from tfhooks.core.cluster import is_chief, is_evaluator
from tfhooks.core.log import Once, logger, unrepeated
from tfhooks.core.records import Record, Values
from tfhooks.files import (
    OUR_FOLDER,
    RECORDS_FILE,
    absolute,
    exists,
    free_name,
    move,
    names_in,
    read_bytes,
)
from tfhooks.job.resume_file import ResumeFile
from tfhooks.job.run_file import RunFile
from tfhooks.report.findings import Finding
from tfhooks.writers.base import Model, Writer, distinct
from tfhooks.writers.jsonl import JsonlWriter
from tfhooks.writers.reading import read_records
from tfhooks.writers.text import evaluators_file, parts_of

HISTORY_FILE = "evaluations.jsonl"
_LOSSES_FILE = os.path.join(OUR_FOLDER, "evaluation_losses.jsonl")
_SIGNS_OF_A_MODEL = {"records.jsonl", "resume.json", "run.json"}


class Training:
    """Owns all that outlasts a session, and alone decides what the checkpoints mean for it.

    Get it with `training_in`. A hand-written loop that saves no checkpoint has no `model_dir`.

    Attributes:
        once: For what is said once.
        budget: The time of this process's sessions, and of all that came between them.
        resume: What the next start must know.
        run: What this task ran, what that cost and how it ended. Only an instrumented model
            has it written. It holds the `findings`, which are stored with it.
    """

    def __init__(self, model_dir: str | None) -> None:
        self.model_dir, self.once, self.budget = model_dir, Once(), TimeBudget()
        self.resume = ResumeFile(model_dir, self.once)
        self.run = RunFile(model_dir, self.budget, self.resume)
        self.memory_by_round: list[int] = []  # The process's bytes as the last rounds began.
        self._is_new = False  # Whether this process began the model, and has gone straight on.
        self._step = 0  # The newest step that was trained or recorded.
        self._went_on_from: int | None = None
        self._in_step: set[Hashable] = set()  # Destinations that have no abandoned records.
        self._history: list[Record] | None = None
        self._losses: dict[int, dict[str, float]] = {}  # By step and by evaluation's folder.
        self._unwritten: dict[str, list[Record]] = {}  # By the name of their file.

    @property
    def model(self) -> Model:
        """The one that its folder holds now."""
        return Model(self.model_dir, self.resume.model)

    def start(self) -> None:
        """Decides whether training is about to resume, to roll back or to begin a new model.

        Call it before the session is created, since that saves a checkpoint. To call it again
        changes nothing. A cluster's evaluator only learns what the chief has decided.
        """
        if is_evaluator():
            life = self.resume.life
            self.resume.load()
            self._history = self._history if self.resume.life == life else None
        if self.model_dir is None or not is_chief():
            return
        model, self._history, self._losses = self.resume.model, None, {}
        self.resume.load()
        step = self._step_in_common(self.model_dir)
        if step is None:
            is_untouched = self._is_new and not self._step and not self.resume.checkpoints
            if not (is_untouched and self.resume.model == model):
                self._begin_a_new_model(self.model_dir)
            return
        if self.resume.model != model:  # This is the first start, or the folder was replaced.
            self._forget()
        latest = self._latest_checkpoint()
        is_rolled_back = max(self.resume.checkpoints, default=0) > step
        if step == step_in_name(latest):
            step = step_within(latest) or step
        if is_rolled_back:
            self.resume.abandon_after(step)
            self._go_back_to(step)
        if self.resume.model is None and not self._has_our_files:  # It was trained unwatched.
            self.resume.begin_model(uuid.uuid4().hex, None)
        self.own_writer(self._history_file).rewind(step)

    def go_on_from(self, step: int) -> None:
        """A training session has been created. It may have restored any step."""
        if self.model_dir is None and self._went_on_from is None:
            self._is_new = step == 0
        if step < self._step:
            self._go_back_to(step)
        elif self._went_on_from is None:
            self._went_on_from = step
        self.resume.drop_windows_after(step)
        self.run.findings.drop_after(step)
        self._step = step

    def reached(self, step: int) -> None:
        self._step = max(self._step, step)

    def note_stop(self) -> None:
        """Patience has run out. Unless the model trains again, its status will be "stopped"."""
        self.run.status.note_stop()
        self._store_an_ending()

    def note_failure(self, error: Exception) -> None:
        """For an error that ends the training, but reaches neither its session nor the script."""
        self.run.status.note(error)
        self._store_an_ending()

    def _store_an_ending(self) -> None:
        if not self.run.status.is_running:
            self.run.flush()

    def has_abandoned_checkpoint(self, copy: str, step: int, copied_at: float) -> bool:
        """Whether this copy of a checkpoint is from before a roll-back or a new model."""
        latest, original = self._latest_checkpoint(), checkpoints_in(self.model_dir).get(step, copy)
        prints = {fingerprint(copy), fingerprint(original)} - {None}
        is_replaced = len(prints) > 1 and step_within(original) == step
        latest_step = step_within(latest)
        is_gone = is_replaced or (latest_step is not None and latest_step < step)
        return is_gone or self.resume.is_abandoned(step, copied_at)

    def note_checkpoint(self) -> None:
        checkpoint = self._latest_checkpoint()
        step = step_in_name(checkpoint)
        if step is not None:
            self.reached(step)
            self.resume.note_checkpoint(step, fingerprint(checkpoint))

    def writers_for(self, writers: Iterable[Writer]) -> list[Writer]:
        """The writers of this model's curve. Raises now if one could not write later."""
        self.resume.load(again=False)
        return distinct(writer.for_model(self.model) for writer in writers)

    def bring_in_step(self, writers: Iterable[Writer]) -> None:
        """Rids them of the records of an earlier model or of an abandoned attempt."""
        for writer in writers:
            if self._went_on_from is not None and writer.destination not in self._in_step:
                self._in_step.add(writer.destination)
                writer.set_aside() if self._is_new else writer.rewind(self._went_on_from)

    def own_writer(self, name: str) -> JsonlWriter:
        return _OwnFile(os.path.join(self.model_dir or "", name))

    @property
    def history(self) -> list[Record]:
        """The evaluations that patience and the best checkpoint go by, in the order of steps."""
        if self._history is None:
            self._history = self._read(self._history_file)
        return self._history

    @property
    def has_evaluations(self) -> bool:
        """Whether any task has added to the history by now."""
        return bool(parts_of(os.path.join(self.model_dir or "", self._history_file)))

    def add_evaluation(self, record: Record) -> None:
        self._history = sorted([*self.history, record], key=lambda each: each.step)
        self._append(self._history_file, record)

    def evaluator_has_recorded(self, step: int, names: Iterable[str]) -> bool:
        """TensorFlow's evaluator takes the newest step again after a restart of any task."""
        parts = parts_of(evaluators_file(os.path.join(self.model_dir or "", RECORDS_FILE)))
        with contextlib.suppress(OSError, ValueError, tf.errors.OpError):
            newest = dict(read_records(parts[max(parts)])) if parts else {}
            return set(names) <= set(newest.get(step, ()))
        return False

    def note_evaluation_loss(self, eval_dir: str, step: int, loss: float) -> None:
        """On a TPU, the event files in `eval_dir` have only the first core's loss."""
        self._losses.pop(step, None)
        self._append(_LOSSES_FILE, Record(step, Values({_key(eval_dir): loss}, time.time())))

    def evaluation_loss(self, eval_dir: str, step: int) -> float | None:
        """Another process may add to the file, so it is read again for a loss that it lacked."""
        if _key(eval_dir) not in self._losses.get(step, ()):
            self._losses = {}
            for at, values in self._read(_LOSSES_FILE):
                self._losses.setdefault(at, {}).update(values)
        return self._losses.get(step, {}).get(_key(eval_dir))

    @property
    def _history_file(self) -> str:
        """A script may keep a file of that name itself, and then ours goes in our folder."""
        path = os.path.join(self.model_dir or "", HISTORY_FILE)
        lines = read_bytes(path).replace(b"\0", b"").split(b"\n")[:-1] if exists(path) else []
        is_ours = all(re.search(rb'"eval\\?/', line) for line in lines if line.strip())
        return HISTORY_FILE if is_ours else os.path.join(OUR_FOLDER, HISTORY_FILE)

    @property
    def _has_our_files(self) -> bool:
        folder = os.path.join(self.model_dir or "", OUR_FOLDER)
        return not _SIGNS_OF_A_MODEL.isdisjoint(names_in(folder))

    def _latest_checkpoint(self) -> str:
        return (self.model_dir and tf.train.latest_checkpoint(self.model_dir)) or ""

    def _read(self, name: str) -> list[Record]:
        path = os.path.join(self.model_dir or "", name)
        try:
            stored = read_records(path)
        except FileNotFoundError:
            stored = []
        except ValueError:
            self.own_writer(name).rewind(float("inf"))  # This mends a damaged file.
            stored = read_records(path)
        return [*stored, *self._unwritten.get(name, ())]

    def _append(self, name: str, record: Record) -> None:
        """What cannot be written now is written with the next record."""
        writer, unwritten = self.own_writer(name), self._unwritten.setdefault(name, [])
        unwritten.append(record)
        try:
            writer.write_all([(step, values, values.time) for step, values in unwritten])
            writer.close()
            unwritten.clear()
        except (OSError, ValueError, tf.errors.OpError) as error:
            self.once.warn(f"{writer!r} cannot write, and will try again: {error}", topic=name)

    def add_finding(self, finding: Finding) -> None:
        """Logs and stores it now, and has the end of the output show it again."""
        if self.run.findings.add(finding):
            self.run.flush()

    def _step_in_common(self, model_dir: str) -> int | None:
        """The newest step up to which the checkpoints are of the model whose records are kept."""
        latest = self._latest_checkpoint()
        if not latest:
            return None
        step, known = step_in_name(latest), self.resume.checkpoints
        if step is None:
            return sys.maxsize  # Nothing is taken back until a session has restored the step.
        listed = sorted(checkpoints_in(model_dir).items(), reverse=True)
        has_changed = False
        for saved, path in listed:
            found = fingerprint(path) if saved <= step and saved in known else None
            if found is not None and found == known[saved]:
                return saved if has_changed else step
            has_changed |= found is not None
        return None if has_changed else step

    def _begin_a_new_model(self, model_dir: str) -> None:
        self._end_the_run()
        history = parts_of(os.path.join(model_dir, self._history_file)).values()
        names = [os.path.basename(path) for path in history if os.path.dirname(path) == model_dir]
        names += [OUR_FOLDER] * self._has_our_files
        if names:
            aside = free_name(os.path.join(model_dir, "tfhooks_earlier"))
            try:
                for name in names:
                    move(os.path.join(model_dir, name), os.path.join(aside, name))
                logger.warning(
                    '"%s" has no checkpoint of the model that was trained there before, so this is '
                    'a new one. The earlier records (%s) are now in "%s".',
                    *(model_dir, ", ".join(names), aside),
                )
            except tf.errors.OpError as error:
                logger.warning("The records of an earlier model could not be moved: %s", error)
        # TensorFlow writes graph.pbtxt as training starts, also for a model that we never saw.
        had_a_model = bool(names or self._step) or "graph.pbtxt" in names_in(model_dir)
        self._forget()
        self.resume.begin_model(uuid.uuid4().hex, time.time() if had_a_model else None)
        self._is_new, self._went_on_from = True, 0

    def _go_back_to(self, step: int) -> None:
        self._is_new, self._step, self._went_on_from, self._in_step = False, step, step, set()

    def _end_the_run(self) -> None:
        if self.run.status.is_running:
            self.run.end()

    def _forget(self) -> None:
        self._unwritten = {}
        if self.run.is_open:
            self._end_the_run()
            self.budget.clear()
            self.run = RunFile(self.model_dir, self.budget, self.resume)
        self._is_new, self._step, self._went_on_from, self._in_step = False, 0, None, set()


class _OwnFile(JsonlWriter):
    """A file with a name of tfhooks's. If it holds no records it is damaged, and not a user's."""

    @property
    def _is_ours(self) -> bool:
        """A cluster's evaluator adds to the history of evaluations, and its chief does not."""
        return is_chief() or is_evaluator()

    def check(self) -> None:
        try:
            super().check()
        except ValueError:
            self.rewind(float("inf"))


def _key(eval_dir: str) -> str:
    return os.path.basename(eval_dir.rstrip("/"))


_trainings: dict[str, Training] = {}


def training_in(model_dir: str | None) -> Training:
    """The process's one `Training` for this folder. With no folder, each call makes a new one.

    As in TensorFlow, a "~" in the path is not expanded.
    """
    if not model_dir:
        return Training(None)
    folder = absolute(re.sub("^file://", "", os.fsdecode(model_dir))).rstrip("/")
    if folder not in _trainings:
        _trainings[folder] = Training(folder)
    return _trainings[folder]


def all_trainings() -> list[Training]:
    return list(_trainings.values())


@atexit.register
def repeat_findings() -> None:
    """Logs this process's findings once more, since a job's own lines bury the first time."""
    for training in all_trainings():
        findings = training.run.findings.take_unrepeated()
        if findings:
            count = f"{len(findings)} finding{'s' * (len(findings) > 1)}"
            kinds = ", ".join(dict.fromkeys(each.kind for each in findings))
            heading = f'{count} about the model in "{training.model_dir}" ({kinds}):'
            unrepeated.warning("%s", "\n".join([heading, *map(str, findings)]))


def forget_trainings() -> None:
    """For a process that goes on to another script."""
    _trainings.clear()
