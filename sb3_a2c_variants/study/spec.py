"""A study as its author states it, and the cells that it expands to."""

import itertools
import json
import math
import unicodedata
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import TYPE_CHECKING, Any

from sb3_a2c_variants.study.document import read_file
from sb3_a2c_variants.study.errors import StudyError, key_in, refuse_unknown, suggestion
from sb3_a2c_variants.study.run_setup import MAX_SEED, Setup
from sb3_a2c_variants.study.settings import MAPPING, RUN_RULES, Settings, complete, merge, plain, require, whole

if TYPE_CHECKING:
    from sb3_a2c_variants.study.results import Results

BUNDLED = Path(__file__).parent / "bundled"
MAX_CELLS = 2_000
MAX_RUNS = 100_000
MAX_NAME = 300


@dataclass(frozen=True)
class Cell:
    """One variant on one environment.

    :param family: the variant that a grid expanded to this one
    :param point: the grid's values here; empty outside a grid
    """

    variant: str
    env: str
    family: str
    point: Settings
    setup: Setup
    seeds: list[int]


@dataclass
class Study:
    """An ablation study. The fields are the keys of a study file, described in docs/studies.md.

    Settings merge in this order, the later winning: preset, ``base``, environment, variant, grid.

    :param root: the folder that ``./my_env.py`` and ``./preset.yaml`` are relative to
    """

    envs: str | Sequence[Any] | Mapping[str, Any]
    steps: int | None = None
    seeds: int | Sequence[int] = 10
    base: Mapping[str, Any] | None = None
    variants: Mapping[str, Any] | None = None
    grid: Mapping[str, Any] | None = None
    baseline: str | None = None
    eval: Mapping[str, Any] | None = None
    name: str = "Study"
    description: str = ""
    root: str | Path = "."
    _keys: Sequence[str] = field(default=(), repr=False)

    @classmethod
    def load(cls, source: str | Path, **overrides: Any) -> "Study":
        """Read a study file, or the bundled study of that name. Keywords replace its top-level keys.

        ``steps`` and ``seeds`` also replace those of ``base`` and of each environment and variant.
        """
        path = Path(source)
        if not path.is_file() and not path.suffix:
            if str(source) not in bundled_studies():
                hint = suggestion(str(source), bundled_studies())
                raise StudyError(f"{source} is neither a study file nor a bundled study. {hint}")
            path = BUNDLED / f"{source}.yaml"
        document = read_file(path, texts=("name", "description", "baseline"))
        known = [item.name for item in fields(cls) if item.name not in ("root", "_keys")]
        for key in document:
            if key in RUN_RULES and key not in (*known, "env"):
                raise StudyError(f"{key} is a setting: put it under `base:`, a variant or an environment.", key)
        refuse_unknown(document, known, "key")
        if "envs" not in document:
            raise StudyError(f"{path} names no environment. Add a line such as `envs: [CartPole-v1]`.")
        document = _without(document, {"steps", "seeds"} & overrides.keys())
        keys = [key for key in document if key not in overrides]
        return cls(**{"name": path.stem, **document, **overrides}, root=path.parent, _keys=keys)

    def __post_init__(self) -> None:
        seeds = _seed_list(self._key("seeds"), plain(self.seeds, "seeds"))
        environments = self._environments()
        variants = list(self._variants(len(environments)))
        shorthand = {self._key(key): plain(getattr(self, key), key) for key in ("steps", "eval")}
        base = merge({key: value for key, value in shorthand.items() if value is not None}, self._mapping("base"))
        root = Path(self.root).resolve()

        self.cells: list[Cell] = []
        runs = 0
        for env, env_settings in environments.items():
            env_seeds = seeds
            if "seeds" in env_settings:
                env_seeds = _seed_list(key_in(env_settings, "seeds"), env_settings.pop("seeds"))
            runs += len(env_seeds) * len(variants)
            if runs > MAX_RUNS:
                raise StudyError(
                    f"the study has more than the limit of {MAX_RUNS:,} runs. Split it.", self._key("seeds")
                )
            for name, family, point, own in variants:
                own, by_env = _take(own, "envs")
                refuse_unknown(by_env, environments, "environment")
                here = _settings_of(key_in(by_env, env), by_env.get(env))
                settings = complete(merge({"env": env}, base, env_settings, own, here, point), root)
                self.cells.append(Cell(name, env, family, point, Setup.create(settings, root), env_seeds))

        names = [name for name, *_ in variants]
        self.baseline_name = names[0] if self.baseline in (None, "") else str(self.baseline)
        if self.baseline_name not in names:  # a file's keys have their accents composed
            self.baseline_name = unicodedata.normalize("NFC", self.baseline_name)
        if self.baseline_name not in names:
            hint = suggestion(self.baseline_name, names)
            if self.baseline_name.lower() in ("true", "false"):
                hint += " The algorithm's argument of that name goes under `base:` or a variant."
            raise StudyError(f"the baseline {self.baseline!r} is not a variant. {hint}", self._key("baseline"))

    def run(
        self,
        out: str | Path,
        *,
        jobs: int | None = None,
        ray: str | None = None,
        retry_failed: bool = False,
        progress: bool = True,
    ) -> "Results":
        """Check every variant, then make the runs that the folder ``out`` lacks.

        :param jobs: cores to use; by default all that are allowed. 0 runs in this process, for a debugger
        :param ray: the address of a Ray cluster to run on
        :param retry_failed: also repeat the runs that failed, keeping their records
        """
        from sb3_a2c_variants.study.results import Results
        from sb3_a2c_variants.study.runner import run_study

        return Results(out, run_study(self, Path(out), jobs, ray, retry_failed, progress))

    def _key(self, name: str) -> str:
        return key_in(self._keys, name)

    def _mapping(self, name: str) -> Settings:
        return _settings_of(self._key(name), plain(getattr(self, name), name))

    def _environments(self) -> dict[str, Settings]:
        key, envs = self._key("envs"), plain(self.envs, "envs")
        environments: dict[str, Settings] = {}
        for item in envs if isinstance(envs, list) else [envs]:
            if not isinstance(item, str | dict):
                raise StudyError(f"{item!r} is not an environment. Write, say, `envs: [CartPole-v1]`.", key)
            for name, settings in ({item: None} if isinstance(item, str) else item).items():
                if name in environments:
                    raise StudyError(f"the environment {name!r} is listed twice.", key)
                _check_name(name, key)
                environments[name] = _settings_of(name, settings)
        if not environments:
            raise StudyError("envs is empty. Write, say, `envs: [CartPole-v1]`.", key)
        return environments

    def _variants(self, n_environments: int) -> Iterator[tuple[str, str, Settings, Settings]]:
        """The name, family, grid point and own settings of each variant."""
        named, shared_grid = self._mapping("variants"), self._mapping("grid")
        names: set[str] = set()
        for family, written in (named or {"": {}}).items():
            if named:
                _check_name(family, family)
            own, own_grid = _take(_settings_of(family, written), "grid")
            grid = shared_grid | own_grid
            if "score_range" in (changed := own | grid):
                message = "score_range is the same for all variants: put it under an environment."
                raise StudyError(message, key_in(changed, "score_range"))
            for key, values in grid.items():
                require(key, values, (lambda value: isinstance(value, list) and bool(value), "a list of values"))
                if key in own:
                    raise StudyError(f"{key} is set by both the variant {family!r} and the grid. Keep one.", key)

            if (len(names) + math.prod(map(len, grid.values()))) * n_environments > MAX_CELLS:
                message = f"variants times environments come to more than the limit of {MAX_CELLS:,}. Split the study."
                raise StudyError(message, next(iter(grid), family))
            for values in itertools.product(*grid.values()):
                point = dict(zip(grid, values, strict=True))
                parts = [family, *(f"{key}={show(value)}" for key, value in point.items())]
                name = (", ".join(filter(None, parts)) if point else family) or "base"
                if name in names:
                    raise StudyError(f"the variant {name!r} comes up twice.", next(iter(grid), family))
                _check_name(name, next(iter(grid), family))
                names.add(name)
                yield name, family, point, own


