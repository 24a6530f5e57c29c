"""Scoring flows from Kafka or files, with model reload, drift metrics and the assessment of model fit."""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
