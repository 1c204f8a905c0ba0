"""A run opens from its folder alone, wherever that and the user are."""

import json
import math
import shutil
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

from sb3_a2c_variants.runs import evaluate, open_run, report
from sb3_a2c_variants.runs.stage import stage_for
from sb3_a2c_variants.study import StudyError
from sb3_a2c_variants.study.run.episodes import Step, play
from tests.runs.conftest import quick

DATA = Path(__file__).parents[1] / "data" / "format-1"
EXTRACTOR = """
from stable_baselines3.common.torch_layers import FlattenExtractor
class Mine(FlattenExtractor):
    pass
"""


def returns(run, **options):
    return evaluate(run, episodes=3, **options).returns


@pytest.mark.parametrize("moved", ["nothing", "the run", "the project"])
def test_it_finds_its_code_and_data_from_another_directory(project, tmp_path, monkeypatch, moved):
    Path("prices.txt").write_text("7")
    Path("nets").mkdir()
    Path("nets/mine.py").write_text(EXTRACTOR)
    network = {"features_extractor_class": "./nets/mine.py:Mine"}
    run = quick(env_kwargs={"prices": "prices.txt"}, policy_kwargs=network, algorithm="A2C").resolve()
    expected = returns(run)
    (elsewhere := tmp_path / "elsewhere").mkdir()
    (elsewhere / "shop.py").write_text("raise SystemExit('another project')")
    monkeypatch.chdir(elsewhere)
    if moved == "the run":
        run = run.rename(elsewhere / "run")
    if moved == "the project":
        run = project.rename(tmp_path / "renamed") / "run"
    assert returns(run) == expected and Path.cwd() == elsewhere

    Path("prices.txt").write_text("0")  # A path that is given now is from here.
    assert max(returns(run, env_kwargs={"prices": "prices.txt"})) <= 0 < max(expected)


def test_the_folder_alone_is_enough(project, tmp_path, monkeypatch):
    run = quick(env_kwargs={"bonus": {0: math.inf, "1": 5}})
    expected = returns(run)
    monkeypatch.chdir(tmp_path)
    shutil.move(project / "run", "alone")
    shutil.rmtree(project)
    assert returns("alone") == expected and min(expected) > 90


def test_an_edited_environment_is_used_with_a_warning(caplog):
    run = quick()
    before = returns(run)
    Path("shop.py").write_text(Path("shop.py").read_text().replace("reward = ", "reward = 1000 + "))
    assert min(returns(run)) > 2000 and "shop.py has changed" in caplog.text
    Path("shop.py").unlink()
    assert returns(run) == before


def test_a_file_in_the_folder_has_the_runs_environment(caplog):
    run = quick(frame_stack=2)
    expected = returns(run)
    assert returns(run / "model.zip") == returns(run / "model") == expected
    (run / "model.zip").rename("loose.zip")
    assert returns("loose.zip", env="./shop.py:Shop", frame_stack=2) == expected
    assert returns(run) == expected and "has not finished" in caplog.text


def test_stocks_model_is_refused_without_its_statistics():
    run = quick(algorithm="A2C", normalize=True)
    (run / "vecnormalize.pkl").unlink()
    with pytest.raises(StudyError, match=r"trained under VecNormalize.*vecnormalize\.pkl"):
        open_run(run)


def test_stocks_best_model_has_its_statistics_even_from_before_training():
    run = quick("./my_env.py:Constant", algorithm="A2C", normalize={"clip_obs": 0.5}, stop_at=5)
    opened = open_run(run, best=True)
    assert (opened.model.num_timesteps, opened.normalizer.clip_obs) == (0, 0.5)


def test_the_statistics_stay_frozen():
    run = open_run(quick(normalize=True))
    before = run.normalizer.obs_rms.mean.tolist()
    assert run.play(3) == run.play(3) and run.normalizer.obs_rms.mean.tolist() == before


@pytest.mark.filterwarnings("ignore:.*share an object")
def test_a_folder_that_the_release_trained_opens_and_has_a_curve(project):
    run = shutil.copytree(DATA / "train", project / "old")
    shutil.copy(run / "my_env.py", project)
    final = json.loads((run / "run.json").read_text())["curve"]["score"][-1]
    assert evaluate(run, episodes=3, seed=16_384).mean == pytest.approx(final)
    assert f"Last score: {final:.5g}" in report(run).read_text()


SHIFT = """
import gymnasium as gym
class Shift(gym.ObservationWrapper):
    def __init__(self, env, by):
        super().__init__(env)
        self.by, self.seen = by, {0: 0}
    def observation(self, observation):
        self.seen[0] += 1
        return observation + self.by
"""


def test_a_wrapper_gets_back_what_it_learnt_and_keeps_its_new_arguments():
    Path("shift.py").write_text(SHIFT)
    run = quick(wrappers=[{"./shift.py:Shift": {"by": 1}}])
    with open_run(run, wrappers=[{"./shift.py:Shift": {"by": 50}}]).environments() as env:
        assert env.get_attr("seen")[0][0] > 40 and env.reset()[0, 0] == 50


def test_statistics_find_their_wrapper_among_others_and_are_never_left_out():
    Path("shift.py").write_text(SHIFT)
    run = quick(wrappers=["NormalizeObservation"], learning_rate=0.05)
    assert returns(run, wrappers=["NormalizeObservation", {"./shift.py:Shift": {"by": 0}}]) == returns(run)
    with pytest.raises(StudyError, match=r"needs what NormalizeObservation learnt.*--wrappers"):
        returns(shutil.copy(run / "model.zip", "loose.zip"), env="./shop.py:Shop")


def test_each_atari_episode_starts_from_its_seed():
    pytest.importorskip("ale_py")
    wrappers = ["stable_baselines3.common.atari_wrappers:AtariWrapper"]
    stage = stage_for(None, "ale_py:BreakoutNoFrameskip-v4", {"wrappers": wrappers, "max_episode_steps": 100})
    seeds = []

    def act(env, observations, starts):
        seeds.append(env.envs[0].unwrapped.np_random_seed)
        return Step(observations, starts, None, np.zeros(1, int))

    with stage.environments(1, 0) as env:
        play(SimpleNamespace(act=act), env, {}, episodes=2, seed=0)
    assert len(set(seeds)) == 2
