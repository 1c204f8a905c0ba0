"""
The state of a ``VecEnv``, its wrappers and its environments, for checkpoints.

Each of these layers has its attributes pickled, and gets them back in place: the objects that the user holds stay
the ones that are stepped.
"""

import copyreg
import io
import os
import pickle
from collections.abc import Iterator
from functools import cached_property
from multiprocessing.connection import Connection
from typing import Any

import cloudpickle
import gymnasium as gym
from gymnasium.utils import EzPickle
from gymnasium.vector import AsyncVectorEnv, SyncVectorEnv, VectorEnv, VectorWrapper
from stable_baselines3.common.monitor import Monitor
from stable_baselines3.common.vec_env import DummyVecEnv, SubprocVecEnv, VecEnv, VecEnvWrapper, VecMonitor, VecNormalize

from sb3_a2c_variants.common import random_streams
from sb3_a2c_variants.common.secrets import hidden, note_secret_variables, revealed, scrubbed
from sb3_a2c_variants.compat.vec_env import ASYNC_STATE
from sb3_a2c_variants.envs.compiled import CompiledVecEnv
from sb3_a2c_variants.envs.remote import ProcessesEnded, call_on_each, processes_under
from sb3_a2c_variants.envs.statistics import running_statistics
from sb3_a2c_variants.envs.vector.adapter import VectorEnvAdapter

# Attributes that are not saved, because they belong to the running process: open files, pipes and guards.
NOT_SAVED: dict[Any, tuple[str, ...]] = {
    gym.Env: ("step", "reset"),
    Monitor | VecMonitor: ("results_writer", "t_start"),
    CompiledVecEnv: ("_batch", "t_start"),
    VecEnvWrapper: ("class_attributes",),
    SubprocVecEnv: ("remotes", "work_remotes", "processes"),
    SyncVectorEnv: ("env_fns",),
    AsyncVectorEnv: ("env_fns", "worker", "parent_pipes", "processes", "error_queue", "observations", ASYNC_STATE),
}


class NotRestorable(Exception):
    """The message says why."""


def capture(env: VecEnv) -> list[bytes]:
    """Raises :class:`NotRestorable` unless the state would truly come back."""
    states = [_capture(env)]
    if processes := processes_under(env):
        try:
            states += call_on_each(processes, _capture_in_worker)
        except ProcessesEnded as error:
            raise NotRestorable("its processes had ended") from error
    _raise_first_problem(states)
    return states  # type: ignore[return-value]


def restore(env: VecEnv, states: list[bytes]) -> None:
    """Raises :class:`NotRestorable` if ``env`` is not built as the captured one was."""
    _raise_first_problem([_restore(env, states[0])])
    if processes := processes_under(env):
        _raise_first_problem(call_on_each(processes, _restore, states[1:]))


# An exception would kill an environment's process, so these functions return a problem as text.


def _capture(outer: Any, streams: dict[str, Any] | None = None) -> bytes | str:
    note_secret_variables()
    layers, file = _layers(outer), io.BytesIO()
    pickler = _Pickler(file, layers)
    try:
        pickler.dump([_describe(layer) for layer in layers])
        pickler.dump(([_state_of(layer) for layer in layers], streams))
    except NotRestorable as error:
        return str(error)
    except Exception as error:
        return f"it cannot be pickled ({error})"
    return file.getvalue()


def _capture_in_worker(env: gym.Env) -> bytes | str:
    return _capture(env, random_streams.capture())


def _restore(outer: Any, captured: bytes) -> str | None:
    layers = _layers(outer)
    unpickler = _Unpickler(captured, layers)
    now = [_describe(layer) for layer in layers]
    try:
        if (then := unpickler.load()) != now:
            before, after = (", ".join(dict.fromkeys(each)) for each in (then, now))
            return scrubbed(f"it was built of {before}, and this one of {after}")
        states, streams = unpickler.load()
    except Exception as error:
        return f"it cannot be unpickled ({error!r})"
    for layer, state in zip(layers, states, strict=True):
        if not isinstance(layer, VecEnv) and hasattr(type(layer), "__setstate__"):
            layer.__setstate__(state)
        else:
            vars(layer).update(state)
    if streams:
        random_streams.restore(streams)
    return None


def _raise_first_problem(results: list[Any]) -> None:
    for result in results:
        if isinstance(result, str):
            raise NotRestorable(result)


