"""Load a model of ours or of stock's from its file, with the ``VecNormalize`` that it was trained under."""

import pickle
import warnings
from pathlib import Path
from typing import Any

from stable_baselines3 import A2C, PPO
from stable_baselines3.common.vec_env import VecNormalize

from sb3_a2c_variants.a2c import A2CVariant
from sb3_a2c_variants.common.errors import SettingsError
from sb3_a2c_variants.envs.statistics import made_usable
from sb3_a2c_variants.persistence.archive import Archive
from sb3_a2c_variants.study.run.keeping import statistics_of


def load_model(file: Path) -> tuple[Any, VecNormalize | None]:
    """On the CPU, and with no environment. An A3C's file becomes an ``A2CVariant``, which needs no workers."""
    try:
        archive = Archive(file)
    except ValueError as error:
        raise SettingsError(str(error)) from error
    if not {"gae_lambda", "use_sde"} <= archive.data.keys() or "maskable" in str(archive.data["policy_class"]):
        raise SettingsError(f"{file} is not a model of A2CVariant, A3C, or stock A2C or PPO.")
    algorithm: Any = A2CVariant if archive.ours else PPO if "clip_range" in archive.data else A2C
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "The model was trained under VecNormalize")
            model = algorithm.load(file, device="cpu")
    except (ValueError, ImportError, AttributeError) as error:
        raise SettingsError(f"cannot load {file}: {error}") from error

    normalizer = model.get_vec_normalize_env()
    statistics = statistics_of(file)
    # Stock's file tells of a VecNormalize only once training has begun.
    was_normalized = archive.data.get("_last_original_obs") is not None if model.num_timesteps else statistics.is_file()
    if not archive.ours and was_normalized:
        if not statistics.is_file():
            raise SettingsError(f"{file} was trained under VecNormalize. Put that wrapper's file at {statistics}.")
        normalizer = made_usable(pickle.loads(statistics.read_bytes()))
    if normalizer is not None and "inner_normalizer" in vars(normalizer):
        raise SettingsError(f"{file} was trained under several VecNormalize wrappers. Load it in Python, with those.")
    return model, normalizer
