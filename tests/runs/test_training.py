import json
import shutil
import sys
from pathlib import Path

import pytest
import torch
from PIL import Image

from sb3_a2c_variants import A2CVariant
from sb3_a2c_variants.cli import main
from sb3_a2c_variants.runs import evaluate, open_run
from sb3_a2c_variants.study import StudyError
from sb3_a2c_variants.study.run import recorder
from tests.runs.conftest import quick


def curve_of(run):
    return json.loads(Path(run, "run.json").read_text())["curve"] | {"seconds": None}


def weights_of(path):
    return A2CVariant.load(path).policy.state_dict()


def test_the_best_model_is_the_latest_with_the_best_score(monkeypatch):
    scores = {0: 1.0, 20: 3.0, 40: 2.0, 60: 3.0, 80: 2.5, 100: 0.0}
    monkeypatch.setattr(recorder, "evaluate", lambda model, *_: {"score": scores[model.num_timesteps]})
    run, shorter = quick(steps=100), quick(out="shorter", steps=60)
    torch.testing.assert_close(weights_of(run / "best_model.zip"), weights_of(shorter / "model.zip"), rtol=0, atol=0)


def test_an_extended_run_is_the_run_that_was_longer_from_the_start():
    whole = quick(out="whole", steps=80, n_envs=2)
    quick(steps=40, n_envs=2)
    run = quick(steps=80, n_envs=2, resume=True)
    assert curve_of(run) == curve_of(whole) and curve_of(run)["steps"] == [0, 20, 40, 60, 80]
    for name in ("model.zip", "best_model.zip"):
        torch.testing.assert_close(weights_of(run / name), weights_of(whole / name), rtol=0, atol=0)
    with pytest.raises(StudyError, match="steps was 80"):
        quick(steps=40, n_envs=2, resume=True)


@pytest.mark.filterwarnings("ignore:.*new episodes")
def test_an_a3c_run_can_be_extended():
    first = curve_of(quick(algorithm="A3C", n_workers=2))
    longer = curve_of(quick(algorithm="A3C", n_workers=2, steps=200, resume=True))
    assert longer["score"][: len(first["score"])] == first["score"] and longer["steps"][-1] >= 200


def test_an_extension_stretches_a_schedule(capsys):
    Path("rate.py").write_text("def rate(model, env):\n    return model.policy.optimizer.param_groups[0]['lr']")
    words = ["train", "./shop.py:Shop", "--learning-rate", "lin_0.01", "--measures", "[./rate.py:rate]", "--resume"]
    for steps in ("20", "100"):
        assert main([*words, "--eval.episodes", "1", "--out", "run", "--steps", steps]) == 0
    assert "Extending 20 steps to 100" in capsys.readouterr().out
    rates = dict(zip(curve_of("run")["steps"], curve_of("run")["rate"], strict=True))
    assert [rates[steps] for steps in (10, 20, 25, 50, 100)] == pytest.approx([0.005, 0, 0.0075, 0.005, 0])


def test_an_extension_that_fails_can_be_resumed():
    faulty = {"env": "./my_env.py:Faulty", "env_kwargs": {"fault": "raise", "flag": "flag"}, "resume": True}
    quick(steps=20, **faulty)
    Path("flag").touch()
    with pytest.raises(RuntimeError, match="broke"):
        quick(steps=60, **faulty)
    Path("flag").unlink()
    assert curve_of(quick(steps=60, **faulty))["steps"] == [0, 20, 40, 60]


def test_the_folder_may_have_the_name_of_the_environments_module():
    quick("shop:Shop", out="shop")
    assert curve_of(quick("shop:Shop", out="shop", steps=60, resume=True))["steps"][-1] == 60


def test_a_run_without_its_checkpoints_is_not_trained_again_from_nothing():
    saved = (quick() / "model.zip").read_bytes()
    shutil.rmtree("run/checkpoints")
    with pytest.raises(StudyError, match="cannot be extended"):
        quick(steps=80, resume=True)
    assert (quick(resume=True) / "model.zip").read_bytes() == saved


def test_starting_again_does_not_lose_the_best_model_of_a_run_that_died():
    faulty = {"env": "./my_env.py:Faulty", "algorithm": "A2C", "learning_rate": 0.1}
    with pytest.raises(RuntimeError, match="broke"):
        quick(env_kwargs={"fault": "raise"}, **faulty)
    before = evaluate("run", best=True, episodes=2).returns
    quick(seed=1, **faulty)
    assert evaluate("run/attempt-1", best=True, episodes=2).returns == before


