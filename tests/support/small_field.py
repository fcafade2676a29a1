"""The method `field` at a size that tiny photos need."""

from dataclasses import dataclass

from nvs.models.fields.methods.field import Field


@dataclass(frozen=True)
class SmallField(Field):
    effort: int = 1 << 14
    entries: int = 1 << 15
