BEGIN TRANSACTION;
CREATE TABLE readings (
    id INTEGER PRIMARY KEY AUTOINCREMENT,
    device TEXT NOT NULL,
    received_at REAL NOT NULL,
    payload NOT NULL
);
INSERT INTO "readings" VALUES(1,'meter-1',1.79875770615960526473e+09,'t=21.5');
INSERT INTO "readings" VALUES(2,'meter-1',1.79875770615960526473e+09,X'FF00');
DELETE FROM "sqlite_sequence";
INSERT INTO "sqlite_sequence" VALUES('readings',2);
COMMIT;
PRAGMA user_version = 1;