def _layers(outer: Any) -> list[Any]:
    inner: list[Any] = []
    if isinstance(outer, DummyVecEnv | SyncVectorEnv):
        inner = list(outer.envs)
    elif isinstance(outer, VecEnvWrapper):
        # An evaluation environment may share the statistics.
        inner = [outer.venv, *(running_statistics(outer).values() if isinstance(outer, VecNormalize) else ())]
    elif isinstance(outer, VectorEnvAdapter):
        inner = [outer.outermost]
    elif isinstance(outer, gym.Wrapper | VectorWrapper):
        inner = [outer.env]
    return [outer, *(layer for each in inner for layer in _layers(each))]


def _describe(layer: Any) -> str:
    """The layer's kind and settings. If the user has changed them, the saved state is not restored."""
    if isinstance(layer, AsyncVectorEnv):  # Its processes keep these, and describe their environments themselves.
        return f"AsyncVectorEnv({layer.autoreset_mode.value}, shared_memory={layer.shared_memory})"
    spec = vars(layer).get("spec")
    if not isinstance(spec, gym.envs.registration.EnvSpec):
        return type(layer).__name__
    hidden(spec.kwargs)  # From here on, their secrets are known and left out of the pickle.
    given = [f"{name}={value!r}" for name, value in sorted(spec.kwargs.items()) if isinstance(value, int | float | str)]
    return f"{spec.id}({', '.join(given)})"


def _state_of(item: Any) -> dict[str, Any]:
    """Its attributes. Box2D and MuJoCo pickle without their simulation, so a pickle that omits any is refused."""
    live = {name for kind, names in NOT_SAVED.items() if isinstance(item, kind) for name in names}
    state: Any = vars(item)
    if not isinstance(item, VecEnv):
        # This fails for a compiled class, whose state lies outside its attributes.
        is_usual = item.__reduce_ex__(2)[0] is copyreg.__newobj__  # type: ignore[attr-defined]
        needed = [name for name, value in state.items() if value is not None and name not in live]
        state = item.__getstate__() or {}
        if not (is_usual and isinstance(state, dict) and all(state.get(name) is not None for name in needed)):
            raise NotRestorable(f"{type(item).__name__} leaves part of its state out of its pickle")
    return {name: value for name, value in state.items() if name not in live}


class _Pickler(cloudpickle.Pickler):
    """Writes references to what the new process has already: the layers, and the classes of the user's script."""

    def __init__(self, file: io.BytesIO, layers: list[Any]) -> None:
        super().__init__(file)
        self._places = {id(layer): place for place, layer in enumerate(layers)}

    def persistent_id(self, item: Any) -> int | str | bytes | None:
        if id(item) in self._places:
            return self._places[id(item)]
        # cloudpickle would make a second class, so that a restored Phase.NIGHT would not equal the script's.
        if isinstance(item, type) and (item.__module__ == "__main__" or "<locals>" in item.__qualname__):
            return _full_name(item)
        if type(item) is str and (text := scrubbed(item)) != item:
            return os.fsencode(text)
        if isinstance(item, Connection):
            raise NotRestorable("it holds a pipe to another process")
        if isinstance(item, gym.Env | VectorEnv | EzPickle):
            _state_of(item)
        return None


class _Unpickler(pickle.Unpickler):
    def __init__(self, captured: bytes, layers: list[Any]) -> None:
        super().__init__(io.BytesIO(captured))
        self._layers = layers

    def persistent_load(self, reference: int | str | bytes) -> Any:
        if isinstance(reference, bytes):  # Text that held a secret.
            if "<hidden " in (text := revealed(os.fsdecode(reference))):
                raise NotRestorable("it was given another key or password")
            return text
        return self._layers[reference] if isinstance(reference, int) else self._classes[reference]

    @cached_property
    def _classes(self) -> dict[str, type]:
        """Of two classes with one name, as in a notebook, the later."""
        return {_full_name(each): each for each in _descendants(object)}


def _full_name(kind: type) -> str:
    return f"{kind.__module__}.{kind.__qualname__}"


def _descendants(kind: type) -> Iterator[type]:
    child: type
    for child in type.__subclasses__(kind):
        if child.__bases__[0] is kind:
            yield child
            yield from _descendants(child)
