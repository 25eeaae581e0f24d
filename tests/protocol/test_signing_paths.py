"""`check_request` has a fast path for the usual publish. It may never change a verdict."""

import hashlib
import hmac
import re
from collections import Counter
from unittest.mock import patch
from urllib.parse import quote

import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from keepwire.protocol import signing
from keepwire.settings.tenancy import App

NOW = 1_700_000_000
NEVER = re.compile("(?!)")
AWKWARD = "aF0.-_ %+&=\né"


def is_allowed(key):
    """The paths would disagree about a key with % or &, since only the general one decodes."""
    try:
        App(id="1", key=key, secret="secret")
    except ValueError:
        return False
    return True


keys = st.sampled_from(["key1", "a-b_c.d", "0" * 20]) | st.text("abc019", min_size=1)
awkward_keys = (st.sampled_from(["a%41", "a&b", "a+b", "a=b", "+"]) | st.text("aF0.+=%", max_size=4)).filter(
    is_allowed
)
bodies = st.binary(min_size=1, max_size=20)
skews = st.sampled_from([0, 600, -600]) | st.floats(-600, 600)


def request(key="key1", secret="new", stamp=NOW, body=b"{}", *, early=False, escape=False, **changes):
    """The arguments of `check_request` for a publish, signed without the code under test."""
    fields = {"auth_key": key, "auth_timestamp": stamp, "auth_version": "1.0"}
    fields |= {"body_md5": hashlib.md5(body).hexdigest()} | changes
    text = "POST\n/apps/1/events\n" + "&".join(f"{name}={value}" for name, value in sorted(fields.items()))
    parts = [f"{name}={quote(str(value)) if escape else value}" for name, value in fields.items()]
    signature = hmac.digest(secret.encode(), text.encode(), "sha256").hex()
    parts.insert(1 if early else len(parts), f"auth_signature={signature}")
    return {
        "method": "POST",
        "path": "/apps/1/events",
        "query": "&".join(parts),
        "body": body,
        "key": key,
        "secrets": ["new", "old"],
        "now": NOW,
    }


@st.composite
def edited(draw, query):
    parts = query.split("&")
    at, part = draw(st.integers(0, len(query) - 1)), draw(st.sampled_from(parts))
    text = draw(st.text(AWKWARD, max_size=2))
    return draw(
        st.sampled_from(
            [
                query[:at] + text + query[at + 1 :],
                query[:at] + text + query[at:],
                query[:at] + f"%{ord(query[at]):02x}" + query[at + 1 :],
                query[:at] + query[at:].upper(),
                query[:at],
                query + text,
                query.replace(part, f"{part}0"),
                query.replace(part, f"{part[:-1]}0"),
                f"{query}&{part}",
                f"{query}&{part}0",
                "&".join(each for each in parts if each != part),
                "&".join(draw(st.permutations(parts))),
            ]
        )
    )


SIGNED_DIFFERENTLY = {
    "key": awkward_keys,
    "secret": st.sampled_from(["old", "older", ""]),
    "stamp": st.sampled_from([NOW + 601, NOW - 601, f"0{NOW}", f"+{NOW}", f"{NOW}.0", "\u0661" * 10, 0, ""]),
    "body": st.just(b""),
    "auth_version": st.sampled_from(["1", "1.1", "1x0", "2.0"]),
    "body_md5": st.sampled_from(["0" * 32, "", hashlib.md5(b"").hexdigest()]),
    "info": st.text(AWKWARD),
}
CHECKED_DIFFERENTLY = {
    "method": st.sampled_from(["GET", "post"]),
    "path": st.sampled_from(["/apps/2/events", "/apps/1/batch_events", "/apps/é/events"]),
    "body": st.none() | st.binary(max_size=20),
    "key": keys | awkward_keys,
    "secrets": st.sampled_from([["new"], ["old"], ["newer", "new"], ["newer", "newest"]]),
    "now": st.sampled_from([-601, -600.001, 600.001, 601, 1e9]).map(lambda skew: NOW + skew),
}
FAULTS = [
    *(("signed", name) for name in SIGNED_DIFFERENTLY),
    *(("checked", name) for name in CHECKED_DIFFERENTLY),
    *[("edited", "query")] * 5,
]


@st.composite
def requests(draw):
    """Mostly no fault or one: with more, one check would hide that another is missing."""
    faults = [draw(st.sampled_from(FAULTS)) for _ in range(draw(st.sampled_from([0, 0, 1, 1, 1, 2])))]
    signed = {
        "key": draw(keys),
        "body": draw(bodies),
        "early": draw(st.booleans()),
        "escape": draw(st.booleans()),
    }
    signed |= {name: draw(SIGNED_DIFFERENTLY[name]) for when, name in faults if when == "signed"}
    arguments = request(**signed) | {"now": NOW + draw(skews)}
    arguments |= {name: draw(CHECKED_DIFFERENTLY[name]) for when, name in faults if when == "checked"}
    if ("edited", "query") in faults:
        arguments["query"] = draw(edited(arguments["query"]))
    return arguments


def verdict(arguments):
    """The cause and message of a refusal, or "accepted" and the parameters that a handler may use."""
    try:
        pairs = signing.check_request(**arguments)
    except signing.SignatureError as error:
        return error.cause, str(error)
    standard = {"auth_key", "auth_timestamp", "auth_version", "auth_signature", "body_md5"}
    return "accepted", [(name, value) for name, value in pairs if name not in standard]


@pytest.mark.slow
def test_the_fast_path_and_the_general_one_agree():
    seen = Counter()

    @settings(max_examples=1500)
    @given(requests())
    @example(request(key="a+b", escape=True))
    @example(request(key="a+b"))
    @example(request() | {"query": request()["query"].replace("key1", "key2")})
    def agree(arguments):
        with patch.object(signing, "parse_query", wraps=signing.parse_query) as parse:
            actual = verdict(arguments)
        with patch.object(signing, "_USUAL_PUBLISH", NEVER):
            assert actual == verdict(arguments)
        seen[actual[0] if parse.called else "fast"] += 1

    agree()
    assert seen["fast"] > seen.total() / 5, seen
    refusals = {"auth_missing", "wrong_key", "clock_skew", "auth_version", "body_md5", "bad_signature"}
    assert seen.keys() == {"fast", "accepted", *refusals}
