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
	detail TEXT NOT NULL, trimmed_with TEXT, 
	PRIMARY KEY (id)
);
INSERT INTO "actions" VALUES(1,1.79868142984596014015e+09,'cli:root','plan.create','small',NULL,'name=small, max_connections=500, publish_rate=100/min','cli:root');
INSERT INTO "actions" VALUES(2,1.798681434197644949e+09,'cli:root','account.create','acme','acme','name=acme, plan=small, expires=2999-01-31','cli:root');
INSERT INTO "actions" VALUES(3,1.79868143650572800637e+09,'cli:root','account.password','acme','acme','set','cli:root');
INSERT INTO "actions" VALUES(4,1.79868143871946239466e+09,'cli:root','app.create','2','acme','name=Chat, account=acme, id=2, key=key2, secret, channels','cli:root');
CREATE TABLE alembic_version (
	version_num VARCHAR(32) NOT NULL, 
	CONSTRAINT alembic_version_pkc PRIMARY KEY (version_num)
);
INSERT INTO "alembic_version" VALUES('0005');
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
INSERT INTO "credentials" VALUES('first','2ff87b65bf03c1d55a06582ad2fc5924354447a95ae2950840055625e704718e','link','first start',NULL,NULL,1.79868142266704893108e+09,1.79868502266704893117e+09);
CREATE TABLE idempotency_keys (
	id TEXT NOT NULL, 
	owner TEXT NOT NULL, 
	created DOUBLE NOT NULL, 
	size INTEGER NOT NULL, 
	request TEXT NOT NULL, 
	attempt TEXT NOT NULL, 
	applied BOOLEAN NOT NULL, 
	answer BLOB, 
	PRIMARY KEY (id)
);
CREATE TABLE invitations (
	account TEXT NOT NULL, 
	digest TEXT NOT NULL, 
	stamp TEXT, 
	expires DOUBLE NOT NULL, 
	PRIMARY KEY (account)
);
CREATE TABLE operator_webhooks (
	id TEXT NOT NULL, 
	created DOUBLE NOT NULL, 
	owner TEXT NOT NULL, 
	event TEXT NOT NULL, 
	status TEXT NOT NULL, 
	attempts INTEGER NOT NULL, 
	answer TEXT, 
	due DOUBLE, 
	retry_until DOUBLE NOT NULL, 
	keep_until DOUBLE NOT NULL, 
	PRIMARY KEY (id)
);
CREATE TABLE passwords (
	account TEXT NOT NULL, 
	hash TEXT NOT NULL, 
	PRIMARY KEY (account)
);
INSERT INTO "passwords" VALUES('acme','$argon2id$v=19$m=19456,t=2,p=1$3v9JlGl7R0vJ25n2m+trNw$1UsgN0BvjGUz67j4Y1RvW38uHphHO8+O0c2FWNADNwY');
CREATE TABLE plans (
	name TEXT NOT NULL, 
	settings TEXT NOT NULL, 
	PRIMARY KEY (name)
);
INSERT INTO "plans" VALUES('small','{"name": "small", "max_connections": 500, "publish_rate": "100/min"}');
CREATE TABLE state (
	revision TEXT NOT NULL, 
	had_app BOOLEAN NOT NULL
, store_id TEXT);
INSERT INTO "state" VALUES('12ab8220e06f4df9',1,'6f3453fc');
CREATE TABLE usage (
	day TEXT NOT NULL, 
	metric TEXT NOT NULL, 
	account TEXT NOT NULL, 
	app TEXT NOT NULL, 
	run TEXT NOT NULL, 
	amount BIGINT NOT NULL, 
	PRIMARY KEY (day, metric, account, app, run)
);
INSERT INTO "usage" VALUES('2026-12-31','messages','acme','2','69a3991c23105a48',2);
CREATE TABLE used_names (
	kind TEXT NOT NULL, 
	name TEXT NOT NULL, 
	deleted BOOLEAN NOT NULL, 
	PRIMARY KEY (kind, name)
);
INSERT INTO "used_names" VALUES('app','1',0);
INSERT INTO "used_names" VALUES('account','acme',0);
INSERT INTO "used_names" VALUES('app','2',0);
CREATE INDEX ix_apps_account ON apps (account);
CREATE INDEX ix_usage_account ON usage (account, day);
CREATE INDEX ix_actions_account ON actions (account, id);
CREATE INDEX ix_actions_trimmed_with ON actions (trimmed_with, id);
CREATE INDEX ix_operator_webhooks_due ON operator_webhooks (due);
CREATE INDEX ix_operator_webhooks_owner ON operator_webhooks (owner, created);
CREATE INDEX ix_idempotency_keys_owner ON idempotency_keys (owner, created, size);
CREATE INDEX ix_idempotency_keys_created ON idempotency_keys (created);
COMMIT;
PRAGMA user_version = 0;
