"""Summarize, replay or discard rejected records."""
