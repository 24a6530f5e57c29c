"""Incidents and hosts as text, tables and charts, for the terminal, pages and notifications alike."""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
