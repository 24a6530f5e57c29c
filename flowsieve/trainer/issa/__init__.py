"""`--method issa`: feature selection by an improved salp swarm, then SMOTE-Tomek and a scikit-learn tree model.

Implements "An Efficient NIDPS with Improved Salp Swarm Feature Optimization Method". Section and equation numbers
refer to that paper.
"""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
