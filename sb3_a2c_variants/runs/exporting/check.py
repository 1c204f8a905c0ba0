"""Compare a file with ``predict``, while the model plays its environment through the real wrappers."""

from collections import deque
from contextlib import suppress
from copy import deepcopy
from functools import reduce
from operator import getitem
from typing import Any, NamedTuple

import numpy as np
import torch as th
from gymnasium import spaces
from sb3_contrib.common.recurrent.policies import RecurrentActorCriticPolicy
from stable_baselines3.common.vec_env import VecEnv

from sb3_a2c_variants.common.errors import SettingsError
from sb3_a2c_variants.common.spaces import concatenate, policy_input
from sb3_a2c_variants.runs.exporting.layout import Layout, cannot_go_in
from sb3_a2c_variants.runs.exporting.taps import Tap, Watcher
from sb3_a2c_variants.runs.exporting.tensors import array_spaces, input_name
from sb3_a2c_variants.runs.saved import SavedRun
from sb3_a2c_variants.runs.stage import FIRST_SEED
from sb3_a2c_variants.study.run.episodes import Actor, Step, play

# Rounding may decide between two discrete actions whose log-probabilities are this close.
TIE = 1e-4
# How far a continuous action may be off, as a share of the range that the model used.
TOLERANCE = 1e-3
BATCH_SIZE = 7


class Case(NamedTuple):
    """
    :param inputs: The file's, as a batch of one.
    :param memory: The state that ``predict`` started from.
    :param wanted: The action of ``predict``, once it has passed the wrappers that are in the file.
    """

    inputs: dict[str, np.ndarray]
    step: Step
    memory: Any
    wanted: np.ndarray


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
        self._outside, self._watchers = Tap(layout.outside), [*map(Watcher, layout.watched)]
        self._state: np.ndarray | None = None
        self._last_cases: deque[Case] = deque(maxlen=BATCH_SIZE)
        self._continuous: list[tuple[np.ndarray, np.ndarray]] = []
        self._steps_left = 0

    def run(self, env: VecEnv, steps: int) -> None:
        """Raise a ``SettingsError`` unless the file agrees, for one observation at a time and for a batch."""
        self._steps_left = steps
        with suppress(_Enough):
            play(self, env, self._run.stage.settings, steps, FIRST_SEED)
        actions = self._ask(concatenate([case.inputs for case in self._last_cases]))[0]
        for case, action in zip(self._last_cases, actions, strict=True):
            self._compare(case, action)
        if self._continuous:
            self._compare_continuous(*np.stack(self._continuous, 1))

    def act(self, env: VecEnv, observations: Any, episode_starts: np.ndarray) -> Step:
        for watcher in self._watchers:
            if watcher.saw_a_change():
                raise cannot_go_in(watcher.wrapper)
        if self._steps_left == 0:
            raise _Enough
        self._steps_left -= 1
        memory = None if episode_starts[0] else self._actor.state
        step = self._actor.act(env, observations, episode_starts)
        wanted = reduce(lambda action, wrapper: wrapper.action(action), self._layout.action_wrappers(), step.actions[0])
        case = Case(self._inputs(step), deepcopy(step), memory, np.array(wanted))
        outputs = self._ask(case.inputs)
        self._state = outputs[1] if "state" in case.inputs else None
        self._compare(case, outputs[0][0])
        self._last_cases.append(case)
        return step

    def _inputs(self, step: Step) -> dict[str, np.ndarray]:
        raw, parts = self._outside.observation, array_spaces(self._layout.outside.observation_space)
        values = {input_name(keys): reduce(getitem, keys, raw) for keys in parts}
        values["action_masks"] = step.masks
        values["state"] = self._zeros.get("state") if step.episode_starts[0] else self._state
        return {name: np.array(values[name], like.dtype).reshape(like.shape) for name, like in self._zeros.items()}

    def _ask(self, inputs: dict[str, np.ndarray]) -> list[np.ndarray]:
        try:
            return self._session.run(None, inputs)
        except Exception as error:  # onnxruntime's errors have no base class of their own.
            raise SettingsError(
                f"the file fails on a batch of {len(next(iter(inputs.values())))}, so it was not written. A policy's "
                f"own code must leave the batch size open: for len(x), write x.shape[0]. onnxruntime said: {error}"
            ) from error

    def _compare(self, case: Case, given: np.ndarray) -> None:
        if isinstance(self._run.model.action_space, spaces.Box):
            self._continuous.append((given, case.wanted))
        elif not (np.array_equal(given, case.wanted) or self._is_tie(case, given)):
            raise _differs(given, case.wanted)

    def _compare_continuous(self, given: np.ndarray, wanted: np.ndarray) -> None:
        box = self._layout.outside.action_space
        # What an output of 1 is worth. Unless it is stretched to the bounds, they may be huge stand-ins.
        is_stretched = self._run.model.policy.squash_output or self._layout.action_wrappers()
        unit = np.minimum(box.high / 2 - box.low / 2, np.inf if is_stretched else 1)
        rounding = 1e-6 * np.abs(wanted) + 2e-5 * unit
        is_close = np.abs(given - wanted) <= TOLERANCE * np.ptp(wanted, axis=0) + rounding
        if not is_close.all():
            first = np.argwhere(~is_close)[0, 0]
            raise _differs(given[first], wanted[first])

    @th.no_grad()
    def _is_tie(self, case: Case, given: np.ndarray) -> bool:
        """SB3's own code is the judge, so that a fault in the graph cannot excuse itself."""
        policy: Any = self._run.model.policy
        normalizer, observations = self._run.normalizer, case.step.observations
        seen = observations if normalizer is None else normalizer.normalize_obs(observations)
        inputs = policy.obs_to_tensor(policy_input(seen, policy.observation_space))[0]
        is_recurrent = isinstance(policy, RecurrentActorCriticPolicy)

        def log_prob(action: np.ndarray) -> float:
            actions = th.tensor(np.array([action - getattr(policy.action_space, "start", 0)], np.float32))
            if not is_recurrent:
                return policy.evaluate_actions(inputs, actions)[1].item()
            memory = np.zeros((2, *policy.lstm_hidden_state_shape)) if case.memory is None else case.memory
            states = th.tensor(np.array(memory, np.float32)).unbind()
            return policy.get_distribution(inputs, states, th.zeros(1))[0].log_prob(actions).item()

        return given in policy.action_space and abs(log_prob(given) - log_prob(case.wanted)) <= TIE


class _Enough(Exception):
    """An episode may be far longer than the check."""


def _differs(given: np.ndarray, wanted: np.ndarray) -> SettingsError:
    return SettingsError(
        f"the file gave the action {given} where predict() leads to {wanted}, so it was not written. Look for "
        "randomness or memory in the policy's own code, and for observations whose dtype is not that of their space."
    )
