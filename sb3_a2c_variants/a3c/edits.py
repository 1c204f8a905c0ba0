"""Attributes that are set on one of an object and its copies, and must reach the others."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from copy import deepcopy
from enum import Enum
from functools import partial
from numbers import Number
from pathlib import PurePath
from types import ModuleType
from typing import Any

import gymnasium as gym
import numpy as np
from stable_baselines3.common.policies import ActorCriticPolicy
from torch import nn
from torch.distributions import Distribution
from torch.optim import Optimizer

Attributes = dict[tuple[Any, ...], Any]
"""Values by their path: a layer's or module's place, and then names or keys."""

DEPTH = 3
MOST_KEYS = 1000
SCALARS = (Number, str, bytes, type(None), np.generic, Enum, PurePath)
# Layers are walked by themselves. The others hold no user's settings, and torch renews its own as it works.
NOT_ENTERED = (gym.Env, gym.Space, gym.envs.registration.EnvSpec, ModuleType, Enum, Optimizer, Distribution)
TORCHS_OWN = frozenset(vars(nn.Module()))


def attributes(item: gym.Env | ActorCriticPolicy) -> Attributes:
    """Those of each layer or module, and of the dictionaries and objects among them. Nothing is copied."""
    found: Attributes = {}

    def add(path: tuple[Any, ...], value: Any) -> None:
        found[path] = value
        if len(path) <= DEPTH and len(members := _members(value)) <= MOST_KEYS:
            for name, member in list(members.items()):
                add((*path, name), member)

    for place, part in _parts(item).items():
        for name in vars(part).keys() - TORCHS_OWN if isinstance(part, nn.Module) else list(vars(part)):
            add((place, name), vars(part)[name])
    return found


def edits(before: Attributes, now: Attributes) -> Attributes:
    """Copies of the plain data that has been assigned in between."""
    assigned = {path: value for path, value in now.items() if path not in before or before[path] is not value}
    return deepcopy({path: value for path, value in assigned.items() if _is_data(value)})


def apply(item: gym.Env | ActorCriticPolicy, changes: Attributes) -> None:
    parts = _parts(item)
    for (place, *owners, name), value in changes.items():
        with suppress(KeyError):  # This copy has no such part.
            members = vars(parts[place])
            for owner in owners:
                members = _members(members[owner])
            members[name] = deepcopy(value)


class Original:
    """A user's environment that the workers hold copies of. Evaluating on it is no edit."""

    def __init__(self, env: gym.Env) -> None:
        self.env = env
        self._seen: Attributes | None = attributes(env)
        self._edits: Attributes = {}

    def take_edits(self) -> Attributes:
        """Those since the last call."""
        self._look()
        taken, self._edits = self._edits, {}
        return taken

    @contextmanager
    def ignoring_steps(self) -> Iterator[None]:
        own = vars(self.env)
        earlier: dict[str, Any] = {name: own[name] for name in ("step", "reset") if name in own}
        own.update({name: partial(self._play, name, getattr(self.env, name)) for name in ("step", "reset")})
        try:
            yield
        finally:
            del own["step"], own["reset"]
            own.update(earlier)

    def _play(self, name: str, method: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if self._seen is not None:
            self._look()
        self._seen = None  # Looking after each step would slow an evaluation several times.
        result = method(*args, **kwargs)
        if name == "reset" or any(result[2:4]):
            self._look()
        return result

    def _look(self) -> None:
        before, self._seen = self._seen, attributes(self.env)
        if before is not None:
            self._edits |= edits(before, self._seen)


def _parts(item: Any) -> dict[Any, Any]:
    """Layers are counted from the inside, since a worker may put a ``Monitor`` round its copy."""
    if isinstance(item, nn.Module):
        return dict(item.named_modules())
    inner = _parts(item.env) if isinstance(item, gym.Wrapper) else {}
    return inner | {len(inner): item}


def _members(value: Any) -> dict[Any, Any]:
    if isinstance(value, dict):
        return value
    is_entered = type(value).__dictoffset__ and not callable(value) and not isinstance(value, NOT_ENTERED)
    return vars(value) if is_entered else {}


def _is_data(value: Any) -> bool:
    if isinstance(value, dict | list | tuple | set):
        return all(map(_is_data, value.values() if isinstance(value, dict) else value))
    return isinstance(value, SCALARS) or (type(value) is np.ndarray and value.dtype != object)
