"""A callback that keeps checkpoints of a run, and finding the one to go on from."""

import math
import os
import re
import signal
import tempfile
import threading
import warnings
from contextlib import ExitStack
from pathlib import Path
from time import monotonic
from typing import Any

from sb3_a2c_variants.a2c import A2CVariant
from sb3_a2c_variants.common.rules import NONE, POSITIVE, whole
from sb3_a2c_variants.envs.remote import processes_under, shielded_from
from sb3_a2c_variants.persistence.archive import Archive, Damaged
from sb3_a2c_variants.training.callbacks import OccasionalCallback

NAME = re.compile(r"checkpoint_(\d+)\.zip")
ENDING = {signal.SIGTERM, signal.SIGINT}
SIGNALS = [getattr(signal, name) for name in ("SIGTERM", "SIGINT", "SIGUSR1") if hasattr(signal, name)]


def list_checkpoints(folder: str | os.PathLike) -> dict[int, Path]:
    """The folder's checkpoints by their step, the earliest first."""
    found = {int(match[1]): path for path in Path(folder).glob("*.zip") if (match := NAME.fullmatch(path.name))}
    return dict(sorted(found.items()))


def latest_checkpoint(folder: str | os.PathLike) -> Path | None:
    """The checkpoint in ``folder`` with the most steps, if there is one. Damaged files are passed over."""
    for path in reversed(list_checkpoints(folder).values()):
        if _is_whole(path):
            return path
        warnings.warn(f"{path} is damaged, so the run goes on from before it.", stacklevel=2)
    return None


def _is_whole(path: Path) -> bool:
    try:
        return bool(Archive(path))
    except Damaged:
        return False


class AutoCheckpoint(OccasionalCallback):
    """
    Writes ``folder/checkpoint_STEP.zip`` between updates, and when ``learn()`` ends without an error.

    On SIGUSR1 it writes one and goes on. On Ctrl-C or SIGTERM it writes one after the next step, and then lets the
    signal take its course. A second Ctrl-C does not wait for that step. A rollout that is compiled as a whole counts
    as one step.

    :param folder: For one run alone.
    :param every_steps: Write after this many steps, counted over all environments.
    :param every_minutes: Write after this much time.
    :param keep: Delete all but this many of the newest.
    :param verbose: 1 prints each file's name.
    """

    model: A2CVariant

    def __init__(
        self,
        folder: str | os.PathLike,
        every_steps: int | None = None,
        every_minutes: float | None = 10,
        keep: int = 3,
        verbose: int = 0,
    ) -> None:
        super().__init__(verbose)
        (NONE | POSITIVE).check(every_steps=every_steps, every_minutes=every_minutes)
        whole(1).check(keep=keep)
        self.folder, self.every_steps, self.every_minutes, self.keep = Path(folder), every_steps, every_minutes, keep
        self._received: set[int] = set()

    def _init_callback(self) -> None:
        if not isinstance(self.model, A2CVariant):
            raise TypeError("AutoCheckpoint needs an A2CVariant or an A3C. For other models, use CheckpointCallback.")
        self.folder.mkdir(parents=True, exist_ok=True)
        later = {step: path for step, path in list_checkpoints(self.folder).items() if step > self.model.num_timesteps}
        if newest := max((step for step, path in later.items() if _is_whole(path)), default=0):
            raise FileExistsError(
                f"{self.folder} holds a checkpoint at step {newest}, and this run is at {self.model.num_timesteps}. "
                "Go on from it with load_checkpoint() and reset_num_timesteps=False, delete it, or use another folder."
            )
        for damaged in later.values():  # It would count among the newest, and push out a whole one.
            damaged.replace(damaged.with_suffix(".damaged"))
        for left_by_a_kill in self.folder.glob(".checkpoint_*.partial"):
            left_by_a_kill.unlink()

    def _on_training_start(self) -> None:
        # A trial, so that an attribute that cannot be pickled or a read-only folder is met now, not hours later.
        with tempfile.TemporaryFile(dir=self.folder) as trial:
            self.model.save_checkpoint(trial)
        self._received.clear()
        self._plan_next()
        if threading.current_thread() is threading.main_thread() and self.model.until_learn_ends:
            self._catch_signals(self.model.until_learn_ends)

    def _catch_signals(self, until_learn_ends: ExitStack) -> None:
        # on_training_end is skipped after an error, so the clean-up cannot be there.
        until_learn_ends.push(self._pass_on_signals)
        for number in SIGNALS:
            if number != signal.SIGINT or signal.getsignal(number) is not signal.SIG_IGN:
                until_learn_ends.callback(signal.signal, number, signal.signal(number, self._note) or signal.SIG_DFL)
        if self.model.env is not None and (processes := processes_under(self.model.env)):
            until_learn_ends.enter_context(shielded_from(SIGNALS, processes))
        until_learn_ends.push(self._write_if_cut_short)

    def steps_until_needed(self) -> float:
        return self._due_step - self.model.num_timesteps

    def _on_rollout_start(self) -> None:
        is_due = self._received or self.model.num_timesteps >= self._due_step or monotonic() >= self._due_time
        if is_due and self._received.isdisjoint(ENDING):
            self._received -= set(SIGNALS) - ENDING
            self._write()

    def _on_step(self) -> bool:
        return self._received.isdisjoint(ENDING)

    def _on_training_end(self) -> None:
        self._write()

    def _note(self, number: int, frame: Any) -> None:
        if number == signal.SIGINT and number in self._received:
            raise KeyboardInterrupt
        self._received.add(number)

    def _write_if_cut_short(self, kind: type | None, *_: Any) -> None:
        """A signal often goes to every process of a job, so learn() may have ended on a simulator's death."""
        if kind is not None and self._received & ENDING:
            self._write()

    def _pass_on_signals(self, kind: type | None, *_: Any) -> None:
        if signal.SIGTERM in self._received:
            is_fatal = signal.getsignal(signal.SIGTERM) is signal.SIG_DFL
            if is_fatal and hasattr(self.model, "close"):  # No `with` block will get to end A3C's workers.
                self.model.close()
            signal.raise_signal(signal.SIGTERM)
            if is_fatal:  # The first process of a container survives it, and must not seem to have finished.
                raise SystemExit(128 + signal.SIGTERM)
        if signal.SIGINT in self._received and kind is not KeyboardInterrupt:
            signal.raise_signal(signal.SIGINT)

    def _write(self) -> None:
        path = self.folder / f"checkpoint_{self.model.num_timesteps}.zip"
        self.model.save_checkpoint(path)
        for old in list(list_checkpoints(self.folder).values())[: -self.keep]:
            old.unlink()
        self._plan_next()
        if self.verbose >= 1:
            print(f"Saved {path}")

    def _plan_next(self) -> None:
        steps = self.every_steps
        self._due_step = (self.model.num_timesteps // steps + 1) * steps if steps else math.inf
        self._due_time = monotonic() + 60 * (self.every_minutes or math.inf)
