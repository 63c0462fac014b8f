"""Reads the files that jobs leave. `sniff` tells their formats apart, by content."""
