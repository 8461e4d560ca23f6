import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import tensorflow.compat.v1 as tf

import tfhooks
from tests.cli.scripts import finish, start, write_script
from tests.instrumentation.stock_model import batches, stock_model, train
from tests.support.regression import numpy_steps
from tfhooks.cli import main
from tfhooks.job.training import forget_trainings, repeat_findings

FORMATS = Path(__file__).parents[1] / "formats"


@pytest.fixture(autouse=True)
def in_a_folder_of_its_own(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    yield
    forget_trainings()


class AboutTheCode(tfhooks.Rule):
    kind, modes = "about_the_code", ("train", "eval")

    def look(self, model):
        self.report("It has a loss.", fix="Keep it.", at=model.spec.loss, mode=model.job.mode)


class AboutStep3(tfhooks.Rule):
    kind = "about_step_3"

    def begin(self):
        self.step = tf.train.get_global_step()

    def after_run(self, run_context, run_values):
        if run_context.session.run(self.step) == 3:
            self.report("It got here.", step=np.int64(3), names="w")


def trained(steps, *rules, path="plain", **options):
    model_fn = tfhooks.instrument(stock_model(), writers=[lambda *_: None], rules=rules, **options)
    return train(path, "model", model_fn, steps)


def stored(key="kind"):
    return [
        each[key] for each in json.loads(Path("model/tfhooks/run.json").read_text())["findings"]
    ]


@pytest.mark.parametrize("path", ["plain", 2])
def test_a_finding_is_logged_once_stored_and_repeated_at_the_end(path, log, capsys):
    trained(1, AboutTheCode, path=path)
    trained(1, AboutTheCode, path=path)
    [shown] = log
    assert "stock_model.py:" in shown
    assert shown.endswith("\n    Fix: Keep it.")
    repeat_findings()
    repeat_findings()
    assert len(log) == 2
    assert log[1].endswith(f"(about_the_code):\n{shown}")

    main(["report", "model"])
    assert capsys.readouterr().out.endswith(f"\n\n{shown}\n")
    main(["report", "--json", "model"])
    [finding] = json.loads(capsys.readouterr().out)[0]["findings"]
    file, line = finding["place"].split(":")
    assert Path(file).read_text().splitlines()[int(line) - 1].strip() == finding["source"]
    assert (finding["message"], finding["mode"]) == ("It has a loss. Keep it.", "train")


def test_a_rule_can_look_at_an_evaluation():
    class OnlyInEvaluation(AboutTheCode):
        modes = ("eval",)

    estimator = trained(1, OnlyInEvaluation)
    assert stored() == []
    estimator.evaluate(batches, steps=1)
    assert stored("mode") == ["eval"]


def test_a_finding_lasts_as_long_as_its_step_or_its_code():
    trained(2, AboutTheCode, AboutStep3)
    at_step_2 = Path("model/checkpoint").read_text()
    forget_trainings()
    trained(2, AboutTheCode, AboutStep3)
    assert stored() == ["about_the_code", "about_step_3"]
    forget_trainings()
    trained(1)
    assert (stored("step"), stored("names")) == ([3], [["w"]])
    Path("model/checkpoint").write_text(at_step_2)
    trained(1)
    assert stored() == []


def test_a_new_model_has_only_its_own_findings():
    trained(3, AboutStep3, AboutTheCode)
    shutil.rmtree("model")
    trained(1, AboutTheCode)
    assert stored() == ["about_the_code"]


def test_a_kind_can_be_ignored_and_a_misspelt_one_is_named(log):
    trained(3, AboutTheCode, AboutStep3, ignore=["about_the_code", "about_step3"])
    assert stored() == ["about_step_3"]
    assert 'no kind of finding "about_step3"' in log[0]


def test_faulty_rules_are_switched_off_and_harm_neither_the_job_nor_other_rules(log):
    faults = dict.fromkeys(
        ["__init__", "look", "begin", "after_create_session", "before_run", "after_run", "end"],
        lambda *_: 1 / 0,
    )
    methods = [{name: fault} for name, fault in faults.items()] + [
        {"before_run": lambda *_: tf.train.SessionRunArgs("no_such_tensor:0")},
        {"look": lambda self, _: self.report("It cannot be stored.", value=object())},
    ]
    rules = [type("R", (tfhooks.Rule,), {"kind": f"k{n}", **m}) for n, m in enumerate(methods)]
    weights = trained(3, *rules, AboutStep3).get_variable_value("w")
    np.testing.assert_allclose(weights, numpy_steps(3)[3].weights, rtol=1e-4)
    assert sum("is switched off" in line for line in log) == len(rules)
    assert stored() == ["about_step_3"]


@pytest.mark.parametrize("rule", [AboutTheCode(), tfhooks.Rule, print])
def test_what_is_no_rule_is_refused_at_once(rule):
    with pytest.raises(TypeError, match=r"subclass of tfhooks\.Rule|needs a name"):
        tfhooks.instrument(stock_model(), rules=[rule])


def test_the_command_ends_with_the_findings_even_after_an_error():
    script = write_script("plain().train(input_fn, steps=3); sys.stderr.write('Last.'); 1 / 0")
    rules = [f"--rule={__name__}:{name}" for name in ("AboutTheCode", "AboutStep3")]
    code, _, err = finish(start("run", *rules, "--ignore", "about_the_code", script))
    assert (code, err.count("It got here."), stored()) == (1, 2, ["about_step_3"])
    assert "It got here." in err.partition("Last.")[2]


@pytest.mark.parametrize(("name", "count"), [("run_1", 0), ("run_1_with_findings", 1)])
def test_stored_runs_open_with_and_without_findings(name, count, capsys):
    Path("model/tfhooks").mkdir(parents=True)
    shutil.copy(FORMATS / f"{name}.json", "model/tfhooks/run.json")
    main(["report", "--json", "model"])
    assert len(json.loads(capsys.readouterr().out)[0]["findings"]) == count
    main(["report", "model"])
    assert capsys.readouterr().out.count("    > logs = tf.math.log(p)\n    Fix: Add") == count
