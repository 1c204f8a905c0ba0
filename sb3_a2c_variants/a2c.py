"""The algorithm: its arguments, the training loop and the update."""

import math
from collections.abc import Mapping
from contextlib import ExitStack
from typing import Any, ClassVar, Self

import numpy as np
import torch as th
from gymnasium import spaces
from sb3_contrib import RecurrentPPO
from stable_baselines3 import A2C
from stable_baselines3.common.buffers import RolloutBuffer
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.policies import ActorCriticPolicy, BasePolicy
from stable_baselines3.common.type_aliases import MaybeCallback
from stable_baselines3.common.vec_env import VecEnv

from sb3_a2c_variants import arguments
from sb3_a2c_variants.common.overrides import overridden
from sb3_a2c_variants.common.spaces import as_batch, checked_masks, choice_bounds, count_rows
from sb3_a2c_variants.persistence.saving import Saveable
from sb3_a2c_variants.schedules import ScheduleLike
from sb3_a2c_variants.training import callbacks
from sb3_a2c_variants.training.callbacks import Locals, listens
from sb3_a2c_variants.training.collector import Collector
from sb3_a2c_variants.training.entropy import auto_target
from sb3_a2c_variants.training.logs import record_update
from sb3_a2c_variants.training.mixes import refuse_impossible_mix
from sb3_a2c_variants.training.update import Gradient, compute_gradient, gradient_fault, next_mean_batch_size


