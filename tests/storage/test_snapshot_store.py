"""The snapshot store on file systems that need directories, and on versioned S3 buckets."""

import functools

import pytest
from moto.server import ThreadedMotoServer

from streamens.errors import UnavailableError
from streamens.storage.snapshot_store import SnapshotStore


@pytest.mark.parametrize("url", ["local://{root}/new/state", "dir://new/state"])
def test_missing_directories_are_created(tmp_path, url):
    options = {"fo": str(tmp_path), "target_protocol": "file"} if url.startswith("dir") else {}
    store = SnapshotStore(url.format(root=tmp_path), "all", options)
    assert store.list_files() == []
    store.write_file("name", b"data")
    assert (tmp_path / "new/state/all/name").read_bytes() == store.read_bytes("name") == b"data"


@pytest.fixture(scope="module")
def s3_options():
    server = ThreadedMotoServer("127.0.0.1", 0, verbose=False)
    server.start()
    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")
        host, port = server.get_host_and_port()
        yield {"endpoint_url": f"http://{host}:{port}", "key": "test", "secret": "test"}
    server.stop()


def create_versioned_store(bucket, options):
    """Return a store with the files "a" (two versions) and "ab", and a function that calls S3."""
    store = SnapshotStore(f"s3://{bucket}/state", "all", options)
    call_s3 = functools.partial(store._remote_filesystem.call_s3, Bucket=bucket)
    call_s3("create_bucket")
    call_s3("put_bucket_versioning", VersioningConfiguration={"Status": "Enabled"})
    for name in ("a", "a", "ab"):
        store.write_file(name, b"data")
    return store, call_s3


def test_deletion_leaves_no_version_or_marker_in_versioned_bucket(s3_options):
    store, call_s3 = create_versioned_store("versioned", s3_options)
    store.delete_files(["a", "missing"])
    listing = call_s3("list_object_versions")
    assert [entry["Key"] for entry in listing["Versions"]] == ["state/all/ab"]
    assert not listing.get("DeleteMarkers")


def test_denied_version_deletion_is_logged_once(s3_options, monkeypatch, caplog):
    store, call_s3 = create_versioned_store("restricted", s3_options)

    def deny_versions(method, **parameters):
        if "VersionId" in parameters:
            raise PermissionError("Access Denied")
        return call_s3(method, **parameters)

    monkeypatch.setattr(store._remote_filesystem, "call_s3", deny_versions)
    store.delete_files(["a", "ab"])
    assert store.list_files() == []
    assert sum("s3:DeleteObjectVersion" in message for message in caplog.messages) == 1


def test_missing_bucket_is_not_created(s3_options):
    with pytest.raises(UnavailableError, match="cannot write s3://misspelled/state/all/name"):
        SnapshotStore("s3://misspelled/state", "all", s3_options).write_file("name", b"data")
