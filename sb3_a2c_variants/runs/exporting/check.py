"""Compare a file with ``predict``, while the model plays its environment through the real wrappers."""

from collections import deque
from collections.abc import Callable
from contextlib import suppress
from copy import deepcopy
from functools import reduce
from operator import getitem
from typing import Any

import numpy as np
import torch as th
from gymnasium import spaces
from sb3_contrib.common.recurrent.policies import RecurrentActorCriticPolicy
from stable_baselines3.common.vec_env import VecEnv

from sb3_a2c_variants.common.errors import SettingsError
from sb3_a2c_variants.common.spaces import concatenate, policy_input
from sb3_a2c_variants.runs.exporting.layout import Layout, cannot_go_in
from sb3_a2c_variants.runs.exporting.tensors import array_spaces, input_name
from sb3_a2c_variants.runs.saved import SavedRun
from sb3_a2c_variants.runs.stage import FIRST_SEED
from sb3_a2c_variants.study.run.episodes import Actor, Step, play

# Rounding may decide between two discrete actions whose log-probabilities are this close.
TIE = 1e-4
# How far a continuous action may be off, as a share of the spread of those that the model took.
TOLERANCE = 1e-3
BATCH_SIZE = 7


class Check:
    """
    It plays as the model does, and asks the file at each step too.

    :param session: The file, opened by onnxruntime.
    :param examples: One of each of the file's inputs.
    """

    def __init__(self, session: Any, examples: dict[str, th.Tensor], run: SavedRun, layout: Layout) -> None:
        self._session, self._run, self._layout = session, run, layout
        self._actor = Actor(run.model, run.normalizer, deterministic=True)
        self._zeros = {name: np.zeros_like(example[:1].numpy()) for name, example in examples.items()}
        self._outside = _Tap(layout.outside)
        self._watched = [(wrapper, _Tap(wrapper), _Tap(wrapper.env)) for wrapper in layout.watched]
        self._state: list[np.ndarray] = []
        self._last_steps: deque[tuple[dict[str, np.ndarray], Callable[[np.ndarray], None]]] = deque(maxlen=BATCH_SIZE)
        self._wanted: list[np.ndarray] = []
        self._worst: tuple[float, Any, Any] = (0.0, None, None)
        self._steps_left = 0

    def run(self, env: VecEnv, steps: int) -> None:
        """Raise a ``SettingsError`` unless the file agrees, for one observation at a time and for a batch."""
        self._steps_left = steps
        with suppress(_Enough):
            play(self, env, self._run.stage.settings, steps + 1, FIRST_SEED)
        inputs, comparisons = zip(*self._last_steps, strict=True)
        for compare, action in zip(comparisons, self._ask(concatenate([*inputs]))[0], strict=True):
            compare(action)
        error, given, wanted = self._worst
        if error and error > TOLERANCE * np.ptp(self._wanted, axis=0).max():
            raise _differs(given, wanted)

    def act(self, env: VecEnv, observations: Any, episode_starts: np.ndarray) -> Step:
        self._refuse_wrappers_that_changed_something()
        if self._steps_left == 0:
            raise _Enough
        self._steps_left -= 1
        memory = None if episode_starts[0] else self._actor.state
        step = deepcopy(self._actor.act(env, observations, episode_starts))
        wanted = reduce(lambda action, wrapper: wrapper.action(action), self._layout.action_wrappers(), step.actions[0])
        self._wanted.append(np.array(wanted))

        def compare(given: np.ndarray, wanted: np.ndarray = self._wanted[-1]) -> None:
            if isinstance(self._run.model.action_space, spaces.Box):
                self._note_error(given, wanted)
            elif not (np.array_equal(given, wanted) or self._is_tie(step, memory, given)):
                raise _differs(given, wanted)

        inputs = self._inputs(step)
        actions, *self._state = self._ask(inputs)
        compare(actions[0])
        self._last_steps.append((inputs, compare))
        return step

    def _inputs(self, step: Step) -> dict[str, np.ndarray]:
        values = {
            input_name(keys): reduce(getitem, keys, self._outside.observation)
            for keys in array_spaces(self._layout.outside.observation_space)
        }
        values["action_masks"] = step.masks
        values["state"] = self._zeros.get("state") if step.episode_starts[0] else next(iter(self._state), None)
        return {name: np.array(values[name], like.dtype).reshape(like.shape) for name, like in self._zeros.items()}

    def _ask(self, inputs: dict[str, np.ndarray]) -> list[np.ndarray]:
        try:
            return self._session.run(None, inputs)
        except Exception as error:  # onnxruntime's errors have no base class of their own.
            raise SettingsError(
                f"the file fails on a batch of {len(next(iter(inputs.values())))}, so it was not written: {error}\n"
                "A policy's own code must work for any batch size. In place of len(x), write x.shape[0]."
            ) from error

    def _note_error(self, given: np.ndarray, wanted: np.ndarray) -> None:
        """What is left over float32's rounding, of the action itself and of the network's output."""
        box = self._layout.outside.action_space
        rounding = 1e-6 * np.abs(wanted) + 2e-5 * np.minimum(box.high / 2 - box.low / 2, 1)
        error = np.nan_to_num(np.abs(given - wanted) - rounding, nan=np.inf).max()
        self._worst = max(self._worst, (float(error), given, wanted), key=lambda each: each[0])

    @th.no_grad()
    def _is_tie(self, step: Step, memory: Any, given: np.ndarray) -> bool:
        policy, normalizer = self._run.model.policy, self._run.normalizer
        seen = step.observations if normalizer is None else normalizer.normalize_obs(step.observations)
        inputs = policy.obs_to_tensor(policy_input(seen, policy.observation_space))[0]

        def log_prob(action: np.ndarray) -> float:
            actions = th.tensor(np.array([action - getattr(policy.action_space, "start", 0)]), dtype=th.float32)
            if not isinstance(policy, RecurrentActorCriticPolicy):
                return policy.evaluate_actions(inputs, actions)[1].item()
            states: Any = th.zeros(2, *policy.lstm_hidden_state_shape) if memory is None else th.tensor(np.array(memory))
            return policy.get_distribution(inputs, tuple(states), th.zeros(1))[0].log_prob(actions).item()  # type: ignore[arg-type]

        return given in policy.action_space and abs(log_prob(given) - log_prob(step.actions[0])) <= TIE

    def _refuse_wrappers_that_changed_something(self) -> None:
        for wrapper, above, below in self._watched:
            try:
                np.testing.assert_equal(above.take_calls(), below.take_calls())
            except AssertionError:
                raise cannot_go_in(wrapper) from None
        self._outside.take_calls()


