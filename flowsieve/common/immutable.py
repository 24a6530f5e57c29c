"""The base class of validated data that is stored as JSON."""

from pydantic import BaseModel, ConfigDict


class ImmutableModel(BaseModel):
    """A frozen pydantic model that refuses unknown keys, infinities and NaN."""

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)
