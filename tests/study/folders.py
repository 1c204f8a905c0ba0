"""Results folders of format 1, written by hand: every later release must open these."""

import json

from sb3_a2c_variants.study import Results


def run(scores, status="done", error=None):
    steps = [50 * n for n in range(len(scores))]
    curve = {"steps": steps, "seconds": [n / 25 for n in steps], "updates": [n // 5 for n in steps], "score": scores}
    logged = {name: [None, *[0.5] * (len(scores) - 1)][: len(scores)] for name in ("entropy", "value_loss")}
    return {"status": status, "curve": curve | logged if scores else {}} | ({"error": error} if error else {})


def write_folder(folder, runs, points=None, name="Study", **extras):
    """:param runs: a list of records, or None for a missing one, by environment and variant"""
    cells = []
    for number, ((env, variant), records) in enumerate(runs.items()):
        point = (points or {}).get(variant, {})
        evaluation = {"episodes": 7, "every": 50, "deterministic": False}
        settings = {"env": env, "algorithm": "A2C", "n_envs": 1, "steps": 100, "eval": evaluation, **point}
        files = {"setup": {"settings": settings, "versions": {"torch": "2.8.0"}, "sources": {}}}
        files |= {f"seed-{seed}": {"seed": seed, **record} for seed, record in enumerate(records) if record}
        (folder / "runs" / str(number)).mkdir(parents=True)
        for stem, content in files.items():
            (folder / "runs" / str(number) / f"{stem}.json").write_text(json.dumps({"format": 1, **content}))
        names = {"variant": variant, "env": env, "family": "" if point else variant, "point": point}
        optional = {"stop_at": None, "score_range": None} | extras
        cells.append(names | optional | {"seeds": list(range(len(records))), "runs": str(number)})
    defaults = {"A2C": {"gamma": 0.99, "n_steps": 5}}
    index = {"name": name, "description": "", "baseline": cells[0]["variant"], "cells": cells, "defaults": defaults}
    (folder / "study.json").write_text(json.dumps({"format": 1, **index}))
    return Results(folder)
