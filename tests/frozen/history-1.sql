CREATE TABLE runs (id TEXT PRIMARY KEY, stamp TEXT NOT NULL);
CREATE TABLE results (
    test TEXT NOT NULL, run TEXT NOT NULL, revision TEXT, started_at TEXT NOT NULL, status TEXT NOT NULL,
    final_loss REAL, step_time REAL, dirty INTEGER NOT NULL, attempts INTEGER NOT NULL, hardware TEXT NOT NULL,
    flags TEXT NOT NULL
);
INSERT INTO results VALUES ('train', 'run-000', 'c0ffee', '2020-01-01T00:00:00+00:00', 'failed', 7.5, 0.25, 1, 2, 'local: cpu', '');
