"""What a study found, and how far it can be trusted, in plain sentences."""

from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING

from sb3_a2c_variants.study.statistics import MIN_SEEDS
from sb3_a2c_variants.study.summary import METRICS, POOLED, scopes

if TYPE_CHECKING:
    from sb3_a2c_variants.study.results import Results

MAX_NAMED = 8


def findings(results: "Results") -> Iterator[str]:
    scope = scopes(results)[0]
    overall = results.summary[results.summary["env"] == scope]
    where = " over all environments" if scope == POOLED else ""
    baseline = _listed([results.baseline])
    for metric, title in METRICS.items():
        sentences = []
        for verdict, sentence in {
            "better": "Better than {baseline}: {names}.",
            "worse": "Worse than {baseline}: {names}.",
            "cannot tell": "These seeds cannot tell {names} from {baseline}.",
        }.items():
            if names := list(overall["variant"][overall[f"{metric}_verdict"] == verdict]):
                sentences.append(sentence.format(names=_listed(names), baseline=baseline))
        if sentences:
            yield f"{title}{where}. {' '.join(sentences)}"


def cautions(results: "Results") -> Iterator[str]:
    counts, total = results.runs["status"].value_counts(), len(results.runs)
    for status, treatment in {
        "diverged": "diverged. From then on, such a run counts with the lowest score seen in its environment.",
        "failed": "failed, and the scores leave them out. `--retry-failed` repeats them.",
        "missing": "are still missing. Run the study again to make them.",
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


def evaluation(results: "Results") -> str:
    ways = {
        (settings["episodes"], "greedy" if settings["deterministic"] else "sampled"): None
        for settings in (cell["settings"]["eval"] for cell in results.cells.values())
    }
    described = " or ".join(f"{episodes} separate episodes with {actions} actions" for episodes, actions in ways)
    return f"A score is the mean raw return of {described}."


def _listed(names: Sequence[str]) -> str:
    quoted = [f"“{name}”" for name in names[:MAX_NAMED]]
    if len(names) > MAX_NAMED:
        quoted.append(f"{len(names) - MAX_NAMED} more")
    return " and ".join(filter(None, (", ".join(quoted[:-1]), quoted[-1])))
