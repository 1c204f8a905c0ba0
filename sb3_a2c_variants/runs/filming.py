"""Film a saved model, with no display."""

import logging
import math
import os
import sys
import textwrap
from collections.abc import Callable
from contextlib import suppress
from ctypes.util import find_library
from pathlib import Path
from typing import Any

import gymnasium as gym
import numpy as np

from sb3_a2c_variants.common.errors import SettingsError
from sb3_a2c_variants.common.extras import missing_extra
from sb3_a2c_variants.common.rules import Rule
from sb3_a2c_variants.presets.environments import takes_argument
from sb3_a2c_variants.presets.settings import NUMBER, Settings
from sb3_a2c_variants.runs.clips import clip_for
from sb3_a2c_variants.runs.saved import open_run
from sb3_a2c_variants.runs.stage import FIRST_SEED

DEFAULT_FPS = 30
_MAX_FPS = 50  # Browsers slow a faster GIF down.
_SECONDS = Rule("a number above 0, up to 3600", lambda value: NUMBER.accepts(value) and 0 < value <= 3600)
_ADD_RENDER = (
    "Give it a render() method that returns the picture as a uint8 array of shape (height, width, 3), "
    'and metadata = {"render_modes": ["rgb_array"], "render_fps": 30}. It need not be trained again.'
)

logger = logging.getLogger(__name__)


def record(
    run: str | os.PathLike[str],
    out: str | os.PathLike[str],
    *,
    episodes: int = 1,
    seed: int = FIRST_SEED,
    deterministic: bool = True,
    seconds: float = 20,
    **opening: Any,
) -> Path:
    """Film the first episodes that :func:`evaluate` would play. Return the clip's path.

    :param out: A ``.gif`` or ``.mp4`` file. MP4 needs the extra ``video``.
    :param seconds: The clip ends after this long, at the environment's ``render_fps``.
    :param opening: The arguments of :func:`open_run`.
    """
    _SECONDS.require("seconds", seconds)
    clip = clip_for(Path(out).absolute())
    _draw_off_screen()
    saved = open_run(run, **opening)
    settings = saved.stage.settings
    film = _Film(clip.add, seconds, settings["env"])
    camera = {_Camera: {"shoot": film.shoot}}
    changes: Settings = {"vectorize": "dummy", "wrappers": [camera, *settings.get("wrappers", ())]}
    with saved.stage.in_use():
        if takes_argument(settings["env"], saved.stage.setup.root, "render_mode"):
            changes["env_kwargs"] = settings.get("env_kwargs", {}) | {"render_mode": "rgb_array"}
    with clip, suppress(_FilmIsFull):
        saved.play(episodes, seed, deterministic, n_envs=1, **changes)
    return Path(out)


class _FilmIsFull(Exception):
    pass


class _Film:
    """Takes the environment's pictures at a rate that a clip can show, until the time is up."""

    def __init__(self, add: Callable[[np.ndarray, float], None], seconds: float, name: str) -> None:
        self._add, self._seconds, self._name = add, seconds, name
        self._steps = 0
        self._shape: tuple[int, ...] | None = None

    def shoot(self, env: gym.Env) -> None:
        fps = env.metadata.get("render_fps") or DEFAULT_FPS
        if self._steps >= self._seconds * fps:
            logger.warning(f"The clip ends after {self._seconds:g} s, within an episode. --seconds makes it longer.")
            raise _FilmIsFull
        stride = math.ceil(fps / _MAX_FPS)
        if self._steps % stride == 0:
            self._add(self._picture(env), fps / stride)
        self._steps += 1

    def _picture(self, env: gym.Env) -> np.ndarray:
        try:
            picture: Any = env.render()
        except NotImplementedError:
            picture = None
        except gym.error.DependencyNotInstalled as error:
            raise missing_extra("video", f"Drawing {self._name}") if "pygame" in str(error) else error from None
        except Exception as error:
            if "mujoco" not in type(env).__module__:
                raise
            remedy = "Install OSMesa or EGL, as with: apt install libosmesa6"
            raise SettingsError(f"MuJoCo cannot draw here ({textwrap.shorten(str(error), 80)}). {remedy}") from error
        if picture is None:
            raise SettingsError(f"{self._name} draws no picture. {_ADD_RENDER}")
        picture = np.asarray(picture)
        if picture.dtype != np.uint8 or picture.shape[2:] not in ((3,), (4,)) or not picture.size:
            raise SettingsError(f"{self._name} draws {picture.dtype.name} of shape {picture.shape}. {_ADD_RENDER}")
        self._shape = self._shape or picture.shape
        if picture.shape != self._shape:
            raise SettingsError(f"{self._name} drew {self._shape}, then {picture.shape}. Keep to one size.")
        return np.ascontiguousarray(picture[..., :3])


class _Camera(gym.Wrapper):
    """It lies under the run's wrappers, so it sees skipped frames, and an episode's last before the automatic reset."""

    def __init__(self, env: gym.Env, shoot: Callable[[gym.Env], None]) -> None:
        super().__init__(env)
        self._shoot = shoot
        self._is_on = False

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> Any:
        result = self.env.reset(seed=seed, options=options)
        self._is_on |= seed is not None
        if self._is_on:
            self._shoot(self.unwrapped)
        return result

    def step(self, action: Any) -> Any:
        result = _, _, terminated, truncated, _ = self.env.step(action)
        if self._is_on:
            self._shoot(self.unwrapped)
            self._is_on = not (terminated or truncated)
        return result


def _draw_off_screen() -> None:
    """pygame and MuJoCo read these as they start."""
    if sys.platform == "linux" and not os.environ.keys() & {"DISPLAY", "WAYLAND_DISPLAY"}:
        os.environ.setdefault("SDL_VIDEODRIVER", "dummy")
        os.environ.setdefault("SDL_AUDIODRIVER", "dummy")
        if library := next(filter(find_library, ("OSMesa", "EGL")), None):
            os.environ.setdefault("MUJOCO_GL", library.lower())
