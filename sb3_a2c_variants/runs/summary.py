"""One run's learning curve: in the terminal, as a picture and as a page."""

import base64
import io
import os
import warnings
from pathlib import Path

import matplotlib
import numpy as np
from matplotlib.figure import Figure

from sb3_a2c_variants.common.errors import SettingsError
from sb3_a2c_variants.study.folder import BUILT_IN_COLUMNS, read_json, write_file
from sb3_a2c_variants.study.report import figures, page
from sb3_a2c_variants.study.report.differences import flatten
from sb3_a2c_variants.study.report.findings import scoring
from sb3_a2c_variants.study.results import Results
from sb3_a2c_variants.study.run.keeping import BEST_POINT
from sb3_a2c_variants.study.spec.settings import show, stored

_BLOCKS = "▁▂▃▄▅▆▇█"
_MAX_BLOCKS = 60


def report(folder: str | os.PathLike[str]) -> Path:
    """Write the report.html of a run's folder or a study's, finished or not. Return its path."""
    return Summary(Path(folder)).write() if is_run(Path(folder)) else Results(Path(folder)).report()


def is_run(folder: Path) -> bool:
    return (folder / "setup.json").is_file() and not (folder / "study.json").is_file()


class Summary:
    """:param folder: One from ``train``, or one run of a study."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._described = read_json(folder / "setup.json")
        self._settings = stored(self._described["settings"])  # A folder from release 0.1 may hold secrets.
        path = next(filter(Path.is_file, (folder / "run.json", Path(f"{folder.resolve()}.json"))), None)
        record = read_json(path) if path else {}
        if not record.get("curve"):
            raise SettingsError(f"{folder} holds no learning curve. Give a run that has begun, or a whole study.")
        self._is_done = record["status"] == "done"
        self._curve = {name: np.array(values, float) for name, values in record["curve"].items()}

    def text(self) -> str:
        steps, scores = self._curve["steps"], self._curve["score"]
        heights = np.interp(np.linspace(steps[0], steps[-1], min(len(steps), _MAX_BLOCKS)), steps, scores)
        levels = (heights - scores.min()) / (np.ptp(scores) or 1) * (len(_BLOCKS) - 1)
        line = "".join(_BLOCKS[round(level)] for level in levels)
        return "\n".join([f"{scores[0]:.5g} {line} {scores[-1]:.5g}", *self._sentences(), f"Curve: {self._picture}"])

    def write(self) -> Path:
        """Write curve.png and report.html. Return the page's path."""
        picture = io.BytesIO()
        with matplotlib.rc_context(figures.STYLE), warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Glyph .* missing")
            self._figure().savefig(picture, format="png", dpi=120)
        write_file(self._picture, picture.getvalue())
        html = page.template("run.html.jinja").render(
            title=f"{self._settings['algorithm']} on {self._settings['env']}",
            sentences=self._sentences(),
            png=base64.b64encode(picture.getvalue()).decode(),
            settings={key: show(value) for key, value in flatten(self._settings).items()},
            seed=self._described.get("seed"),
            versions=self._described["versions"],
        )
        write_file(self._folder / "report.html", html)
        return self._folder / "report.html"

    @property
    def _picture(self) -> Path:
        return self._folder / "curve.png"

    def _sentences(self) -> list[str]:
        steps, seconds, score = (self._curve[name][-1] for name in ("steps", "seconds", "score"))
        last = f"{'Last' if self._is_done else 'Not finished. Latest'} score: {score:.5g}"
        sentences = [f"{last}, after {steps:,.0f} steps and {seconds:,.1f} s of training."]
        if (self._folder / BEST_POINT).is_file():
            best = read_json(self._folder / BEST_POINT)
            sentences.append(f"Best score: {best['score']:.5g}, at step {best['steps']:,}. --best takes that model.")
        return [*sentences, scoring([self._settings["eval"]])]

    def _figure(self) -> Figure:
        own = {name: name.replace("_", " ") for name in self._curve if name not in BUILT_IN_COLUMNS}
        below = {name: label for name, label in (page.DIAGNOSTICS | own).items() if name in self._curve}
        below = dict(list(below.items())[:4])
        figure = Figure((figures.WIDTH, 6 if below else 4), layout="constrained")
        layout = [["score"] * len(below)] * 2 + [list(below)] if below else [["score"]]
        for name, panel in figure.subplot_mosaic(layout).items():  # type: ignore[arg-type]
            panel.plot(self._curve["steps"], self._curve[name], ".-", color=figures.COLOURS[1])
            title = self._settings["env"] if name == "score" else below[name]
            figures.label(panel, title, "steps", "Score" if name == "score" else "")
        return figure
