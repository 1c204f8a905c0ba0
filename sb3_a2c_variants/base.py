"""What a model is made of, and how its parts are kept in step with its attributes."""

import inspect
import time
from collections import deque
from collections.abc import Callable
from contextlib import ExitStack
from functools import cache, cached_property
from typing import Any

import numpy as np
import torch as th
from gymnasium import spaces
from stable_baselines3.common.base_class import maybe_make_env
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.on_policy_algorithm import OnPolicyAlgorithm
from stable_baselines3.common.policies import ActorCriticPolicy
from stable_baselines3.common.torch_layers import CombinedExtractor
from stable_baselines3.common.type_aliases import MaybeCallback
from stable_baselines3.common.utils import configure_logger, update_learning_rate
from stable_baselines3.common.vec_env import VecEnv

from sb3_a2c_variants import arguments, schedules
from sb3_a2c_variants.buffer import VariantBuffer, extended
from sb3_a2c_variants.common.spaces import with_python_sizes
from sb3_a2c_variants.engines import Engine, choose_engine
from sb3_a2c_variants.engines.base import Memory
from sb3_a2c_variants.engines.noise import Noise
from sb3_a2c_variants.envs import VectorEnvAdapter, is_vector_env
from sb3_a2c_variants.envs import state as env_state
from sb3_a2c_variants.training.collector import Collector
from sb3_a2c_variants.training.entropy import EntropyTuner
from sb3_a2c_variants.training.mixes import refuse_impossible_mix

STOCK_PACKAGES = ("stable_baselines3.", "sb3_contrib.")


def setting() -> Any:
    return arguments.Checked()


