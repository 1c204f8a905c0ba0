"""What the thread that called ``learn()`` and the workers say to each other. Weights go through shared memory."""

from dataclasses import dataclass, field
from typing import Any

from gymnasium import spaces

from sb3_a2c_variants.training.update import Gradient

# To a worker


@dataclass
class Job:
    """
    One call of ``learn()``.

    :param attributes: Those of the worker's own ``A2CVariant``, a copy of the policy among them.
    :param shared: The :class:`~sb3_a2c_variants.a3c.shared.Shared` state's memory, or its name.
    :param wrappers: What to put round the worker's environments.
    :param stream: Which of the model's random streams is the worker's.
    :param lead: How many rollouts the worker may be ahead of the callbacks; ``None`` if there are none.
    :param report_every: Report after this many rollouts, at the latest.
    :param record: Whether the reports hold the rollouts' contents.
    """

    attributes: dict[str, Any]
    shared: Any
    wrappers: list[Any]
    settings: "Settings"
    total_timesteps: int
    reset: bool
    env_seed: int | None
    env_options: list[dict[str, Any]]
    seed: int
    stream: tuple[int, ...]
    vtrace: bool
    threads: int
    lead: int | None
    report_every: int
    record: bool


@dataclass
class Settings:
    """New values for attributes of the model and of ``VecNormalize``."""

    model: dict[str, Any]
    normalization: dict[str, Any]


@dataclass
class Seen:
    """The callbacks have been through this many more of the worker's rollouts."""

    rollouts: int


@dataclass
class Call:
    """Call a method of the worker's ``VecEnv``, and answer with a :class:`Reply`."""

    method: str
    args: tuple[Any, ...]
    kwargs: dict[str, Any]


class Close:
    """Stop at the next step, close what the worker made, and end."""


# From a worker


@dataclass
class Ready:
    """
    The worker has made its environments. The spaces are those under the ``wrappers``.

    :param identities: Tell apart the environment objects of all workers.
    """

    n_envs: int
    observation_space: spaces.Space
    action_space: spaces.Space
    wrappers: list[Any]
    identities: set[tuple[int, int]]


@dataclass
class Report:
    """
    The updates since the last report.

    :param sizes: The steps in each rollout.
    :param staleness: For each gradient, how many updates came between the weights it was computed on and its own.
    :param rollouts: Their contents, a row for each step, if the job asks for them.
    :param last_update: The last gradient, its learning rate and its norm.
    """

    sizes: list[int] = field(default_factory=list)
    staleness: list[int] = field(default_factory=list)
    rollouts: list[dict[str, Any]] = field(default_factory=list)
    episodes: list[dict[str, Any]] = field(default_factory=list)
    successes: list[Any] = field(default_factory=list)
    last_update: tuple[Gradient, float, float] | None = None


@dataclass
class Reply:
    value: Any = None
    error: BaseException | None = None


class Finished:
    """The job is done, and all of it has been reported."""


@dataclass
class Failed:
    """The worker has ended. ``in_environment``: a new one, on a new environment, could take its place."""

    error: BaseException
    in_environment: bool
