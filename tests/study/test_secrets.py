"""Keys and passwords reach the environment, and nothing that people pass around."""

import zipfile

import pytest

from sb3_a2c_variants.cli import main
from sb3_a2c_variants.common.secrets import hidden, holds_secret
from sb3_a2c_variants.study import Results, StudyError, make_model
from tests.study.conftest import run_here, tiny_study
from tests.study.folders import run, write_folder

BROKER = """
from my_env import Constant

class Broker(Constant):
    def __init__(self, api_key, account=None, url=None):
        super().__init__()
        self.api_key, self.given = api_key, (api_key, account, url)
        print("logging in with", self.given, flush=True)

    def pay(self, action):
        if self.steps == 30 and self.api_key.endswith("expired"):
            raise PermissionError(f"refused {self.given}")
        return float(len(self.api_key))
"""
STUDY = """
envs: [./broker.py:Broker]
steps: 40
seeds: 1
eval: {episodes: 1, every: 40}
base:
  algorithm: A2C
  env_kwargs:
    account: {user: me, Password: s3cr3t-a}
    url: postgres://me:s3cr3t-b@db/prices?token=s3cr3t-c
grid:
  env_kwargs.api_key: [s3cr3t-d, s3cr3t-expired, "${BROKER}"]
"""


@pytest.fixture(autouse=True)
def _broker(home, monkeypatch):
    (home / "broker.py").write_text(BROKER)
    monkeypatch.chdir(home)
    monkeypatch.setenv("BROKER", "s3cr3t-from-variable")


def test_no_secret_is_stored_or_printed(home, capfd):
    (home / "study.yaml").write_text(STUDY)
    assert main(["ablate", "study.yaml", "--out", "out", "--jobs", "1"]) == 1
    runs = Results("out").runs
    assert list(runs["final"].fillna(0)) == [5 * len("s3cr3t-d"), 0, 5 * len("s3cr3t-from-variable")]
    assert "refused ('<hidden" in runs["error"][1]
    assert "logging in with ('********'" in (home / "out" / "output.log").read_text()
    assert [path for path in home.glob("out/**/*") if path.is_file() and b"s3cr3t" in path.read_bytes()] == []
    assert "s3cr3t" not in "".join(capfd.readouterr())


def test_an_error_before_the_runs_holds_no_secret(home):
    study = tiny_study(home, envs="./broker.py:Broker", base={"env_kwargs": {"account": {"pin": 987654}}})
    with pytest.raises(StudyError, match="api_key") as caught:  # Gymnasium's message lists all arguments.
        run_here(study, home)
    assert "987654" not in str(caught.getrepr(style="native"))


def test_a_variable_that_is_not_set_is_named_with_its_line(home, monkeypatch, capsys):
    monkeypatch.delenv("BROKER")
    (home / "study.yaml").write_text(STUDY)
    assert main(["ablate", "study.yaml", "--jobs", "0"]) == 2
    assert "line 12: the environment variable BROKER is not set" in capsys.readouterr().err


def test_the_secrets_in_a_folder_from_an_earlier_release_stay_out_of_its_report(home):
    points = {"b": {"env_kwargs": {"token": "s3cr3t-old"}}}
    runs = {("E", "b"): [run([0], "failed", "refused s3cr3t-old")], ("E", "a"): [None]}
    page = write_folder(home / "out", runs, points).report().read_text(encoding="utf-8")
    assert "env_kwargs.token" in page and "s3cr3t" not in page


@pytest.mark.filterwarnings("error:.*new episodes")
@pytest.mark.parametrize(
    ("vectorize", "next_key"), [("dummy", "a-renewed-key"), ("subprocess", "s3cr3t-from-variable")]
)
def test_a_checkpoint_holds_no_secret_and_resumes(home, monkeypatch, vectorize, next_key):
    given = {"vectorize": vectorize, "env_kwargs": {"api_key": "${BROKER}", "account": {"password": "s3cr3t-a"}}}
    model = make_model("./broker.py:Broker", **given).learn(10)
    model.save_checkpoint("checkpoint.zip")
    with zipfile.ZipFile("checkpoint.zip") as archive:
        assert not any(b"s3cr3t" in archive.read(name) for name in archive.namelist())

    monkeypatch.setenv("BROKER", next_key)
    env = make_model("./broker.py:Broker", **given).env
    type(model).load_checkpoint("checkpoint.zip", env)
    assert env.get_attr("steps") == [10]
    assert env.get_attr("given") == [(next_key, {"password": "s3cr3t-a"}, None)]
    env.close()
    model.env.close()


@pytest.mark.parametrize(
    "name", ["apitoken", "authToken", "api_tokens", "api_key_id", "auth_header", "token_value", "pw", "refresh-token"]
)
def test_more_spellings_of_a_secret(name):
    assert "s3cr3t" not in str(hidden({name: "s3cr3t-e", "url": "https://s3cr3t-f@host/repo"}))


def test_what_only_sounds_like_a_secret_is_kept():
    settings = {"max_tokens": 100, "obs_keys": ["a"], "keyframes": 3, "url": "https://host/a@b"}
    assert hidden(settings) == settings


@pytest.mark.parametrize(
    ("source", "expected"),
    [
        ('connect("host=db user=me password=hunter2")', True),
        ("URL = 'https://prices.example/v1?symbol=A&apikey=abcdef'", True),
        ('Client("sk-4fT9xQ2mZp7Lw0Rb8Nc3Vd")', True),
        ('PASSWORD = """open sesame"""', True),
        ('PASSPHRASE = (\n    "my dog has fleas"\n)', True),
        ("PIN = 987654", True),
        ('connect(f"host=db password={password}", token=token)', False),
        ('self.api_key = os.environ["API_KEY"]', False),
        ('gym.make("BreakoutNoFrameskip-v4"), max(prices, key=abs), 0.12345678901234567890123', False),
        ('def __init__(self, api_key="", size=3):', False),
        ("class FrameStackObservationWrapper2D: ...", False),
    ],
)
def test_a_password_in_source_is_noticed(source, expected):
    assert holds_secret(source) == expected


@pytest.mark.filterwarnings("error:.*new episodes")
def test_a_checkpoint_holds_no_key_that_the_environment_read_for_itself(home, monkeypatch):
    monkeypatch.setenv("SHOP_API_KEY", "s3cr3t-read-directly")
    own = "import os\nclass Own(Broker):\n    def __init__(self):\n        super().__init__(os.environ['SHOP_API_KEY'])"
    (home / "broker.py").write_text(BROKER + own)
    model = make_model("./broker.py:Own").learn(10)
    model.save_checkpoint("checkpoint.zip")
    with zipfile.ZipFile("checkpoint.zip") as archive:
        assert not any(b"s3cr3t" in archive.read(name) for name in archive.namelist())
    env = type(model).load_checkpoint("checkpoint.zip", make_model("./broker.py:Own").env).env
    assert (env.get_attr("steps"), env.get_attr("api_key")) == ([10], ["s3cr3t-read-directly"])
