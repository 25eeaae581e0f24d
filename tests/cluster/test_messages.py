"""Nodes of different releases share these bytes. Add to the list; never change what is in it."""

from typing import get_args

import pytest

from keepwire.broker.redis import messages as m

RECORDED = {
    b"\x94\xa7event/1\xa4paid\xa31.2\xa2{}": m.Plain(name="paid", sender="1.2", payload="{}"),
    b"\x95\xaanumbered/1\xa2ab\xcd\x01\x00\xa0\xa2{}": m.Numbered(
        epoch="ab", seq=256, sender="", payload="{}"
    ),
    b"\x93\xa7added/1\xa3ann\xa4null": m.MemberAdded(user_id="ann", info="null"),
    b"\x93\xa9updated/1\xa3ann\xa2{}": m.MemberUpdated(user_id="ann", info="{}"),
    b"\x92\xa9removed/1\xa2\xc3\xa9": m.MemberRemoved(user_id="é"),
    b"\x93\xa7count/1\x02\xa4node": m.Count(count=2, joined_on="node"),
    b"\x93\xa6user/1\xa3ann\xc3": m.UserStatus(user_id="ann", online=True),
    b"\x92\xabterminate/1\xa3ann": m.Terminate(user_id="ann"),
    b"\x94\xaaquestion/1\xa2to\x07\x81\xa1a\x01": m.Question(reply_to="to", id=7, request={"a": 1}),
    b"\x92\xa8marker/1\xa3try": m.Marker(attempt="try"),
}


@pytest.mark.parametrize(("data", "message"), RECORDED.items(), ids=lambda each: type(each).__name__)
def test_recorded_bytes_still_decode_even_with_a_field_from_a_later_release(data, message):
    assert m.decode(data) == message
    assert m.decode(bytes([data[0] + 1]) + data[1:] + b"\x91\xa3new") == message


def test_every_kind_of_message_is_recorded():
    assert set(map(type, RECORDED.values())) == set(get_args(m.decode.__self__.type))
