BEGIN TRANSACTION;
CREATE TABLE jobs (
    id INTEGER PRIMARY KEY AUTOINCREMENT,
    state TEXT NOT NULL,
    ended_at REAL,
    record TEXT NOT NULL
);
INSERT INTO "jobs" VALUES(1,'stopped',NULL,'{"name": "command", "parameters": {"text": "PING"}, "options": {"concurrency": null, "rate": null, "retries": 0, "expires": 315360000.0}, "is_per_device": true, "submitted_at": 1798757706.1611893, "id": 1, "state": "stopped", "counts": {"waiting": 1, "running": 0, "succeeded": 1, "failed": 0, "expired": 0, "interrupted": 0, "cancelled": 0}, "abort_at": null, "expires_at": 2114117706.1655912, "ended_at": null, "result": "null", "error": null}');
CREATE TABLE partitions (
    job INTEGER NOT NULL REFERENCES jobs ON DELETE CASCADE,
    number INTEGER NOT NULL,
    key TEXT NOT NULL,
    parameters BLOB NOT NULL,
    state TEXT NOT NULL DEFAULT 'waiting',
    attempts INTEGER NOT NULL DEFAULT 0,
    result TEXT,
    error TEXT,
    PRIMARY KEY (job, number)
) WITHOUT ROWID;
INSERT INTO "partitions" VALUES(1,0,'"meter-1"',X'','succeeded',1,'"ACK 1 fine"','null');
INSERT INTO "partitions" VALUES(1,1,'"meter-2"',X'','waiting',0,NULL,NULL);
CREATE INDEX partitions_by_key ON partitions (job, key);
DELETE FROM "sqlite_sequence";
INSERT INTO "sqlite_sequence" VALUES('jobs',1);
COMMIT;
PRAGMA user_version = 1;