def bundled_studies() -> list[str]:
    return sorted(path.stem for path in BUNDLED.glob("*.yaml"))


def show(value: Any) -> str:
    """A setting's value as a study file would have it."""
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False).replace('"', "")


def _without(document: Settings, names: set[str]) -> Settings:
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


def _check_name(name: str, key: str) -> None:
    if not name.strip() or len(name) > MAX_NAME or any(unicodedata.category(letter) in ("Cc", "Cs") for letter in name):
        raise StudyError(f"a name must have 1 to {MAX_NAME} characters, none a control character: {name!r:.80}.", key)


def _seed_list(key: str, seeds: Any) -> list[int]:
    if not isinstance(seeds, list):
        require(key, seeds, whole(1, MAX_SEED))
        return list(range(seeds))
    for seed in seeds:
        require(key, seed, whole(0, MAX_SEED))
    if not seeds or len(set(seeds)) < len(seeds):
        raise StudyError("seeds must be a count, or a list of different numbers.", key)
    return seeds


def _settings_of(key: str, value: Any) -> Settings:
    if value is not None:
        require(key, value, MAPPING)
    return value or {}


def _take(settings: Settings, name: str) -> tuple[Settings, Settings]:
    """The settings without the mapping of that name, and that mapping."""
    rest = {key: value for key, value in settings.items() if key != name}
    return rest, _settings_of(key_in(settings, name), settings.get(name))
