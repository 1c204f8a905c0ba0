"""Write a study's report: one HTML page, PDF figures, and CSV and LaTeX tables."""

import base64
import io
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jinja2
import matplotlib
from filelock import FileLock
from matplotlib.figure import Figure

from sb3_a2c_variants.study.folder import slug, write_file
from sb3_a2c_variants.study.report import figures, findings, tables
from sb3_a2c_variants.study.report.analysis import Analysis
from sb3_a2c_variants.study.report.differences import flatten
from sb3_a2c_variants.study.report.grid_figures import grid_figures
from sb3_a2c_variants.study.spec.settings import show

DIAGNOSTICS = {"entropy": "Policy entropy (nats)", "value_loss": "Value error (mean squared)"}


def write_report(results: Analysis) -> Path:
    folder = results.folder
    shown = {
        "scores": tables.scores(results),
        "differences": tables.differences(results),
        "measures": tables.measures(results),
        "time-to-score": tables.time_to_score(results),
        "troubles": tables.troubles(results),
    }
    data = {
        "scores": results.summary,
        "differences": results.differences,
        "time-to-score": results.time_to_score(),
        "runs": results.runs,
        "curves": results.curves,
        "models": results.models,
    }
    files: dict[str, str | bytes] = {
        f"tables/{name}.csv": tables.as_csv(table) for name, table in data.items() if len(table)
    }
    files |= {f"tables/{name}.tex": tables.as_latex(table) for name, table in shown.items() if len(table)}
    images = {}
    with matplotlib.rc_context(figures.STYLE), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")  # the page's text is drawn in the browser's fonts
        for name, title, figure in _figures(results):
            images[name] = {"title": title, "svg": base64.b64encode(_drawn(figure, "svg", Date=None)).decode()}
            figure.set_layout_engine("none")  # laid out once
            files[f"figures/{name}.pdf"] = _drawn(figure, "pdf", CreationDate=None)
    files["report.html"] = _page(results, shown, images)

    with FileLock(folder / ".report.lock"):
        # What an earlier study's report left must not pass for part of this one.
        listing = folder / ".report-files"
        earlier = listing.read_text().split() if listing.exists() else []
        for path in [*folder.glob("figures/*.pdf"), *folder.glob("tables/*")]:
            if path.relative_to(folder).as_posix() in earlier:
                path.unlink()
        for name, content in (files | {listing.name: "\n".join(files)}).items():
            write_file(folder / name, content)
    return folder / "report.html"


def _figures(results: Analysis) -> Iterator[tuple[str, str, Figure]]:
    if not any(results.scored.values()):
        return
    yield "scores", "Scores of the variants", figures.comparison(results)
    yield "curves-by-steps", "Learning curves by steps", figures.learning_curves(results, "steps")
    yield "curves-by-time", "Learning curves by wall time", figures.learning_curves(results, "seconds")
    for number, (title, figure) in enumerate(grid_figures(results), start=1):
        yield f"grid-{number}-{slug(title)}", title, figure
    yield "diagnostics", "Entropy and value error", figures.diagnostics(results, DIAGNOSTICS)
    if measures := {
        name: name.replace("_", " ") for name in results.curves if name in ("staleness", *results.measures)
    }:
        yield "measures", "The study's own measures", figures.diagnostics(results, measures)
    yield "speed", "Steps a second", figures.speed(results)


def _drawn(figure: Figure, kind: str, **metadata: None) -> bytes:
    drawing = io.BytesIO()
    figure.savefig(drawing, format=kind, metadata=metadata)
    return drawing.getvalue()


def template(name: str) -> jinja2.Template:
    pages = jinja2.Environment(
        loader=jinja2.PackageLoader(__package__, "."),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    return pages.get_template(name)


def _page(results: Analysis, shown: dict[str, Any], images: dict[str, Any]) -> str:
    cells = results.cells.values()
    return template("page.html.jinja").render(
        title=results.index["name"],
        results=results,
        tables=shown,
        images=images,
        findings=list(findings.findings(results)),
        cautions=list(findings.cautions(results)),
        evaluation=findings.evaluation(results),
        limits={"lines": len(figures.COLOURS), "rows": figures.MAX_ROWS, "panels": figures.MAX_PANELS},
        settings={env: flatten(results.cells[env, results.baseline]["settings"]) for env in results.envs},
        versions=dict.fromkeys(item for cell in cells for item in cell["versions"].items()),
        sources=dict.fromkeys(item for cell in cells for item in cell["sources"].items()),
        number=tables.number,
        show=show,
    )
