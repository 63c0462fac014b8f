"""Start a job somewhere, follow it, stop it, fetch its output. Knows nothing of losses."""
