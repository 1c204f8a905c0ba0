"""A study keeps its models."""

import base64
import logging
import re
import shutil
import zipfile
from pathlib import Path
from types import SimpleNamespace

import pytest

from sb3_a2c_variants.runs import evaluate, open_run
from sb3_a2c_variants.study import Results, Study, StudyError
from sb3_a2c_variants.study.run.workers import ThisProcess
from sb3_a2c_variants.study.spec.run_setup import evaluation_seed
from tests.study.conftest import run_here, tiny_study

OURS = {"algorithm": "A2CVariant"}
GUARDED = """
import gymnasium as gym
from stable_baselines3.common.torch_layers import FlattenExtractor
from my_env import Constant

class Broker(Constant):
    def __init__(self, api_key, password):
        super().__init__(len(api_key + password))
        self.api_key = api_key

class Locked(gym.ObservationWrapper):
    def __init__(self, env, pin):
        super().__init__(env)
        self.pin = pin

    def observation(self, observation):
        return observation

class Hosted(FlattenExtractor):
    def __init__(self, space, token):
        super().__init__(space)
"""


def everything_in(folder):
    """The bytes of every file, of each member of a zip file, and of each pickle in those."""
    for path in filter(Path.is_file, folder.rglob("*")):
        yield path.read_bytes()
        if path.suffix == ".zip":
            with zipfile.ZipFile(path) as archive:
                yield from map(archive.read, archive.namelist())
                yield from map(base64.b64decode, re.findall(rb'":serialized:": "(.*?)"', archive.read("data")))


@pytest.mark.parametrize("shares_disk", [True, False], ids=["here", "as on a cluster"])
def test_each_model_gives_its_runs_final_and_best_scores(home, monkeypatch, shares_disk):
    monkeypatch.setattr(ThisProcess, "shares_disk", shares_disk)
    ppo = {"algorithm": "PPO", "n_steps": 10, "batch_size": 5}
    variants = {"stock": {}, "ppo": ppo, "ours": OURS, "a3c": {"algorithm": "A3C", "n_workers": 2}}
    base = {"normalize": True, "learning_rate": 0.02}
    run_here(tiny_study(home, "NoisyBox", base, seeds=[1], variants=variants, keep_models="best"), home)
    results = Results((home / "out").rename(home / "moved"))
    assert list(results.models["variant"]) == list(variants)
    for row in results.models.itertuples():
        scores = results.curves.query("variant == @row.variant")["score"]
        same = {"episodes": 2, "seed": evaluation_seed(1)}
        assert evaluate(row.folder, **same).mean == evaluate(f"{row.folder}.json", **same).mean == scores.iloc[-1]
        assert evaluate(row.folder, best=True, **same).mean == scores.max()
    assert not list(home.glob("moved/**/checkpoint*"))


def test_by_default_it_keeps_the_last_model_and_says_where(home):
    variants = {"sound": {}, "wild": {"learning_rate": 1e38}}
    results = run_here(tiny_study(home, seeds=1, variants=variants), home)
    (folder,) = map(Path, results.models["folder"])
    assert {path.name for path in folder.iterdir()} == {"model.zip", "setup.json", "code"}
    with pytest.raises(StudyError, match=re.escape(f"{folder}  (sound on")):
        open_run(home / "out")
    with pytest.raises(StudyError, match="keep_models: best"):
        open_run(folder, best=True)
    with pytest.raises(StudyError, match="diverged, so it has no model"):
        open_run(home / "out" / "runs" / results.cells[results.envs[0], "wild"]["runs"] / "seed-0")


@pytest.mark.parametrize("word", ["false", "none", "no"])
def test_it_can_keep_none(home, word):
    (home / "study.yaml").write_text(
        f"envs: [CartPole-v1]\nsteps: 5\nseeds: 1\neval: {{episodes: 1}}\nkeep_models: {word}"
    )
    assert run_here(Study.load(home / "study.yaml"), home).models.empty
    assert not list(home.glob("out/runs/*/seed-0"))


