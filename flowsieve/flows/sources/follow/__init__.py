"""Following logs as they grow and are rotated, for `replay --follow`.

`follower` schedules the work. `discovery` lists the files, `cursor_index` matches them with the stored `positions`,
and `log_reader` parses each open `log_file`.
"""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
