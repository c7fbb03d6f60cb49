"""A listing is whole, or it raises before it yields anything."""

import json
from urllib.parse import parse_qs, urlsplit

import pytest

from cache_tiers.errors import Unavailable

TRUNCATED = "<IsTruncated>true</IsTruncated>"
LAST = "<IsTruncated>false</IsTruncated>"
NEXT = "<NextContinuationToken>next</NextContinuationToken>"


def s3_page(keys, rest):
    item = "<Contents><Key>k/{}</Key><Size>1</Size><LastModified>2024-01-01T00:00:00Z</LastModified></Contents>"
    return f"<ListBucketResult>{''.join(map(item.format, keys))}{rest}</ListBucketResult>"


def azure_page(keys, marker, more=""):
    properties = "<Last-Modified>Mon, 01 Jan 2024 00:00:00 GMT</Last-Modified><Content-Length>1</Content-Length>"
    blobs = "".join(f"<Blob><Name>k/{key}</Name><Properties>{properties}</Properties></Blob>" for key in keys)
    blobs += more.replace("...", properties)
    end = "" if marker is None else f"<NextMarker>{marker}</NextMarker>"
    return f"\ufeff<EnumerationResults><Blobs>{blobs}</Blobs>{end}</EnumerationResults>"


def gcs_page(keys, **rest):
    items = [{"name": f"k/{key}", "size": "1", "timeCreated": "2024-01-01T00:00:00.5Z"} for key in keys]
    return json.dumps({"kind": "storage#objects", "items": items} | rest)


@pytest.fixture
def listing(mocked):
    """Serve the first page, and the second to a request that carries the token `next`."""

    def start(scheme, *pages):
        def respond(request):
            return 200, pages[-(["next"] in parse_qs(urlsplit(request.path).query).values())].encode(), {}

        return mocked(respond, f"{scheme}://bucket").list("k/")

    return start


BROKEN = {
    "truncated with no token": ["s3", s3_page("a", TRUNCATED)],
    "truncated with an empty token": ["s3", s3_page("a", TRUNCATED + NEXT.replace("next", ""))],
    "version 1 of the API": ["s3", s3_page("a", TRUNCATED + "<NextMarker>k/a</NextMarker>")],
    "a later page truncated": ["s3", s3_page("a", TRUNCATED + NEXT), s3_page("b", TRUNCATED)],
    "a full page that says nothing": ["s3", s3_page("ab", "<MaxKeys>2</MaxKeys>")],
    "a token that is ignored": ["s3", s3_page("a", TRUNCATED + NEXT)],
    "a key twice": ["s3", s3_page("a", TRUNCATED + NEXT), s3_page("a", LAST)],
    "fewer keys than counted": ["s3", s3_page("a", LAST + "<KeyCount>2</KeyCount>")],
    "folders": ["s3", s3_page("a", LAST + "<CommonPrefixes><Prefix>k/b/</Prefix></CommonPrefixes>")],
    "another prefix": ["s3", s3_page("a", LAST).replace("k/", "j/")],
    "no size": ["s3", s3_page("a", LAST).replace("<Size>1</Size>", "")],
    "cut short": ["s3", s3_page("ab", LAST)[:-30]],
    "an empty body": ["s3", s3_page("a", TRUNCATED + NEXT), ""],
    "an error sent with 200": ["s3", "<Error><Code>InternalError</Code></Error>"],
    "a list of buckets": ["s3", "<ListAllMyBucketsResult><Buckets/></ListAllMyBucketsResult>"],
    "Azure with no marker": ["az", azure_page("a", None)],
    "Azure with a marker that is ignored": ["az", azure_page("", "next")],
    "Azure with a key twice": ["az", azure_page("a", "next"), azure_page("a", "")],
    "Azure with folders": ["az", azure_page("a", "", "<BlobPrefix><Name>k/b/</Name></BlobPrefix>")],
    "Azure cut short": ["az", azure_page("ab", "")[:-9]],
    "Google with an empty body": ["gs", gcs_page("a", nextPageToken="next"), "{}"],
    "Google with a token that is ignored": ["gs", gcs_page("a", nextPageToken="next")],
    "Google with folders": ["gs", gcs_page("a", prefixes=["k/b/"])],
}
FOLDER = "<Blob><Name>k/d</Name><Properties>...<ResourceType>directory</ResourceType></Properties></Blob>"
WHOLE = {
    "two pages": ["s3", s3_page("a", TRUNCATED + NEXT), s3_page("b", LAST + NEXT)],
    "an empty page": ["s3", s3_page("", TRUNCATED + NEXT), s3_page("ab", LAST)],
    "a token and no flag": ["s3", s3_page("b", NEXT), s3_page("a", "")],
    "Azure": ["az", azure_page("a", "next", FOLDER), azure_page("b", "")],
    "Google": ["gs", gcs_page(["a", "d/"], nextPageToken="next"), gcs_page("b")],
}


@pytest.mark.parametrize("pages", BROKEN.values(), ids=BROKEN)
def test_a_listing_that_is_not_whole_yields_nothing(listing, pages):
    with pytest.raises(Unavailable):
        next(listing(*pages))


@pytest.mark.parametrize("pages", WHOLE.values(), ids=WHOLE)
def test_pages_are_followed_to_the_end(listing, pages):
    assert [info.key for info in listing(*pages)] == ["k/a", "k/b"]
