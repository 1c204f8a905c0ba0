"""SB3's access to the attributes and methods of each environment, on a vector environment."""

from typing import Any

import gymnasium
import numpy as np
from gymnasium.vector import SyncVectorEnv, VectorEnv, VectorWrapper
from stable_baselines3.common.env_util import is_wrapped
from stable_baselines3.common.monitor import Monitor
from stable_baselines3.common.vec_env.base_vec_env import VecEnv, VecEnvIndices

from sb3_a2c_variants.envs.vector.source import Source, SubEnvironments


class AttributeAccess(VecEnv):
    """A name is looked up in the sub-environments, if there are any, then from the outermost wrapper inwards."""

    _wrappers: list[VectorWrapper]
    _source: Source

    def _sub_environments_with(self, name: str) -> SubEnvironments | None:
        source = self._source
        return source if isinstance(source, SubEnvironments) and source.has(name) else None

    def _layer_with(self, name: str) -> VectorEnv:
        for layer in (*self._wrappers, self._source.env):
            if hasattr(layer, name):
                return layer
        raise AttributeError(f"{type(self._source.env).__name__} and its wrappers have no attribute {name!r}")

    def _for_each(self, value: Any, indices: VecEnvIndices) -> list[Any]:
        """A batch's value is split if it has a row for each environment, and is otherwise shared by all."""
        has_rows = isinstance(value, list | tuple) or (isinstance(value, np.ndarray) and value.ndim > 0)
        values = list(value) if has_rows and len(value) == self.num_envs else [value] * self.num_envs
        return values if indices is None else [values[index] for index in self._get_indices(indices)]

    def _require_all(self, indices: VecEnvIndices, what: str) -> None:
        if indices is not None and list(self._get_indices(indices)) != list(range(self.num_envs)):
            raise ValueError(
                f"{type(self._source.env).__name__} can {what} only for all its environments at once. "
                'Leave out indices, or use vectorization_mode="sync".'
            )

    def has_attr(self, attr_name: str) -> bool:
        # Asked directly: fetching a method from another process would pickle its whole environment.
        return self._sub_environments_with(attr_name) is not None or super().has_attr(attr_name)

    def get_attr(self, attr_name: str, indices: VecEnvIndices = None) -> list[Any]:
        if source := self._sub_environments_with(attr_name):
            return self._for_each(source.get(attr_name), indices)
        return self._for_each(getattr(self._layer_with(attr_name), attr_name), indices)

    def set_attr(self, attr_name: str, value: Any, indices: VecEnvIndices = None) -> None:
        env = self._source.env
        if isinstance(env, SyncVectorEnv):
            for index in self._get_indices(indices):
                env.envs[index].set_wrapper_attr(attr_name, value)
            return
        self._require_all(indices, "set an attribute")
        if isinstance(self._source, SubEnvironments):
            env.set_attr(attr_name, [value] * self.num_envs)
        else:
            setattr(self._layer_with(attr_name), attr_name, value)

    def env_method(self, method_name: str, *args: Any, indices: VecEnvIndices = None, **kwargs: Any) -> list[Any]:
        source = self._sub_environments_with(method_name)
        if source and isinstance(source.env, SyncVectorEnv):
            envs = [source.env.envs[index] for index in self._get_indices(indices)]
            return [env.get_wrapper_attr(method_name)(*args, **kwargs) for env in envs]
        self._require_all(indices, "call a method")
        if source:
            return list(source.env.call(method_name, *args, **kwargs))
        return self._for_each(getattr(self._layer_with(method_name), method_name)(*args, **kwargs), None)

    def env_is_wrapped(self, wrapper_class: type[gymnasium.Wrapper], indices: VecEnvIndices = None) -> list[bool]:
        # The adapter does Monitor's job, and `evaluate_policy` reads "episode" only from a monitored environment.
        if wrapper_class is Monitor:
            return self._for_each(True, indices)
        env = self._source.env
        if isinstance(env, SyncVectorEnv):
            return [is_wrapped(env.envs[index], wrapper_class) for index in self._get_indices(indices)]
        return self._for_each(any(isinstance(wrapper, wrapper_class) for wrapper in self._wrappers), indices)
