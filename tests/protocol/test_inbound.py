import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from keepwire.protocol import inbound, outbound
from keepwire.protocol.names import Invalid

scalars = st.none() | st.booleans() | st.integers() | st.text()
values = st.recursive(
    scalars, lambda inner: st.lists(inner) | st.dictionaries(st.text(), inner), max_leaves=8
)


def nested(levels, innermost="1"):
    """A message whose JSON has that many levels, its own included."""
    return (
        '{"event":"client-x","data":' + "[" * (levels - 1) + innermost + "]" * (levels - 1) + "}"
    ).encode()


def test_json_may_have_64_levels_and_no_more():
    assert inbound.message(nested(64)).event == "client-x"
    with pytest.raises(Invalid, match="64 levels"):
        inbound.message(nested(65))


@pytest.mark.parametrize("text", ["[" * 100, '"' + "{" * 100, "\\"])
def test_brackets_in_strings_and_side_by_side_are_not_depth(text):
    assert inbound.message(nested(63, ",".join([json.dumps([text])] * 100))).event == "client-x"


def test_closing_brackets_in_a_string_do_not_hide_depth():
    with pytest.raises(Invalid, match="64 levels"):
        inbound.message(nested(40, json.dumps("]" * 100) + "," + "[" * 40 + "]" * 40))


@given(values, st.booleans())
def test_user_info_reaches_other_members_as_it_was_given(info, ascii_only):
    member = inbound.member(json.dumps({"user_id": 7, "user_info": info}, ensure_ascii=ascii_only))
    added = json.loads(outbound.member_added("presence-a", *member))
    assert json.loads(added["data"]) == {"user_id": "7", "user_info": info}
