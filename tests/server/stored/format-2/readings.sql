PRAGMA user_version = 2;
BEGIN TRANSACTION;
CREATE TABLE readings (
    id INTEGER PRIMARY KEY AUTOINCREMENT,
    device TEXT NOT NULL,
    received_at REAL NOT NULL,
    payload NOT NULL
, protocol TEXT, kind TEXT, time REAL, latitude REAL, longitude REAL, data TEXT);
INSERT INTO "readings" VALUES(65534,'meter-1',1772357400.25,'t=21.5','collector','line',NULL,NULL,NULL,NULL);
INSERT INTO "readings" VALUES(65535,'van-1',1772357400.25,X'FF00','gt06','position',1772357399.0,51.5,-0.125,'{"speed":50}');
INSERT INTO "readings" VALUES(65536,'van-1',1772357401.25,'t',NULL,NULL,NULL,NULL,NULL,NULL);
CREATE TABLE segment_devices (
    segment INTEGER NOT NULL,
    device TEXT NOT NULL,
    offsets TEXT NOT NULL,
    PRIMARY KEY (segment, device)
) WITHOUT ROWID;
INSERT INTO "segment_devices" VALUES(0,'meter-1','65534');
INSERT INTO "segment_devices" VALUES(0,'van-1','65535');
CREATE TABLE segments (
    segment INTEGER PRIMARY KEY,
    earliest REAL,
    latest REAL
);
INSERT INTO "segments" VALUES(0,1772357400.25,1772357400.25);
CREATE TABLE sources (
    number INTEGER PRIMARY KEY,
    source TEXT NOT NULL,
    after_id INTEGER NOT NULL,
    inode TEXT
);
INSERT INTO "sources" VALUES(1,'ee7a373f8587c6f0',0,'2842877');
DELETE FROM "sqlite_sequence";
INSERT INTO "sqlite_sequence" VALUES('readings',65536);
COMMIT;
