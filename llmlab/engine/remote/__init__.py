"""The client for a model that runs somewhere else."""
