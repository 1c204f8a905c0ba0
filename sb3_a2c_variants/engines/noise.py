"""The random numbers behind a model's actions."""

from typing import Any

import numpy as np
import torch as th

BLOCK_SIZE = 4096


class Noise:
    """
    A stream of its own, so that nothing else that draws numbers, such as an evaluation, changes a run.

    Numbers are drawn in blocks: each call to NumPy's generator costs a microsecond and hands over the GIL.

    :param seed: The model's seed.
    :param stream: Tells apart the streams of one seed, and these from those that Gymnasium makes of it.
    """

    def __init__(self, seed: int, stream: tuple[int, ...] = (0, 0)) -> None:
        self.seed = seed
        self.generator = np.random.default_rng(np.random.SeedSequence(seed, spawn_key=stream))
        self.exploration: Any = None
        """gSDE's matrices, which last for several steps."""
        self._uniform = self._normal = np.empty(0)

    def uniform(self, count: int) -> np.ndarray:
        block = self._uniform if len(self._uniform) >= count else self.generator.random(max(count, BLOCK_SIZE))
        self._uniform = block[count:]
        return block[:count]

    def normal(self, count: int) -> np.ndarray:
        block = self._normal if len(self._normal) >= count else self.generator.standard_normal(max(count, BLOCK_SIZE))
        self._normal = block[count:]
        return block[:count]

    def for_steps(self, steps: int, count: int, normal: bool) -> np.ndarray:
        """A row for each step, with what a call of :meth:`normal` or :meth:`uniform` at each would give."""
        draw, pieces, missing = self.normal if normal else self.uniform, [], steps
        while missing:
            pieces.append(draw(count))  # It may begin a new block.
            more = min(missing - 1, len(self._normal if normal else self._uniform) // count)
            pieces.append(draw(more * count))
            missing -= 1 + more
        return np.concatenate(pieces).reshape(steps, count)

    def mark(self) -> Any:
        """A place in the stream, for :meth:`rewind`."""
        return self.generator.bit_generator.state, self._uniform, self._normal

    def rewind(self, mark: Any) -> None:
        self.generator.bit_generator.state, self._uniform, self._normal = mark

    def new_seed(self) -> int:
        return int(self.generator.integers(2**30))

    def state(self) -> dict[str, Any]:
        generator = self.generator.bit_generator.state
        unused = {"random": self._uniform, "standard_normal": self._normal}
        return {"seed": self.seed, "generator": generator, "unused": unused, "exploration": self.exploration}

    @classmethod
    def from_state(cls, state: dict[str, Any]) -> "Noise":
        noise = cls(state["seed"])
        noise.generator.bit_generator.state = state["generator"]
        noise._uniform, noise._normal = state["unused"]["random"], state["unused"]["standard_normal"]
        noise.exploration = state["exploration"]
        return noise


class TorchNoise(Noise):
    """torch's global generator, from which ``predict`` samples as it does in stock SB3."""

    def __init__(self) -> None:
        pass

    def uniform(self, count: int) -> np.ndarray:
        return th.rand(count, dtype=th.float64).numpy()

    def normal(self, count: int) -> np.ndarray:
        return th.randn(count, dtype=th.float64).numpy()

    def for_steps(self, steps: int, count: int, normal: bool) -> np.ndarray:
        if normal:  # torch draws many normal numbers in another way than it draws a few.
            return np.array([self.normal(count) for _ in range(steps)])
        return self.uniform(steps * count).reshape(steps, count)

    def mark(self) -> Any:
        return th.get_rng_state()

    def rewind(self, mark: Any) -> None:
        th.set_rng_state(mark)
