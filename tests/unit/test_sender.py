import threading

from triptych_backend.stages.sender import Outbox, Sender


class SlowReply:
    def __init__(self):
        self.sent, self.busy, self.go_on = [], threading.Event(), threading.Event()
        self.fail = self.sent.append

    def send(self, outputs, final):
        self.busy.set()
        assert self.go_on.wait(30)
        self.sent.append(outputs)


class Lists(Outbox):
    def render(self, results):
        return results, False


def test_results_that_wait_leave_as_one_response_and_before_an_error():
    sender, reply, error = Sender(), SlowReply(), RuntimeError()
    outbox = Lists(reply, sender)
    outbox.put(1)
    assert reply.busy.wait(30)
    for result in (2, 3, 4):
        outbox.put(result)
    outbox.fail(error)
    reply.go_on.set()
    sender.close()
    assert reply.sent == [[1], [2, 3, 4], error]