class A2CVariant(Saveable):
    """
    Advantage Actor Critic with every variant as a switch, as an SB3 ``OnPolicyAlgorithm``.
    With stock ``A2C``'s arguments alone it is that algorithm.

    The arguments up to ``device`` are stock's. ``n_steps`` is the length of a rollout, not the n of "n-step".
    Wherever a schedule is taken, so are its text forms, such as ``"cosine(0.01, 0)"``.

    :param policy: ``"MlpPolicy"``, ``"CnnPolicy"``, ``"MultiInputPolicy"``, their ``Lstm`` forms, or a class.
    :param env: An id, an environment, a ``VecEnv`` or a Gymnasium ``VectorEnv``.
    :param ent_coef: A number, a schedule, or ``"auto"`` (``"auto_0.01"`` to start there) to hold ``target_entropy``.
    :param bootstrap_steps: Use this many real rewards, then the critic. ``None``: up to the rollout's end.
    :param full_episodes: Update on one whole episode from each environment, in place of ``n_steps`` steps.
    :param baseline: ``False`` weights the actor by the target, not by target minus value.
    :param stop_gradient: ``False`` also differentiates the critic's loss through the values inside its target.
    :param target_entropy: For ``ent_coef="auto"``, in nats: a number or a schedule.
        ``"auto"`` is half the highest entropy of discrete actions, and that of half the range of continuous ones.
    :param critic_learning_rate: A number or a schedule for the weights that only the critic uses.
    :param use_masking: Take only the actions that the environment's ``action_masks()`` allows.
    :param engine: ``"numba"``, ``"torch"``, or ``"auto"`` for the fastest that can run the policy.
    """

    policy_aliases: ClassVar[dict[str, type[BasePolicy]]] = A2C.policy_aliases | RecurrentPPO.policy_aliases
    _locals_class: ClassVar[type[Locals]] = Locals

    def __init__(
        self,
        policy: str | type[ActorCriticPolicy],
        env: Any,
        learning_rate: ScheduleLike = 7e-4,
        n_steps: int = 5,
        gamma: float = 0.99,
        gae_lambda: float = 1.0,
        ent_coef: ScheduleLike = 0.0,
        vf_coef: float = 0.5,
        max_grad_norm: float = 0.5,
        rms_prop_eps: float = 1e-5,
        use_rms_prop: bool = True,
        use_sde: bool = False,
        sde_sample_freq: int = -1,
        rollout_buffer_class: type[RolloutBuffer] | None = None,
        rollout_buffer_kwargs: dict[str, Any] | None = None,
        normalize_advantage: bool = False,
        stats_window_size: int = 100,
        tensorboard_log: str | None = None,
        policy_kwargs: dict[str, Any] | None = None,
        verbose: int = 0,
        seed: int | None = None,
        device: th.device | str = "auto",
        _init_setup_model: bool = True,
        *,
        bootstrap_steps: int | None = None,
        full_episodes: bool = False,
        baseline: bool = True,
        stop_gradient: bool = True,
        target_entropy: ScheduleLike = "auto",
        critic_learning_rate: ScheduleLike | None = None,
        use_masking: bool = False,
        engine: str = "auto",
        **unknown: Any,
    ) -> None:
        given = dict(locals())
        arguments.refuse_unknown(unknown, self.argument_names(), type(self).__name__)
        arguments.check(**{name: value for name, value in given.items() if name in arguments.RULES})
        super().__init__(
            self._policy_class_for(policy),
            None if env is None else self._as_vec_env(env, verbose),  # type: ignore[arg-type]
            learning_rate=learning_rate,  # type: ignore[arg-type]
            n_steps=n_steps,
            gamma=gamma,
            gae_lambda=gae_lambda,
            ent_coef=ent_coef,  # type: ignore[arg-type]
            vf_coef=vf_coef,
            max_grad_norm=max_grad_norm,
            use_sde=use_sde,
            sde_sample_freq=sde_sample_freq,
            rollout_buffer_class=rollout_buffer_class,
            rollout_buffer_kwargs=dict(rollout_buffer_kwargs or {}),
            stats_window_size=stats_window_size,
            tensorboard_log=tensorboard_log,
            policy_kwargs=_with_optimizer(policy_kwargs or {}, use_rms_prop, rms_prop_eps),
            verbose=verbose,
            device=device,
            seed=seed,
            _init_setup_model=False,
            supported_action_spaces=(spaces.Box, spaces.Discrete, spaces.MultiDiscrete, spaces.MultiBinary),
        )
        self.normalize_advantage = normalize_advantage
        self.bootstrap_steps = bootstrap_steps
        self.full_episodes = full_episodes
        self.baseline = baseline
        self.stop_gradient = stop_gradient
        self.target_entropy = target_entropy
        self.critic_learning_rate = critic_learning_rate
        self.use_masking = use_masking
        self.engine = engine
        if _init_setup_model:
            self._setup_model()

    def learn(
        self,
        total_timesteps: int,
        callback: MaybeCallback = None,
        log_interval: int = 100,
        tb_log_name: str = "A2C",
        reset_num_timesteps: bool = True,
        progress_bar: bool = False,
    ) -> Self:
        """Train, as stock's ``learn`` does."""
        arguments.check(total_timesteps=total_timesteps, log_interval=log_interval)
        if self.env is None:
            raise ValueError("The model has no environment. Pass env= to load(), or call set_env().")
        refuse_impossible_mix(self)
        self._current_engine()
        with ExitStack() as self._after_learn:
            self._is_learning = True
            self._after_learn.callback(self._end_learning)
            # Ctrl-C on the way into or out of a no_grad() would leave autograd off for the whole process.
            self._after_learn.callback(th.set_grad_enabled, th.is_grad_enabled())
            total_timesteps, callback = self._setup_learn(
                total_timesteps, callback, reset_num_timesteps, tb_log_name, progress_bar
            )
            names = self._locals_class({**locals(), "iteration": 0})
            callback.on_training_start(names, globals())  # type: ignore[arg-type]
            names.note_holders(callback)
            self._run(total_timesteps, callback, log_interval)
            self._end_learning()
            callback.on_training_end()
        return self

    def _run(self, total_timesteps: int, callback: BaseCallback, log_interval: int | None) -> None:
        assert self.env is not None
        # Whether the engine still fits the policy needs checking only after code that is not ours has run.
        own_loop = bool(overridden(self, A2CVariant, "collect_rollouts", "train", "dump_logs"))
        self._may_change_before_rollout = own_loop or callbacks.overridden(
            callback, "on_rollout_start", "_on_rollout_start"
        )
        self._may_change_before_update = own_loop or listens(callback)
        self._after_learn.enter_context(self._current_engine().tuned_for(self.n_steps * self.n_envs))
        iteration = 0
        while self.num_timesteps < total_timesteps or (self._rollout_is_open and self.rollout_buffer.pos > 0):
            if not self.collect_rollouts(self.env, callback, self.rollout_buffer, n_rollout_steps=self.n_steps):
                break
            iteration += 1
            self._update_current_progress_remaining(self.num_timesteps, total_timesteps)
            if log_interval is not None and iteration % log_interval == 0:
                self.dump_logs(iteration)
            self.train()
            self._between_updates()

    def collect_rollouts(
        self, env: VecEnv, callback: BaseCallback, rollout_buffer: RolloutBuffer, n_rollout_steps: int
    ) -> bool:
        """Fill ``rollout_buffer`` and compute its targets. Return ``False`` if the callback asked to stop."""
        if self._collector is None or self._collector.env is not env:
            self._collector = Collector(self, env)
        if self._last_obs is None:
            self._collector.reset()
        return self._collector.collect(callback, rollout_buffer, n_rollout_steps)  # type: ignore[arg-type]

    def train(self) -> None:
        """Make one update from the rollout in ``rollout_buffer``."""
        gradient = self._compute_gradient()
        record_update(self, gradient, *self._apply_gradient(gradient))

    def _compute_gradient(self, vtrace: bool = False) -> Gradient:
        engine = self._current_engine() if self._may_change_before_update else self._engine
        return compute_gradient(self, engine, self._present_ent_coef(), vtrace)

    def _apply_gradient(self, gradient: Gradient) -> tuple[float, float]:
        """Return the learning rate and the gradient's norm."""
        rate = self._present("learning_rate", self.lr_schedule)
        critic_rate = self.critic_learning_rate
        critic_rate = None if critic_rate is None else self._present("critic_learning_rate", critic_rate)
        shortfall = 0.0 if self._tuner is None else self._entropy_shortfall(gradient)
        norm = self._engine.optimizer.step(rate, critic_rate, float(self.max_grad_norm))
        if not math.isfinite(norm):
            raise gradient_fault(self, gradient)
        self._n_updates += 1
        if self._tuner is not None:
            self._tuner.observe(shortfall, gradient.derivatives[0], gradient.samples)
        if self.full_episodes:
            self._mean_batch_size = next_mean_batch_size(self._mean_batch_size, gradient)
        return rate, norm

    def _entropy_shortfall(self, gradient: Gradient) -> float:
        """In nats for each action dimension."""
        if self.target_entropy == "auto":
            target = auto_target(self.action_space, gradient.masks)
        else:
            target = self._present("target_entropy", self.target_entropy)
        return (target - gradient.entropy) / self.rollout_buffer.action_dim

    def predict(
        self,
        observation: np.ndarray | dict[str, np.ndarray],
        state: tuple[np.ndarray, ...] | None = None,
        episode_start: np.ndarray | None = None,
        deterministic: bool = False,
        action_masks: np.ndarray | None = None,
    ) -> tuple[np.ndarray, tuple[np.ndarray, ...] | None]:
        """
        The policy's action for an observation or a batch of them, and a recurrent policy's next state.

        :param state: The state that the last call returned; ``None`` for an empty one.
        :param episode_start: Which environments have begun a new episode, and so start from an empty state.
        :param deterministic: Take the likeliest action.
        :param action_masks: Which actions are allowed, as the environment's ``action_masks()`` gives them.
        """
        engine = self._current_engine()
        observations, was_batch = as_batch(observation, self.observation_space)
        if action_masks is not None:
            action_masks = checked_masks(action_masks, choice_bounds(self.action_space), count_rows(observations))
            # sb3-contrib's evaluation with masks never hands back the state, but does say that episodes go on.
            if state is None and episode_start is not None and not np.all(episode_start):
                state = self._last_predicted_state
        if self.use_sde and not deterministic and self._updates_at_policy_noise != self._n_updates:
            with th.no_grad():  # Stock leaves the policy with fresh noise after each rollout.
                self.policy.reset_noise(self.n_envs)
            self._updates_at_policy_noise = self._n_updates
        actions, state = engine.predict(observations, state, episode_start, deterministic, action_masks)
        self._last_predicted_state = state
        return (actions if was_batch else actions[0, ...]), state


def _with_optimizer(policy_kwargs: Mapping[str, Any], use_rms_prop: bool, rms_prop_eps: float) -> dict[str, Any]:
    """A copy of ``policy_kwargs`` with stock's default optimizer, which keeps any ``optimizer_kwargs``."""
    kwargs = {name: dict(value) if isinstance(value, dict) else value for name, value in policy_kwargs.items()}
    if use_rms_prop and "optimizer_class" not in kwargs:
        kwargs["optimizer_class"] = th.optim.RMSprop
        defaults = {"alpha": 0.99, "eps": rms_prop_eps, "weight_decay": 0}
        kwargs["optimizer_kwargs"] = defaults | (kwargs.get("optimizer_kwargs") or {})
    return kwargs
