"""Permanent deletion on S3, where a versioned bucket would otherwise keep every snapshot."""

import functools
import logging
from typing import Any

logger = logging.getLogger(__name__)


def delete_all_versions(filesystem: Any, url: str) -> None:
    """Delete the object at `url` of an s3fs `filesystem`, with its versions and delete markers."""
    bucket, key, _ = filesystem.split_path(url)
    if not filesystem.call_s3("delete_object", Bucket=bucket, Key=key).get("DeleteMarker"):
        return  # The bucket has no versioning.
    try:
        listing = filesystem.call_s3("list_object_versions", Bucket=bucket, Prefix=key)
        # The markers are deleted last, or a version would become the current object again.
        for entry in (*listing.get("Versions", ()), *listing.get("DeleteMarkers", ())):
            if entry["Key"] == key:
                version = entry["VersionId"]
                filesystem.call_s3("delete_object", Bucket=bucket, Key=key, VersionId=version)
    except PermissionError:
        _log_missing_permission(bucket)


@functools.cache
def _log_missing_permission(bucket: str) -> None:
    """Log once per bucket. Commits continue, because the current objects are deleted."""
    logger.warning(
        "the versioned bucket keeps deleted snapshots; grant s3:ListBucketVersions and "
        "s3:DeleteObjectVersion, or add a lifecycle rule that expires noncurrent versions",
        extra={"bucket": bucket},
    )
