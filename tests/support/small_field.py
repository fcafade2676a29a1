"""The method `field` at a size that tiny photos need."""

from dataclasses import dataclass

from nvs.models.fields.methods.field import Field


@dataclass(frozen=True)
class SmallField(Field):
    samples_per_step: int = 1 << 14
    table_size: int = 1 << 15
