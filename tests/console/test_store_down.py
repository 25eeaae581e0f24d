from tests.console.support import PASSWORD, refusal


def test_only_the_operator_is_told_why_the_store_is_down(console, operator, tmp_path):
    console.add_account("acme")
    console.services.registry.close()
    (tmp_path / "tenants.db").write_text("not a database" * 100)
    stranger = console.client().post("session", json={"account": "acme", "password": PASSWORD})
    own = operator.get("apps")
    assert refusal(stranger) == refusal(own) == (503, "store_down")
    assert str(tmp_path) in own.text and str(tmp_path) not in stranger.text
