"""What is wrong with the daemon at this moment, for /healthz and `casfs doctor`."""

import structlog

log = structlog.get_logger()


class Health:
    def __init__(self) -> None:
        self.failures: dict[str, str] = {}
        """For each part of the daemon that does not work, the reason and what to do."""
        self.warnings: list[str] = []
        """Settings that could not be applied, and without which the daemon goes on."""

    def report(self, part: str, failure: str | None) -> None:
        if failure is None:
            if self.failures.pop(part, None):
                log.info("working again", part=part)
        elif self.failures.get(part) != failure:
            self.failures[part] = failure
            log.error("not working", part=part, error=failure)

    def warn(self, warning: str) -> None:
        self.warnings.append(warning)
        log.warning("a setting is not in effect", error=warning)
