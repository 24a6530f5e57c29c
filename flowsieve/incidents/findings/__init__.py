"""Incidents from the findings of behavior detection."""
