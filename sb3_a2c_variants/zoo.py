"""
RL Zoo's ``train`` and ``enjoy`` with two more algorithms: ``a2c_variant`` and ``a3c``.

The Zoo has no plug-in interface, so this command swaps a few names in its modules before it runs them.
"""

import argparse
import json
import sys
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from types import SimpleNamespace
from typing import Any

from sb3_contrib.common.maskable.utils import get_action_masks
from stable_baselines3.common import callbacks
from stable_baselines3.common.evaluation import evaluate_policy
from stable_baselines3.common.vec_env import VecEnv

from sb3_a2c_variants import A3C, A2CVariant
from sb3_a2c_variants.common.extras import missing_extra
from sb3_a2c_variants.envs.statistics import with_statistics
from sb3_a2c_variants.presets import load_preset

try:
    from rl_zoo3 import ALGOS, create_test_env, enjoy, exp_manager, train
    from rl_zoo3.exp_manager import ExperimentManager

    from sb3_a2c_variants.compat.rl_zoo import VariantExperiment
except ModuleNotFoundError as error:
    error.add_note(str(missing_extra("zoo", "RL Zoo")))
    raise

ALGORITHMS = {"a2c_variant": A2CVariant, "a3c": A3C}
DEFAULT_STEPS = 200_000


@contextmanager
def _swapped(namespace: dict[Any, Any], replacements: dict[Any, Any]) -> Iterator[None]:
    earlier = {name: namespace[name] for name in replacements if name in namespace}
    namespace.update(replacements)
    try:
        yield
    finally:
        for name in replacements:
            del namespace[name]
        namespace.update(earlier)


class _WithPresets:
    """An algorithm whose settings may name a ``preset``."""

    def __init__(self, algorithm: type[A2CVariant]) -> None:
        self._algorithm, self.load = algorithm, algorithm.load

    def __call__(self, preset: str | None = None, **settings: Any) -> A2CVariant:
        return self._algorithm(**settings) if preset is None else self._algorithm.from_preset(preset, **settings)


@contextmanager
def _settings_file(preset: str | None, env: str | None) -> Iterator[list[str]]:
    """The Zoo's options for a settings file that holds only the preset."""
    if preset is None:
        yield []
        return
    own = load_preset(preset, env)
    default = {"preset": preset, "n_envs": own.get("n_envs", 1), "n_timesteps": own.get("steps", DEFAULT_STEPS)}
    default |= {"normalize": True} if own.get("normalize") else {}  # The Zoo wraps its evaluation alike.
    atari = default | {"env_wrapper": ["stable_baselines3.common.atari_wrappers.AtariWrapper"], "frame_stack": 4}
    with TemporaryDirectory() as folder:
        (path := Path(folder, "preset.yml")).write_text(json.dumps({"default": default, "atari": atari}))
        yield ["--conf-file", str(path)]


def _experiment(args: argparse.Namespace, *rest: Any, **kwargs: Any) -> ExperimentManager:
    return (VariantExperiment if args.algo in ALGORITHMS else ExperimentManager)(args, *rest, **kwargs)


def _with_masks(model: Any, env: VecEnv) -> Any:
    """``model`` for a loop that calls ``predict`` and knows nothing of action masks."""
    if not getattr(model, "use_masking", False):
        return model
    return SimpleNamespace(
        predict=lambda *args, **kwargs: model.predict(*args, action_masks=get_action_masks(env), **kwargs)
    )


class _MaskedEvaluation(callbacks.EvalCallback):
    """A model with action masks refuses a plain ``EvalCallback``. This one gets the masks in :func:`_train`."""


def _train() -> None:
    def evaluate(model: Any, env: VecEnv, **kwargs: Any) -> Any:
        return evaluate_policy(_with_masks(model, env), env, **kwargs)

    with (
        _swapped(vars(train), {"ExperimentManager": _experiment}),
        _swapped(vars(exp_manager), {"EvalCallback": _MaskedEvaluation}),
        _swapped(vars(callbacks), {"evaluate_policy": evaluate}),
    ):
        train.train()


def _enjoy() -> None:
    envs = []

    def make_env(*args: Any, **kwargs: Any) -> VecEnv:
        envs.append(create_test_env(*args, **kwargs))
        return envs[0]

    def load(algorithm: Any, *args: Any, **kwargs: Any) -> Any:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "The model was trained under VecNormalize")
            model = algorithm.load(*args, **kwargs)
        # The Zoo's copy of the statistics is from the run's end, also for the best model and for a checkpoint.
        with_statistics(envs[0], model.get_vec_normalize_env(), overwrite=True)
        return _with_masks(model, envs[0])

    loaders = {name: SimpleNamespace(load=partial(load, ALGOS[name])) for name in ALGORITHMS}
    with _swapped(vars(enjoy), {"create_test_env": make_env}), _swapped(ALGOS, loaders):
        enjoy.enjoy()


def main(argv: Sequence[str] | None = None) -> None:
    scripts = {"train": _train, "enjoy": _enjoy}
    parser = argparse.ArgumentParser(
        prog="python -m sb3_a2c_variants.zoo", description="RL Zoo, with --algo a2c_variant and --algo a3c."
    )
    parser.add_argument("script", choices=scripts, help="train also evaluates and, with -optimize, tunes")
    parser.add_argument(
        "options", nargs=argparse.REMAINDER, help="the Zoo's own (see `train --help`), and --preset NAME"
    )
    args = parser.parse_args(argv)
    own = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
    own.add_argument("--preset")
    own.add_argument("--env")
    ours, options = own.parse_known_args(args.options)
    if ours.preset and any(each.startswith(("--conf", "-conf")) for each in options):
        parser.error("--preset takes the place of --conf-file. To use both, put `preset: NAME` in the file.")
    options += ["--env", ours.env] if ours.env else []
    ALGOS.update({name: _WithPresets(algorithm) for name, algorithm in ALGORITHMS.items()})  # type: ignore[misc]
    with (
        _settings_file(ours.preset, ours.env) as settings_file,
        _swapped(vars(sys), {"argv": [f"{parser.prog} {args.script}", *options, *settings_file]}),
    ):
        scripts[args.script]()


if __name__ == "__main__":
    main()
