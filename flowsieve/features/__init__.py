"""Features that are computed from the fields that all flow formats share.

A feature of one record is a `ComputedColumns` that `select_columns` passes to the reader. Conversion treats each record
alone, so a feature that needs state across flows belongs in a stage between the reader and `Model.assess_flows`, which
takes any flow table that has the model's input columns.
"""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
