"""One module for each group of commands. Each lists its own in `COMMANDS`, and imports the heavy parts late."""
