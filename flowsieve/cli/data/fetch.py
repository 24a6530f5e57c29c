"""`flowsieve data fetch`"""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from flowsieve.common import require_extra


def run_command(
    names: Annotated[list[str] | None, Argument(metavar="NAME", help="nsl-kdd or unsw-nb15. [default: both]")] = None,
    out: Annotated[Path, Option(metavar="DIR", help="Each data set is stored in a subdirectory of DIR.")] = Path(
        "data"
    ),
    mirror: Annotated[
        str | None, Option(metavar="URL", help="Fetch URL/FILE instead of using the built-in mirrors.")
    ] = None,
) -> None:
    """Download public data sets, verify their checksums and show their terms."""
    require_extra("train", "Fetching data")
    from flowsieve.trainer import fetch_datasets

    for path in fetch_datasets(names or [], out, mirror):
        print(path)
