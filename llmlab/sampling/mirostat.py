"""Mirostat: a thermostat for surprise. It moves a ceiling, mu, to hold the mean at tau bits."""

import math

import numpy as np

from llmlab.sampling.candidates import Candidates

FITTED = 100


def mirostat_1(candidates: Candidates, mu: float) -> Candidates:
    """Top-k, with the k that would give a surprise of `mu` if the tokens followed Zipf's law."""
    head = candidates.allowed.best(FITTED).logits.astype(np.float64)
    # By that law, probability falls as rank ** -s. Fit s to the gaps between neighbours.
    rank_gaps, logit_gaps = np.diff(np.log(np.arange(1, len(head) + 1))), -np.diff(head)
    with np.errstate(all="ignore"):
        s = (rank_gaps @ logit_gaps) / (rank_gaps @ rank_gaps)
        k = ((s - 1) * np.exp2(mu) / (1 - len(candidates) ** (1 - s))) ** (1 / s)
    return candidates.best(int(np.clip(np.nan_to_num(k, nan=1), 1, len(candidates))))


def mirostat_2(candidates: Candidates, mu: float) -> Candidates:
    """Keep the tokens whose surprise is at most `mu` bits, or else the best one."""
    return candidates.best(max(1, int((candidates.surprises <= mu * math.log(2)).sum())))


def next_mu(mu: float, chance: float, tau: float, eta: float) -> float:
    """After a draw that was more surprising than `tau`, come down. After a duller one, go up."""
    if chance == 0:  # the token was forced, and says nothing about the ceiling
        return mu
    return mu - eta * (-math.log2(chance) - tau)
