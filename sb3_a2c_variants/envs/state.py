"""The state of a ``VecEnv``, its wrappers and its environments, for checkpoints. It is restored in place."""

import io
import pickle
from typing import Any

import cloudpickle
import gymnasium as gym
import numpy as np
from gymnasium.utils import EzPickle
from gymnasium.utils.env_checker import data_equivalence
from stable_baselines3.common.vec_env import DummyVecEnv, SubprocVecEnv, VecEnv, VecEnvWrapper

from sb3_a2c_variants.envs.remote import ENTRY, call_on_each

# These belong to the process that is running, not to the run.
LIVE = {"results_writer", "t_start", "class_attributes", "remotes", "work_remotes", "processes", "step", ENTRY}
PLAIN = (int, float, str, np.generic, np.ndarray, list, tuple, dict, np.random.Generator)


class NotRestorable(Exception):
    """The message says why."""


def capture(env: VecEnv) -> list[bytes]:
    """Raises :class:`NotRestorable` unless the state would truly come back."""
    states = [_capture(env)]
    if isinstance(env.unwrapped, SubprocVecEnv):
        states += call_on_each(env.unwrapped, _capture) or ["the environments in its processes have no Monitor"]
    for state in states:
        if isinstance(state, str):
            raise NotRestorable(state)
    return states  # type: ignore[return-value]


def restore(env: VecEnv, states: list[bytes]) -> None:
    """Raises :class:`NotRestorable` if ``env`` is not built as the captured one was."""
    problems = [_restore(env, states[0])]
    if len(states) > 1 and not problems[0]:
        problems += call_on_each(env.unwrapped, _restore, states[1:]) or ["its environments have no Monitor"]
    for problem in filter(None, problems):
        raise NotRestorable(problem)


def _layers(outer: Any) -> list[Any]:
    if isinstance(outer, DummyVecEnv):
        return [outer, *(layer for env in outer.envs for layer in _layers(env))]
    if isinstance(outer, VecEnvWrapper):
        return [outer, *_layers(outer.venv)]
    return [outer, *_layers(outer.env)] if isinstance(outer, gym.Wrapper) else [outer]


def _names(layers: list[Any]) -> list[str]:
    return [type(layer).__name__ for layer in layers]


class _Pickler(cloudpickle.Pickler):
    """Writes a layer as its place among the layers, so that references to it reach the live one."""

    def __init__(self, file: io.BytesIO, layers: list[Any]) -> None:
        super().__init__(file)
        self._places = {id(layer): place for place, layer in enumerate(layers)}

    def persistent_id(self, item: Any) -> int | None:
        if id(item) not in self._places and isinstance(item, gym.Env | gym.vector.VectorEnv):
            _check_comes_back(item)
        return self._places.get(id(item))


class _Unpickler(pickle.Unpickler):
    def __init__(self, state: bytes, layers: list[Any]) -> None:
        super().__init__(io.BytesIO(state))
        self._layers = layers

    def persistent_load(self, place: int) -> Any:
        return self._layers[place]


def _pickles_itself(item: Any) -> bool:
    hooks = ("__getstate__", "__reduce__", "__reduce_ex__")
    return not isinstance(item, VecEnv) and any(getattr(type(item), h) is not getattr(object, h) for h in hooks)


def _check_comes_back(env: Any) -> None:
    """Box2D, MuJoCo and others pickle without complaint, but keep only their constructor's arguments."""
    if not _pickles_itself(env):
        return
    if not isinstance(env, EzPickle):
        copied = vars(cloudpickle.loads(cloudpickle.dumps(env)))
        plain = {name: value for name, value in vars(env).items() if isinstance(value, PLAIN)}
        if all(
            name in copied and data_equivalence(_comparable(v), _comparable(copied[name])) for name, v in plain.items()
        ):
            return
    raise NotRestorable(f"{type(env).__name__} comes back from a pickle without its state")


def _comparable(value: Any) -> Any:
    return value.bit_generator.state if isinstance(value, np.random.Generator) else value


def _attributes(layer: Any) -> dict[str, Any]:
    _check_comes_back(layer)
    attributes = vars(layer)
    if _pickles_itself(layer):
        # What it leaves out of its pickle, such as a connection, stays as the live one has it.
        kept = layer.__getstate__()
        attributes = {
            k: v
            for k, v in attributes.items()
            if isinstance(v, PLAIN) or not isinstance(kept, dict) or kept.get(k) is v
        }
    return {name: value for name, value in attributes.items() if name not in LIVE}


# These two may run in a SubprocVecEnv's worker, which an exception would kill: they return the problem as text.


def _capture(outer: Any) -> bytes | str:
    layers, file = _layers(outer), io.BytesIO()
    try:
        pickler = _Pickler(file, layers)
        pickler.dump(_names(layers))
        pickler.dump([_attributes(layer) for layer in layers])
    except NotRestorable as error:
        return str(error)
    except Exception as error:
        return f"it cannot be pickled ({error})"
    return file.getvalue()


def _restore(outer: Any, state: bytes) -> str | None:
    layers = _layers(outer)
    unpickler = _Unpickler(state, layers)
    if (names := unpickler.load()) != _names(layers):
        return f"it was built of {', '.join(dict.fromkeys(names))}, and this one is built otherwise"
    try:
        attributes = unpickler.load()
    except Exception as error:
        return f"it cannot be unpickled ({error})"
    for layer, saved in zip(layers, attributes, strict=True):
        vars(layer).update(saved)
    return None