class VariantBase(OnPolicyAlgorithm):
    """The state of :class:`~sb3_a2c_variants.A2CVariant`."""

    # These may be set at any time. They are checked then, and hold from the next update.
    learning_rate: Any = setting()
    critic_learning_rate: Any = setting()
    ent_coef: Any = setting()
    target_entropy: Any = setting()
    gamma: float = setting()
    gae_lambda: float = setting()
    bootstrap_steps: int | None = setting()
    vf_coef: float = setting()
    max_grad_norm: float = setting()
    n_steps: int = setting()
    full_episodes: bool = setting()
    baseline: bool = setting()
    stop_gradient: bool = setting()
    normalize_advantage: bool = setting()
    use_masking: bool = setting()
    engine: str = setting()

    rollout_buffer: VariantBuffer
    _last_obs: Any
    _last_episode_starts: np.ndarray
    _noise: Noise
    _after_learn: ExitStack
    """Undoes, however ``learn()`` ends, what it or its callbacks have set up."""

    # What an update leaves for the next one, besides the weights and the optimizer's state.
    _tuner: EntropyTuner | None = None
    _mean_batch_size: float | None = None
    _memory: Memory = None
    _rollout_is_open = False

    _collector: Collector | None = None
    # Where an A3C worker's environments begin among all of them, for error messages.
    _first_env_index = 0

    # Set by load() while SB3 builds the model, whose first weights will be overwritten.
    _awaits_weights = False

    # Where the model is in its life. A rollout and its update lie outside "between updates", and what must not
    # happen there, such as a checkpoint, is postponed.
    _is_set_up = False
    _is_learning = False
    _is_between_updates = True
    _postponed: tuple[Callable[[], None], ...] = ()

    # Whether a user's code runs just before these, and so may have changed the policy under the engine.
    _may_change_before_rollout = True
    _may_change_before_update = True

    # What predict() remembers.
    _last_predicted_state: Any = None
    _updates_at_policy_noise = 0

    @property
    def engine_name(self) -> str:
        """The engine that runs the policy as it is now: ``"numba"`` or ``"torch"``."""
        return self._current_engine().name

    def __getstate__(self) -> dict[str, Any]:
        """An engine is bound to one policy's memory, and a collector to one model, so a copy makes its own."""
        return {
            name: value for name, value in vars(self).items() if name not in ("_engine", "_collector", "_after_learn")
        }

    @cached_property
    def _engine(self) -> Engine:
        self._choose_engine()
        return vars(self)["_engine"]

    @classmethod
    @cache
    def argument_names(cls) -> frozenset[str]:
        """Every keyword that the constructor takes."""
        own = [each for each in cls.__mro__ if issubclass(each, VariantBase) and "__init__" in vars(each)]
        signatures = [inspect.signature(each.__init__).parameters.values() for each in own]
        named = [
            each for signature in signatures for each in signature if each.kind.name.endswith(("OR_KEYWORD", "_ONLY"))
        ]
        return frozenset(each.name for each in named) - {"self"}

    def set_random_seed(self, seed: int | None = None) -> None:
        super().set_random_seed(None if seed is None else int(seed))
        if seed is not None:
            self._noise = Noise(int(seed))

    @classmethod
    def _policy_class_for(cls, policy: Any) -> Any:
        if isinstance(policy, str):
            if policy not in cls.policy_aliases:
                raise ValueError(
                    f"policy={policy!r} is unknown. Use one of {', '.join(cls.policy_aliases)}, or a class."
                )
        elif not (isinstance(policy, type) and issubclass(policy, ActorCriticPolicy)):
            raise ValueError(
                f"policy={policy!r} must be a name such as 'MlpPolicy' or a subclass of SB3's ActorCriticPolicy. "
                "For action masks, use 'MlpPolicy' with use_masking=True."
            )
        return policy

    def _as_vec_env(self, env: Any, verbose: int) -> VecEnv:
        """Any form of the ``env`` argument as a ``VecEnv``."""
        return self._wrap_env(maybe_make_env(env, verbose), verbose)

    @staticmethod
    def _wrap_env(env: Any, verbose: int = 0, monitor_wrapper: bool = True) -> VecEnv:
        env = VectorEnvAdapter(env) if is_vector_env(env) else env
        return OnPolicyAlgorithm._wrap_env(env, verbose, monitor_wrapper)

    def _setup_model(self) -> None:
        self._setup_lr_schedule()
        self.set_random_seed(self.seed)
        self.rollout_buffer = self._new_buffer()
        self.policy = self._new_policy().to(self.device)
        self._maybe_recommend_cpu()
        if self.seed is None:
            # After the policy, so that torch's seed alone gives stock's first weights, and then the same run.
            self._noise = Noise(int(th.randint(2**62, ())))
        if self._tuner is None or arguments.initial_auto_coefficient(self.ent_coef) is None:
            self._restart_tuner()
        refuse_impossible_mix(self)  # type: ignore[arg-type]
        if self._awaits_weights:  # Only the checks: loading the optimizer's state would undo an engine's work.
            choose_engine(self.policy, self.engine, self.use_masking)
        else:
            self._choose_engine()
        self._is_set_up = True

    def _new_buffer(self) -> VariantBuffer:
        kind = extended(self.rollout_buffer_class, isinstance(self.observation_space, spaces.Dict))
        buffer = kind(
            self.n_steps,
            self.observation_space,
            self.action_space,
            device=self.device,
            gamma=self.gamma,
            gae_lambda=self.gae_lambda,
            n_envs=self.n_envs,
            **self.rollout_buffer_kwargs,
        )
        buffer.bootstrap_steps = self.bootstrap_steps
        return buffer

    def _new_policy(self) -> ActorCriticPolicy:
        taken = inspect.signature(self.policy_class).parameters
        if all(each.kind is not each.VAR_KEYWORD for each in taken.values()):
            arguments.refuse_unknown(self.policy_kwargs, taken, f"policy_kwargs: {self.policy_class.__name__}")
        default_extractor = getattr(taken.get("features_extractor_class"), "default", CombinedExtractor)
        extractor = self.policy_kwargs.get("features_extractor_class", default_extractor)
        if isinstance(self.observation_space, spaces.Dict) and extractor.__name__ in ("FlattenExtractor", "NatureCNN"):
            raise ValueError("Dict observations need 'MultiInputPolicy' or 'MultiInputLstmPolicy'.")
        # Orthogonal weights take a large network far longer to draw than saved ones take to read.
        skips_init = self._awaits_weights and self.policy_class.__module__.startswith(STOCK_PACKAGES)
        kwargs = self.policy_kwargs | ({"ortho_init": False} if skips_init else {})
        with with_python_sizes(self.observation_space) as space:
            policy: Any = self.policy_class(space, self.action_space, self.lr_schedule, use_sde=self.use_sde, **kwargs)
        if skips_init:
            policy.ortho_init = self.policy_kwargs.get("ortho_init", True)
        return policy

    def _choose_engine(self) -> None:
        earlier = vars(self).get("_engine")
        build, reason = choose_engine(self.policy, self.engine, self.use_masking)
        with th.inference_mode(False):  # A first predict() may run in it, and its tensors could never be trained.
            self._engine = build()
        if self.verbose >= 1 and type(earlier) is not type(self._engine):
            print(f"Using the {self._engine.name} engine" + (f", because {reason}" if reason else ""))

    def _current_engine(self) -> Engine:
        """The engine, built again if the policy has been changed under it."""
        if self._engine.policy is not self.policy or not self._engine.is_current():
            self._choose_engine()
        return self._engine

    def _setting_changed(self, name: str) -> None:
        if not self._is_set_up:
            return
        if name == "learning_rate":
            self._setup_lr_schedule()
        elif name == "ent_coef":
            self._restart_tuner()
        elif name in ("gamma", "gae_lambda", "bootstrap_steps"):
            setattr(self.rollout_buffer, name, getattr(self, name))
        elif name in ("engine", "use_masking"):
            self._choose_engine()
        if name in ("use_masking", "full_episodes"):
            self._rollout_is_open = False  # A stopped rollout cannot be finished under other rules.
        if self._is_learning:  # Between calls, a mix may be impossible on its way to a possible one.
            refuse_impossible_mix(self)  # type: ignore[arg-type]

    def _restart_tuner(self) -> None:
        start = arguments.initial_auto_coefficient(self.ent_coef)
        self._tuner = None if start is None else EntropyTuner(start)

    def _setup_lr_schedule(self) -> None:
        self.lr_schedule = schedules.as_schedule(self.learning_rate)

    def _update_current_progress_remaining(self, num_timesteps: int, total_timesteps: int) -> None:
        # Stock's goes below zero on the last update, where a linear schedule then gives a negative rate.
        self._current_progress_remaining = (
            1.0 - num_timesteps / total_timesteps if num_timesteps < total_timesteps else 0.0
        )

    def _present(self, name: str, schedule: schedules.ScheduleLike) -> float:
        return arguments.scheduled_value(name, schedule, self._current_progress_remaining, self.num_timesteps)

    def _present_ent_coef(self) -> float:
        return self._present("ent_coef", self.ent_coef) if self._tuner is None else self._tuner.coefficient

    def _update_learning_rate(self, optimizers: list[th.optim.Optimizer] | th.optim.Optimizer) -> None:
        """For a subclass with its own ``train()``."""
        rate = self._present("learning_rate", self.lr_schedule)
        self.logger.record("train/learning_rate", rate)
        for optimizer in optimizers if isinstance(optimizers, list) else [optimizers]:
            update_learning_rate(optimizer, rate)

    def _setup_learn(
        self,
        total_timesteps: int,
        callback: MaybeCallback = None,
        reset_num_timesteps: bool = True,
        tb_log_name: str = "run",
        progress_bar: bool = False,
    ) -> tuple[int, BaseCallback]:
        """Stock's, except that the environments are reset through our checks."""
        self.start_time = time.time_ns()
        if reset_num_timesteps or self.ep_info_buffer is None:
            self.ep_info_buffer, self.ep_success_buffer = (deque(maxlen=int(self._stats_window_size)) for _ in range(2))
        if reset_num_timesteps:
            self.num_timesteps, self._last_obs = 0, None
        self._num_timesteps_at_start = self.num_timesteps
        self._total_timesteps = self.num_timesteps + total_timesteps
        self._prepare_envs()
        if not self._custom_logger:
            self._logger = configure_logger(self.verbose, self.tensorboard_log, tb_log_name, reset_num_timesteps)
        return self._total_timesteps, self._init_callback(callback, progress_bar)

    def _prepare_envs(self) -> None:
        self._collector = Collector(self, self.env)  # type: ignore[arg-type]
        if self._last_obs is None:
            self._collector.reset()

    def _env_state(self) -> list[bytes]:
        """For a checkpoint."""
        if self.env is None or (self._last_obs is None and self.num_timesteps > 0):
            raise env_state.NotRestorable("no episode was under way, as after a fault")
        return env_state.capture(self.env)

    def _restore_env_state(self, state: list[bytes]) -> None:
        env_state.restore(self.env, state)  # type: ignore[arg-type]

    def _locate(self, env_index: int, steps_ahead: int = 0) -> str:
        return f"environment {self._first_env_index + env_index} at step {self.num_timesteps + steps_ahead}"

    def _end_learning(self) -> None:
        self._is_learning = False
        self._may_change_before_rollout = self._may_change_before_update = True
        self._between_updates()

    def _between_updates(self) -> None:
        """Do what had to wait for the update."""
        self._is_between_updates = True
        postponed, self._postponed = self._postponed, ()
        for action in postponed:
            action()
