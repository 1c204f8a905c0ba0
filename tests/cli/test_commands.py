import json
import shutil
import signal
import subprocess
import sys

import pytest
import torch
from stable_baselines3 import A2C

from sb3_a2c_variants import A2CVariant
from sb3_a2c_variants.cli import main
from sb3_a2c_variants.cli.options import parse_settings
from tests.study.conftest import USER_CODE, wait_for

TRAIN = ["train", "CartPole-v1", "--steps", "1e2", "--eval.every=50", "--eval.episodes", "2", "--normalize"]


@pytest.fixture(autouse=True)
def _in_a_new_folder(tmp_path, monkeypatch):
    shutil.copy(USER_CODE, tmp_path / "my_env.py")
    monkeypatch.syspath_prepend(tmp_path / "nothing")  # so that sys.path is put back
    monkeypatch.chdir(tmp_path)


def test_help_has_examples_and_imports_nothing_slow():
    command = [sys.executable, "-X", "importtime", "-m", "sb3_a2c_variants.cli", "ablate", "--help"]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    assert "a2c-variants ablate study.yaml" in done.stdout and "entropy" in done.stdout
    assert "yaml" in done.stderr and "numpy" not in done.stderr


def test_options_become_settings():
    words = ["--n-steps", "1e2", "--stop-at", "-200", "--normalize", "--no-baseline", "--ent_coef=cosine(0.1, 0)"]
    assert parse_settings([*words, "--policy-kwargs.net-arch", "[8, 8]"]) == {
        **{"n_steps": 100, "stop_at": -200, "normalize": True, "baseline": False},
        **{"ent_coef": "cosine(0.1, 0)", "policy_kwargs.net_arch": [8, 8]},
    }


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ([*TRAIN, "--gama", "0.9"], "Did you mean 'gamma'?"),
        ([*TRAIN, "--gamma", "2"], "gamma"),
        ([*TRAIN, "--steps", "5"], "--steps is given twice"),
        ([*TRAIN, "--ent-coef", "linear(0.1,", "0)"], "quotes"),
        ([*TRAIN, "--seed", "-1"], "seed is -1"),
        ([*TRAIN, "--algorithm", "PPO", "--resume"], "stock PPO has no checkpoints"),
        (["ablate", "entropi"], "Did you mean 'entropy'?"),
        (["ablate", "absent.yaml"], "cannot read absent.yaml"),
        (["ablate", "demo", "--seeds", "many"], "seeds is 'many'"),
        (["ablate", "demo", "--jobs", "-1"], "jobs is -1"),
        (["report", "."], "holds no study.json"),
    ],
)
def test_bad_input_is_one_line_and_leaves_nothing(tmp_path, capsys, words, message):
    assert main(words) == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert message in line
    assert not (tmp_path / "results").exists()


@pytest.mark.filterwarnings("ignore:.*VecNormalize")
def test_train_saves_a_model_and_never_writes_over_one(tmp_path, capsys):
    assert main([*TRAIN, "--bootstrap-steps", "2", "--out", "run"]) == 0
    assert capsys.readouterr().out.splitlines()[-1] == "Model: run/model.zip"
    model = A2CVariant.load("run/model.zip")
    assert (model.bootstrap_steps, model.num_timesteps) == (2, 100)
    assert model.get_vec_normalize_env().obs_rms.count > 100
    saved = (tmp_path / "run" / "model.zip").read_bytes()

    assert main([*TRAIN, "--bootstrap-steps", "2", "--out", "run"]) == 2
    assert main([*TRAIN, "--bootstrap-steps", "3", "--out", "run", "--resume"]) == 2
    assert "bootstrap_steps was 2" in capsys.readouterr().err
    assert main([*TRAIN, "--bootstrap-steps", "2", "--out", "run", "--resume"]) == 0
    assert (tmp_path / "run" / "model.zip").read_bytes() == saved


def test_train_keeps_stocks_normalisation_beside_its_model(tmp_path):
    assert main([*TRAIN, "--algorithm", "A2C"]) == 0
    (folder,) = tmp_path.glob("results/CartPole-v1-*-seed-0")
    assert A2C.load(folder / "model.zip").num_timesteps == 100 and (folder / "vecnormalize.pkl").exists()


