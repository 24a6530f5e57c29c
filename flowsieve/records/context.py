"""The recent behavior of a flow's source, in borderline messages and judgments. docs/detector.md defines it."""

from typing import Annotated

from msgspec import Meta, Struct

from flowsieve.records.fields import Probability

_Count = Annotated[int, Meta(ge=0, le=2**31)]


class SourceContext(Struct, frozen=True, kw_only=True, gc=False):
    """Statistics of the flows that the same source started in the `window_seconds` before a flow."""

    window_seconds: _Count
    flows: _Count
    peers: _Count
    """The number of distinct destination addresses."""
    ports: _Count
    """The number of distinct destination ports."""
    unanswered_share: Probability
    flagged_share: Probability
    """The fraction for which the trees' verdict was attack."""
    complete: bool
    """False if flows may be missing from the statistics or counted twice. No calibration applies to them then."""