@pytest.mark.parametrize(("log", "folder"), [(None, "run/tensorboard"), ("logs", "logs/run-eval")])
def test_scores_go_to_tensorboard(log, folder):
    events = pytest.importorskip("tensorboard.backend.event_processing.event_accumulator")
    curve = curve_of(quick(tensorboard_log=log))
    scalars = events.EventAccumulator(folder).Reload().Scalars("eval/mean_reward")
    assert [each.step for each in scalars] == curve["steps"]
    assert [each.value for each in scalars] == pytest.approx(curve["score"])
    quick(tensorboard_log=log, resume=True)  # Its own logs are not inputs that have changed.


@pytest.mark.parametrize("is_terminal", [False, True])
def test_a_terminal_gets_a_bar_and_a_log_gets_lines(capsys, monkeypatch, is_terminal):
    monkeypatch.setattr(sys.stdout, "isatty", lambda: is_terminal)
    score = curve_of(quick(progress=True))["score"][-1]
    printed = capsys.readouterr().out
    assert ("\r100%" in printed and f"40 steps, score {score:.5g} [" in printed and " left]" in printed) == is_terminal
    assert printed.count("\nstep ") == (0 if is_terminal else 2) and ("\r" in printed) == is_terminal


def test_it_ends_with_a_curve_and_report_takes_the_folder(capsys):
    scores = curve_of(quick(progress=True, env_kwargs={"bonus": {"<b>": 1}}))["score"]
    assert f"Best score: {max(scores):.5g}" in capsys.readouterr().out
    with Image.open("run/curve.png") as picture:
        assert len(picture.getcolors(10**6)) > 10
    Path("run/report.html").unlink()
    assert main(["report", "run"]) == 0
    assert capsys.readouterr().out.splitlines()[-1] == f"Report: {Path('run/report.html').resolve()}"
    page = Path("run/report.html").read_text()
    assert f"Last score: {scores[-1]:.5g}" in page and "bonus.&lt;b&gt;" in page


@pytest.mark.parametrize("name", ["best_model.zip", "code/shop.py", "report.html", "setup.json"])
def test_a_file_of_the_users_is_never_written_over(name):
    (theirs := Path("logs", name)).parent.mkdir(parents=True)
    theirs.write_text("a week's work")
    with pytest.raises(StudyError, match=name.partition("/")[0]):
        quick(out="logs")
    assert theirs.read_text() == "a week's work"


def interrupt_at(monkeypatch, steps):
    """After that evaluation. Each scores less than the one before, so the best model is the first."""

    def scripted(model, *_):
        if model.num_timesteps >= steps:
            raise KeyboardInterrupt
        return {"score": -model.num_timesteps}

    monkeypatch.setattr(recorder, "evaluate", scripted)
    return pytest.raises(KeyboardInterrupt)


def test_a_second_interruption_does_not_lose_the_weights_of_the_first(monkeypatch):
    for steps in (40, 20):
        with interrupt_at(monkeypatch, steps):
            quick(algorithm="A2C", steps=100)
    assert [open_run(f"run/{name}interrupted").model.num_timesteps for name in ("attempt-1/", "")] == [40, 20]


def test_an_unfinished_extension_opens_at_its_latest_checkpoint(monkeypatch, caplog):
    quick(steps=20)
    with interrupt_at(monkeypatch, 60):
        quick(steps=100, resume=True, checkpoint_minutes=1e-9)
    assert open_run("run").model.num_timesteps == 55 and "has not finished" in caplog.text


def test_a_checkpoint_has_what_the_wrappers_learnt_since_the_last_evaluation(monkeypatch):
    monkeypatch.setattr(recorder, "STATISTICS_SECONDS", 0)
    settings = {"env_kwargs": {"fault": "raise"}, "steps": 1000, "eval": {"every": 1000, "episodes": 1}}
    with pytest.raises(RuntimeError, match="broke"):
        quick("./my_env.py:Faulty", wrappers=["NormalizeObservation"], checkpoint_minutes=1e-9, **settings)
    run = open_run("run")
    with run.environments() as env:
        assert env.get_attr("obs_rms")[0].count > run.model.num_timesteps > 0
