"""What the caller, the thread that called ``learn()``, and the workers say to each other."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from gymnasium import spaces
from stable_baselines3.common.policies import ActorCriticPolicy

from sb3_a2c_variants.a3c.edits import Attributes
from sb3_a2c_variants.a3c.history import History

Patches = dict[type, set[tuple[str, str]]]

# To a worker


@dataclass
class Configure:
    """The model's settings, and ``VecNormalize``'s."""

    settings: Any
    normalization: dict[str, Any]


@dataclass
class Job:
    """
    One call of ``learn()``.

    :param wrappers: What to put round the worker's environments.
    :param reset_arguments: For each environment, the seed and options that the user has left for its next reset.
    :param stream: Which of the random streams of ``seed`` is the worker's.
    :param patches: For each class that the worker uses, the methods that the caller has patched.
    :param record: Whether a callback reads the rollouts.
    """

    configure: Configure
    make_policy: Callable[[], ActorCriticPolicy]
    history: History
    wrappers: list[Any]
    total_timesteps: int
    n_workers: int
    first_env: int
    reset: bool
    reset_arguments: list[dict[str, Any]]
    seed: int
    stream: tuple[int, ...]
    patches: Patches
    threads: int
    report_every: int
    record: bool


@dataclass
class Edit:
    """Set attributes of the worker's policy, and of its environments by their index."""

    policy: Attributes
    envs: dict[int, Attributes]


@dataclass
class Call:
    """
    Call a method of the worker's ``VecEnv``, and answer with a :class:`Reply`.

    :param note_edits: Whether the reply is to say what the call has set on each environment.
    """

    method: str
    args: tuple[Any, ...]
    kwargs: dict[str, Any] = field(default_factory=dict)
    note_edits: bool = False


class Stop:
    """Give up the job at the next step."""


class Close(Stop):
    """Also close the environments that the worker made, and end."""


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


class Update(NamedTuple):
    """
    :param staleness: How many updates came between the weights that its gradient was computed on and its own.
    :param last_infos: What SB3 logs of each episode that ended.
    :param rollout: A row for each step, if the job asks for that.
    """

    steps: int
    staleness: int
    last_infos: list[dict[str, Any]]
    rollout: Any


@dataclass
class Report:
    """The updates since the last report, and the last one's figures for the log."""

    updates: list[Update]
    figures: dict[str, float]


@dataclass
class Reply:
    value: Any = None
    error: BaseException | None = None
    edits: list[Attributes] = field(default_factory=list)


class Finished:
    """The job is over, and all of it has been reported."""


@dataclass
class Failed:
    """The worker has ended. ``in_environment``: a new one, on a new environment, could take its place."""

    error: BaseException
    in_environment: bool
