"""What a study found, and how far it can be trusted, in plain sentences."""

from collections.abc import Iterator, Sequence
from typing import Any

from sb3_a2c_variants.study.report.analysis import Analysis
from sb3_a2c_variants.study.report.statistics import MIN_SEEDS
from sb3_a2c_variants.study.report.summary import METRICS
from sb3_a2c_variants.study.spec.cells import POOLED

MAX_NAMED = 8
_GAPS = "Verdicts and intervals allow for whatever they might have scored."
_VERDICTS = {
    "better": "Better than {baseline}: {names}.",
    "worse": "Worse than {baseline}: {names}.",
    "cannot tell": "These seeds cannot tell {names} from {baseline}.",
}


def findings(results: Analysis) -> Iterator[str]:
    scope, baseline = results.scopes[0], _listed([results.baseline])
    for metric, title in METRICS.items():
        verdicts = results.summary.set_index(["env", "variant"])[f"{metric}_verdict"].dropna()
        overall = {variant: verdict for (env, variant), verdict in verdicts.items() if env == scope}
        sentences = [
            sentence.format(names=_listed(names), baseline=baseline)
            for verdict, sentence in _VERDICTS.items()
            if (names := [variant for variant in overall if overall[variant] == verdict])
        ]
        # A gain in one environment and a loss in another cancel when they are pooled.
        exceptions = [
            f"{_listed([variant])} is {verdict} on {env}"
            for (env, variant), verdict in verdicts.items()
            if verdict not in ("cannot tell", overall.get(variant))
        ]
        if exceptions:
            listed = "; ".join(exceptions) if len(exceptions) <= MAX_NAMED else "see the table"
            sentences.append(f"Single environments differ: {listed}.")
        if sentences:
            yield f"{title}{' over all environments' if scope == POOLED else ''}. {' '.join(sentences)}"


def cautions(results: Analysis) -> Iterator[str]:
    counts, total = results.runs["status"].value_counts(), len(results.runs)
    for status, treatment in {
        "diverged": "diverged. From then on, such a run counts with the lowest score seen in its environment.",
        "failed": f"failed. {_GAPS} `--retry-failed` repeats them.",
        "missing": f"are still missing. {_GAPS} Run the study again to make them.",
    }.items():
        if status in counts:
            yield f"{counts[status]} of {total} runs {treatment}"
    if min(map(len, results.scored.values())) < MIN_SEEDS:
        yield (
            f"Where a variant has fewer than {MIN_SEEDS} runs, no 95% interval would hold, so none is given. "
            "The figures draw the single runs."
        )
    if any(cell["stop_at"] is not None for cell in results.cells.values()):
        yield "Runs stop on reaching their stop_at score and keep it from then on: compare their time to that score."


def evaluation(results: Analysis) -> str:
    return scoring([cell["settings"]["eval"] for cell in results.cells.values()]) + _compiled(results)


def scoring(evaluations: Sequence[dict[str, Any]]) -> str:
    ways = {(each["episodes"], "greedy" if each["deterministic"] else "sampled"): None for each in evaluations}
    described = " or ".join(f"{episodes} separate episodes with {actions} actions" for episodes, actions in ways)
    return f"A score is the mean raw return of {described}."


def _compiled(results: Analysis) -> str:
    cells = results.cells.values()
    compiled = [cell["variant"] for cell in cells if cell["settings"].get("vectorize") == "compiled"]
    who = "Every run" if len(compiled) == len(cells) else _listed(list(dict.fromkeys(compiled))) if compiled else ""
    where = " (where set)" if any(compiled.count(name) < len(results.envs) for name in compiled) else ""
    return who and (
        f" {who} trained and was evaluated on compiled environments{where}: for one of Gymnasium's, that is this "
        "package's port of it."
    )


def _listed(names: Sequence[str]) -> str:
    if len(names) > MAX_NAMED:
        return f"{len(names)} variants"
    quoted = [f"“{name}”" for name in names]
    return " and ".join(filter(None, (", ".join(quoted[:-1]), quoted[-1])))
