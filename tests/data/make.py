"""Add the files of a new format version: ``python -m tests.data.make``. Those of a released one never change."""

import json
from pathlib import Path

import numpy as np
from stable_baselines3.common.vec_env import VecNormalize

from sb3_a2c_variants.persistence.archive import FORMAT_VERSION
from tests.long_runs import NATURAL, At, finish, learned, pendulums, small_model

HERE = Path(__file__).parent
OBSERVATIONS = np.linspace(-1, 1, 12).reshape(4, 3)
STEPS = 60
SETTINGS = {
    "learning_rate": "linear(0.01, 0.001)",
    "critic_learning_rate": 0.02,
    "bootstrap_steps": 3,
    "stop_gradient": False,
    "use_sde": True,
}


def make_env():
    return VecNormalize(pendulums())


def actions_of(model):
    return model.predict(model.get_vec_normalize_env().normalize_obs(OBSERVATIONS), deterministic=True)[0]


def main():
    folder = HERE / f"format-{FORMAT_VERSION}"
    folder.mkdir()
    model = small_model(make_env(), ent_coef="auto", full_episodes=True, **SETTINGS).learn(STEPS)
    model.save(folder / "model.zip")
    expected = {"actions": actions_of(model).tolist(), "ent_coef": model.learner.tuner.coefficient}

    # The stop falls in a rollout that has already met a time limit.
    run = small_model(make_env(), ent_coef="cosine(0.1, 0)", **SETTINGS).learn(STEPS, At(26))
    run.save_checkpoint(folder / "checkpoint.zip")
    expected["learned"] = learned(finish(run, STEPS)).round(7).astype(float).tolist()

    natural = small_model(pendulums(), **NATURAL).learn(STEPS, At(26))
    natural.save_checkpoint(folder / "natural.zip")
    expected["natural"] = finish(natural, STEPS).policy.parameters_to_vector().round(7).astype(float).tolist()
    (folder / "expected.json").write_text(json.dumps(expected) + "\n")


if __name__ == "__main__":
    main()
