CREATE TABLE samples (
    at REAL, source TEXT, seconds REAL, events INTEGER, lag INTEGER, lag_seconds REAL, dead_letters INTEGER,
    commits INTEGER, commit_seconds REAL, slowest_commit REAL, PRIMARY KEY (at, source)
) WITHOUT ROWID;
INSERT INTO samples VALUES (strftime('%s', 'now') - 3600, 't', 10, 50, 7, 1.5, 2, 4, 1, 0.5);
PRAGMA user_version = 1;
