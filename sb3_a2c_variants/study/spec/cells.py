"""Expand a study's environments, variants and grids to cells."""

import itertools
import math
import unicodedata
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from sb3_a2c_variants.common.rules import Rule, key_in, refuse_unknown_keys
from sb3_a2c_variants.presets.settings import SETTINGS, Settings, count
from sb3_a2c_variants.study.errors import StudyError
from sb3_a2c_variants.study.spec.run_setup import MAX_SEED, Setup
from sb3_a2c_variants.study.spec.settings import complete, show, stored

#: In place of an environment's name, for results over all environments.
POOLED = "(all)"
MAX_CELLS = 2_000
MAX_RUNS = 100_000
MAX_NAME = 300
_VALUES = Rule("a list of values", lambda value: isinstance(value, list) and bool(value))


@dataclass(frozen=True)
class Cell:
    """One variant on one environment.

    :param family: The variant from which a grid made this one.
    :param point: The grid's values here, as they are stored. Empty outside a grid.
    """

    variant: str
    env: str
    family: str
    point: Settings
    setup: Setup
    seeds: list[int]


class _Variant(NamedTuple):
    name: str
    family: str
    point: Settings
    settings: Settings


def expand(document: Settings, root: Path) -> list[Cell]:
    """The cells of a study, given as the plain data of its file."""
    seeds, environments = _seeds(document), _environments(document)
    variants = list(_variants(document, len(environments)))
    shorthand = {key: value for key, value in document.items() if key in ("steps", "eval") and value is not None}
    base = _mapping(document, "base")
    cells: list[Cell] = []
    runs = 0
    for env, env_settings in environments.items():
        env_seeds = _seeds(env_settings) if "seeds" in env_settings else seeds
        runs += len(env_seeds) * len(variants)
        if runs > MAX_RUNS:
            message = f"the study has more than the limit of {MAX_RUNS:,} runs. Split it."
            raise StudyError(message, key_in(document, "seeds"))
        for name, family, point, own in variants:
            by_env = _mapping(own, "envs")
            refuse_unknown_keys(by_env, environments, "environment")
            layers = (shorthand, base, _but(env_settings, "seeds"), _but(own, "envs"), _mapping(by_env, env), point)
            setup = Setup.create(complete([{"env": env}, *layers], root), root)
            cells.append(Cell(name, env, family, stored(point), setup, env_seeds))
    return cells


def without(document: Settings, names: set[str]) -> Settings:
    """The study without these settings in its inner layers. A grid over one stays: it is what the study asks about."""

    def layer(settings: Any) -> Any:
        if not isinstance(settings, dict):
            return settings
        return {key: layers(value) if key == "envs" else value for key, value in settings.items() if key not in names}

    def layers(named: Any) -> Any:
        if isinstance(named, list):
            return [layers(item) for item in named]
        return {name: layer(settings) for name, settings in named.items()} if isinstance(named, dict) else named

    inner = {"base": layer, "envs": layers, "variants": layers}
    return {key: inner[key](value) if key in inner else value for key, value in document.items()}


def _environments(document: Settings) -> dict[str, Settings]:
    key, envs = key_in(document, "envs"), document["envs"]
    environments: dict[str, Settings] = {}
    for item in envs if isinstance(envs, list) else [envs]:
        if not isinstance(item, str | dict):
            raise StudyError(f"{item!r} is not an environment. Write, say, `envs: [CartPole-v1]`.", key)
        named = {item: None} if isinstance(item, str) else item
        for name in named:
            if name in environments:
                raise StudyError(f"the environment {name!r} is listed twice.", key)
            if name == POOLED:
                raise StudyError(f"the report uses the name {POOLED} for all environments. Choose another.", name)
            _check_name(name, key)
            environments[name] = _mapping(named, name)
    if not environments:
        raise StudyError("envs is empty. Write, say, `envs: [CartPole-v1]`.", key)
    return environments


def _variants(document: Settings, n_environments: int) -> Iterator[_Variant]:
    named = _mapping(document, "variants")
    names: set[str] = set()
    for family in named or [""]:
        if named:
            _check_name(family, family)
        written = _mapping(named, family)
        own, grid = _but(written, "grid"), _mapping(document, "grid") | _mapping(written, "grid")
        for layer in (own, grid, *_mapping(own, "envs").values()):
            if isinstance(layer, dict) and "score_range" in layer:
                message = "score_range is the same for all variants: put it under an environment."
                raise StudyError(message, key_in(layer, "score_range"))
        for key, values in grid.items():
            _VALUES.require(key, values)
            if key in own:
                raise StudyError(f"{key} is set by both the variant {family!r} and the grid. Keep one.", key)

        place = next(iter(grid), family)
        if (len(names) + math.prod(map(len, grid.values()))) * n_environments > MAX_CELLS:
            message = f"variants times environments come to more than the limit of {MAX_CELLS:,}. Split the study."
            raise StudyError(message, place)
        for values in itertools.product(*grid.values()):
            point = dict(zip(grid, values, strict=True))
            parts = [family, *(f"{key}={show(value)}" for key, value in stored(point).items())]
            name = ", ".join(filter(None, parts)) or "base"
            if name in names:
                raise StudyError(f"the variant {name!r} comes up twice.", place)
            _check_name(name, place)
            names.add(name)
            yield _Variant(name, family, point, own)


def _check_name(name: str, key: str) -> None:
    if not name.strip() or len(name) > MAX_NAME or any(unicodedata.category(letter) in ("Cc", "Cs") for letter in name):
        raise StudyError(f"a name must have 1 to {MAX_NAME} characters, none a control character: {name!r:.80}.", key)


def _seeds(settings: Settings) -> list[int]:
    key, seeds = key_in(settings, "seeds"), settings["seeds"]
    if not isinstance(seeds, list):
        count(1, MAX_SEED).require(key, seeds)
        return list(range(seeds))
    for seed in seeds:
        count(0, MAX_SEED).require(key, seed)
    if not seeds or len(set(seeds)) < len(seeds):
        raise StudyError("seeds must be a count, or a list of different numbers.", key)
    return seeds


def _mapping(settings: Settings, name: str) -> Settings:
    """The mapping under that name. Empty if there is none."""
    if settings.get(name) is not None:
        SETTINGS.require(key_in(settings, name), settings[name])
    return settings.get(name) or {}


def _but(settings: Settings, name: str) -> Settings:
    return {key: value for key, value in settings.items() if key != name}
