BEGIN TRANSACTION;
CREATE TABLE entries (kind TEXT NOT NULL, key TEXT NOT NULL, value TEXT, PRIMARY KEY (kind, key));
INSERT INTO "entries" VALUES('announced','["1","presence-room"]
"ann"','1');
CREATE TRIGGER forget AFTER INSERT ON entries WHEN new.value IS NULL
    BEGIN DELETE FROM entries WHERE rowid = new.rowid; END;
COMMIT;
PRAGMA user_version = 1;
