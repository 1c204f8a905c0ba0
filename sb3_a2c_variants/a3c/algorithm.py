"""The A3C algorithm: its arguments, and its workers' place in an SB3 model."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from typing import Any, Self

from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.policies import ActorCriticPolicy
from stable_baselines3.common.vec_env import DummyVecEnv, SubprocVecEnv, VecEnv

from sb3_a2c_variants import arguments
from sb3_a2c_variants.a2c import A2CVariant
from sb3_a2c_variants.a3c import sharing_out
from sb3_a2c_variants.a3c.recording import ReplayedLocals
from sb3_a2c_variants.a3c.supervisor import Supervisor
from sb3_a2c_variants.a3c.team import Team
from sb3_a2c_variants.a3c.worker_envs import WorkerEnvs, reached_through, steps_refused
from sb3_a2c_variants.common.overrides import overridden
from sb3_a2c_variants.common.system import usable_cores
from sb3_a2c_variants.envs import is_vector_env
from sb3_a2c_variants.envs.state import NotRestorable

DEFAULT_WORKERS = 4
# The workers get parts of these, and never step the user's object itself.
DIVISIBLE = (DummyVecEnv, SubprocVecEnv)


class A3C(A2CVariant):
    """
    Asynchronous Advantage Actor Critic (Mnih et al. 2016). It takes every argument of :class:`A2CVariant`.

    Each worker collects on its own environments and applies its gradient to shared weights, waiting for no other's
    rollout. A run with several workers is not repeatable.

    :param env: An id; a function that makes an environment or a ``VecEnv``, or a list with one for each worker;
        one environment, copied for each worker; or a ``VecEnv``, shared out among them.
    :param n_workers: By default one for each environment of a ``VecEnv`` or function of a list. Otherwise 4,
        or with processes one for each core if that is fewer.
    :param backend: ``"thread"``, or ``"process"`` for environments that spend their time in Python.
    :param vtrace: Compute each gradient on the newest weights, and correct for the older ones that acted.
    :param max_worker_restarts: How often in one ``learn()`` each worker may get a new environment for one that failed.
    :param silence_warning: Warn of a worker that has finished no rollout for this many seconds.
        Once the steps are done, ``learn()`` waits no longer for such a worker.
    """

    _locals_class = ReplayedLocals
    _team: Team | None = None

    def __init__(
        self,
        policy: str | type[ActorCriticPolicy],
        env: Any,
        *args: Any,
        n_workers: int | None = None,
        backend: str = "thread",
        vtrace: bool = False,
        max_worker_restarts: int = 0,
        silence_warning: float = 60.0,
        **kwargs: Any,
    ) -> None:
        own = {name: value for name, value in locals().items() if name in arguments.RULES}
        arguments.check(**own)
        if method := overridden(self, A2CVariant, "train", "collect_rollouts"):
            raise TypeError(
                f"A3C's workers would not call this class's {method}(). Use a rollout_buffer_class instead."
            )
        self.n_workers: Any = n_workers
        self.backend, self.vtrace = backend, vtrace
        self.max_worker_restarts, self.silence_warning = max_worker_restarts, silence_warning
        try:
            super().__init__(policy, env, *args, **kwargs)
        except BaseException:
            self.close()
            raise

    def close(self) -> None:
        """End the workers and close the environments that they made. A ``VecEnv`` that was passed in stays open."""
        if self._team is not None:
            self._team.shut_down()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: Any) -> None:
        self.close()

    def set_env(self, env: Any, force_reset: bool = True) -> None:
        """Train on ``env``, in any of the constructor's forms, from now on. It needs the same spaces and size."""
        with self._changing_team():
            if not (isinstance(env, VecEnv | list | tuple) or is_vector_env(env)):
                self._settle_workers(self.n_envs)
            super().set_env(env, force_reset)

    def _attach(self, env: Any, *args: Any, **kwargs: Any) -> None:
        size = len(env) if isinstance(env, list | tuple) else getattr(env, "num_envs", None)
        if self.n_workers and size:  # The saved run may have had more workers than there are environments now.
            self.n_workers = min(self.n_workers, size)
        with self._changing_team():
            super()._attach(env, *args, **kwargs)

    @contextmanager
    def _changing_team(self) -> Iterator[None]:
        """If the new environments are refused, the model keeps its own, whose workers start again when needed."""
        earlier = self._team, self.n_workers, self.backend
        self.close()  # Its environments may hold ports that the new ones need.
        try:
            yield
        except BaseException:
            self.close()
            self._team, self.n_workers, self.backend = earlier
            raise

    def _as_vec_env(self, env: Any, verbose: int) -> VecEnv:
        if isinstance(env, VecEnv) or is_vector_env(env):
            env = self._wrap_env(env, verbose)
            self._team = self._team_for(env)
            return env
        if isinstance(env, list | tuple):
            self._settle_workers(len(env))
            functions = env
        else:
            functions = sharing_out.as_functions(env, self._settle_workers(DEFAULT_WORKERS))
        self._team = Team(sharing_out.function_makers(functions, self.n_workers), self.backend)
        return sharing_out.put_together(WorkerEnvs(self._team), self._team.first.wrappers)

    def _settle_workers(self, default: int) -> int:
        if self.n_workers is None:
            self.n_workers = min(default, usable_cores()) if self.backend == "process" else default
        return self.n_workers

    def _team_for(self, env: VecEnv) -> Team:
        """The workers for a ``VecEnv``. They start when they are first needed."""
        base = sharing_out.take_apart(env)[0]
        if isinstance(base, WorkerEnvs):
            self.n_workers, self.backend = len(base.team.makers), base.team.backend
            return base.team
        if self.max_worker_restarts:
            raise ValueError(f"max_worker_restarts needs a way to make new environments. {sharing_out.FUNCTION_FORM}")
        in_processes = self.backend == "process"
        makers = sharing_out.part_makers(base, self._settle_workers(env.num_envs), in_processes)
        return Team(makers, self.backend, lender=None if in_processes else base)

    def _prepare_envs(self) -> None:
        assert self.env is not None and self._team is not None
        wanted = self.n_workers, self.backend
        present = self._team_for(self.env)
        if wanted != (self.n_workers, self.backend):
            raise ValueError(
                "The environments live in the workers. After changing n_workers or backend, call set_env()."
            )
        base = sharing_out.take_apart(self.env)[0]
        # The user may have changed the environments, or what the workers' processes have copied.
        if present.fingerprint != self._team.fingerprint:
            self.close()
            self._team = present
        self._team.start()
        if type(base) in DIVISIBLE:
            self._after_learn.enter_context(reached_through(self._team, base))

    def _run(self, total_timesteps: int, callback: BaseCallback, log_interval: int | None) -> None:
        assert self.env is not None and self._team is not None
        self._current_engine()  # A callback may have changed the policy at the start.
        base = sharing_out.take_apart(self.env)[0]
        with steps_refused(base) if type(base) in (*DIVISIBLE, WorkerEnvs) else nullcontext():
            Supervisor(self, self._team, callback, log_interval).run()

    def _env_state(self) -> list[bytes]:
        raise NotRestorable("A3C's workers are in the middle of their rollouts at any moment")

    def _excluded_save_params(self) -> list[str]:
        return [*super()._excluded_save_params(), "_team"]
