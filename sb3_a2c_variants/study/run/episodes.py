"""Play seeded episodes. Every score, in a study or afterwards, comes from this loop."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple, Protocol

import gymnasium as gym
import numpy as np
from sb3_contrib.common.maskable.utils import get_action_masks
from stable_baselines3.common.utils import set_random_seed
from stable_baselines3.common.vec_env import DummyVecEnv, VecEnv, VecNormalize

from sb3_a2c_variants import A2CVariant
from sb3_a2c_variants.common.errors import Divergence
from sb3_a2c_variants.common.overrides import overridden
from sb3_a2c_variants.envs import CompiledVecEnv
from sb3_a2c_variants.presets.settings import Settings
from sb3_a2c_variants.study.errors import StudyError
from sb3_a2c_variants.study.run.faults import refuse_not_finite
from sb3_a2c_variants.training.compiled.evaluation import episode_returns

MAX_EPISODE_STEPS = 100_000


class Step(NamedTuple):
    """One decision for each environment of a batch.

    :param observations: As the wrappers and the frame stack give them, before any normalisation.
    :param episode_starts: Where a recurrent policy starts from an empty state.
    :param masks: The allowed actions, or ``None``.
    :param actions: As the environments get them.
    """

    observations: Any
    episode_starts: np.ndarray
    masks: np.ndarray | None
    actions: np.ndarray


class Player(Protocol):
    def act(self, env: VecEnv, observations: Any, episode_starts: np.ndarray) -> Step: ...


class Actor:
    """A model with its training run's normalisation, masks, memory and noise."""

    def __init__(self, model: Any, normalizer: VecNormalize | None, deterministic: bool) -> None:
        self.model = model
        self.normalizer = normalizer
        self.deterministic = deterministic
        self._noise_period = model.sde_sample_freq if model.sde_sample_freq > 0 else model.n_steps
        self._calls = 0
        self.state: Any = None

    def act(self, env: VecEnv, observations: Any, episode_starts: np.ndarray) -> Step:
        model = self.model
        if model.use_sde and not self.deterministic and self._calls % self._noise_period == 0:
            model.policy.reset_noise(env.num_envs)
        self._calls += 1
        seen = observations if self.normalizer is None else self.normalizer.normalize_obs(observations)
        masks = get_action_masks(env) if getattr(model, "use_masking", False) else None
        masking = {} if masks is None else {"action_masks": masks}
        actions, self.state = model.predict(seen, self.state, episode_starts, self.deterministic, **masking)
        if actions.dtype.kind == "f" and np.isnan(actions).any():
            raise Divergence("The policy's action is NaN.")
        return Step(observations, episode_starts, masks, actions)

    def at_once(self, env: VecEnv, count: int, seed: int, longest: int) -> list[float] | None:
        """The return of an episode in ``count`` environments, if compiled code can play them as :meth:`act` would."""
        model = self.model
        if self.normalizer is not None or overridden(model, A2CVariant, "predict"):
            return None
        return episode_returns(model.engines, env, count, seed, longest, bool(model.use_masking), self.deterministic)


def play(
    player: Player,
    env: VecEnv,
    settings: Settings,
    episodes: int,
    seed: int,
    on_step: Callable[[Step], None] | None = None,
) -> list[float]:
    """The raw return of each episode. Episode ``i`` starts with ``reset(seed=seed + i)``, whoever plays it."""
    longest = max(MAX_EPISODE_STEPS, settings.get("max_episode_steps", 0))
    returns: list[float] = []
    while len(returns) < episodes:
        count, first_seed = min(env.num_envs, episodes - len(returns)), seed + len(returns)
        if returns:  # For an environment that draws from a global generator. Building it seeded the first batch.
            set_random_seed(first_seed)
        if on_step is None and type(player) is Actor and (known := player.at_once(env, count, first_seed, longest)):
            returns += known
            continue
        env.seed(first_seed)
        with _resting_when_done(env):
            returns += _one_each(player, env, count, longest, on_step)
    refuse_not_finite("reward", returns)
    return returns


def _one_each(
    player: Player, env: VecEnv, count: int, longest: int, on_step: Callable[[Step], None] | None
) -> list[float]:
    """The returns of the next episode of the first ``count`` environments."""
    returns: dict[int, float] = {}
    observations, starts = env.reset(), np.ones(env.num_envs, bool)
    for _ in range(longest):
        refuse_not_finite("observation", observations)
        step = player.act(env, observations, starts)
        if on_step is not None:
            on_step(step)
        observations, _, starts, infos = env.step(step.actions)
        for index in starts[:count].nonzero()[0].tolist():
            if "episode" in infos[index]:  # Atari's wrappers also end an episode when a life is lost.
                returns.setdefault(index, float(infos[index]["episode"]["r"]))
        if len(returns) == count:
            return [returns[index] for index in range(count)]
    raise StudyError(f"an evaluation episode ran past {longest:,} steps. Set max_episode_steps.")


@contextmanager
def _resting_when_done(env: VecEnv) -> Iterator[None]:
    """Episodes differ in length, and a slow simulator should not run on while it waits for the longest."""
    base = env.unwrapped
    singles = base.envs if isinstance(base, DummyVecEnv) and not isinstance(base, CompiledVecEnv) else []
    originals = list(singles)
    singles[:] = map(_OneEpisode, originals)
    try:
        yield
    finally:
        singles[:] = originals


class _OneEpisode(gym.Wrapper):
    """After one episode, it stays at the first observation of the next."""

    _is_done = False

    def reset(self, **arguments: Any) -> Any:
        if arguments.get("seed") is not None:  # Or Atari's EpisodicLifeEnv would play on, and drop the seed.
            self.env.set_wrapper_attr("was_real_done", True, force=False)
        self._first, info = self.env.reset(**arguments)
        return self._first, info

    def step(self, action: Any) -> Any:
        if self._is_done:
            return self._first, 0.0, False, False, {}
        observation, reward, terminated, truncated, info = self.env.step(action)
        self._is_done = (terminated or truncated) and "episode" in info
        return observation, reward, terminated, truncated, info
