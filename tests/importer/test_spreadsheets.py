import pytest

from tests.importer.reports import SAMPLES, has, results

pytestmark = pytest.mark.slow


def test_a_databases_export(keepwire):
    assert results(keepwire.json("import", SAMPLES / "apps.csv")).keys() == {"007", "1002", "1003"}
    has(keepwire, "007", name="Zoë's shop, main", max_connections=1500, max_event_size=512, enabled=True)
    has(keepwire, "1002", max_connections=None, enabled=False, webhooks=[])
    assert keepwire.json("apps", "show", "007")["webhooks"][0]["events"] == ["member_added"]


@pytest.mark.parametrize(
    "content",
    [
        "\ufeffApp ID,App Key,App Secret,Max Connections,max_event_payload_in_kb\r\n"
        '007,k,s,"1,500",0.5\r\n,,,,\r\n',
        'sep=;\nOur apps;;\n\nID;KEY;SECRET;MAX_CONNECTIONS;maxEventPayloadInKb;\n="007";k; s ;1 500;0,5;\n',
        "id\tkey\tsecret\tmax_connections\tmax_event_payload_in_kb\tenabled\n'007\tk\ts\t1500\t.5\tNULL".encode(
            "utf-16"
        ),
    ],
    ids=["excel", "continental", "unicode-text"],
)
def test_a_sheet_however_it_was_saved(keepwire, write, content):
    assert results(keepwire.json("import", write("apps.txt", content))) == {"007": "created"}
    has(keepwire, "007", key="k", secret="s", max_connections=1500, max_event_size=512, enabled=True)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("1,k,s\n", "expected a row that names the columns"),
        ("id,key,secret\n1.23457E+11,k,s\n", "line 2: a spreadsheet has rewritten the id"),
        ("id;key;secret;max_connections\n1;k;s;1.500\n", "thousands or a fraction"),
        ("id,key,secret\n1,k,s,t\n", "more cells than the header"),
        ("id,key,secret,enabled\n1,k,sec", "cut short"),
        ('id,key,secret\n1,k,"sec', "line 2"),
        ("id,app_id,key,secret\n1,2,k,s\n", "more than one column is called id"),
        (b"PK\x03\x04", "save the sheet as CSV"),
    ],
)
def test_a_sheet_that_could_be_misread_is_refused(keepwire, write, content, message):
    assert message in keepwire.fails("import", write("apps.csv", content))
