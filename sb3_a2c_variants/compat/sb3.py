"""The private names of SB3's models, policies and buffers, which its own methods and users' subclasses rely on."""

import time
from collections import deque
from typing import Any

# The policy's methods that an engine does the work of. If one is changed or gone, the policy runs its own code.
BYPASSED = (
    "forward",
    "evaluate_actions",
    "get_distribution",
    "_get_action_dist_from_latent",
    "_predict",
    "predict",
    "obs_to_tensor",
    "reset_noise",
)
BYPASSED_IF_RECURRENT = ("predict_values", "_process_sequence")
# The buffer's methods that make a batch. If one is changed or gone, the batch comes from get().
BUFFER_SAMPLING = ("get", "_get_samples")


def start_counting(model: Any, steps: int, reset: bool) -> int:
    """Set the counters as stock's ``_setup_learn`` does, but leave the environments alone. Return the last step."""
    model.start_time = time.time_ns()
    if reset:
        model.num_timesteps, model._last_obs, model.ep_info_buffer, model.ep_success_buffer = 0, None, None, None
    model.ep_info_buffer = deque(model.ep_info_buffer or (), int(model._stats_window_size))
    model.ep_success_buffer = deque(model.ep_success_buffer or (), int(model._stats_window_size))
    model._num_timesteps_at_start, model._total_timesteps = model.num_timesteps, model.num_timesteps + steps
    return model._total_timesteps


def likeliest_actions(policy: Any, observations: Any) -> Any:
    """The part of the policy's ``predict`` that is in torch."""
    return policy._predict(observations, deterministic=True)


class Forwarded:
    """A model's attribute that one of its parts owns. Until that part is built, the model holds the value."""

    def __init__(self, part: str, attribute: str) -> None:
        self._part, self._attribute = part, attribute

    def __set_name__(self, owner: type, name: str) -> None:
        self._name = name

    def __get__(self, model: Any, owner: type | None = None) -> Any:
        if model is None:
            return self
        part = vars(model).get(self._part)
        return vars(model).get(self._name) if part is None else getattr(part, self._attribute)

    def __set__(self, model: Any, value: Any) -> None:
        if (part := vars(model).get(self._part)) is None:
            vars(model)[self._name] = value
        else:
            vars(model).pop(self._name, None)
            setattr(part, self._attribute, value)

    @classmethod
    def values_of(cls, model: Any) -> dict[str, Any]:
        declared = (item for kind in type(model).__mro__ for item in vars(kind).items())
        return {name: getattr(model, name) for name, member in declared if isinstance(member, cls)}
