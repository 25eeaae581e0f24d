"""The two headers with which a change asks for checks first, and the ETag that one of them refers to."""

from typing import Annotated

from fastapi import Depends, Header, Response

from keepwire.settings.tenancy import Account, App, Plan
from keepwire.tenants.consequences import Care, version_of

_IfMatch = Header(description="The ETag that was read. If the entry has changed since, the answer is 412.")
_AskFirst = Header(description="If the change would cut clients off or delete data, 409 says how.")


async def _care(
    if_match: Annotated[str | None, _IfMatch] = None, keepwire_ask_first: Annotated[bool, _AskFirst] = False
) -> Care:
    if if_match is None or if_match == "*":
        return Care(None, keepwire_ask_first)
    # A proxy that compresses an answer marks its tag as weak.
    tags = (tag.strip().removeprefix("W/").strip('"') for tag in if_match.split(","))
    return Care(frozenset(tags), keepwire_ask_first)


Careful = Annotated[Care, Depends(_care)]


def tag(response: Response, entry: App | Account | Plan) -> None:
    response.headers["ETag"] = f'"{version_of(entry)}"'
