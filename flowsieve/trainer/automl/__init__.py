"""`--method automl`, the default: an LLM proposes a bounded policy, and a short TPE search runs within it.

Implements Algorithm 1 of "An LLM-Assisted AutoML Framework for Intrusion Detection in IoT Networks". The paper calls
its stages AutoDP (balancing), AutoFE (feature selection) and CASH (the hyperparameter search). It gives no bounds for
the policy, so those are this project's.
"""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
