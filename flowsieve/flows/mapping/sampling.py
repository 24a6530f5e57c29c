"""Sampled traffic: records whose counters cover only some of a flow's packets, as with sFlow or sampled NetFlow."""

SAMPLED_REJECTION_DETAIL = (
    "the record is of sampled traffic, and the model was trained on whole flows; "
    "turn sampling off at the exporter, or train a model on its sampled records"
)
SAMPLED_FLOWS_NOTE = "flows of sampled traffic, which only a model trained on sampled flows scores"

MIN_TRAINING_SHARE = 0.1
"""The share of training flows that must be sampled for a model to learn them. Fewer are excluded from training."""
