"""The loop that fills a rollout buffer. ``A2CVariant`` and every A3C worker run this one."""

from typing import TYPE_CHECKING, Any

import numpy as np
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.vec_env import VecEnv

from sb3_a2c_variants.buffer import VariantBuffer
from sb3_a2c_variants.common.spaces import checked_masks, choice_bounds, map_parts, parts, stack
from sb3_a2c_variants.engines import Engine
from sb3_a2c_variants.envs.checks import all_finite, not_finite
from sb3_a2c_variants.envs.stepping import Stepper
from sb3_a2c_variants.training.callbacks import Locals, listens

if TYPE_CHECKING:
    from sb3_a2c_variants.a2c import A2CVariant

# With full_episodes, an episode may last until the first of these is reached.
MAX_EPISODE_STEPS = 200_000
MAX_ROLLOUT_SAMPLES = 4_000_000
MAX_ROLLOUT_BYTES = 2**30

DIVERGED = "Lower the learning rate, or normalise observations and rewards with VecNormalize."


class Collector:
    """
    Steps ``env`` with the model's policy. What lasts between rollouts is kept in the model, under stock's names.

    A rollout that a callback stops stays open in the buffer, and the next call goes on with it.
    """

    def __init__(self, model: "A2CVariant", env: VecEnv) -> None:
        self.model, self.env = model, env
        self._stepper = Stepper(env, self._locate_next)
        self._names = Locals()
        self.cancelled = False
        """Another thread may set this, to stop the rollout as a callback would."""

    def reset(self) -> None:
        """Begin new episodes in all environments."""
        model = self.model
        model._last_obs, model._rollout_is_open = None, False
        model._last_obs = self._stepper.reset()
        model._last_episode_starts = np.ones(self.env.num_envs, bool)
        model._memory = None
        if model._vec_normalize_env is not None:
            model._last_original_obs = model._vec_normalize_env.get_original_obs()

    def collect(self, callback: BaseCallback, buffer: VariantBuffer, n_rollout_steps: int) -> bool:
        """Return ``False`` if the callback asked to stop."""
        model = self.model
        if not model._rollout_is_open:
            self._open_rollout(buffer, n_rollout_steps)
        names = None
        if listens(callback):
            names = self._names_for(callback)
            names.data["rollout_buffer"], names.data["n_rollout_steps"] = buffer, n_rollout_steps
            callback.on_rollout_start()
        if model._may_change_before_rollout:
            model._current_engine()
        try:
            if not self._play(callback, names, buffer):
                return False
            last_values = model._engine.values(model._last_obs, model._memory)
            buffer.end_rollout(
                map_parts(np.ndarray.copy, model._last_obs), last_values, model._last_episode_starts.copy()
            )
        except BaseException:
            # Some environments may have stepped, so the last observation can no longer be trusted.
            model._last_obs, model._rollout_is_open = None, False
            raise
        model._rollout_is_open = False
        if names is not None:
            names.data["n_steps"], names.data["values"] = buffer.pos, last_values
            if not names.reaches_all:
                callback.update_locals(names)  # type: ignore[arg-type]
            callback.on_rollout_end()
        return True

    def _names_for(self, callback: BaseCallback) -> Locals:
        if callback.locals is not self._names:  # type: ignore[comparison-overlap]
            held: Any = callback.locals
            self._names = held if isinstance(held, Locals) else Locals()
            self._names.data.update(self=self.model, env=self.env, callback=callback)
        return self._names

    def _open_rollout(self, buffer: VariantBuffer, n_rollout_steps: int) -> None:
        model = self.model
        if model.full_episodes and not model._last_episode_starts.all():
            self.reset()
        if model._memory is None:
            model._memory = model._engine.first_memory(self.env.num_envs)
        buffer.begin_rollout(n_rollout_steps, model._memory)
        if model.full_episodes:
            buffer.episode_lengths = np.zeros(self.env.num_envs, int)
        model._rollout_is_open = True

    def _play(self, callback: BaseCallback, names: Locals | None, buffer: VariantBuffer) -> bool:
        model, n_envs, step, noise = self.model, self.env.num_envs, self._stepper.step, self.model._noise
        engine, lengths, use_sde = model._engine, buffer.episode_lengths, model.use_sde
        mask_bounds = choice_bounds(model.action_space) if model.use_masking else None
        masks, going_on = None, True
        model._is_between_updates = False
        while going_on and (buffer.pos < buffer.buffer_size if lengths is None else self._episodes_go_on(buffer)):
            if self.cancelled:
                return False
            if names is not None and not (engine.policy is model.policy and engine.seems_current()):
                engine = model._current_engine()
            if use_sde and (buffer.pos % model.sde_sample_freq if model.sde_sample_freq > 0 else buffer.pos) == 0:
                engine.reset_noise(n_envs, noise)
            if mask_bounds is not None:
                masks = checked_masks(self.env.env_method("action_masks"), mask_bounds, n_envs, model._first_env_index)

            observations = model._last_obs
            buffer.begin_step(observations, model._last_episode_starts, masks)
            actions, values, log_probs, memory = engine.act(observations, model._memory, masks, noise)
            if not all_finite(log_probs):
                raise not_finite("policy output", self._locate_next(int(np.isfinite(log_probs).argmin())), DIVERGED)
            env_actions = engine.to_env(actions)
            new_obs, rewards, dones, infos = step(env_actions)
            model.num_timesteps += n_envs

            if names is not None:
                seen = names.data
                seen["n_steps"], seen["obs_tensor"], seen["action_masks"] = buffer.pos, observations, masks
                seen["actions"], seen["clipped_actions"] = actions, env_actions
                seen["values"], seen["log_probs"] = values, log_probs
                seen["new_obs"], seen["rewards"], seen["dones"], seen["infos"] = new_obs, rewards, dones, infos
                if not names.reaches_all:
                    callback.update_locals(names)  # type: ignore[arg-type]
                going_on = callback.on_step()

            if True in dones.tolist():  # Several times faster than dones.any().
                self._end_episodes(engine, buffer, dones.nonzero()[0].tolist(), rewards, infos, memory)
            buffer.end_step(actions, rewards, values, log_probs)
            model._last_obs, model._last_episode_starts, model._memory = new_obs, dones, memory
        return bool(going_on)

    def _end_episodes(
        self, engine: Engine, buffer: VariantBuffer, ended: list[int], rewards: np.ndarray, infos: Any, memory: Any
    ) -> None:
        """Log the episodes, bootstrap those that a time limit cut, and clear their memory."""
        counted = ended
        if (lengths := buffer.episode_lengths) is not None:
            counted = [index for index in ended if lengths[index] == 0]
            lengths[counted] = buffer.pos + 1
        last_infos = [infos[index] for index in counted]
        self.model._update_info_buffer(last_infos, [True] * len(counted))  # type: ignore[arg-type]
        cut = {
            index: info["terminal_observation"]
            for index, info in zip(counted, last_infos, strict=True)
            if info.get("TimeLimit.truncated") and info.get("terminal_observation") is not None
        }
        if cut:
            envs = np.array(list(cut))
            last_observations = map_parts(
                lambda like, rows: rows.reshape(-1, *like.shape[1:]), self.model._last_obs, stack(list(cut.values()))
            )
            values = engine.values(last_observations, None if memory is None else memory[..., envs, :])
            buffer.bootstrap(rewards, envs, last_observations, values)
        if memory is not None:
            memory[..., ended, :] = 0

    def _episodes_go_on(self, buffer: VariantBuffer) -> bool:
        """With ``full_episodes``: whether another step is needed. The buffer is sized to fit either way."""
        lengths: Any = buffer.episode_lengths
        if 0 not in lengths.tolist():
            buffer.resize(buffer.pos)
            return False
        if buffer.pos == buffer.buffer_size:
            sample_bytes = sum(
                int(np.prod(p.shape)) * p.dtype.itemsize for p in parts(buffer.observation_space).values()
            )
            samples = min(MAX_ROLLOUT_SAMPLES, MAX_ROLLOUT_BYTES // sample_bytes)
            limit = min(MAX_EPISODE_STEPS, samples // self.env.num_envs)
            if buffer.pos >= limit:
                raise RuntimeError(
                    f"With full_episodes=True, the episode of {self.model._locate(lengths.argmin())} has not ended "
                    f"after {buffer.pos} steps, the limit for these environments. Give it a time limit "
                    "(max_episode_steps), use fewer environments, or set full_episodes=False."
                )
            buffer.resize(min(max(4 * buffer.pos, 64), limit))
        return True

    def _locate_next(self, index: int) -> str:
        """Where a fault lies that is found in the step being taken, or in a reset."""
        return self.model._locate(index, 0 if self.model._last_obs is None else self.env.num_envs)
