"""The algorithm as SB3 knows it. It hands the work to a collector, a learner and an engine."""

import inspect
import math
from collections.abc import Iterable
from contextlib import ExitStack
from functools import partial
from typing import Any, BinaryIO, ClassVar, Self

import numpy as np
import torch as th
from sb3_contrib import RecurrentPPO
from stable_baselines3 import A2C
from stable_baselines3.common.base_class import maybe_make_env
from stable_baselines3.common.buffers import RolloutBuffer
from stable_baselines3.common.callbacks import BaseCallback, EvalCallback
from stable_baselines3.common.env_util import is_wrapped
from stable_baselines3.common.monitor import Monitor
from stable_baselines3.common.on_policy_algorithm import OnPolicyAlgorithm
from stable_baselines3.common.policies import ActorCriticPolicy, BasePolicy
from stable_baselines3.common.type_aliases import MaybeCallback
from stable_baselines3.common.utils import update_learning_rate
from stable_baselines3.common.vec_env import VecEnv, VecTransposeImage, is_vecenv_wrapped

from sb3_a2c_variants.buffer import VariantBuffer
from sb3_a2c_variants.common.overrides import overridden
from sb3_a2c_variants.common.rules import keywords_of, refuse_unknown_arguments
from sb3_a2c_variants.common.spaces import refuse_mixed_images, refuse_unsupported
from sb3_a2c_variants.compat.sb3 import Forwarded, start_counting
from sb3_a2c_variants.engines import EngineSelector
from sb3_a2c_variants.engines.noise import Noise
from sb3_a2c_variants.envs import CompiledVecEnv, VectorEnvAdapter, is_vector_env
from sb3_a2c_variants.envs.compiled.ports import is_compilable
from sb3_a2c_variants.envs.statistics import with_statistics
from sb3_a2c_variants.persistence import evaluations, loading, run, saving
from sb3_a2c_variants.persistence.archive import Archive, PathOrFile, atomic_file
from sb3_a2c_variants.presets.models import Preset, from_preset
from sb3_a2c_variants.schedules import ScheduleLike, as_schedule
from sb3_a2c_variants.training import assembly, building, logs, startup
from sb3_a2c_variants.training.callbacks import Locals, evaluations_in, listens, occasional_in
from sb3_a2c_variants.training.collector import Collector
from sb3_a2c_variants.training.compiled.updates import CompiledUpdates
from sb3_a2c_variants.training.conflicts import refuse_normalizing_twice
from sb3_a2c_variants.training.learner import Learner
from sb3_a2c_variants.training.predictor import Predictor
from sb3_a2c_variants.training.settings import NO_ATTRIBUTE, Progress, Settings, Watched, takes_settings

# The arguments that SB3's own constructor takes.
FOR_SB3 = inspect.signature(OnPolicyAlgorithm).parameters.keys() & Settings.rules()


