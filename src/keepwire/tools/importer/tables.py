"""The rows of an app table, from a database or from a dump of one. Nothing is ever written or executed."""

import logging
import re
from collections.abc import Collection, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

import sqlglot
from sqlalchemy import URL, Engine, create_engine, exc, inspect, literal_column, make_url, select
from sqlalchemy import table as named_table
from sqlglot import exp
from sqlglot.tokenizer_core import Token, TokenType

from keepwire.tenants.errors import Invalid
from keepwire.tenants.postgres import postgres_engine
from keepwire.tenants.store import first_line
from keepwire.tools.importer.options import Unreadable

Row = dict[str, Any]
_USUAL_TABLES = ("apps", "applications")  # Soketi's and Sockudo's.

# The rows after pg_dump's COPY are not SQL, so they are cut out before the rest is tokenized.
_COPY = re.compile(
    r"^(?P<statement>COPY\s[^;]*\sFROM\s+stdin[^;]*);(?P<data>.*?)(?P<end>\n\\\.|\Z)", re.I | re.M | re.S
)
_HEAD = re.compile(
    r"""(?P<verb>CREATE|INSERT|REPLACE|COPY)\s+(?:(?:UNLOGGED|TABLE|IF\s+NOT\s+EXISTS|IGNORE|INTO)\s+)*"""
    r"""(?:[`"]?[\w$-]+[`"]?\.)?[`"]?(?P<table>[\w$-]+)[`"]?\s*(?=\(|VALUES)""",
    re.I,
)
_COPY_ESCAPES = {"b": "\b", "f": "\f", "n": "\n", "r": "\r", "t": "\t", "v": "\v"}


def from_sqlite(path: Path, table: str | None) -> list[Row]:
    url = URL.create("sqlite", database=path.absolute().as_uri(), query={"mode": "ro", "uri": "true"})
    return _from_engine(str(path), create_engine(url), table)


def from_database(address: str, table: str | None) -> list[Row]:
    try:
        url = make_url(address)
    except (exc.ArgumentError, ValueError):
        raise Unreadable("expected a database URL such as mysql://user:password@host/name") from None
    if "@" in (url.host or ""):
        raise Unreadable("write an @ in the database's password as %40")
    where = url.set(query={}).render_as_string(hide_password=True)
    match url.get_backend_name():
        case "sqlite":
            return from_sqlite(Path(url.database or ""), table)
        case "mysql" | "mariadb" if url.database:
            engine = create_engine(url.set(drivername="mysql+pymysql"), connect_args={"connect_timeout": 5})
        case "postgres" | "postgresql":
            try:
                engine = postgres_engine(address)
            except Invalid as error:
                raise Unreadable(str(error)) from None
        case _:
            raise Unreadable(f"{where}: expected mysql://HOST/DATABASE, postgresql://HOST/DATABASE or a file")
    return _from_engine(where, engine, table)


def _from_engine(where: str, engine: Engine, table: str | None) -> list[Row]:
    try:
        with engine.connect() as db:
            name = _choose(where, inspect(db).get_table_names(), table)
            query: Any = select(literal_column("*")).select_from(named_table(name))
            return [dict(row) for row in db.execute(query).mappings()]
    except (exc.SQLAlchemyError, TypeError) as error:  # A driver's TypeError is an unknown option in the URL.
        raise Unreadable(f"{where}: {first_line(error)}") from None
    finally:
        engine.dispose()


def _choose(where: str, present: Collection[str], table: str | None) -> str:
    wanted = (table,) if table else _USUAL_TABLES
    found = [name for name in wanted if name in present]
    if len(found) == 1:
        return found[0]
    problem = "more than one table is" if found else "no table is"
    others = ", ".join(sorted(present)[:30]) or "none"
    raise Unreadable(
        f"{where}: {problem} called {' or '.join(wanted)}; name one with --table (it has: {others})"
    )


