"""The Snapshots service: turns containerd's requests into snapshot operations."""

import grpc

from casfs.rpc.protos import snapshots_pb2 as api
from casfs.rpc.server import service
from casfs.snapshotter.mounts import MountSpec
from casfs.snapshotter.records import Snapshot
from casfs.snapshotter.snapshots import Snapshots

_LIST_BATCH = 100


def _info(snapshot: Snapshot) -> api.Info:
    info = api.Info(name=snapshot.name, parent=snapshot.parent, kind=snapshot.kind.upper(), labels=snapshot.labels)
    info.created_at.FromNanoseconds(snapshot.created_ns)
    info.updated_at.FromNanoseconds(snapshot.updated_ns)
    return info


def _mounts(mount: MountSpec) -> api.MountsResponse:
    return api.MountsResponse(mounts=[mount._asdict()])


def handlers(snapshots: Snapshots) -> grpc.GenericRpcHandler:
    def update(request: api.UpdateRequest) -> api.InfoResponse:
        updated = snapshots.update(request.info.name, request.info.labels, request.update_mask.paths)
        return api.InfoResponse(info=_info(updated))

    def list_(request: api.ListRequest) -> list[api.ListResponse]:
        found = [_info(snapshot) for snapshot in snapshots.select(request.filters)]
        return [api.ListResponse(info=found[at : at + _LIST_BATCH]) for at in range(0, len(found), _LIST_BATCH)]

    def usage(request: api.KeyRequest) -> api.UsageResponse:
        size, inodes = snapshots.usage(request.key)
        return api.UsageResponse(size=size, inodes=inodes)

    return service(
        api.DESCRIPTOR.services_by_name["Snapshots"],
        {
            "Prepare": lambda request: _mounts(snapshots.prepare(request.key, request.parent, request.labels)),
            "View": lambda request: _mounts(snapshots.view(request.key, request.parent, request.labels)),
            "Mounts": lambda request: _mounts(snapshots.mounts(request.key)),
            "Commit": lambda request: snapshots.commit(request.name, request.key, request.labels),
            "Remove": lambda request: snapshots.remove(request.key),
            "Stat": lambda request: api.InfoResponse(info=_info(snapshots.stat(request.key))),
            "Update": update,
            "List": list_,
            "Usage": usage,
            "Cleanup": lambda _: snapshots.cleanup(),
        },
    )
