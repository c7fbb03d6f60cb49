"""Starts the Jobs that an image needs. A Job's name follows from its work, so the cluster itself refuses a repeat."""

import copy
from collections.abc import Iterable, Iterator, Mapping
from http import HTTPStatus
from typing import Any, NamedTuple, cast

import structlog
from lightkube import ApiError, Client
from lightkube.resources.batch_v1 import Job
from lightkube.resources.core_v1 import Secret

from cache_tiers.digest import digest_of, format_digest
from cache_tiers.errors import Error
from cache_tiers.stores.base import Store
from deploy.indexing.pods import Wanted, auth_file
from indexer.format.learned import load_records
from indexer.format.names import current_images, parse_image, sources_of

_AUTH = "/registry/config.json"

log = structlog.get_logger()


class _Work(NamedTuple):
    arguments: list[str]
    state: object
    """What sets this work apart from an earlier Job's with the same arguments."""

    @property
    def name(self) -> str:
        return f"casfs-{self.arguments[0]}-{digest_of(repr(self).encode()).hex()[:20]}"


class Jobs:
    def __init__(self, client: Client, store: Store, template: Any, options: list[str], parallel: int) -> None:
        """`template` is a Job that lacks its name and arguments. `options` are for `casfs index`."""
        self._client = client
        self._store = store
        self._template = template
        self._options = options
        self._parallel = parallel
        self._completed: set[str] = set()
        """The Jobs that have indexed an image again."""

    def start_for(self, images: Iterable[Wanted]) -> list[Wanted]:
        """Start Jobs for these images. Return those that must wait, because enough Jobs are running."""
        jobs = [job.to_dict() for job in self._client.list(Job, labels=self._template["metadata"]["labels"])]
        existing = {job["metadata"]["name"]: job for job in jobs}
        room = self._parallel - sum(not _has_ended(job) for job in jobs)
        left = []
        for image in images:
            if room <= 0:
                left.append(image)
                continue
            try:
                for work in self._work(image, existing):
                    if (name := work.name) not in existing:
                        existing[name] = self._create(name, work, image)
                        room -= 1
                    if work.arguments[0] == "index" and not _has_ended(existing[name]):
                        self._give_secrets(existing[name], image)
            except (Error, ApiError) as error:
                log.warning("cannot start a Job", image=image.source, error=str(error))
            except Exception:  # A failure with one image must not hold up the others.
                log.exception("cannot start a Job", image=image.source)
        return left

    def _work(self, image: Wanted, existing: Mapping[str, Any]) -> Iterator[_Work]:
        ref = parse_image(image.name)
        # Another pod's pull secrets may give access where this pod's do not.
        index = _Work(["index", f"--auth-file={_AUTH}", *self._options, f"docker://{image.source}", image.name], image)
        if not (stored := current_images(self._store, ref)):
            yield index
        elif index.name not in self._completed and not sources_of(self._store, ref):
            # casfs 0.1.0 did not record an image's repository, without which no pod's pull is lazy.
            if _has_ended(existing.get(index.name, {}), "Complete"):
                self._completed.add(index.name)
            yield index
        for digest in stored.values():
            if records := load_records(self._store, digest):
                times = [record.time for record in records]
                yield _Work(["profile", "--learned", f"{image.name}@{format_digest(digest)}"], times)

    def _create(self, name: str, work: _Work, image: Wanted) -> Any:
        job = copy.deepcopy(self._template)
        job["metadata"] |= {"name": name, "annotations": {"casfs/image": image.source}}
        pod = job["spec"]["template"]["spec"]
        [container] = pod["containers"]
        container["args"] = work.arguments
        if work.arguments[0] == "index":
            pod["volumes"].append({"name": "registry", "secret": {"secretName": name}})
            container["volumeMounts"].append({"name": "registry", "mountPath": _AUTH.rpartition("/")[0]})
        created = self._client.create(cast(Job, Job.from_dict(job))).to_dict()
        log.info("started a Job", job=name, image=image.source, work=work.arguments[0])
        return created

    def _give_secrets(self, job: Any, image: Wanted) -> None:
        """A pod cannot mount another namespace's secret. The copy belongs to the Job, and goes with it."""
        name, found = job["metadata"]["name"], []
        for secret in image.secrets:
            try:
                found.append(self._client.get(Secret, secret, namespace=image.namespace).data or {})
            except ApiError as error:
                log.warning("cannot read a pull secret", namespace=image.namespace, secret=secret, error=str(error))
        owner = {"apiVersion": "batch/v1", "kind": "Job", "name": name, "uid": job["metadata"]["uid"]}
        copied = {
            "metadata": {"name": name, "ownerReferences": [owner]},
            "stringData": {"config.json": auth_file(found)},
        }
        try:
            self._client.create(cast(Secret, Secret.from_dict(copied)))
        except ApiError as error:
            if error.status.code != HTTPStatus.CONFLICT:
                raise


def _has_ended(job: Any, how: str | None = None) -> bool:
    conditions = job.get("status", {}).get("conditions", [])
    ends = [how] if how else ["Complete", "Failed"]
    return any(each["type"] in ends and each["status"] == "True" for each in conditions)
