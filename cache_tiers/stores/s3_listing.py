"""Lists a bucket, and checks that the listing is whole. boto3 stops silently if a page lacks its next token."""

from typing import TYPE_CHECKING, Any

from cache_tiers.errors import Unavailable
from cache_tiers.stores.base import ObjectInfo

if TYPE_CHECKING:
    from mypy_boto3_s3 import S3Client

_FULL_PAGE = 1000


def list_objects(api: "S3Client", bucket: str, prefix: str, what: str) -> list[ObjectInfo]:
    """Return every object under `prefix`, sorted by its whole key."""
    found: dict[str, ObjectInfo] = {}
    tokens: set[str] = set()
    continuation: dict[str, Any] = {}
    while True:
        page = api.list_objects_v2(Bucket=bucket, Prefix=prefix, **continuation)
        if fault := _fault_of_page(page, tokens) or _add_items(page.get("Contents", []), prefix, found):
            raise Unavailable(f"the listing of {what} is incomplete: the server sent {fault}")
        token = page.get("NextContinuationToken")
        if not page.get("IsTruncated", bool(token)):
            return sorted(found.values())
        tokens.add(token)
        continuation = {"ContinuationToken": token}


def _fault_of_page(page: Any, earlier_tokens: set[str]) -> str | None:
    count, token = len(page.get("Contents", [])), page.get("NextContinuationToken")
    if page.get("IsTruncated", bool(token) or count >= (page.get("MaxKeys") or _FULL_PAGE)):
        if not token:
            return "a truncated page with no continuation token, as servers do that lack ListObjectsV2"
        if token in earlier_tokens:
            return "the same continuation token twice"
    if page.get("CommonPrefixes"):
        return "folders in place of the objects in them"
    if page.get("KeyCount", 0) > count:
        return f"a page that counts {page['KeyCount']} objects and holds {count}"
    return None


def _add_items(items: list[Any], prefix: str, found: dict[str, ObjectInfo]) -> str | None:
    for item in items:
        if not {"Key", "Size", "LastModified"} <= item.keys():
            return "an object without its key, size or time"
        key = item["Key"]
        if not key or not key.startswith(prefix):
            return f"{key!r}, which is not under the prefix"
        if key in found:
            return f"{key!r} twice"
        found[key] = ObjectInfo(key, item["Size"], item["LastModified"].timestamp())
    return None
