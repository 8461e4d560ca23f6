import pytest

from tfhooks.core.verdict import Spent, bottleneck, verdict, warning


def test_a_healthy_job_gets_no_advice():
    secs = {"startup": 200.0, "compute": 90.0, "input": 6.0, "hooks/A": 4.0}
    assert bottleneck(secs) == "compute"
    assert verdict(Spent(secs)) == [
        "Time: 300.0 s. startup 67%, compute 30%, input 2%, hooks 1%.",
        "The largest part after start-up is compute.",
    ]


@pytest.mark.parametrize(
    ("part", "advice"),
    [
        ("input", "the job would take 40.0 s in place of 100.0 s"),
        ("hooks/Slow", "Slow took 60% of the time. Without that, the job would take 40.0 s"),
        ("evaluation", "20 of 3.0 s. With only 4, it would be 23%"),
        # Saves at steps 0 and 2,000 are 6 s of 46.
        ("checkpoint", "20 saves of 3.0 s. At save_checkpoints_steps=2000 it would be 13%."),
    ],
)
def test_the_advice_has_its_gain(part, advice):
    assert advice in verdict(Spent({"compute": 40.0, part: 60.0}, {part: 20}, steps=2000))[-1]


def test_a_job_with_one_evaluation_is_not_told_to_have_fewer():
    spent = Spent({"compute": 4.0, "evaluation": 6.0}, {"evaluation": 1}, 9, {"evaluation": "X."})
    assert verdict(spent)[-1].startswith("The evaluation took 60% of the time. Fewer steps")


def test_a_warnings_share_leaves_the_start_up_out():
    spent = Spent({"startup": 48.0, "input": 9.9, "compute": 0.1})
    assert warning("input", spent).startswith("Waiting for input took 99% of the time after start")


def test_a_mended_job_loses_the_remedy_of_the_process_before():
    before = Spent({"checkpoint": 6.0}, {"checkpoint": 6}, 6, {"checkpoint": "Your own Saver."})
    now = Spent({"compute": 4.0}, {}, 94, {"checkpoint": ""})
    assert "Your own Saver." in verdict(before)[-1]
    assert "save_checkpoints_steps=" in verdict(before.plus(now))[-1]
