"""The loop that fills a rollout buffer. ``A2CVariant`` and every A3C worker run this one."""

from collections.abc import Callable
from enum import Enum, auto
from typing import Any, Protocol

import numpy as np
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.vec_env import VecEnv

from sb3_a2c_variants.buffer import Memory, VariantBuffer
from sb3_a2c_variants.common.errors import Divergence
from sb3_a2c_variants.common.kernels import all_finite
from sb3_a2c_variants.common.spaces import Observations, checked_masks, choice_bounds, map_parts, parts, stack
from sb3_a2c_variants.engines import Engine, EngineSelector
from sb3_a2c_variants.engines.noise import Noise
from sb3_a2c_variants.engines.numba.engine import NumbaEngine
from sb3_a2c_variants.envs.stepping import Stepper
from sb3_a2c_variants.training.callbacks import Locals, listens, needs_each_step
from sb3_a2c_variants.training.compiled.rollout import CompiledRollout
from sb3_a2c_variants.training.settings import Settings

# With full_episodes, an episode may last until the first of these is reached.
MAX_EPISODE_STEPS = 200_000
MAX_ROLLOUT_SAMPLES = 4_000_000
MAX_ROLLOUT_BYTES = 2**30


class Phase(Enum):
    IDLE = auto()
    """No rollout is under way."""
    COLLECTING = auto()
    PAUSED = auto()
    """A callback has stopped the rollout. It stays in the buffer, and the next call goes on with it."""
    COMPLETE = auto()
    """The rollout waits for its update."""


class Run(Protocol):
    """Whom a collector works for: a model, or an A3C worker."""

    num_timesteps: int
    settings: Any

    def log_episodes(self, infos: list[dict[str, Any]], dones: Any) -> None: ...


