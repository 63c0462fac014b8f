"""The base of every type that a suite file spells out."""

from msgspec import Struct


class Keys(Struct, frozen=True, kw_only=True, forbid_unknown_fields=True, omit_defaults=True):
    """A map in the suite file."""
