"""The A3C algorithm: its arguments, and its workers' place in an SB3 model."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, ClassVar, Self

from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.policies import ActorCriticPolicy
from stable_baselines3.common.vec_env import VecEnv

from sb3_a2c_variants.a2c import A2CVariant
from sb3_a2c_variants.a3c.environments import FUNCTION_FORM, put_together, take_apart
from sb3_a2c_variants.a3c.patches import refuse_changed_buffer, refuse_own_methods, refuse_patched_policy
from sb3_a2c_variants.a3c.pool import WorkerPool
from sb3_a2c_variants.a3c.pool_env import PoolEnv, reached_through
from sb3_a2c_variants.a3c.recording import ReplayedLocals
from sb3_a2c_variants.a3c.supervisor import Supervisor
from sb3_a2c_variants.common.rules import FLAG, NONE, POSITIVE, one_of, whole
from sb3_a2c_variants.common.system import usable_cores
from sb3_a2c_variants.envs import is_vector_env
from sb3_a2c_variants.envs.state import NotRestorable
from sb3_a2c_variants.training.settings import Settings, argument, takes_settings

DEFAULT_WORKERS = 4


@dataclass(frozen=True, kw_only=True)
class A3CSettings(Settings):
    n_workers: int | None = argument(
        NONE | whole(1),
        "By default one for each environment of a ``VecEnv`` or function of a list, and otherwise 4. "
        "With processes, the default is at most one for each core.",
        None,
    )
    backend: str = argument(
        one_of("thread", "process"),
        '``"thread"``, or ``"process"`` for environments that spend their time in Python.',
        "thread",
    )
    vtrace: bool = argument(
        FLAG,
        "Compute each gradient on the newest weights, and correct for the older ones that acted.",
        False,
        acts_in="rollout",
    )
    max_worker_restarts: int = argument(
        whole(0), "How often in one ``learn()`` each worker may get a new environment for one that failed.", 0
    )
    silence_warning: float = argument(
        POSITIVE,
        "Warn of a worker that has finished no rollout for this many seconds. Once the steps are done, ``learn()`` "
        "waits no longer for such a worker.",
        60.0,
    )


@takes_settings
class A3C(A2CVariant):
    """
    Asynchronous Advantage Actor Critic (Mnih et al. 2016). It takes every argument of :class:`A2CVariant`.

    Each worker collects on its own environments and applies its gradient to shared weights, waiting for no other's
    rollout. A run with several workers is not repeatable.

    :param policy: As for :class:`A2CVariant`.
    :param env: An id; a function that makes an environment or a ``VecEnv``, or a list with one for each worker;
        one environment, copied for each worker; or a ``VecEnv``, shared out among them.
    """

    settings_class: ClassVar[type[Settings]] = A3CSettings
    settings: A3CSettings
    n_workers: int | None
    backend: str

    _locals_class = ReplayedLocals
    _pool: WorkerPool | None = None
    _supervisor: Supervisor | None = None

    def __init__(self, policy: str | type[ActorCriticPolicy], env: Any, *args: Any, **kwargs: Any) -> None:
        refuse_own_methods(self)
        with self._changing_pool():
            super().__init__(policy, env, *args, **kwargs)

    @property
    def trained_timesteps(self) -> int:
        """In a callback, the steps that ``policy`` has learnt from. Outside ``learn()``, ``num_timesteps``."""
        return self.num_timesteps if self._supervisor is None else self._supervisor.store.steps

    def close(self) -> None:
        """End the workers and close the environments that they made. A ``VecEnv`` that was passed in stays open."""
        if self._pool is not None:
            self._pool.shut_down()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: Any) -> None:
        self.close()

    def set_env(self, env: Any, force_reset: bool = True) -> None:
        """Train on ``env``, in any of the constructor's forms, from now on. It needs the same spaces and size."""
        if self.n_workers is None and not (isinstance(env, VecEnv | list | tuple) or is_vector_env(env)):
            self.n_workers = self.n_envs
        with self._changing_pool():
            super().set_env(env, force_reset)

    def _attach(self, env: Any, *args: Any, **kwargs: Any) -> None:
        size = len(env) if isinstance(env, list | tuple) else getattr(env, "num_envs", None)
        if self.n_workers and size:  # The saved run may have had more workers than there are environments now.
            self.n_workers = min(self.n_workers, size)
        with self._changing_pool():
            super()._attach(env, *args, **kwargs)

    @contextmanager
    def _changing_pool(self) -> Iterator[None]:
        """If the new environments are refused, the model keeps its own, whose workers start again when needed."""
        earlier = self._pool
        self.close()  # Its environments may hold ports that the new ones need.
        try:
            yield
        except BaseException:
            self.close()
            self._pool = earlier
            raise
        if self._pool is not None:
            self.n_workers, self.backend = self._pool.size, self._pool.backend

    def _as_vec_env(self, env: Any, verbose: int) -> VecEnv:
        if isinstance(env, VecEnv) or is_vector_env(env):
            env = self._wrap_env(env, verbose)
            self._pool = self._pool_for(take_apart(env)[0])
            return env
        self._pool = self._new_pool(env, len(env) if isinstance(env, list | tuple) else DEFAULT_WORKERS)
        return put_together(PoolEnv(self._pool), self._pool.first.wrappers)

    def _pool_for(self, base: VecEnv) -> WorkerPool:
        if isinstance(base, PoolEnv):
            return base.pool
        if self.settings.max_worker_restarts:
            raise ValueError(f"max_worker_restarts needs a way to make new environments. {FUNCTION_FORM}")
        return self._new_pool(base, base.num_envs)

    def _new_pool(self, env: Any, default_size: int) -> WorkerPool:
        backend = self.settings.backend
        size = min(default_size, usable_cores()) if backend == "process" else default_size
        return WorkerPool(env, self.settings.n_workers or size, backend)

    def _prepare_envs(self) -> None:
        assert self.env is not None and self.until_learn_ends is not None
        refuse_own_methods(self)
        base, wanted = take_apart(self.env)[0], (self.n_workers, self.backend)
        pool = base.pool if isinstance(base, PoolEnv) else self._pool
        assert pool is not None
        if isinstance(base, PoolEnv) and wanted != (pool.size, pool.backend):
            raise ValueError(
                "The environments live in the workers. After changing n_workers or backend, call set_env()."
            )
        if isinstance(base, PoolEnv) or (base is pool.env and wanted == (pool.size, pool.backend)):
            pool.follow_changes()
        else:
            with self._changing_pool():
                pool = self._pool = self._pool_for(base)
        self._pool = pool
        pool.start()
        self.until_learn_ends.enter_context(pool.watching_originals())
        if base is pool.env and not pool.shares.is_whole:
            self.until_learn_ends.enter_context(reached_through(pool))

    def _run(self, total_timesteps: int, callback: BaseCallback, log_interval: int | None) -> None:
        def note_progress() -> None:
            self._update_current_progress_remaining(self.num_timesteps, total_timesteps)

        assert self._pool is not None
        refuse_patched_policy(self.policy)
        refuse_changed_buffer(self)
        self.policy.set_training_mode(False)
        self.policy.zero_grad()  # Gradients come from the workers only for a callback that may read them.
        self._supervisor = Supervisor(self, self._pool, callback, total_timesteps, log_interval, note_progress)
        try:
            self._supervisor.run()
        finally:
            del self._supervisor

    def _write(self, *args: Any) -> None:
        """A file counts the steps that its weights have learnt from, and not the rollout that a callback is shown."""
        shown, self.num_timesteps = self.num_timesteps, self.trained_timesteps
        try:
            super()._write(*args)
        finally:
            self.num_timesteps = shown

    def _episodes_state(self) -> dict[str, Any]:
        raise NotRestorable("A3C's workers are in the middle of their rollouts at any moment")

    def _excluded_save_params(self) -> list[str]:
        return [*super()._excluded_save_params(), "_pool", "_supervisor"]
