"""The wire format of containerd's Snapshots service. Messages of one shape share one name here."""

from casfs.snapshotter.protos import define

SERVICE = "containerd.services.snapshots.v1.Snapshots"
KINDS = {"view": 1, "active": 2, "committed": 3}

messages = define(
    {
        "Empty": {},
        "Timestamp": {"seconds": (1, "int64"), "nanos": (2, "int32")},
        "FieldMask": {"paths": (1, "repeated string")},
        "Mount": {"type": (1, "string"), "source": (2, "string"), "options": (4, "repeated string")},
        "Info": {
            "name": (1, "string"),
            "parent": (2, "string"),
            "kind": (3, "int32"),
            "created_at": (4, "Timestamp"),
            "updated_at": (5, "Timestamp"),
            "labels": (6, "map"),
        },
        "KeyRequest": {"key": (2, "string")},
        "CreateRequest": {"key": (2, "string"), "parent": (3, "string"), "labels": (4, "map")},
        "CommitRequest": {"name": (2, "string"), "key": (3, "string"), "labels": (4, "map")},
        "UpdateRequest": {"info": (2, "Info"), "update_mask": (3, "FieldMask")},
        "ListRequest": {"filters": (2, "repeated string")},
        "MountsResponse": {"mounts": (1, "repeated Mount")},
        "InfoResponse": {"info": (1, "Info")},
        "ListResponse": {"info": (1, "repeated Info")},
        "UsageResponse": {"size": (1, "int64"), "inodes": (2, "int64")},
    }
)

METHODS = {
    "Prepare": (messages.CreateRequest, messages.MountsResponse),
    "View": (messages.CreateRequest, messages.MountsResponse),
    "Mounts": (messages.KeyRequest, messages.MountsResponse),
    "Commit": (messages.CommitRequest, messages.Empty),
    "Remove": (messages.KeyRequest, messages.Empty),
    "Stat": (messages.KeyRequest, messages.InfoResponse),
    "Update": (messages.UpdateRequest, messages.InfoResponse),
    "List": (messages.ListRequest, messages.ListResponse),
    "Usage": (messages.KeyRequest, messages.UsageResponse),
    "Cleanup": (messages.Empty, messages.Empty),
}
"""Each method's request and response. `List` alone answers with a stream."""
