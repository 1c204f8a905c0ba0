"""The algorithm as SB3 knows it. It hands the work to a collector, a learner and an engine."""

import inspect
import time
from collections import deque
from collections.abc import Iterable
from contextlib import ExitStack
from dataclasses import replace
from functools import cache
from operator import attrgetter
from pathlib import Path
from typing import Any, BinaryIO, ClassVar, Self

import numpy as np
import torch as th
from sb3_contrib import RecurrentPPO
from stable_baselines3 import A2C
from stable_baselines3.common.base_class import maybe_make_env
from stable_baselines3.common.buffers import RolloutBuffer
from stable_baselines3.common.callbacks import BaseCallback, EvalCallback
from stable_baselines3.common.on_policy_algorithm import OnPolicyAlgorithm
from stable_baselines3.common.policies import ActorCriticPolicy, BasePolicy
from stable_baselines3.common.save_util import save_to_zip_file
from stable_baselines3.common.type_aliases import MaybeCallback
from stable_baselines3.common.utils import get_device
from stable_baselines3.common.vec_env import VecEnv

from sb3_a2c_variants.buffer import VariantBuffer
from sb3_a2c_variants.common.overrides import overridden
from sb3_a2c_variants.common.rules import NONE, number, refuse_unknown_arguments, whole
from sb3_a2c_variants.common.spaces import refuse_unsupported
from sb3_a2c_variants.compat.sb3 import Forwarded
from sb3_a2c_variants.engines import EngineSelector
from sb3_a2c_variants.engines.noise import Noise
from sb3_a2c_variants.envs import VectorEnvAdapter, is_vector_env
from sb3_a2c_variants.envs.statistics import made_usable, to_store, with_statistics
from sb3_a2c_variants.persistence import evaluations, loading, run, saving
from sb3_a2c_variants.persistence.archive import OUR_KEY, Archive, PathOrFile, atomic_file
from sb3_a2c_variants.presets.loading import Preset
from sb3_a2c_variants.presets.models import from_preset
from sb3_a2c_variants.schedules import ScheduleLike, as_schedule
from sb3_a2c_variants.training import building, logs
from sb3_a2c_variants.training.callbacks import Locals, evaluations_in, listens
from sb3_a2c_variants.training.collector import Collector, Phase
from sb3_a2c_variants.training.conflicts import refuse_conflicts, refuse_normalizing_twice
from sb3_a2c_variants.training.learner import Learner
from sb3_a2c_variants.training.predictor import Predictor
from sb3_a2c_variants.training.settings import NO_ATTRIBUTE, Progress, Settings, Watched, takes_settings

