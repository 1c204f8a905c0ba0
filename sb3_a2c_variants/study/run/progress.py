"""The progress bar. Runs under way count too: each leaves its steps in its scratch folder as it goes."""

import threading
from contextlib import suppress
from pathlib import Path

from tqdm import tqdm


def note_steps(scratch: Path | None, steps: int) -> None:
    if scratch is not None:
        scratch.mkdir(exist_ok=True)
        (scratch / "steps").write_text(str(steps))


class Progress:
    """:param budgets: the steps of each run to be made, by its scratch folder"""

    def __init__(self, budgets: dict[Path, int], shown: bool) -> None:
        self._budgets = budgets
        self._under_way: dict[Path, int] = {}
        self._finished_runs = self._finished_steps = 0
        self._bar = tqdm(
            total=sum(budgets.values()),
            desc=f"0/{len(budgets)} runs",
            bar_format="{percentage:3.0f}%|{bar}| {desc} [{elapsed}, {remaining} left]",
            smoothing=0,
            disable=not (shown and budgets),
        )
        self._closed = threading.Event()
        self._ticker = threading.Thread(target=self._tick, daemon=True)
        self._ticker.start()

    def start(self, scratch: Path) -> None:
        self._under_way[scratch] = 0

    def finish(self, scratch: Path) -> None:
        self._under_way.pop(scratch, None)
        self._finished_runs += 1
        self._finished_steps += self._budgets[scratch]

    def close(self) -> None:
        self._closed.set()
        self._ticker.join()
        self._draw()
        self._bar.close()

    def _tick(self) -> None:
        # A job's log file gets a line a minute, not one a second.
        while not self._bar.disable and not self._closed.wait(1 if self._bar.fp.isatty() else 60):
            self._draw()

    def _draw(self) -> None:
        steps = self._finished_steps
        for scratch in list(self._under_way):
            with suppress(OSError, ValueError):  # not written yet, or just removed
                steps += min(int((scratch / "steps").read_text()), self._budgets[scratch])
        self._bar.n = min(steps, self._bar.total)
        self._bar.set_description_str(f"{self._finished_runs}/{len(self._budgets)} runs")
