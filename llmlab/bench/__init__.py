"""Timings, each taken beside a peer in the same run, since only the ratio carries to other machines."""
