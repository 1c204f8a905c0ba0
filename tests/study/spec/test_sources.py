import pytest

from sb3_a2c_variants.study import StudyError
from sb3_a2c_variants.study.spec.sources import local_files
from tests.study.conftest import run_here, tiny_study


def test_the_files_that_an_environment_imports_are_found(tmp_path):
    files = {
        "envs/main.py": "import numpy, helper\nfrom physics.gravity import G",
        "envs/helper.py": "def later():\n    import main, deeper, beside_the_study",
        "envs/deeper.py": "",
        "envs/physics/gravity.py": "G = 9.8",
        "beside_the_study.py": "",
        "registered.py": "",
        "envs/unrelated.py": "",
    }
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(text)
    found = local_files(["./envs/main.py:Env", "registered:Id-v0", "CartPole-v1", "ALE/Pong-v5"], tmp_path)
    assert set(found) == set(files) - {"envs/unrelated.py"}


@pytest.mark.parametrize("env", ["./my_env.py:Constant", "my_env:Constant", "my_env:UserConstant-v0"])
def test_a_users_environment_in_each_form(home, env):
    assert list(run_here(tiny_study(home, envs=env, seeds=1), home).runs["final"]) == [5]


def test_a_file_that_changes_after_the_study_is_read_is_not_run(home):
    study = tiny_study(home)
    (home / "my_env.py").write_text("")
    with pytest.raises(StudyError, match="changed while the study was running"):
        run_here(study, home)


def test_a_file_named_like_a_loaded_module_is_refused(home):
    (home / "my_env.py").rename(home / "random.py")
    with pytest.raises(StudyError, match="Rename the file"):
        run_here(tiny_study(home, envs="./random.py:Constant"), home)
