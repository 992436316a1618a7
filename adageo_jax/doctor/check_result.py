from typing import Literal, NamedTuple


class CheckResult(NamedTuple):
    subject: str
    status: Literal["ok", "note", "failed"]
    detail: str
    remedy: str | None = None


def create_check_result(subject: str, passed: bool, detail: str, remedy: str) -> CheckResult:
    if passed:
        return CheckResult(subject, "ok", detail)
    return CheckResult(subject, "failed", detail, remedy)
