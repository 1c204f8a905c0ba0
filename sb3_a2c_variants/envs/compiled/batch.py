"""The copies of an environment, laid out for compiled code. The Python objects keep all the state."""

import math
from collections.abc import Callable, Iterator
from contextlib import suppress
from copy import copy, deepcopy
from functools import partial
from operator import call, is_
from typing import Any

import numpy as np
from gymnasium import spaces

from sb3_a2c_variants.common.overrides import overridden
from sb3_a2c_variants.common.spaces import choice_bounds
from sb3_a2c_variants.compat.numba_objects import common_type, type_of, words_of
from sb3_a2c_variants.envs.checks import Locate
from sb3_a2c_variants.envs.compiled.checks import observation_limits
from sb3_a2c_variants.envs.compiled.compiler import compiled
from sb3_a2c_variants.envs.compiled.env import CompiledEnv, prepare
from sb3_a2c_variants.envs.compiled.ports import UNCOMPILED
from sb3_a2c_variants.envs.compiled.source import CompileError, Source
from sb3_a2c_variants.envs.compiled.stepping import Copies

WRITABLE = ("state", "episode_totals", "compiled_action")
# To meet a fault again in Python, the random stream is wound back by up to this many draws.
MOST_DRAWS = 100


class Batch:
    """It holds the addresses of the copies' arrays and generators, so a new one is made after any assignment."""

    def __init__(self, envs: list[CompiledEnv]) -> None:
        first: Any = envs[0]
        for env in envs:
            if not isinstance(env, CompiledEnv) or overridden(env, CompiledEnv, "step", "reset"):
                raise ValueError(f"A compiled batch would skip what has been put around, or into, {env}. {UNCOMPILED}")
            prepare(env)
        self.envs, self._source = list(envs), Source(first)
        self._refuse_other_code()
        action = np.zeros(first.action_space.shape, first.action_space.dtype)
        self._values = [self._attributes_of(env, action) for env in envs]
        types = {name: self._type_of(name) for name in self._values[0]}
        words = [[word for name in types for word in words_of(each[name], types[name])] for each in self._values]

        count, (size, limits) = len(envs), observation_limits(first.observation_space)
        choices = 0 if isinstance(first.action_space, spaces.Box) else choice_bounds(first.action_space)[-1]
        copies = Copies(
            code=0,
            attributes=np.array(words, np.int64),
            actions=np.zeros((count, action.size)),
            observations=np.zeros((count, size)),
            last_observations=np.zeros((count, size)),
            outcomes=np.zeros((count, 4)),
            masks=np.zeros((count, choices), bool),
            limits=limits,
            current=np.full(1 + max(env.state_size for env in envs), -1.0),
        )
        self.copies = copies._replace(code=compiled(self._source, types, copies))
        self._lookups = [*self._source.lookups, *self._lookups_in_classes()]
        self._edits, self._found = CompiledEnv.edits, [*map(call, self._lookups)]

    def is_current(self) -> bool:
        """False after an assignment to a copy, or a change to what it reads from a class or module. For every step."""
        return (
            self._edits == CompiledEnv.edits
            and all(map(is_, map(call, self._lookups), self._found))
            and all(array.tobytes() == content for array, content in self._source.frozen)
        )

    def has_same_code(self) -> bool:
        """Far slower, but it also sees a function that was reloaded in place."""
        return Source(self.envs[0]).digest == self._source.digest

    def explained(self, error: Exception, locate: Locate = "environment {}".format) -> Exception:
        """Compiled code has no traceback. This is the same error as plain Python raises it, with the user's line."""
        index, self.copies.current[0] = int(self.copies.current[0]), -1
        if index < 0:  # It did not come from the environment.
            return error
        env, action = self.envs[index], self.copies.actions[index]
        state = self.copies.current[1 : 1 + env.state_size].copy()
        again = next((each for each in _faults_in_python(env, state, action) if _is_like(each, error)), None)
        with np.printoptions(threshold=20):
            (again or error).add_note(
                f"In {self._source.name}, {locate(index)}, from the state {state} with action {action}."
            )
        if again is None:
            error.add_note("For the line at fault, run it uncompiled: set NUMBA_DISABLE_JIT=1, or `vectorize: dummy`.")
        return again or error

    def _attributes_of(self, env: CompiledEnv, action: np.ndarray) -> dict[str, Any]:
        names = ("state", "episode_totals", "np_random", *self._source.parameters)
        limit = float(env.max_episode_steps or math.inf)
        return {name: getattr(env, name, None) for name in names} | {"compiled_action": action, "compiled_limit": limit}

    def _lookups_in_classes(self) -> list[Callable[[], Any]]:
        source, kinds = self._source, set(map(type, self.envs))
        names = ("max_episode_steps", *source.parameters, *source.constants, *source.methods, *source.properties)
        return [partial(getattr, kind, name, None) for kind in kinds for name in names if hasattr(kind, name)]

    def _type_of(self, name: str) -> Any:
        kind = common_type({type_of(values[name], name in WRITABLE) for values in self._values})
        if kind is None:
            raise CompileError(f"The copies of {self._source.name} hold different kinds of value as {name!r}.")
        return kind

    def _refuse_other_code(self) -> None:
        source, first = self._source, self.envs[0]
        names = [*source.constants, *source.methods]
        for env in self.envs[1:]:
            is_alike = type(env) is type(first) and all(vars(env).get(x) is vars(first).get(x) for x in names)
            if not is_alike and Source(env).digest != source.digest:
                raise CompileError(
                    f"The copies of {source.name} in one batch must run the same code. They may differ in numbers "
                    "and arrays, but not in their class, or in an attribute that holds text, None or a function."
                )


def _faults_in_python(env: CompiledEnv, state: np.ndarray, action: np.ndarray) -> Iterator[Exception]:
    """Take the step again. It is not known how many numbers it had drawn, so each count is tried."""
    for draws in range(MOST_DRAWS):
        twin: Any = copy(env)
        twin.state, twin.episode_totals, twin.render_mode = state.copy(), env.episode_totals.copy(), None
        twin.np_random = deepcopy(env.np_random)
        with suppress(AttributeError):  # Not every kind of generator can jump.
            twin.np_random.bit_generator.advance(-draws % 2**128)
        try:
            twin.allowed_actions(twin.state)
            if any(twin.step(action)[2:4]) or not env.episode_totals[1]:
                twin.reset()
                twin.allowed_actions(twin.state)
        except Exception as error:
            yield error


def _is_like(error: Exception, compiled_error: Exception) -> bool:
    return type(error).__name__ == type(compiled_error).__name__
