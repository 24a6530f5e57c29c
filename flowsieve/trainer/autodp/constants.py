"""Constants that several stages share."""

RANDOM_SEED = 42
"""The seed of every stochastic step of the paper's pipeline (section III-C3)."""
