"""A rollout cut at its episodes' starts and padded, so that an LSTM can run over it without clearing its state."""

from typing import NamedTuple

import numpy as np

from sb3_a2c_variants.buffer import Bootstraps

# Shorter pieces get a block of their own once that spares about as many padded cells as one more call costs.
CELLS_PER_CALL = 128


class Pieces(NamedTuple):
    """
    The pieces, longest first, are the columns of a few ``(steps, pieces)`` blocks, whose cells are counted in one row.

    :param blocks: The shape of each.
    :param cells: The cell of each sample, and then of each bootstrap observation.
    :param rows: What each cell holds. Padding follows a piece's last step, so it may be any sample.
    :param first: The piece with which each environment begins.
    """

    blocks: list[tuple[int, int]]
    cells: np.ndarray
    rows: np.ndarray
    first: np.ndarray


def cut_into_pieces(episode_starts: np.ndarray, bootstraps: Bootstraps | None) -> Pieces:
    """
    A bootstrap observation is one more step of the piece that it follows.

    A time limit at the rollout's last step puts two in one cell. The later gets it: the other's value is unused.
    """
    steps = np.arange(len(episode_starts))[:, None]
    begins = (episode_starts != 0) | (steps == 0)
    piece = np.cumsum(begins.T).reshape(begins.T.shape).T - 1
    age = steps - np.maximum.accumulate(np.where(begins, steps, 0))
    pieces, ages = piece.ravel(), age.ravel()
    if bootstraps:
        pieces = np.append(pieces, piece[bootstraps.steps, bootstraps.envs])
        ages = np.append(ages, age[bootstraps.steps, bootstraps.envs] + 1)

    lengths = np.zeros(piece[-1, -1] + 1, int)
    np.maximum.at(lengths, pieces, ages + 1)
    order = np.argsort(-lengths, kind="stable")
    blocks, first_cells, strides = _blocks(lengths[order].tolist())
    rank = np.argsort(order)
    cells = first_cells[rank[pieces]] + ages * strides[rank[pieces]]
    rows = np.zeros(sum(length * width for length, width in blocks), int)
    rows[cells] = np.arange(len(cells))
    return Pieces(blocks, cells, rows, rank[piece[0]])


def _blocks(lengths: list[int]) -> tuple[list[tuple[int, int]], np.ndarray, np.ndarray]:
    """For falling ``lengths``: the blocks' shapes, each piece's first cell, and how far apart its cells are."""
    starts = [0]
    for index, length in enumerate(lengths):
        longest = lengths[starts[-1]]
        if 2 * length <= longest and (longest - length) * (len(lengths) - index) > CELLS_PER_CALL:
            starts.append(index)
    blocks, first_cells, strides, used = [], [], [], 0
    for start, stop in zip(starts, [*starts[1:], len(lengths)], strict=True):
        width = stop - start
        blocks.append((lengths[start], width))
        first_cells += [*range(used, used + width)]
        strides += [width] * width
        used += lengths[start] * width
    return blocks, np.array(first_cells), np.array(strides)
