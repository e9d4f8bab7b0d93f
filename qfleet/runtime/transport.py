"""What the supervisor needs of a way to run the parts."""

from typing import Any, Protocol

from qfleet.common.errors import RunFailed
from qfleet.runtime.parts import Part, Report


class Transport(Protocol):
    """A context manager that starts the parts and always ends them. Any method may raise RunFailed."""

    dashboard: str | None  # where the dashboard is and how to sign in
    processes: list[dict[str, Any]]  # role, name, pid and node of each part

    def __enter__(self) -> "Transport": ...

    def __exit__(self, *exception: object) -> None: ...

    def advance(self) -> list[Report]:
        """Let the parts work for a moment. Returns the reports that came in, each part's in order."""

    def call(self, part: Part, method: str, *args: Any) -> Any:
        """Call a role's method, and wait for the result."""

    def halt(self) -> list[Report]:
        """Give out no more work. Returns the last reports of the parts that can still give one."""


def frozen(part: object, timeout_seconds: float) -> RunFailed:
    return RunFailed(
        f"{part} is frozen: it has not answered for {timeout_seconds:g} s. "
        "If it is only slow, raise runtime.timeout_seconds."
    )
