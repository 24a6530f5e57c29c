"""Public data sets to train on."""
