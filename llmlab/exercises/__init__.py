"""Marks the answers to the lessons' exercises. Reading on will give those answers away.

Each module has the checks of one part of the course, and `marking` is what they share.
"""

from llmlab.exercises import debugging, experiments, images, inputs, loop, network, replies, tuning

__all__ = ["debugging", "experiments", "images", "inputs", "loop", "network", "replies", "tuning"]