STEPS = number("a number", lambda value: value == value)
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
        self._postponed_checkpoints: list[PathOrFile] = []
        if _init_setup_model:
            self._setup_model()

    @classmethod
    @cache
    def argument_names(cls) -> frozenset[str]:
        """Every keyword that the constructor takes."""
        constructors = [vars(each).get("__init__") for each in cls.__mro__ if issubclass(each, A2CVariant)]
        parameters = [each for it in filter(None, constructors) for each in inspect.signature(it).parameters.values()]
        return frozenset(each.name for each in parameters if "VAR" not in each.kind.name) - {"self"}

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
        STEPS.check(total_timesteps=total_timesteps)
        (NONE | whole(1)).check(log_interval=log_interval)
        if self.env is None:
            raise ValueError("The model has no environment. Pass env= to load(), or call set_env().")
        refuse_conflicts(self.settings, self.policy, self.env, self.rollout_buffer)
        self.engines.current()
        with ExitStack() as self.until_learn_ends:
            self.until_learn_ends.callback(setattr, self, "until_learn_ends", None)
            # Ctrl-C on the way into or out of a no_grad() would leave autograd off for the whole process.
            self.until_learn_ends.callback(th.set_grad_enabled, th.is_grad_enabled())
            total_timesteps, callback = self._setup_learn(
                total_timesteps, callback, reset_num_timesteps, tb_log_name, progress_bar
            )
            names = self._locals_class({**locals(), "iteration": 0})
            callback.on_training_start(names, globals())  # type: ignore[arg-type]
            names.note_holders(callback)
            try:
                self._run(total_timesteps, callback, log_interval)
            finally:
                self.engines.watching = True
                self._end_iteration()
            callback.on_training_end()
        return self

    def _run(self, total_timesteps: int, callback: BaseCallback, log_interval: int | None) -> None:
        assert self.env is not None and self.until_learn_ends is not None
        self.until_learn_ends.enter_context(self.engines.current().tuned_for(self.n_steps * self.n_envs))
        hooks = ("train", "collect_rollouts", "dump_logs", "_update_learning_rate")
        own_method = overridden(self, A2CVariant, *hooks)
        self.engines.watching = listens(callback) or own_method is not None
        iteration = 0
        while self.num_timesteps < total_timesteps or self.collector.can_go_on(self.rollout_buffer, self.settings):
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
            self._end_iteration()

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
        if self.until_learn_ends and self.collector.phase in (Phase.COLLECTING, Phase.COMPLETE):
            self._postponed_checkpoints.append(path)
            return
        run.refuse_divergence(self.policy, self.num_timesteps)
        state = run.capture(self.collector.noise, self.device, self._episodes_state)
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
        model = cls._read(archive, device, custom_objects or {}, kwargs, print_system_info)
        if env is not None:
            model._attach(env, force_reset)  # noqa: SLF001
        loading.warn_of_missing_statistics(archive, model.get_vec_normalize_env(), has_env=model.env is not None)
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
        model = cls._read(archive, device, custom_objects or {}, kwargs, exact=True)
        model._attach(env, force_reset=True, overwrite_statistics=True)  # noqa: SLF001
        run.restore(archive, model.env, model.collector, model.rollout_buffer, model.device)  # type: ignore[arg-type]
        return model

    def _write(self, file: BinaryIO, exclude: Iterable[str], include: Iterable[str], notes: dict[str, Any]) -> None:
        state_dicts, variables = self._get_torch_save_params()
        left_out = {*exclude, *self._excluded_save_params()} - {*include}
        left_out |= {name.partition(".")[0] for name in state_dicts + variables}
        everything = vars(self) | Forwarded.values_of(self) | {saving.NORMALIZATION: to_store(self._vec_normalize_env)}
        attributes = {name: value for name, value in everything.items() if name not in left_out}
        with saving.naming_what_fails(attributes):
            data = saving.tables(attributes, self.argument_names(), self.learner, self._progress(), notes)
            tensors = {name: attrgetter(name)(self) for name in variables}
            save_to_zip_file(file, data, self.get_parameters(), tensors)  # type: ignore[arg-type]

    @classmethod
    def _read(
        cls,
        archive: Archive,
        device: th.device | str,
        custom_objects: dict[str, Any],
        overrides: dict[str, Any],
        print_system_info: bool = False,
        exact: bool = False,
    ) -> Self:
        known = cls.argument_names() - {"policy", "env", "device", "_init_setup_model"}
        refuse_unknown_arguments(overrides, known, f"{cls.__name__}.load")
        Settings.check(device=device)
        attributes = loading.attributes_of(archive, cls.settings_class, known, custom_objects, overrides, exact)
        normalization = attributes.pop(saving.NORMALIZATION, None)
        # SB3 takes custom_objects for the keys of its table, and keywords for any other.
        others = {name: value for name, value in attributes.items() if name not in archive.data}
        model = super().load(
            archive.content,
            device="cpu" if device == "auto" else device,
            custom_objects=attributes | {OUR_KEY: None},
            print_system_info=print_system_info,
            **others | {"_loading_onto": device},
        )
        vars(model).pop(OUR_KEY, None)
        model.learner.load_state_dict(model.learner.state_dict() | loading.learner_state(archive, model.ent_coef))
        model._vec_normalize_env = model._vec_normalize_env or made_usable(normalization)  # noqa: SLF001
        return model

    def _attach(self, env: Any, force_reset: bool, overwrite_statistics: bool = False) -> None:
        """Give a model that has just been loaded its environment, which may have another size."""
        env = with_statistics(self._as_vec_env(env, self.verbose), self._vec_normalize_env, overwrite_statistics)
        force_reset |= env.num_envs != self.n_envs
        self.n_envs = env.num_envs
        super().set_env(env, force_reset)
        if self.seed is not None:
            env.seed(int(self.seed))
        self.rollout_buffer = self._new_buffer()
        refuse_conflicts(self.settings, self.policy, env, self.rollout_buffer)
        self.engines.current()

    def _episodes_state(self) -> dict[str, Any]:
        return run.episodes_state(self.env, self.collector, self.rollout_buffer, self.num_timesteps)

    def _excluded_save_params(self) -> list[str]:
        parts = ["settings", "engines", "collector", "learner", "_predictor", "lr_schedule"]
        of_one_call = ["until_learn_ends", "_evaluations", "_postponed_checkpoints"]
        return [*super()._excluded_save_params(), *parts, *of_one_call]

    # Building the parts, and keeping them in step with the attributes

    def _setup_model(self) -> None:
        # SB3's load has put the saved settings straight into the attributes.
        loading_onto = vars(self).pop("_loading_onto", None)
        attributes = {name: value for name, value in vars(self).items() if name in self.settings.rules()}
        self.settings = replace(self.settings, **attributes | {"device": loading_onto or self.settings.device})
        inherited = Forwarded.values_of(self)
        self._setup_lr_schedule()
        self.set_random_seed(self.seed)
        spaces = self.observation_space, self.action_space
        policy = building.make_policy(self.policy_class, self.settings, *spaces, self.lr_schedule, bool(loading_onto))
        stays_on_cpu = self.settings.device == "auto" and building.is_faster_on_cpu(policy, self.settings, self.n_envs)
        self.device = get_device("cpu" if stays_on_cpu else loading_onto or self.device)
        self.policy, self.rollout_buffer = policy.to(self.device), self._new_buffer()
        refuse_conflicts(self.settings, self.policy, self.env, self.rollout_buffer)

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
            if name == "policy":
                self.engines.policy = value
            else:  # Setting lr_schedule is SB3's way of changing the rate.
                self._configure(self.settings.changed("learning_rate" if name == "lr_schedule" else name, value))
            if name == "learning_rate":
                vars(self)["lr_schedule"] = as_schedule(value)
            elif name in ("gamma", "gae_lambda", "bootstrap_steps"):
                setattr(self.rollout_buffer, name, value)
        vars(self)[name] = value

    def _configure(self, settings: Settings) -> None:
        if self.until_learn_ends:  # Between calls, settings may conflict on their way to a sound state.
            refuse_conflicts(settings, self.policy, self.env, self.rollout_buffer)
        self.engines.configure(settings.engine, settings.use_masking)
        self.learner.configure(settings)
        self.settings = settings

    def _new_buffer(self) -> VariantBuffer:
        return building.make_buffer(self.settings, self.observation_space, self.action_space, self.n_envs, self.device)

    def _as_vec_env(self, env: Any, verbose: int) -> VecEnv:
        return self._wrap_env(maybe_make_env(env, verbose), verbose)

    @staticmethod
    def wrap_env(env: Any, verbose: int = 0, monitor_wrapper: bool = True) -> VecEnv:
        """An environment, a ``VectorEnv`` or a ``VecEnv`` as the ``VecEnv`` that a model would train on."""
        env = VectorEnvAdapter(env) if is_vector_env(env) else env
        refuse_unsupported(env.observation_space, env.action_space)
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
        self.start_time = time.time_ns()
        if reset_num_timesteps:
            self.num_timesteps, self._last_obs, self.ep_info_buffer, self.ep_success_buffer = 0, None, None, None
        self.ep_info_buffer = deque(self.ep_info_buffer or (), int(self._stats_window_size))
        self.ep_success_buffer = deque(self.ep_success_buffer or (), int(self._stats_window_size))
        self._num_timesteps_at_start, self._total_timesteps = self.num_timesteps, self.num_timesteps + total_timesteps
        self._prepare_envs()
        goes_on = self.num_timesteps > 0
        if not self._custom_logger:
            own_run = self._tensorboard_run
            self._logger = logs.open_logger(self.verbose, self.tensorboard_log, tb_log_name, goes_on, own_run)
            self._tensorboard_run = self.tensorboard_log and Path(str(self.logger.dir)).name
        callback = self._init_callback(callback, progress_bar)
        self._evaluations = evaluations_in(callback, self.settings.use_masking)
        for evaluation in self._evaluations if goes_on else ():
            evaluations.take_up(evaluation, self.num_timesteps)
        return self._total_timesteps, callback

    def _prepare_envs(self) -> None:
        assert self.env is not None
        self._attach_collector(self.env)
        if self._last_obs is None:
            self.collector.reset()
            self._last_original_obs = self._vec_normalize_env and self._vec_normalize_env.get_original_obs()

    def _attach_collector(self, env: VecEnv) -> None:
        self.collector.attach(env, self, log_every_step=bool(overridden(self, A2CVariant, "_update_info_buffer")))
        if self.until_learn_ends:
            self.until_learn_ends.callback(self.collector.detach)

    def _end_iteration(self) -> None:
        self.collector.note_update()
        while self._postponed_checkpoints:
            self.save_checkpoint(self._postponed_checkpoints.pop(0))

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
            for group in optimizer.param_groups:
                group["lr"] = rate