class Collector:
    """
    Steps an environment with the policy, and owns all that one rollout leaves for the next.

    :param first_env: The number that error messages give the first environment.
    :ivar observations: What the policy sees next. ``None`` if the environments must be reset first.
    :ivar memory: A recurrent policy's state.
    :ivar cancelled: Another thread may set this, to stop the rollout as a callback would.
    """

    _postponed: tuple[Callable[[], None], ...] = ()
    _compiled: tuple[Any, Any] = None, None

    def __init__(self, engines: EngineSelector, noise: Noise, first_env: int = 0) -> None:
        self.engines, self.noise, self.first_env = engines, noise, first_env
        self.observations: Observations = None
        self.episode_starts: Any = None
        self.memory: Memory = None
        self.phase, self.cancelled = Phase.IDLE, False
        self.env: Any = None

    def __getstate__(self) -> dict[str, Any]:
        """A copy is attached to nothing."""
        return {name: value for name, value in vars(self).items() if name[0] != "_"} | {"env": None}

    def attach(self, env: VecEnv, run: Run, log_every_step: bool = False) -> None:
        """:param log_every_step: Call ``run.log_episodes`` as stock would, and not only when an episode ends."""
        self.detach()
        self.env, self._run, self._log_every_step = env, run, log_every_step
        self._stepper, self._locals = Stepper(env, self._locate_next), Locals()

    def detach(self) -> None:
        """Take our guards off the environments."""
        if self.env is not None:
            self.env = None
            self._stepper.close()

    def reset(self) -> None:
        """Begin new episodes in all environments."""
        self.observations, self.phase = None, Phase.IDLE
        self.observations = self._stepper.reset()
        self.episode_starts, self.memory = np.ones(self.env.num_envs, bool), None

    def collect(self, callback: BaseCallback, buffer: VariantBuffer, n_steps: int) -> bool:
        """Fill ``buffer`` and compute its targets. Return ``False`` if the callback asked to stop."""
        if self.observations is None:
            self.reset()
        if not self.can_go_on(buffer, self._run.settings):
            self._begin(buffer, n_steps)
        if self.engines.policy.training:
            self.engines.policy.set_training_mode(False)
        shown = None
        if listens(callback):
            shown = self._locals_of(callback)
            shown.data["rollout_buffer"], shown.data["n_rollout_steps"] = buffer, n_steps
            callback.on_rollout_start()
        self.refresh(buffer)
        try:
            compiled = self.compiled_rollout(callback, buffer, n_steps)
            if compiled and shown is not None:  # Its one call comes first, and may change what can be compiled.
                if not callback.on_step():
                    return False
                self.refresh(buffer)
                compiled = self.compiled_rollout(callback, buffer, n_steps)
            if compiled:
                while self._goes_on(buffer):
                    if self.cancelled:
                        return False
                    self.play_compiled(compiled, buffer)
            elif not self._play(callback, shown, buffer):
                self.phase = Phase.PAUSED if buffer.pos else Phase.IDLE
                return False
            last_values = self.engines.engine.values(self.observations, self.memory)
            buffer.end_rollout(self.observations, last_values, self.episode_starts)
        except BaseException:
            # Some environments may have stepped, so the last observation can no longer be trusted.
            self.observations, self.phase = None, Phase.IDLE
            raise
        self.phase = Phase.COMPLETE
        if shown is not None:
            shown.data["n_steps"], shown.data["values"] = buffer.pos, last_values
            shown.show_to(callback)
            callback.on_rollout_end()
        return True

    def compiled_rollout(self, callback: BaseCallback, buffer: VariantBuffer, n_steps: int) -> CompiledRollout | None:
        """What can play the next rollout without returning to Python, unless that would skip something."""
        env, settings = self._stepper.compiled_env, self._run.settings
        if env is None or self.phase is Phase.PAUSED or self._log_every_step:
            return None
        engine = self.engines.current()
        if not (isinstance(engine, NumbaEngine) and engine.is_composable):
            return None
        if needs_each_step(callback) or not buffer.own_methods.isdisjoint(("add", "reset")):
            return None
        key = (
            env,
            engine,
            None if settings.full_episodes else n_steps,
            bool(settings.use_masking),
            settings.stats_window_size,
        )
        if key != self._compiled[0]:
            self._compiled = key, CompiledRollout(*key)
        return self._compiled[1]

    def play_compiled(
        self, compiled: CompiledRollout, buffer: VariantBuffer, rollouts: int = 1, kernel: Any = None
    ) -> bool:
        """Add the last of some rollouts to ``buffer``. Return ``False`` if ``kernel`` found a fault of its own."""
        position, self.observations = (self.observations, self.episode_starts), None
        first_step, n_envs, batch = self._run.num_timesteps, self.env.num_envs, compiled.env.batch
        lengths = buffer.episode_lengths
        going_on: Any = None if lengths is None else lengths == 0

        def locate(index: int) -> str:
            return f"environment {self.first_env + index} at step {first_step + (compiled.steps_taken + 1) * n_envs}"

        try:
            try:
                is_sound = compiled.run(
                    batch.copies, position, self.noise, float(buffer.gamma), lengths, rollouts, kernel
                )
            except Exception as error:
                raise batch.explained(error, locate) from None
            if not is_sound:
                compiled.raise_if_no_action(locate, self.first_env)
                return False
        finally:
            self._run.num_timesteps += compiled.steps_taken * n_envs
            infos = [{"episode": compiled.env.episode_info(total, length)} for total, length, _ in compiled.episodes()]
            self._run.log_episodes(infos, [True] * len(infos))
        if lengths is not None:
            lengths[going_on & (lengths > 0)] += buffer.pos
        compiled.store_in(buffer)
        self.observations, self.episode_starts = compiled.position()
        return True

    def refresh(self, buffer: VariantBuffer) -> None:
        """Notice what a user's code has patched."""
        if self.engines.watching:
            buffer.find_own_methods()
            self._stepper.refresh()

    def can_go_on(self, buffer: VariantBuffer, settings: Settings) -> bool:
        """Whether ``buffer`` holds a paused rollout that was begun under the same rules."""
        return (
            self.phase is Phase.PAUSED
            and self.observations is not None
            and len(buffer.masks) == buffer.pos * settings.use_masking
            and (buffer.episode_lengths is not None) == settings.full_episodes
        )

    @property
    def awaits_update(self) -> bool:
        """Whether steps have been taken that neither the weights nor :meth:`state_dict` would account for."""
        return self.phase in (Phase.COLLECTING, Phase.COMPLETE)

    def after_update(self, task: Callable[[], None]) -> None:
        """Have the next :meth:`note_update` call ``task``."""
        self._postponed += (task,)

    def note_update(self) -> None:
        """The rollout has been learnt from or given up, unless it is only paused."""
        if self.phase is not Phase.PAUSED:
            self.phase = Phase.IDLE
        while self._postponed:
            task, self._postponed = self._postponed[0], self._postponed[1:]
            task()

    def state_dict(self, buffer: VariantBuffer) -> dict[str, Any]:
        is_paused = self.phase is Phase.PAUSED and self.observations is not None
        return {
            "position": (self.observations, self.episode_starts, self.memory),
            "open_rollout": buffer.state_dict() if is_paused else None,
        }

    def load_state_dict(self, state: dict[str, Any], buffer: VariantBuffer) -> None:
        self.observations, self.episode_starts, self.memory = state["position"]
        self.phase = Phase.PAUSED if state["open_rollout"] else Phase.IDLE
        if state["open_rollout"]:
            buffer.load_state_dict(state["open_rollout"])

    def _begin(self, buffer: VariantBuffer, n_steps: int) -> None:
        full_episodes = self._run.settings.full_episodes
        if full_episodes and not self.episode_starts.all():
            self.reset()
        if self.memory is None:
            self.memory = self.engines.engine.first_memory(self.env.num_envs)
        buffer.begin_rollout(n_steps, self.memory, full_episodes)
        self.phase = Phase.IDLE

    def _play(self, callback: BaseCallback, shown: Locals | None, buffer: VariantBuffer) -> bool:
        run, engine, n_envs, step = self._run, self.engines.current(), self.env.num_envs, self._stepper.step
        settings = run.settings
        mask_bounds = choice_bounds(buffer.action_space) if settings.use_masking else None
        sde_period = settings.sde_sample_freq if settings.sde_sample_freq > 0 else 2**62
        masks, going_on, self.phase = None, True, Phase.COLLECTING
        while going_on and self._goes_on(buffer):
            if self.cancelled:
                return False
            if settings.use_sde and buffer.pos % sde_period == 0:
                engine.reset_noise(n_envs, self.noise)
            if mask_bounds is not None:
                masks = checked_masks(self.env.env_method("action_masks"), mask_bounds, n_envs, self.first_env)

            actions, values, log_probs, memory = engine.act(self.observations, self.memory, masks, self.noise)
            if not all_finite(log_probs):
                raise Divergence.of("policy output", self._locate_next(int(np.isfinite(log_probs).argmin())))
            env_actions = engine.to_env(actions)
            new_obs, rewards, dones, infos = step(env_actions)
            run.num_timesteps += n_envs

            if shown is not None:
                seen = shown.data
                seen["n_steps"], seen["obs_tensor"], seen["action_masks"] = buffer.pos, self.observations, masks
                # As in stock, actions that need no clipping are one array under both names, so an edit counts.
                seen["actions"], seen["clipped_actions"] = actions, env_actions if engine.decodes else actions
                seen["values"], seen["log_probs"] = values, log_probs
                seen["new_obs"], seen["rewards"], seen["dones"], seen["infos"] = new_obs, rewards, dones, infos
                shown.show_to(callback)
                going_on = callback.on_step()
                if self.engines.watching:
                    engine = self.engines.after_step()
                    self._stepper.refresh()

            if self._log_every_step:
                run.log_episodes(infos, dones)
            if True in dones.tolist():  # Several times faster than dones.any().
                self._end_episodes(engine, buffer, dones.nonzero()[0].tolist(), rewards, infos, memory)
            buffer.add_step(self.observations, self.episode_starts, masks, actions, rewards, values, log_probs)
            self.observations, self.episode_starts, self.memory = new_obs, dones, memory
        return bool(going_on)

    def _end_episodes(
        self, engine: Engine, buffer: VariantBuffer, ended: list[int], rewards: np.ndarray, infos: Any, memory: Memory
    ) -> None:
        """Log the episodes, bootstrap those that a time limit cut, and clear their memory."""
        counted = ended
        if (lengths := buffer.episode_lengths) is not None:
            counted = [index for index in ended if lengths[index] == 0]
            lengths[counted] = buffer.pos + 1
        last_infos = [infos[index] for index in counted]
        if not self._log_every_step:
            self._run.log_episodes(last_infos, [True] * len(counted))
        cut = {
            index: info["terminal_observation"]
            for index, info in zip(counted, last_infos, strict=True)
            if info.get("TimeLimit.truncated") and info.get("terminal_observation") is not None
        }
        if cut:
            envs = np.array(list(cut))
            last_observations = map_parts(
                lambda like, rows: rows.reshape(-1, *like.shape[1:]), self.observations, stack(list(cut.values()))
            )
            values = engine.values(last_observations, None if memory is None else memory[..., envs, :])
            buffer.bootstrap(rewards, envs, last_observations, values)
        if memory is not None:
            memory[..., ended, :] = 0

    def _goes_on(self, buffer: VariantBuffer) -> bool:
        """Whether another step is needed. With ``full_episodes``, the buffer is sized to fit either way."""
        if (lengths := buffer.episode_lengths) is None:
            return buffer.pos < buffer.buffer_size
        if 0 not in lengths.tolist():
            buffer.resize(buffer.pos)
            return False
        if buffer.pos == buffer.buffer_size:
            sample_bytes = sum(
                int(np.prod(part.shape)) * part.dtype.itemsize for part in parts(buffer.observation_space).values()
            )
            samples = min(MAX_ROLLOUT_SAMPLES, MAX_ROLLOUT_BYTES // sample_bytes)
            limit = min(MAX_EPISODE_STEPS, samples // self.env.num_envs)
            if buffer.pos >= limit:
                raise RuntimeError(
                    f"With full_episodes=True, the episode of {self._locate_next(int(lengths.argmin()))} has not ended "
                    f"after {buffer.pos} steps, the limit for these environments. Give it a time limit "
                    "(max_episode_steps), use fewer environments, or set full_episodes=False."
                )
            buffer.resize(min(max(4 * buffer.pos, 64), limit))
        return True

    def _locals_of(self, callback: BaseCallback) -> Locals:
        held: Any = callback.locals
        if held is not self._locals:
            self._locals = held if isinstance(held, Locals) else Locals()
            self._locals.data.update(self=callback.model, env=self.env, callback=callback)
        return self._locals

    def _locate_next(self, index: int) -> str:
        """Where a fault lies that is found in the step being taken, or in a reset."""
        step = self._run.num_timesteps + (0 if self.observations is None else self.env.num_envs)
        return f"environment {self.first_env + index} at step {step}"