def from_dump(where: str, text: str, table: str | None) -> list[Row]:
    """Only the app table's statements are parsed, so whatever else the dump holds cannot get in the way."""
    logging.getLogger("sqlglot").setLevel(logging.ERROR)  # Its warnings quote statements.
    is_mysql = re.search(r"^(?:CREATE TABLE|INSERT|REPLACE)[^'\n]*`|^\s*`\w+` ", text, re.I | re.M)
    dialect = "mysql" if is_mysql else "postgres"
    statements = list(_statements(where, text, dialect))
    name = _choose(where, {head["table"] for _, head, _ in statements}, table)
    columns: list[str] = []
    rows: list[Row] = []
    for start, head, data in statements:
        if head["table"] != name:
            continue
        try:
            if head["verb"].upper() == "CREATE":
                columns = [c.name for c in sqlglot.parse_one(head.string, dialect).find_all(exp.ColumnDef)]
                continue
            names, tuples = (
                _copied(head, data) if head["verb"].upper() == "COPY" else _inserted(head, dialect)
            )
            if not (names or columns):
                raise Unreadable(f"{where}: the columns of {name} are not named; dump its CREATE TABLE too")
            rows += [dict(zip(names or columns, values, strict=True)) for values in tuples]
        except (sqlglot.errors.SqlglotError, ValueError):
            line = text.count("\n", 0, start) + 1
            raise Unreadable(f"{where}: the statement at line {line} is damaged or cut short") from None
    return rows


def _statements(where: str, text: str, dialect: str) -> Iterator[tuple[int, re.Match[str], str]]:
    """Each statement that makes or fills a table: its position, its head, and the data of a COPY."""
    at = 0
    for copy in _COPY.finditer(text) if dialect == "postgres" else ():
        yield from _split(text[at : copy.start()], at, dialect)
        if head := _HEAD.match(copy["statement"]):
            if not copy["end"]:
                raise Unreadable(f"{where}: the dump is cut short, inside the data of {head['table']}")
            yield copy.start(), head, copy["data"]
        at = copy.end()
    yield from _split(text[at:], at, dialect)


def _split(sql: str, offset: int, dialect: str) -> Iterator[tuple[int, re.Match[str], str]]:
    tokenizer = sqlglot.Dialect.get_or_raise(dialect).tokenizer()
    with suppress(sqlglot.errors.TokenError):  # A dump that is cut short matters only within the app table.
        tokenizer.tokenize(sql)
    start, psql_line = None, None
    for token in (*tokenizer.tokens, Token(TokenType.SEMICOLON, ";", start=len(sql))):
        if token.token_type == TokenType.SEMICOLON:
            if start is not None and (head := _HEAD.match(sql[start : token.start])):
                yield offset + start, head, ""
            start = None
        elif start is None and token.token_type == TokenType.BACKSLASH:
            psql_line = token.line  # A command such as \connect ends with its line, not a semicolon.
        elif start is None and token.line != psql_line:
            start = token.start


def _copied(head: re.Match[str], data: str) -> tuple[list[str], list[list[Any]]]:
    def unescape(cell: str) -> str | None:
        return None if cell == r"\N" else re.sub(r"\\(.)", lambda m: _COPY_ESCAPES.get(m[1], m[1]), cell)

    names = re.findall(r"\w+", head.string[head.end() :].partition(")")[0])
    return names, [list(map(unescape, line.split("\t"))) for line in data.split("\n") if line.strip()]


def _inserted(head: re.Match[str], dialect: str) -> tuple[list[str], list[list[Any]]]:
    insert = sqlglot.parse_one(f"INSERT INTO apps {head.string[head.end() :]}", dialect)
    if not isinstance(insert.expression, exp.Values):
        raise ValueError("expected VALUES")
    names = [column.name for column in insert.this.expressions]
    return names, [list(map(_value, row.expressions)) for row in insert.expression.expressions]


def _value(node: Any) -> Any:
    if isinstance(node, exp.Cast):
        return _value(node.this)
    if isinstance(node, exp.Introducer):
        return _value(node.expression)
    if isinstance(node, exp.Literal | exp.Boolean | exp.ByteString | exp.BitString):
        return node.this
    return None if isinstance(node, exp.Null) else node.sql()
