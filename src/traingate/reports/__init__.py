"""A result, shown to people and to other programs. Decides nothing."""
