BEGIN TRANSACTION;
CREATE TABLE accounts (
	name TEXT NOT NULL, 
	"plan" TEXT, 
	settings TEXT NOT NULL, 
	PRIMARY KEY (name)
);
INSERT INTO "accounts" VALUES('acme','small','{"name": "acme", "plan": "small", "expires": "2999-01-31"}');
CREATE TABLE actions (
	id INTEGER NOT NULL, 
	time DOUBLE NOT NULL, 
	actor TEXT NOT NULL, 
	action TEXT NOT NULL, 
	target TEXT NOT NULL, 
	account TEXT, 
	detail TEXT NOT NULL, 
	PRIMARY KEY (id)
);
INSERT INTO "actions" VALUES(1,1.79818821324828982352e+09,'cli:root','plan.create','small',NULL,'name=small, max_connections=500, publish_rate=100/min');
INSERT INTO "actions" VALUES(2,1.79818821646641469006e+09,'cli:root','account.create','acme','acme','name=acme, plan=small, expires=2999-01-31');
INSERT INTO "actions" VALUES(3,1.79818821817819452283e+09,'cli:root','account.password','acme','acme','set');
INSERT INTO "actions" VALUES(4,1.79818822048032593728e+09,'cli:root','app.create','2','acme','name=Chat, account=acme, id=2, key=key2, secret, channels');
CREATE TABLE alembic_version (
	version_num VARCHAR(32) NOT NULL, 
	CONSTRAINT alembic_version_pkc PRIMARY KEY (version_num)
);
INSERT INTO "alembic_version" VALUES('0002');
CREATE TABLE apps (
	id TEXT NOT NULL, 
	"key" TEXT NOT NULL, 
	account TEXT, 
	settings TEXT NOT NULL, 
	PRIMARY KEY (id), 
	UNIQUE ("key")
);
INSERT INTO "apps" VALUES('2','key2','acme','{"id": "2", "key": "key2", "secret": "secret2x", "name": "Chat", "account": "acme", "channels": [{"match": "chat", "history": 10, "history_age": 3153600000.0}]}');
CREATE TABLE credentials (
	id TEXT NOT NULL, 
	digest TEXT NOT NULL, 
	kind TEXT NOT NULL, 
	name TEXT NOT NULL, 
	account TEXT, 
	stamp TEXT, 
	created DOUBLE NOT NULL, 
	expires DOUBLE, 
	PRIMARY KEY (id), 
	UNIQUE (digest)
);
INSERT INTO "credentials" VALUES('first','c88372b6091deb1da053ab4008b07d4b3a463b106786416a5e20e278ca27c7c4','link','first start',NULL,NULL,1.79818821218402671814e+09,1.7981918121840267181e+09);
CREATE TABLE passwords (
	account TEXT NOT NULL, 
	hash TEXT NOT NULL, 
	PRIMARY KEY (account)
);
INSERT INTO "passwords" VALUES('acme','$argon2id$v=19$m=19456,t=2,p=1$e/BGbxCxjamiZ6YQS93kfQ$xaRDTYk8O3T16f1uZrenvvTakDgq0PdVTP9+wp0B6V8');
CREATE TABLE plans (
	name TEXT NOT NULL, 
	settings TEXT NOT NULL, 
	PRIMARY KEY (name)
);
INSERT INTO "plans" VALUES('small','{"name": "small", "max_connections": 500, "publish_rate": "100/min"}');
CREATE TABLE state (
	revision TEXT NOT NULL, 
	had_app BOOLEAN NOT NULL
);
INSERT INTO "state" VALUES('4c64d5a8f1cce8b5',1);
CREATE TABLE usage (
	day TEXT NOT NULL, 
	metric TEXT NOT NULL, 
	account TEXT NOT NULL, 
	app TEXT NOT NULL, 
	run TEXT NOT NULL, 
	amount BIGINT NOT NULL, 
	PRIMARY KEY (day, metric, account, app, run)
);
INSERT INTO "usage" VALUES('2026-12-25','peak_connections','','1','da6a9f67957ef8e5',1);
INSERT INTO "usage" VALUES('2026-12-25','messages','acme','2','da6a9f67957ef8e5',2);
CREATE INDEX ix_apps_account ON apps (account);
COMMIT;
PRAGMA user_version = 0;
