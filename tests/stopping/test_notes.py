import shutil
from pathlib import Path

import pytest

from tests.support.jobs import counting_estimator, ones
from tfhooks.job.training import training_in
from tfhooks.stopping.notes import StopNotes
from tfhooks.stopping.patience import Goal, Patience

pytestmark = pytest.mark.any_control_flow
SAMPLE = Path(__file__).parents[1] / "formats" / "stop_note_1.json"


def notes_in(folder, patience=2):
    return StopNotes(training_in(str(folder)), Patience(Goal("loss", None), patience).terms)


def test_a_note_of_format_1_still_opens_and_holds_only_for_its_own_patience(tmp_path):
    (tmp_path / "tfhooks").mkdir()
    shutil.copy(SAMPLE, tmp_path / "tfhooks" / "stop_request.json")
    assert "up to step 60" in notes_in(tmp_path).why_requested()
    assert notes_in(tmp_path, patience=3).why_requested() is None


def test_a_request_outlasts_a_late_improvement_but_not_a_roll_back_or_more_patience(tmp_path):
    notes = notes_in(tmp_path)
    notes.request_stop("It is flat.")
    notes.request_stop(None)
    assert notes.why_requested() == "It is flat."
    training_in(str(tmp_path)).resume.abandon_after(10)
    assert notes.why_requested() is None

    notes.request_stop("It is flat again.")
    notes_in(tmp_path, patience=3).request_stop(None)
    assert notes.why_requested() is None


def test_a_stop_holds_only_until_the_model_trains_on(tmp_path):
    estimator, notes = counting_estimator(tmp_path), notes_in(tmp_path)
    estimator.train(ones, steps=2)
    with notes._noting(lambda: "It is flat."):
        assert notes.why_stopped() is None
    assert notes.why_stopped() == "It is flat."
    estimator.train(ones, steps=1)
    assert notes.why_stopped() is None
