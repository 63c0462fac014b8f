"""Where the parts meet for finished runs and existing logs."""
