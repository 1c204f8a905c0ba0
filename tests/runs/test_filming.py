import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from PIL import Image, ImageSequence
from stable_baselines3 import A2C

from sb3_a2c_variants.cli import main
from sb3_a2c_variants.runs import record
from tests.runs.conftest import quick, shop


def days_left(seeds):
    """What Drawn shows in each frame of these episodes."""
    return [day for seed in seeds for day in range(int(shop().reset(seed=seed)[0][1]), -1, -1)]


def frames_of(gif):
    with Image.open(gif) as image:
        frames = [
            (frame.convert("L").getpixel((0, 0)), frame.info["duration"]) for frame in ImageSequence.Iterator(image)
        ]
    return [round(grey / 25) for grey, _ in frames], sum(duration for _, duration in frames)


def test_a_gif_has_each_state_of_the_seeded_episodes_at_the_true_speed(caplog):
    run = quick("./shop.py:Drawn", frame_stack=2, normalize=True, wrappers=["NormalizeObservation"])
    expected = days_left([3, 4])
    assert frames_of(record(run, "a/clip.gif", episodes=2, seed=3)) == (expected, 100 * len(expected))
    fast = frames_of(record(run, "clip.gif", episodes=2, seed=3, env_kwargs={"fps": 100}))
    assert fast == (expected[::2], 20 * len(expected[::2])) and not caplog.text
    assert frames_of(record(run, "clip.gif", seed=3, seconds=0.3)) == (expected[:3], 300)
    assert "ends after 0.3 s" in caplog.text


def test_an_mp4_has_the_same_frames():
    ffmpeg = pytest.importorskip("imageio_ffmpeg")
    header, *frames = ffmpeg.read_frames(str(record(quick("./shop.py:Drawn"), "-clip.MP4", seed=3).resolve()))
    assert (header["size"], header["fps"]) == ((22, 16), 10)
    assert [round(np.frombuffer(frame, np.uint8).mean() / 25) for frame in frames] == days_left([3])


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["--env", "./shop.py:Shop", "--out", "clip.gif"], "draws no picture. Give it a render() method"),
        (["--env", "./shop.py:Drawn", "--env-kwargs.dtype", "float32", "--out", "clip.gif"], "draws float32"),
        (["--env", "./shop.py:Drawn", "--out", "clip.avi"], "Name a .gif or .mp4 file"),
        (["--env", "./shop.py:Drawn", "--out", "clip.gif", "--seconds", "0"], "seconds is 0"),
        (["--env", "./shop.py:Drawn", "--out", "clip.mp4"], 'pip install ".[video]"'),
    ],
)
def test_what_cannot_be_filmed_gets_one_line_and_leaves_the_old_clip(words, message, capsys, monkeypatch):
    monkeypatch.setitem(sys.modules, "imageio_ffmpeg", None)
    A2C("MlpPolicy", shop()).save("model")
    Path("clip.gif").write_text("old")
    assert main(["record", "model.zip", *words]) == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert message in line and [path.read_text() for path in Path().glob("*clip*")] == ["old"]


def test_the_command_needs_no_display():
    pytest.importorskip("pygame")
    A2C("MlpPolicy", "CartPole-v1", seed=0).save("model")
    variables = {name: value for name, value in os.environ.items() if "DISPLAY" not in name and "SDL" not in name}
    words = ["record", "model.zip", "--env", "CartPole-v1", "--out", "clip.gif", "--seconds", "0.1"]
    command = [sys.executable, "-m", "sb3_a2c_variants.cli", *words]
    done = subprocess.run(command, env=variables, capture_output=True, text=True, check=True)
    with Image.open("clip.gif") as image:
        assert done.stdout == "Clip: clip.gif\n" and image.size == (600, 400) and image.n_frames > 1
