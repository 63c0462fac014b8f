"""From evidence to a verdict. Pure: no files, clock or processes."""
