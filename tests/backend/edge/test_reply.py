"""When a reply's last response leaves. The race that this avoids is too rare to wait for."""

import importlib
import sys
from unittest.mock import Mock, patch

import pytest

from triptych_contract.errors import DeadlineExceeded, InternalError

ENDINGS = {
    "answer": lambda reply: reply.send({}),
    "error": lambda reply: reply.fail(InternalError("no")),
    "timeout": lambda reply: reply.end_early(DeadlineExceeded(), "timeout"),
}


@pytest.fixture
def module():
    with patch.dict(sys.modules, triton_python_backend_utils=Mock()):
        yield importlib.import_module("triptych_backend.edge.reply")


@pytest.mark.parametrize("ending", ENDINGS)
@pytest.mark.parametrize(("pieces", "cancelled"), [(1, True), (1, False), (0, True)])
def test_only_a_cancelled_stream_ends_late_and_each_ends_once(module, ending, pieces, cancelled):
    sender = Mock(is_cancelled=lambda: cancelled)
    reply = module.TritonReply(sender, {}, Mock())
    with patch("threading.Timer") as timer:
        for _ in range(pieces):
            reply.send({}, final=False)
        ENDINGS[ending](reply)
        ENDINGS["error"](reply)

    assert timer.return_value.start.call_count == (pieces and cancelled)
    for (_, send), _ in timer.call_args_list:
        assert sender.send.call_count == pieces
        send()
    flagged = [bool(call.kwargs) for call in sender.send.call_args_list]
    assert flagged == [False] * pieces + [True]
