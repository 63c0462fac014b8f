"""Where the parts meet for a live run: schedule, watch, retry, cancel."""
