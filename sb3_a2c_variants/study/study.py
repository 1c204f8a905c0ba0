"""A study as its author states it."""

import unicodedata
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import TYPE_CHECKING, Any

from sb3_a2c_variants.common.documents import read_file
from sb3_a2c_variants.common.rules import NONE, Rule, instance_of, key_in, refuse_unknown_keys, suggestion
from sb3_a2c_variants.presets.settings import RUN_RULES
from sb3_a2c_variants.study.errors import StudyError
from sb3_a2c_variants.study.spec.cells import expand, without
from sb3_a2c_variants.study.spec.settings import plain

if TYPE_CHECKING:
    from sb3_a2c_variants.study.results import Results

BUNDLED = Path(__file__).parent / "bundled"
_LAYERS = ("envs", "steps", "seeds", "base", "variants", "grid", "eval")
_KEEP_MODELS = Rule(
    "true (each run's last model), false, or best (that one too)",
    lambda value: value is None or isinstance(value, bool) or value == "best",  # YAML's `none` is None.
)


@dataclass
class Study:
    """Train some variants on some environments, with the same seeds. The fields are the keys of a study file.

    Settings merge in this order, and the later wins: preset, ``base``, environment, variant, grid.

    :param envs: A list of environments, or a mapping from each to its own settings and ``seeds``.
    :param steps: The length of each run. By default, the preset's.
    :param seeds: A count, or a list of seeds.
    :param base: Settings for every variant.
    :param variants: A mapping from names to settings.
    :param grid: A list of values for each of some settings. Every variant is run with every combination.
    :param baseline: The variant that the others are compared with. By default, the first.
    :param eval: ``episodes``, ``every`` (in steps) and ``deterministic``.
    :param name: The report's heading.
    :param description: The text under that heading.
    :param root: The folder that ``./my_env.py`` and ``./preset.yaml`` are relative to.
    :param keep_models: ``True`` keeps each run's last model, ``"best"`` its best too, and ``False`` none.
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
    keep_models: bool | str | None = True
    _keys: Sequence[str] = field(default=(), repr=False)

    @classmethod
    def load(cls, source: str | Path, **overrides: Any) -> "Study":
        """Read a study file, or the bundled study of that name.

        :param overrides: Top-level keys to replace. ``steps`` and ``seeds`` also replace those of ``base`` and of
            each environment and variant.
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
        refuse_unknown_keys(document, known, "key")
        if "envs" not in document:
            raise StudyError(f"{path} names no environment. Add a line such as `envs: [CartPole-v1]`.")
        document = without(document, {"steps", "seeds"} & overrides.keys())
        keys = [key for key in document if key not in overrides]
        return cls(**{"name": path.stem, **document, **overrides}, root=path.parent, _keys=keys)

    def __post_init__(self) -> None:
        for name in ("name", "description"):
            (instance_of(str, "text") | NONE).require(key_in(self._keys, name), getattr(self, name))
        _KEEP_MODELS.require(key_in(self._keys, "keep_models"), self.keep_models)
        document = {key_in(self._keys, name): plain(getattr(self, name), name) for name in _LAYERS}
        self.cells = expand(document, Path(self.root).resolve())
        self.baseline_name = self._baseline_among(list(dict.fromkeys(cell.variant for cell in self.cells)))

    def run(
        self,
        out: str | Path,
        *,
        jobs: int | None = None,
        ray: str | None = None,
        retry_failed: bool = False,
        progress: bool = True,
    ) -> "Results":
        """Check every variant, then make the runs that the results folder lacks.

        :param out: The results folder.
        :param jobs: How many cores to use. By default, all that are allowed. 0 runs in this process, for a debugger.
        :param ray: The address of a Ray cluster to run on.
        :param retry_failed: Also repeat the runs that failed. Their records are kept.
        :param progress: Show a progress bar.
        """
        from sb3_a2c_variants.study.results import Results
        from sb3_a2c_variants.study.run.runner import run_study

        heading = {"name": self.name or "Study", "description": self.description or "", "baseline": self.baseline_name}
        index = run_study(heading, self.cells, Path(out), jobs, ray, retry_failed, progress, self.keep_models)
        return Results(out, index)

    def _baseline_among(self, names: list[str]) -> str:
        if self.baseline in (None, ""):
            return names[0]
        given = str(self.baseline)
        for name in (given, unicodedata.normalize("NFC", given)):  # A file's keys have their accents composed.
            if name in names:
                return name
        hint = suggestion(given, names)
        if given.lower() in ("true", "false"):
            hint += " The algorithm's argument of that name goes under `base:` or a variant."
        raise StudyError(f"the baseline {given!r} is not a variant. {hint}", key_in(self._keys, "baseline"))


def bundled_studies() -> list[str]:
    return sorted(path.stem for path in BUNDLED.glob("*.yaml"))
