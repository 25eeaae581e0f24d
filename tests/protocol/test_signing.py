"""The vectors agree with the official Node SDK."""

import hmac

import pytest
from hypothesis import given
from hypothesis import strategies as st

from keepwire.protocol.signing import SignatureError, check_auth, check_request, sign, signed_query

BODY = b'{"name":"e","channels":["a"],"data":"hi"}'
NOW = 1_700_000_000
QUERY = (
    f"auth_key=key1&auth_timestamp={NOW}&auth_version=1.0&body_md5=5e88b746b5b7f615958487df5538e00d"
    "&auth_signature=11cf73ac28b67c70abb80e89317ca434b6c7beff024fe5650169c95747acd7d2"
)


@pytest.mark.parametrize(
    ("text", "digest"),
    [
        ("12.34:private-room", "4d775341fb939f335e1e93b6136f36bad83de2daebf87528fec13a27a5b4eea9"),
        (
            '12.34:presence-room:{"user_id":"7"}',
            "3e659fd5490ac6871c4b9e158e95677ea0facbcf252b40ba2c9c6ca9d6803cb2",
        ),
        ('12.34::user::{"id":"7"}', "ff924b858dd50babeeac861d83d96114b6b9d5344f4692580cd499f88c74de47"),
    ],
)
def test_a_clients_signature_passes_only_under_its_secret(text, digest):
    check_auth(f"key1:{digest}", "key1", ["newer", "secret1"], [text])
    with pytest.raises(SignatureError, match="invalid signature"):
        check_auth(f"key1:{digest}", "key1", ["newer"], [text])


def test_requests_are_signed_as_the_sdks_sign_them():
    assert signed_query("POST", "/apps/1/events", BODY, "key1", "secret1", NOW) == QUERY


@pytest.mark.parametrize("skew", [-600, 600])
def test_the_clock_may_be_off_by_exactly_ten_minutes(skew):
    assert check_request("POST", "/apps/1/events", QUERY, BODY, "key1", ["secret1"], NOW + skew) == []
    with pytest.raises(SignatureError, match="clock"):
        check_request("POST", "/apps/1/events", QUERY, BODY, "key1", ["secret1"], NOW + skew * 1.01)


@given(st.text(), st.sampled_from([0, 1, 63, 64, 65, 200]), st.text())
def test_our_hmac_is_the_standard_librarys_for_any_length_of_secret(secret, length, text):
    secret = secret.ljust(length, "k")
    assert sign(secret, text) == hmac.digest(secret.encode(), text.encode(), "sha256").hex()
