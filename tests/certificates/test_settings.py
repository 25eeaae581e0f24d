import socket

import pytest

from keepwire.settings.errors import SettingsError
from keepwire.settings.sources import load


def test_domains_are_spelt_as_a_certificate_spells_them():
    settings = load(flags={"domain": ["WS.Example.test.", "ws.example.test", "straße.test"]}, environ={})
    assert settings.domain == ("ws.example.test", "xn--strae-oqa.test")


@pytest.mark.parametrize(
    ("values", "words"),
    [
        ({"domain": "*.example.test"}, "no wildcard"),
        ({"domain": "https://example.test"}, "without a scheme or a port"),
        ({"domain": "example.test:443"}, "without a scheme or a port"),
        ({"domain": "127.0.0.1"}, "expected a name"),
        ({"domain": "localhost"}, "expected a name"),
        ({"domain": "a..test"}, "expected a name"),
        ({"domain": "a.test", "port": 80}, "acme_port is 80 too"),
        ({"acme_directory": "http://127.0.0.1/dir"}, "starts with https://"),
        ({"acme_contact": "mailto:a@b.test"}, "one address"),
        ({"console_tls": True}, "console_tls needs"),
        ({"intake": {"tls": True, "logs_url": "http://127.0.0.1:1"}}, "intake.tls needs"),
    ],
)
def test_a_mistake_is_named(values, words):
    with pytest.raises(SettingsError, match=words):
        load(flags=values, environ={})


@pytest.mark.parametrize(("has_ipv6", "host"), [(True, "::"), (False, "0.0.0.0")])
def test_a_domain_listens_on_every_address_that_the_machine_has(monkeypatch, has_ipv6, host):
    monkeypatch.setattr(socket, "has_dualstack_ipv6", lambda: has_ipv6)
    assert load(flags={"domain": "a.test"}, environ={}).tls_address == (host, 443)