class _Tap:
    """Copies what goes into one layer of an environment and what comes out. The layers stay as they are nested."""

    def __init__(self, env: Any) -> None:
        self.observation: Any = None
        self._calls: list[Any] = []
        for name in ("reset", "step", "step_wait") if isinstance(env, VecEnv) else ("reset", "step"):
            setattr(env, name, self._recording(name, getattr(env, name)))

    def take_calls(self) -> list[Any]:
        """Those since the last time."""
        calls, self._calls = self._calls, []
        return calls

    def _recording(self, name: str, method: Callable[..., Any]) -> Callable[..., Any]:
        def recorded(*arguments: Any, **keywords: Any) -> Any:
            action = deepcopy([*arguments, *keywords.values()]) if name == "step" else None
            result = method(*arguments, **keywords)
            self.observation = deepcopy(result[0] if isinstance(result, tuple) else result)
            self._calls.append((name, action, self.observation))
            return result

        return recorded


class _Enough(Exception):
    """An episode may be far longer than the check."""


def _differs(given: Any, wanted: Any) -> SettingsError:
    return SettingsError(
        f"the file gave the action {given} where predict() leads to {wanted}, so it was not written. Look for "
        "randomness, NumPy or memory in the policy's own code, and for observations of another dtype than their space."
    )