@takes_settings
class A2CVariant(OnPolicyAlgorithm):
    """
    Advantage Actor Critic with every variant as a switch. With stock ``A2C``'s arguments alone it is that algorithm.

    The arguments up to ``device`` are stock's. A setting may be changed later, as in ``model.gamma = 0.9``. It is
    checked then, and holds from the next update.

    :param policy: ``"MlpPolicy"``, ``"CnnPolicy"``, ``"MultiInputPolicy"``, their ``Lstm`` forms, or a class.
    :param env: An id, an environment, a ``VecEnv`` or a Gymnasium ``VectorEnv``.
    :param _init_setup_model: Whether to build the networks now. SB3's ``load`` does that later.
    """

    policy_aliases: ClassVar[dict[str, type[BasePolicy]]] = A2C.policy_aliases | RecurrentPPO.policy_aliases
    settings_class: ClassVar[type[Settings]] = Settings
    honours: ClassVar[Iterable[str]] = ()
    """For a subclass with a ``train()`` of its own: the variants, such as ``"baseline"``, that it takes care of."""

    rollout_buffer: VariantBuffer
    until_learn_ends: ExitStack | None = None
    """During ``learn()``, a stack that is unwound however it ends. Callbacks may put their clean-up on it."""

    policy: Any = Watched()
    lr_schedule: Any = Watched()
    _locals_class: ClassVar[type[Locals]] = Locals
    _last_obs: Any = Forwarded("collector", "observations")
    _last_episode_starts: Any = Forwarded("collector", "episode_starts")
    _n_updates: Any = Forwarded("learner", "n_updates")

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
        normalize_advantage: bool | str = False,
        stats_window_size: int = 100,
        tensorboard_log: str | None = None,
        policy_kwargs: dict[str, Any] | None = None,
        verbose: int = 0,
        seed: int | None = None,
        device: th.device | str = "auto",
        _init_setup_model: bool = True,
        **variants: Any,
    ) -> None:
        stock = {name: value for name, value in locals().items() if name in Settings.rules()}
        refuse_unknown_arguments(variants, self.argument_names(), type(self).__name__)
        self.settings = building.with_own_kwargs(self.settings_class(**stock, **variants))
        given = vars(self.settings)
        super().__init__(
            building.policy_class_for(policy, self.policy_aliases),
            None if env is None else self._as_vec_env(env, verbose),  # type: ignore[arg-type]
            _init_setup_model=False,
            **{name: given[name] for name in FOR_SB3},
        )
        vars(self).update({name: given[name] for name in given.keys() - FOR_SB3 - NO_ATTRIBUTE})
        self._tensorboard_run: str | None = None
        self._evaluations: list[EvalCallback] = []
        if _init_setup_model:
            self._setup_model()

    @classmethod
    def argument_names(cls) -> frozenset[str]:
        """Every keyword that the constructor takes."""
        return keywords_of(cls, A2CVariant)

    @classmethod
    def from_preset(cls, preset: Preset, env: Any, **settings: Any) -> Self:
        """
        Build a model from a preset: ``A2CVariant.from_preset("auto", MyEnv, seed=0)``. Your own settings win.

        :param preset: A bundled preset's name, the path of a YAML file, or a mapping.
        :param env: An id, or a class or function that makes an environment: the preset says how many copies to make.
            One environment or a ``VecEnv`` is taken as it is, with ``n_steps`` chosen to keep the preset's batch size.
        :param settings: Any argument of the constructor, or ``n_envs``, ``env_kwargs``, ``max_episode_steps``,
            ``wrappers``, ``frame_stack``, ``vectorize`` or ``normalize`` as in a study.
        """
        return from_preset(cls, preset, env, settings)

    @property
    def engine_name(self) -> str:
        """The engine that runs the policy as it is now: ``"numba"`` or ``"torch"``."""
        return self.engines.current().name

    def learn(
        self,
        total_timesteps: int,
        callback: MaybeCallback = None,
        log_interval: int = 100,
        tb_log_name: str = "A2C",
        reset_num_timesteps: bool = True,
        progress_bar: bool = False,
    ) -> Self:
        """
        Train, as stock's ``learn`` does.

        :param total_timesteps: The steps to take, counted over all environments.
        :param callback: One of SB3's callbacks, or a list of them.
        :param log_interval: Write the logs after this many updates.
        :param tb_log_name: The run's name in TensorBoard.
        :param reset_num_timesteps: ``False`` goes on with the earlier count of steps, and the same episodes.
        :param progress_bar: Show a progress bar.
        """
        startup.refuse_unless_ready(self, total_timesteps, log_interval)
        with startup.cleaning_up(self):
            total_timesteps, callback = self._setup_learn(
                total_timesteps, callback, reset_num_timesteps, tb_log_name, progress_bar
            )
            self._locals_class(locals(), iteration=0).start_training(callback, globals())
            try:
                self._run(total_timesteps, callback, log_interval)
            finally:
                self.engines.watching = True
                self.collector.note_update()
            callback.on_training_end()
        return self

    def _run(self, total_timesteps: int, callback: BaseCallback, log_interval: int | None) -> None:
        assert self.env is not None and self.until_learn_ends is not None
        self.until_learn_ends.enter_context(self.engines.current().tuned_for(self.n_steps * self.n_envs))
        own_method = overridden(self, A2CVariant, "train", "collect_rollouts", "dump_logs", "_update_learning_rate")
        self.engines.watching = listens(callback) or own_method is not None
        compiled = CompiledUpdates(self.collector, self.learner, lambda: self.lr_schedule)
        may_compile = not (own_method or overridden(self, A2CVariant, "_update_current_progress_remaining"))
        iteration = 0
        while self.num_timesteps < total_timesteps or self.collector.can_go_on(self.rollout_buffer, self.settings):
            if may_compile and self.collector.env is self.env and compiled.rollout_for(callback, self.rollout_buffer):
                callback.on_rollout_start()
                if not callback.on_step():
                    break
                iteration = self._run_compiled(compiled, callback, total_timesteps, iteration, log_interval)
                callback.on_rollout_end()
                continue
            if not self.collect_rollouts(self.env, callback, self.rollout_buffer, n_rollout_steps=self.n_steps):
                break
            iteration += 1
            self._update_current_progress_remaining(self.num_timesteps, total_timesteps)
            if log_interval is not None and iteration % log_interval == 0:
                self.dump_logs(iteration)
            if own_method == "train":
                self.learner.run_own_train(self.train, self.honours)
            else:
                self.train()
            self.collector.note_update()

    def _run_compiled(
        self, compiled: CompiledUpdates, callback: BaseCallback, total: int, iteration: int, log_interval: int | None
    ) -> int:
        """Make many updates in compiled code, at most up to the next log line. Return the new iteration."""
        until_log = math.inf if log_interval is None else log_interval - iteration % log_interval
        if not (figures := compiled.run(callback, self.rollout_buffer, self.num_timesteps, total, until_log)):
            return iteration
        count = len(figures["train/n_updates"])
        self._update_current_progress_remaining(self.num_timesteps, total)
        if count == until_log:  # As in stock, a line shows the figures of the update before.
            if count > 1:
                logs.record(self.logger, {key: values[-2].item() for key, values in figures.items()})
            self.dump_logs(iteration + count)
        self._update_learning_rate(self.policy.optimizer)
        logs.record(self.logger, {key: values[-1].item() for key, values in figures.items()})
        for member in occasional_in(callback):
            member.on_unseen_updates({key: values[:-1] for key, values in figures.items()})
        return iteration + count

    def collect_rollouts(
        self, env: VecEnv, callback: BaseCallback, rollout_buffer: RolloutBuffer, n_rollout_steps: int
    ) -> bool:
        """Fill ``rollout_buffer`` and compute its targets. Return ``False`` if the callback asked to stop."""
        if self.collector.env is not env:
            self._attach_collector(env)
        return self.collector.collect(callback, rollout_buffer, n_rollout_steps)  # type: ignore[arg-type]

    def train(self) -> None:
        """Make one update from the rollout in ``rollout_buffer``."""
        self._update_learning_rate(self.policy.optimizer)
        logs.record(self.logger, self.learner.update(self.rollout_buffer, self._progress()))

    def log_episodes(self, infos: list[dict[str, Any]], dones: Any) -> None:
        """Count the episodes in ``infos`` towards ``rollout/ep_rew_mean``."""
        self._update_info_buffer(infos, dones)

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

        :param observation: As the environment returns it.
        :param state: The state that the last call returned; ``None`` for an empty one.
        :param episode_start: Which environments have begun a new episode, and so start from an empty state.
        :param deterministic: Take the likeliest action.
        :param action_masks: Which actions are allowed, as the environment's ``action_masks()`` gives them.
        """
        return self._predictor.predict(observation, state, episode_start, deterministic, action_masks, self.n_envs)

    def set_env(self, env: Any, force_reset: bool = True) -> None:
        """Train on ``env`` from now on. It needs the same spaces and size, and gets ``VecNormalize``'s statistics."""
        env = with_statistics(self._as_vec_env(env, self.verbose), self._vec_normalize_env)
        refuse_normalizing_twice(self.settings, env)
        super().set_env(env, force_reset)

    def set_random_seed(self, seed: int | None = None) -> None:
        """Seed the global generators, the environments and the model's own stream of actions."""
        super().set_random_seed(None if seed is None else int(seed))
        if seed is not None and "collector" in vars(self):
            self.collector.noise = Noise(int(seed))

    # Files

    def save(
        self, path: PathOrFile, exclude: Iterable[str] | None = None, include: Iterable[str] | None = None
    ) -> None:
        """Save the model, with ``VecNormalize``'s statistics. If that fails, an earlier file is left as it was."""
        with atomic_file(path) as file:
            self._write(file, exclude or (), include or (), evaluations.score_for(path, self._evaluations))

    def save_checkpoint(self, path: PathOrFile) -> None:
        """
        Save the whole state of the run, so that :meth:`load_checkpoint` goes on from it exactly.

        Called by a callback during a rollout, it waits for that rollout's update.
        """
        if self.until_learn_ends and self.collector.awaits_update:
            return self.collector.after_update(partial(self.save_checkpoint, path))
        state = run.capture(self, self._episodes_state)
        with atomic_file(path) as file:
            self._write(file, (), (), {})
            run.append(file, state)

    @classmethod
    def load(  # type: ignore[override]
        cls,
        path: PathOrFile,
        env: Any = None,
        device: th.device | str = "auto",
        custom_objects: dict[str, Any] | None = None,
        print_system_info: bool = False,
        force_reset: bool = True,
        **kwargs: Any,
    ) -> Self:
        """
        Load a file of ours or of stock ``A2C``'s. It holds pickles, so load only files that you trust.

        :param path: A path, with or without ``.zip``, or an open file.
        :param env: The environment to train on. It gets the saved ``VecNormalize`` statistics, if there are any.
        :param device: As in the constructor.
        :param custom_objects: Values to use in place of saved ones, which are then not unpickled.
        :param print_system_info: Print the library versions, here and in the file.
        :param force_reset: Begin new episodes at the next ``learn()``.
        :param kwargs: Constructor arguments to change.
        """
        archive = Archive(path)
        model = loading.read(cls, super().load, archive, device, custom_objects or {}, kwargs, print_system_info)
        if env is not None:
            model._attach(env, force_reset)  # noqa: SLF001
        loading.warn_of_missing_statistics(archive, model)
        return model

    @classmethod
    def load_checkpoint(
        cls,
        path: PathOrFile,
        env: Any,
        device: th.device | str = "auto",
        custom_objects: dict[str, Any] | None = None,
        **kwargs: Any,
    ) -> Self:
        """
        Take up a run; ``learn(remaining, reset_num_timesteps=False)`` then goes on. The rest is as in :meth:`load`.

        :param env: Built as the run's was. If its state cannot be restored, a warning says that new episodes begin.
        """
        archive = Archive(path)
        run.refuse_unless_resumable(archive, kwargs)
        model = loading.read(cls, super().load, archive, device, custom_objects or {}, kwargs, exact=True)
        model._attach(env, force_reset=True, overwrite_statistics=True)  # noqa: SLF001
        run.restore(archive, model)
        return model

    def _write(self, file: BinaryIO, exclude: Iterable[str], include: Iterable[str], notes: dict[str, Any]) -> None:
        left_out = {*exclude, *self._excluded_save_params()} - {*include}
        saving.write(self, file, left_out, *self._get_torch_save_params(), self._progress(), notes)

    def _attach(self, env: Any, force_reset: bool, overwrite_statistics: bool = False) -> None:
        """Give a model that has just been loaded its environment, which may have another size."""
        env = with_statistics(self._as_vec_env(env, self.verbose), self._vec_normalize_env, overwrite_statistics)
        force_reset |= env.num_envs != self.n_envs
        self.n_envs = env.num_envs
        super().set_env(env, force_reset)
        if self.seed is not None:
            env.seed(int(self.seed))
        self.rollout_buffer = assembly.checked_buffer(self)
        self.engines.current()

    def _episodes_state(self) -> dict[str, Any]:
        return run.episodes_state(self)

    def _excluded_save_params(self) -> list[str]:
        parts = ["settings", "engines", "collector", "learner", "_predictor", "lr_schedule"]
        return [*super()._excluded_save_params(), *parts, "until_learn_ends", "_evaluations"]

    # Building the parts, and keeping them in step with the attributes

    def _setup_model(self) -> None:
        loading_onto = vars(self).pop(loading.DEVICE, None)
        self.settings, inherited = assembly.settings_in(self, loading_onto), Forwarded.values_of(self)
        self._setup_lr_schedule()
        self.set_random_seed(self.seed)
        self.policy, self.device = assembly.policy_and_device(self, loading_onto)
        self.rollout_buffer = assembly.checked_buffer(self)
        self.engines = EngineSelector(self.policy, self.settings.engine, self.settings.use_masking, self.verbose)
        # After the policy, so that torch's seed alone gives stock's first weights, and then the same run.
        seed = th.randint(2**62, ()) if self.seed is None else self.seed
        self.collector, self.learner = Collector(self.engines, Noise(int(seed))), Learner(self.engines, self.settings)
        self._predictor = Predictor(self.learner)
        for name, value in inherited.items():
            setattr(self, name, value)
        if not loading_onto:  # Loading the optimizer's state would undo an engine's work.
            self.engines.current()

    def change_setting(self, name: str, value: Any) -> None:
        """What ``model.gamma = 0.9`` does: check a setting, and hand it to the parts that use it."""
        if "learner" in vars(self):
            assembly.hand_to_parts(self, name, value)
        vars(self)[name] = value

    def _as_vec_env(self, env: Any, verbose: int) -> VecEnv:
        return self._wrap_env(maybe_make_env(env, verbose), verbose)

    @staticmethod
    def wrap_env(env: Any, verbose: int = 0, monitor_wrapper: bool = True) -> VecEnv:
        """An environment, a ``VectorEnv`` or a ``VecEnv`` as the ``VecEnv`` that a model would train on."""
        env = VectorEnvAdapter(env) if is_vector_env(env) else env
        refuse_unsupported(env.observation_space, env.action_space)
        if not is_vecenv_wrapped(env, VecTransposeImage):
            refuse_mixed_images(env.observation_space)
        if is_compilable(env) and not is_wrapped(env, Monitor):  # A Monitor that the user holds must see each step.
            env = CompiledVecEnv([lambda: env])
        return OnPolicyAlgorithm._wrap_env(env, verbose, monitor_wrapper)  # noqa: SLF001

    _wrap_env = wrap_env

    # The steps of learn()

    def _setup_learn(
        self,
        total_timesteps: int,
        callback: MaybeCallback = None,
        reset_num_timesteps: bool = True,
        tb_log_name: str = "run",
        progress_bar: bool = False,
    ) -> tuple[int, BaseCallback]:
        """Stock's, but the collector resets the environments, and a run that goes on keeps its logs and best model."""
        total_timesteps = start_counting(self, total_timesteps, reset_num_timesteps)
        self._prepare_envs()
        if not self._custom_logger:
            self._logger, self._tensorboard_run = logs.open_logger(self, tb_log_name, self._tensorboard_run)
        callback = self._init_callback(callback, progress_bar)
        earlier, self._evaluations = self._evaluations, evaluations_in(callback, self.settings.use_masking)
        for evaluation in self._evaluations:
            evaluations.take_up(evaluation, self.num_timesteps, is_resumed=not earlier)
        return total_timesteps, callback

    def _prepare_envs(self) -> None:
        assert self.env is not None
        self._attach_collector(self.env)
        if self._last_obs is None:
            self.collector.reset()
            normalizer = self.get_vec_normalize_env()
            self._last_original_obs = None if normalizer is None else normalizer.get_original_obs()

    def _attach_collector(self, env: VecEnv) -> None:
        self.collector.attach(env, self, log_every_step=bool(overridden(self, A2CVariant, "_update_info_buffer")))
        if self.until_learn_ends:
            self.until_learn_ends.callback(self.collector.detach)

    def _progress(self) -> Progress:
        return Progress(self._current_progress_remaining, self.num_timesteps)

    def _setup_lr_schedule(self) -> None:
        vars(self)["lr_schedule"] = as_schedule(self.learning_rate)

    def _update_current_progress_remaining(self, num_timesteps: int, total_timesteps: int) -> None:
        self._current_progress_remaining = Progress.at(num_timesteps, total_timesteps).remaining

    def _update_learning_rate(self, optimizers: list[th.optim.Optimizer] | th.optim.Optimizer) -> None:
        rate = self._progress().value("learning_rate", self.lr_schedule)
        self.logger.record("train/learning_rate", rate)
        for optimizer in optimizers if isinstance(optimizers, list) else [optimizers]:
            update_learning_rate(optimizer, rate)
