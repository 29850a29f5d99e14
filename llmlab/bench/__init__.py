"""Benchmarks. Each is timed beside a peer, since only the ratio carries over to other machines."""
