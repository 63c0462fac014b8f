"""Reads what a job prints.

A line's *shape* is the line with every digit made 0. The grammar sees only shapes, so what it finds holds for all
lines of that shape, and is remembered. A long log has few shapes, and its numbers are then cut out in bulk.
"""
