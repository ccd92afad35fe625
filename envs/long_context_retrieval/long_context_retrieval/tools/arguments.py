"""Argument types that several tools share. Their bounds are checked before a tool runs."""

from typing import Annotated

from pydantic import Field

Name = Annotated[str, Field(pattern=r"^[A-Za-z0-9_-]{1,64}$")]
Label = Annotated[str, Field(min_length=1, max_length=512)]
Passage = Annotated[str, Field(min_length=1, max_length=10_000)]
HitCount = Annotated[int, Field(ge=1, le=100)]
Scalar = (
    bool
    | Annotated[int, Field(ge=-(2**63), lt=2**63)]
    | float
    | Annotated[str, Field(max_length=10_000)]
)
Attributes = Annotated[dict[Label, Scalar], Field(max_length=32)]
