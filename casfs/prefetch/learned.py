"""Chooses among the jobs that nodes have learned for an image, as a start shows which of them it is."""

import functools

import structlog

from cache_tiers.errors import Error
from casfs.node.image import OpenImage
from casfs.prefetch.profile import Plan, plan_of_reads
from indexer.format.learned import Job, checked, decode_records, jobs_of
from indexer.format.profile_reads import file_ids_by_path

log = structlog.get_logger()


class LearnedJobs:
    """Each job's plan is handed out once. Everything blocks."""

    def __init__(self, image: OpenImage, data: bytes) -> None:
        self._image = image
        self._data = data
        self.any_left = True
        self._taken: set[int] = set()
        self._plans: dict[int, tuple[Plan, frozenset[int]]] = {}

    @functools.cached_property
    def _jobs(self) -> list[Job]:
        try:
            return jobs_of(decode_records(self._data, self._image.index.digest))
        except Error as error:
            log.warning("starting without what was learned", image=self._image.name, error=str(error))
            return []

    @functools.cached_property
    def _likely(self) -> list[int]:
        """The jobs that another command may turn out to be. A scan has every chunk, so it would match any start."""
        return [number for number, job in enumerate(self._jobs) if not job.is_scan(self._image.index.content_count)]

    def first(self, command: int | None) -> Plan | None:
        """Return the command's own job. For an unknown one, the image's usual job stands in for a profile."""
        own = (
            number
            for number, job in enumerate(self._jobs)
            if command is not None and any(record.command == command for record in job.records)
        )
        number = next(own, self._likely[0] if self._likely and not self._image.metadata.profile else None)
        if number is None or number in self._taken:
            return None
        self._taken.add(number)
        return self._plan(number, command)

    def reading(self, chunk_id: int) -> Plan | None:
        """Return the smallest job that reads a chunk which no plan has brought."""
        left = [number for number in self._likely if number not in self._taken]
        self.any_left = bool(left)
        for number in left:
            if number not in self._plans:
                plan = self._plan(number, None)
                self._plans[number] = plan, frozenset(plan.chunk_ids)
        found = [number for number in left if chunk_id in self._plans[number][1]]
        if not found:
            return None
        self._taken.add(number := min(found, key=lambda each: len(self._plans[each][1])))
        return self._plans[number][0]

    def _plan(self, number: int, command: int | None) -> Plan:
        index, reads = self._image.index, self._jobs[number].reads(command)
        file_ids = file_ids_by_path(index, (read.path for read in reads))
        return plan_of_reads(self._image, checked(index, reads, file_ids), file_ids)._replace(source="learned")
