"""Everything that defines a run, except its seed. It is sent to other processes and machines."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from sb3_a2c_variants.common.secrets import hidden
from sb3_a2c_variants.presets.settings import MAX_ENVS, STOCK_ALGORITHMS, Settings
from sb3_a2c_variants.study.spec.sources import local_files

# SB3 seeds environment i with seed + i, so each of a study's seeds gets a block of its own: the first half
# for training, the second for evaluation. The last block ends below 2**31, which envpool needs.
_BLOCK = 4 * MAX_ENVS
MAX_SEED = 2**31 // _BLOCK - 1
_WIDEST_SMALL_LAYER = 256


def training_seed(seed: int) -> int:
    return seed * _BLOCK


def evaluation_seed(seed: int) -> int:
    return seed * _BLOCK + _BLOCK // 2


@dataclass(frozen=True)
class Setup:
    """
    :param settings: Complete and checked.
    :param root: The study file's folder.
    :param files: The content of the user's Python files that the settings lead to, by their path from ``root``.
    """

    settings: Settings
    root: Path
    files: dict[str, bytes]

    @classmethod
    def create(cls, settings: Settings, root: Path) -> "Setup":
        hidden(settings)  # From here on, this process keeps their secrets out of what it writes.
        return cls(settings, root, local_files(references(settings), root))

    @property
    def is_stock(self) -> bool:
        return self.settings["algorithm"] in STOCK_ALGORITHMS

    @property
    def has_processes(self) -> bool:
        return self.settings.get("backend") == "process" or self.settings.get("vectorize") == "subprocess"

    @property
    def cores(self) -> int:
        """How many cores a run keeps busy. It gets that many, so that runs do not spoil each other's wall times."""
        if self.settings.get("backend") == "process":
            return self.settings.get("n_workers") or self.settings["n_envs"]
        return self.settings["n_envs"] if self.has_processes else 1

    @property
    def device(self) -> str:
        """The ``device`` to ask the algorithm for. Left to itself, stock would put even a small MLP on a GPU."""
        device, network = self.settings.get("device", "auto"), self.settings.get("policy_kwargs")
        network = network if isinstance(network, dict) else {}
        is_mlp = self.settings.get("policy") == "MlpPolicy" and "features_extractor_class" not in network
        return (
            "cpu" if device == "auto" and is_mlp and _widest(network.get("net_arch")) <= _WIDEST_SMALL_LAYER else device
        )


def _widest(layers: Any) -> int:
    if isinstance(layers, dict | list):
        return max(map(_widest, layers.values() if isinstance(layers, dict) else layers), default=0)
    return layers if isinstance(layers, int) else 0


def references(settings: Settings) -> Iterator[str]:
    """Each setting that may name the user's code, as ``module:Name`` or ``./file.py:Name``. The environment first."""
    yield settings["env"]
    yield settings.get("policy", "")
    yield from settings.get("measures", ())
    for wrapper in settings.get("wrappers", ()):
        yield from [wrapper] if isinstance(wrapper, str) else wrapper
    policy_kwargs = settings.get("policy_kwargs")
    for arguments in (settings, policy_kwargs if isinstance(policy_kwargs, dict) else {}):
        yield from (
            value for key, value in arguments.items() if key.endswith(("_class", "_fn")) and isinstance(value, str)
        )
