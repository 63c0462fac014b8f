"""From a suite file to validated jobs."""
