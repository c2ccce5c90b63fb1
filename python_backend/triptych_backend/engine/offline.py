"""Running jobs on an engine with no server: to warm it, to judge it or to time it."""

from collections.abc import Iterable
from typing import Generic, TypeVar

from triptych_backend.engine.core import Engine
from triptych_backend.engine.job import Job
from triptych_contract.errors import NotFinite, RequestError

Result = TypeVar("Result")


class Collector(Generic[Result]):
    """A listener that keeps what it is given. Any failure but NaN is raised from the step."""

    def __init__(self) -> None:
        self.results: list[Result] = []

    def put(self, result: Result) -> None:
        self.results.append(result)

    def fail(self, error: RequestError) -> None:
        if not isinstance(error, NotFinite):
            raise error

    def cancelled(self) -> bool:
        return False


def run_to_the_end(engine: Engine, jobs: Iterable[Job]) -> None:
    for job in jobs:
        engine.add(job)
    while engine.busy:
        engine.step()