def test_train_resumes_after_sigterm_to_the_same_weights(tmp_path):
    flag = tmp_path / "hold"
    words = ["train", "./my_env.py:Faulty", "--steps", "100", "--eval.every", "20", "--learning-rate", "lin_0.01"]
    words += ["--env-kwargs", json.dumps({"fault": "wait", "flag": str(flag)})]
    assert main([*words, "--out", "whole"]) == 0
    flag.touch()
    with subprocess.Popen([sys.executable, "-m", "sb3_a2c_variants.cli", *words, "--out", "cut"]) as process:
        wait_for(lambda: list(tmp_path.glob("hold-*")))
        process.terminate()
        flag.unlink()
        assert process.wait(60) == -signal.SIGTERM
    assert [path.name for path in tmp_path.glob("cut/checkpoints/*")] == ["checkpoint_30.zip"]
    assert main([*words, "--out", "cut", "--resume"]) == 0
    whole, cut = (A2CVariant.load(f"{name}/model.zip").policy.state_dict() for name in ("whole", "cut"))
    torch.testing.assert_close(cut, whole, rtol=0, atol=0)
    whole, cut = (json.loads((tmp_path / name / "run.json").read_text())["curve"] for name in ("whole", "cut"))
    assert cut | {"seconds": None} == whole | {"seconds": None}


def test_ablate_ends_with_the_report_and_its_status_tells_of_failed_runs(tmp_path, capsys):
    (tmp_path / "mine.yaml").write_text(
        "envs: [./my_env.py:Faulty]\nsteps: 1e6\neval: {every: 20, episodes: 1}\n"
        "variants:\n  stock: {algorithm: A2C}\n  broken: {env_kwargs: {fault: raise}}"
    )
    assert main(["ablate", "mine.yaml", "--jobs", "0", "--seeds", "2", "--steps", "40"]) == 1
    printed = capsys.readouterr().out
    assert "2 of 4 runs failed" in printed
    assert printed.splitlines()[-1] == f"Report: {tmp_path / 'results/mine/report.html'}"
    assert main(["report", "results/mine"]) == 0
    assert capsys.readouterr().out == printed


def test_train_names_a_model_only_if_it_is_there(tmp_path):
    words = [*TRAIN, "--out", "run", "--resume"]
    assert main(words) == 0
    first = A2CVariant.load("run/model.zip", env="CartPole-v1").policy.state_dict()
    (tmp_path / "run" / "model.zip").unlink()
    assert main(words) == 0
    torch.testing.assert_close(A2CVariant.load("run/model.zip", env="CartPole-v1").policy.state_dict(), first)


def test_train_does_not_resume_a_run_whose_data_has_changed(tmp_path, capsys):
    with (tmp_path / "my_env.py").open("a") as file:
        file.write("PAY = float(Path('pay').read_text())")
    for pay, status in (("1", 0), ("1", 0), ("2.", 2)):
        (tmp_path / "pay").write_text(pay)
        assert main(["train", "./my_env.py:Constant", "--steps", "10", "--out", "run", "--resume"]) == status
    assert "pay has changed since the run in run read it" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("algorithm", "kept"), [("A2CVariant", "checkpoints/checkpoint_*"), ("A2C", "interrupted/model")]
)
def test_ctrl_c_keeps_the_work_so_far(tmp_path, algorithm, kept):
    words = ["train", "./my_env.py:Faulty", "--algorithm", algorithm, "--env-kwargs.fault", "interrupt", "--out", "run"]
    earlier = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        assert main(words) == 130
    finally:
        signal.signal(signal.SIGINT, earlier)
    (path,) = tmp_path.glob(f"run/{kept}.zip")
    assert 25 <= A2CVariant.load(path).num_timesteps <= 30


def test_a_split_prints_the_critics_values_beside_the_true_ones(capsys):
    assert main(["ablate", "a-split", "--seeds", "1", "--jobs", "0"]) == 0
    lines = capsys.readouterr().out.split("own measures")[1].splitlines()
    assert " ".join(lines[1].split()[2:]) == "value of A true A value of B true B value of C true C"
    with_it, without = ([float(word) for word in line.split()[-6:]] for line in lines[3:5])
    assert with_it == pytest.approx([0.5, 0.5, 1, 1, 0, 0], abs=0.04)
    assert without == pytest.approx([0.5, 0.5, 0.75, 1, 0.25, 0], abs=0.04)
