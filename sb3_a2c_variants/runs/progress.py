"""What a run shows while it trains: in the terminal, and in TensorBoard."""

import shutil
import sys
import threading
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from stable_baselines3.common.logger import TensorBoardOutputFormat
from tqdm import tqdm

from sb3_a2c_variants.study.run.recorder import Point

_BAR = "{percentage:3.0f}%|{bar}| {n:,} steps{postfix} [{elapsed}, {remaining} left]"


class Display:
    """A progress bar on a terminal, and elsewhere a line for each evaluation.

    A thread draws the bar, so that the training loop pays nothing for it.
    """

    def __init__(self, steps: int, shown: bool) -> None:
        self._steps, self._shown = steps, shown
        self._bar: tqdm | None = None
        self._closed = threading.Event()
        self._ticker = threading.Thread(target=self._tick, daemon=True)

    def add(self, point: Point, model: Any) -> None:
        if self._shown and not sys.stdout.isatty():
            print(f"step {point['steps']:>11,} {point['seconds']:>9.1f} s   score {point['score']:>10.5g}", flush=True)
        elif self._shown:
            self.follow(model, point["score"])

    def follow(self, model: Any, score: float) -> None:
        """Start the bar, or give it the latest score."""
        text = f"score {score:.5g}"
        if self._bar is not None:
            self._bar.set_postfix_str(text, refresh=False)
        elif self._shown and sys.stdout.isatty():
            self._model, done = model, min(model.num_timesteps, self._steps)
            columns, rows = shutil.get_terminal_size()  # tqdm draws nothing on a terminal that reports no size.
            self._bar = tqdm(
                total=self._steps,
                initial=done,
                postfix=text,
                bar_format=_BAR,
                file=sys.stdout,
                ncols=columns - 1,
                nrows=rows,
            )
            self._ticker.start()

    def close(self) -> None:
        if self._bar is not None:
            self._closed.set()
            self._ticker.join()
            self._draw()
            self._bar.close()

    def _tick(self) -> None:
        while not self._closed.wait(0.5):
            self._draw()

    def _draw(self) -> None:
        assert self._bar is not None
        self._bar.n = min(self._model.num_timesteps, self._steps)
        self._bar.refresh()


class ScoreLog:
    """Each evaluation's score in TensorBoard, if that is installed, under the name that SB3's ``EvalCallback`` uses.

    :param tensorboard_log: The setting of that name. The scores then go beside the model's own logs.
    """

    def __init__(self, out: Path, tensorboard_log: str | None) -> None:
        folder = Path(tensorboard_log, f"{out.resolve().name}-eval") if tensorboard_log else out / "tensorboard"
        self._writer = TensorBoardOutputFormat(str(folder)) if find_spec("tensorboard") else None

    def add(self, point: Point) -> None:
        if self._writer is not None:
            self._writer.write({"eval/mean_reward": point["score"]}, {"eval/mean_reward": ()}, int(point["steps"]))

    def close(self) -> None:
        if self._writer is not None:
            self._writer.close()
