"""Elasticsearch's `_bulk`: a line that names an action, then a document, and an answer for each."""

from collections.abc import Iterator

import msgspec

from keepwire.tools.intake.formats import json_lines, json_text, lines
from keepwire.tools.intake.formats.logs import Lot, Options
from keepwire.tools.intake.left_out import LeftOut
from keepwire.tools.intake.refusals import Refused

DEFAULTS = {"_msg_field": ["_msg,message,msg,log"], "_time_field": ["_time,@timestamp,timestamp"]}
_ACTION = msgspec.json.Decoder(dict[str, msgspec.Raw])
_ACTIONS = {name: name for name in ("create", "index", "update", "delete")}


class Bulk:
    def __init__(self, left_out: LeftOut) -> None:
        self._actions: list[str] = []
        self._causes: list[str | None] = []
        self._left_out = left_out
        left_out.on_place = self._fail

    def lots(self, body: bytes, options: Options, limit: int) -> Iterator[Lot]:
        return json_lines.lots_of(self._documents(body, limit), options, self._left_out)

    def answer(self) -> bytes:
        """Without spaces, since Vector looks for `"errors":true` as text."""
        outcomes = list(zip(self._actions, self._causes, strict=True))
        items = {outcome: _item(*outcome) for outcome in set(outcomes)}
        answer = {"took": 0, "errors": any(self._causes), "items": [items[outcome] for outcome in outcomes]}
        return msgspec.json.encode(answer)

    def _fail(self, place: int, cause: str) -> None:
        self._causes[place - 1] = cause

    def _documents(self, body: bytes, limit: int) -> Iterator[lines.Numbered]:
        remaining, last, action = lines.each(body, limit), b"", ""
        places, documents, size = [], [], 0
        for number, line in remaining:
            if line != last:
                last, action = line, _action_in(line, number)
            self._actions.append(action)
            self._causes.append(None)
            document = b"" if action == "delete" else next(remaining, (0, b""))[1]
            if action in ("update", "delete") or not document:
                self._left_out.add("bad_action", line, place=len(self._actions))
                continue
            places.append(len(self._actions))
            documents.append(document)
            if (size := size + len(document)) > lines.PIECE:
                yield places, documents
                places, documents, size = [], [], 0
        if documents:
            yield places, documents


def _action_in(line: bytes, number: int) -> str:
    try:
        (name,) = json_text.load(_ACTION, line[: lines.MAX_LINE])
        return _ACTIONS[name]
    except (json_text.Unreadable, ValueError, KeyError):
        raise Refused("corrupt", f'line {number} is not an action, such as {{"create":{{}}}}') from None


def _item(action: str, cause: str | None) -> object:
    """Agents retry an item only for 429 and 5xx, which would hold up their known streams."""
    if cause is None:
        return {action: {"status": 201}}
    return {action: {"status": 400, "error": {"type": cause, "reason": "left out"}}}
