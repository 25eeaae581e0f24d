BEGIN TRANSACTION;
CREATE TABLE events (
        id INTEGER PRIMARY KEY, app TEXT NOT NULL, channel TEXT NOT NULL, generation INTEGER NOT NULL,
        seq INTEGER NOT NULL, at REAL NOT NULL, size INTEGER NOT NULL, key BLOB, sender TEXT,
        name TEXT NOT NULL, data TEXT NOT NULL
    );
INSERT INTO "events" VALUES(1,'2','chat',0,1,1.79868144744315195089e+09,73,NULL,NULL,'e','plain');
INSERT INTO "events" VALUES(2,'2','chat',0,2,1.79868144744832205773e+09,87,NULL,NULL,'e','café "☕"
𝄞');
CREATE TABLE generations (app TEXT PRIMARY KEY, generation INTEGER NOT NULL, rules TEXT NOT NULL);
INSERT INTO "generations" VALUES('2',0,'[(''chat'', True)]');
CREATE TABLE heads (
        app TEXT NOT NULL, channel TEXT NOT NULL, generation INTEGER NOT NULL, seq INTEGER NOT NULL,
        at REAL NOT NULL, PRIMARY KEY (app, channel)
    ) WITHOUT ROWID;
CREATE TABLE keys (key BLOB NOT NULL, at REAL NOT NULL);
CREATE TABLE meta (name TEXT PRIMARY KEY, value TEXT NOT NULL);
INSERT INTO "meta" VALUES('epoch','d327c114');
INSERT INTO "meta" VALUES('revision','2');
INSERT INTO "meta" VALUES('open_during_boot','');
CREATE INDEX keys_by_age ON keys (at);
CREATE TRIGGER keep_key AFTER INSERT ON events WHEN new.key IS NOT NULL
    BEGIN INSERT INTO keys (key, at) VALUES (new.key, new.at); END;
COMMIT;
PRAGMA user_version = 1;