def test_a_wrong_word_is_refused_with_its_line(home):
    (home / "study.yaml").write_text("envs: [CartPole-v1]\nsteps: 5\nkeep_models: al")
    with pytest.raises(StudyError, match="line 3: keep_models is 'al', but must be true"):
        Study.load(home / "study.yaml")


def test_a_folder_of_the_release_says_that_it_holds_none():
    folder = Path(__file__).parents[2] / "data" / "format-1" / "study"
    assert Results(folder).models.empty
    for path in (folder, folder / "runs" / "CartPole-v1-18dfceb54519" / "seed-0"):
        with pytest.raises(StudyError, match=r"holds no model.*keep_models: true"):
            open_run(path)


@pytest.mark.parametrize(
    "base",
    [{}, {"algorithm": "PPO", "n_steps": 10, "batch_size": 10}, OURS | {"preset": "auto", "rollout_size": 16}],
    ids=["A2C", "PPO", "auto"],
)
def test_the_disk_space_that_it_states_is_right(home, caplog, base):
    caplog.set_level(logging.INFO)
    run_here(tiny_study(home, base=base | {"policy_kwargs": {"net_arch": [64, 64]}}, keep_models="best"), home)
    stated = float(re.search(r"will take about ([\d.]+) ([kM])B", caplog.text)[1])
    stated *= 1e6 if " MB, of" in caplog.text else 1e3
    taken = sum(path.stat().st_size for path in home.glob("out/runs/*/seed-*/**/*") if path.is_file())
    assert stated == pytest.approx(taken, rel=0.3)


def test_no_run_starts_if_the_models_would_not_fit(home, monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda path: SimpleNamespace(free=20_000))
    with pytest.raises(StudyError, match=r"of 20\.0 kB free.*keep_models: false"):
        run_here(tiny_study(home), home)
    assert not list(home.glob("out/runs/*/seed-*"))


def test_the_model_of_a_stale_run_is_set_aside(home):
    (home / "pay").write_text("1")
    with (home / "my_env.py").open("a") as file:
        file.write("PAY = float(Path(__file__).with_name('pay').read_text())")
    study = tiny_study(home, "Constant", seeds=1)
    first = Path(run_here(study, home).models["folder"][0], "model.zip").read_bytes()
    (home / "pay").write_text("2.")
    assert len(run_here(study, home).models) == 1
    assert [path.read_bytes() for path in home.glob("out/runs/*/earlier/stale-*/model.zip")] == [first]


@pytest.mark.parametrize("algorithm", ["A2C", "A2CVariant"])
def test_the_kept_files_hold_no_secret(home, monkeypatch, caplog, algorithm):
    monkeypatch.setenv("BROKER", "s3cr3t-a")
    (home / "guarded.py").write_text("import account\n" + GUARDED)
    (home / "account.py").write_text("API_TOKEN: str = 's3cr3t-in-code'")
    base = {"algorithm": algorithm, "normalize": True, "env_kwargs": {"api_key": "${BROKER}", "password": "s3cr3t-b"}}
    hosted = {"features_extractor_class": "./guarded.py:Hosted", "features_extractor_kwargs": {"token": "s3cr3t-c"}}
    locked = [{"./guarded.py:Locked": {"pin": 987654321}}]
    variants = {"plain": {}, "locked": {"wrappers": locked}, "hosted": {"policy_kwargs": hosted}}
    study = tiny_study(home, base=base, envs="./guarded.py:Broker", seeds=1, variants=variants, keep_models="best")
    plain, _ = run_here(study, home).models["folder"]
    assert "'hosted' on ./guarded.py:Broker keeps no models" in caplog.text
    assert not Path(plain, "code", "account.py").exists() and Path(plain, "code", "my_env.py").exists()
    assert not any(b"s3cr3t" in content or b"987654321" in content for content in everything_in(home / "out"))

    with pytest.raises(StudyError, match=r"Give this one again: --env-kwargs\.password"):
        open_run(plain)
    assert evaluate(plain, episodes=1, env_kwargs={"password": "s3cr3t-b"}).returns == [16]
