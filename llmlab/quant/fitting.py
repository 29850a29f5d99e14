"""Choosing scales, so that scale * level comes close to each weight.

Every search here takes the same two steps from several starting points, and keeps the best: snap
the weights to their nearest levels, then solve for the scale that suits those levels.
"""

from collections.abc import Callable, Iterable
from typing import NamedTuple, TypeAlias

import numpy as np

from llmlab.arrays import Floats, Ints

Snap: TypeAlias = Callable[[Floats], Floats]  # [..., group] -> the nearest levels that exist


class Fit(NamedTuple):
    """A scale for each group, stored in two parts: the block's scale times a small multiplier."""

    scale: Floats  # [blocks, 1], already rounded to float16
    choices: Ints  # [blocks, groups]: which multiplier each group has
    targets: Floats  # [blocks, groups, group]: weights / their stored scale, still to be snapped


def fit_groups(groups: Floats, snap: Snap, peaks: Iterable[float], multipliers: Floats) -> Fit:
    """Choose the scales for weights [blocks, groups, group]. `multipliers` must be in rising order."""
    scale, choices = share_scale(best_scales(groups, snap, peaks), multipliers)
    return Fit(scale, choices, groups * reciprocal(scale * multipliers[choices])[..., None])


def best_scales(groups: Floats, snap: Snap, peaks: Iterable[float]) -> Floats:
    """The scale with the least weighted squared error for each group: [..., group] -> [...].

    Each try starts by mapping the group's largest weight to one of `peaks`. A negative peak means
    that the format's scales may have either sign.
    """
    largest, importance = extreme(groups), _importance(groups)
    scales, best_gain = np.zeros((2, *groups.shape[:-1]), np.float32)
    for peak in peaks:
        levels = snap(groups * (peak * reciprocal(largest if peak < 0 else np.abs(largest))))
        weighted = importance * levels
        agreement = np.vecdot(weighted, groups)
        scale = agreement * reciprocal(np.vecdot(weighted, levels))  # least squares
        gain = scale * agreement  # how much of the squared error this takes away
        scales, best_gain = np.where(gain > best_gain, scale, scales), np.maximum(gain, best_gain)
    return scales


def best_lines(groups: Floats, top: int, stretches: Iterable[float]) -> tuple[Floats, Floats]:
    """The best scale and depth for each group, where weight = scale * level - depth.

    Levels run from 0 to `top`, and a depth is never negative. Each try starts by spreading the group
    over `top` + stretch levels.
    """
    lowest = np.minimum(groups.min(axis=-1, keepdims=True), 0)
    unit = (groups - lowest) * reciprocal(groups.max(axis=-1, keepdims=True) - lowest)  # 0 to 1
    importance = _importance(groups)
    importance *= reciprocal(importance.sum(axis=-1, keepdims=True))
    mean = np.vecdot(importance, groups)
    scales, depths, best_gain = np.zeros((3, *groups.shape[:-1]), np.float32)
    for stretch in stretches:
        levels = np.minimum(np.rint(unit * (top + stretch)), top)
        weighted = importance * levels
        mean_level, square = np.vecdot(importance, levels), np.vecdot(weighted, levels)
        agreement = np.vecdot(weighted, groups)
        slope = (agreement - mean_level * mean) * reciprocal(square - mean_level**2)
        depth = np.maximum(slope * mean_level - mean, 0)
        scale = (agreement + depth * mean_level) * reciprocal(square)
        gain = scale * agreement - depth * mean
        better = gain > best_gain
        scales, depths = np.where(better, scale, scales), np.where(better, depth, depths)
        best_gain = np.maximum(gain, best_gain)
    return scales, depths


def share_scale(scales: Floats, multipliers: Floats) -> tuple[Floats, Ints]:
    """Quantize scales [blocks, groups] to one float16 for each block and a multiplier for each group."""
    shared = (extreme(scales) / extreme(multipliers)).astype(np.float16).astype(np.float32)
    return shared, nearest(multipliers, scales * reciprocal(shared))


def nearest(table: Floats, x: Floats) -> Ints:
    """The index of the entry nearest to each of `x`, in a table that is in rising order."""
    return np.searchsorted((table[1:] + table[:-1]) / 2, x)


def whole_numbers(low: int, high: int) -> Snap:
    return lambda x: np.clip(np.rint(x), low, high)


def span(low: float, high: float, step: float = 1) -> Floats:
    """Like `np.arange`, but in float32 and with `high` included."""
    return np.arange(low, high + step / 2, step).astype(np.float32)


def extreme(weights: Floats) -> Floats:
    """The weight furthest from zero along the last axis, with its sign."""
    furthest = np.take_along_axis(weights, np.abs(weights).argmax(-1, keepdims=True), axis=-1)
    return furthest + 0  # turns -0.0 into 0.0


def reciprocal(scale: Floats) -> Floats:
    """1 / scale, or 0 where the scale is almost zero."""
    return np.divide(1, scale, out=np.zeros_like(scale), where=np.abs(scale) > 1e-30)


def _importance(groups: Floats) -> Floats:
    """How much each weight's error counts. An error in a large weight tends to cost a model more."""
    return np.abs(groups) + np.sqrt(np.vecdot(groups, groups) / groups.shape[-1])[..., None]
