"""Reading tar and zip archives like directories, without unpacking them to any path.

`members` expands an archive from the `entries` that `tar_entries` and `zip_entries` list. `storage` holds the content.
"""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
