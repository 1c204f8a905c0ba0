"""All that a run is, but its seed. It travels to other processes and machines."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from sb3_a2c_variants.study.settings import MAX_ENVS, Settings
from sb3_a2c_variants.study.sources import local_files

# SB3 seeds environment i with seed + i, so each of a study's seeds gets a block of its own: the first half
# for training, the second for evaluation. The last block ends below 2**31, which envpool needs.
_BLOCK = 4 * MAX_ENVS
MAX_SEED = 2**31 // _BLOCK - 1


def training_seed(seed: int) -> int:
    return seed * _BLOCK


def evaluation_seed(seed: int) -> int:
    return seed * _BLOCK + _BLOCK // 2


@dataclass(frozen=True)
class Setup:
    """
    :param settings: complete and checked settings
    :param root: the study file's folder
    :param files: the user's Python files that the settings lead to, by path from ``root``
    """

    settings: Settings
    root: Path
    files: dict[str, bytes]

    @classmethod
    def create(cls, settings: Settings, root: Path) -> "Setup":
        return cls(settings, root, local_files(references(settings), root))

    @property
    def cores(self) -> int:
        """How many cores a run keeps busy, so that runs do not slow each other and spoil the wall times."""
        settings = self.settings
        if settings.get("backend") == "process":
            return settings.get("n_workers") or settings["n_envs"]
        return settings["n_envs"] if settings.get("vectorize") == "subprocess" else 1


def references(settings: Settings) -> Iterator[str]:
    """Each setting that may name the user's code, as ``module:Name`` or ``./file.py:Name``."""
    yield settings["env"]
    yield settings["policy"]
    yield from settings.get("measures", ())
    yield from (name for name, _ in wrappers(settings))
    policy_kwargs = settings.get("policy_kwargs")
    for arguments in (settings, policy_kwargs if isinstance(policy_kwargs, dict) else {}):
        yield from (
            value for key, value in arguments.items() if key.endswith(("_class", "_fn")) and isinstance(value, str)
        )


def wrappers(settings: Settings) -> Iterator[tuple[str, dict[str, Any]]]:
    """The name and arguments of each wrapper, innermost first."""
    for wrapper in settings.get("wrappers", ()):
        yield from ({wrapper: {}} if isinstance(wrapper, str) else wrapper).items()
