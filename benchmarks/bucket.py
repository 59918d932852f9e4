"""A real S3 server on loopback: SeaweedFS, whose `weed` program is named by $WEED or is on the PATH."""

import contextlib
import itertools
import json
import os
import shutil
import socket
import subprocess
import time
from pathlib import Path

import boto3
import botocore.config
import botocore.exceptions

WEED = os.environ.get("WEED") or shutil.which("weed")
_KEY = "benchmark"
_SERVICES = ("master", "volume", "filer", "s3")


def _find_free_ports(count):
    with contextlib.ExitStack() as stack:
        sockets = [stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(count)]
        return [each.getsockname()[1] for each in sockets]


@contextlib.contextmanager
def serve_bucket(name):
    """Yield a client, and the environment variables that point another process to the same server."""
    flags = [f"-{service}.port{kind}" for service, kind in itertools.product(_SERVICES, ("", ".grpc"))]
    ports = dict(zip(flags, _find_free_ports(len(flags)), strict=True))
    user = {"name": _KEY, "credentials": [{"accessKey": _KEY, "secretKey": _KEY}], "actions": ["Admin"]}
    os.mkdir("store")
    Path("store/users.json").write_text(json.dumps({"identities": [user]}))
    command = [WEED, "server", "-dir=.", "-ip=127.0.0.1", "-ip.bind=127.0.0.1", "-master.telemetry=false"]
    command += ["-s3", "-s3.config=users.json", "-s3.port.iceberg=0", "-volume.max=32"]
    command += [f"{flag}={port}" for flag, port in ports.items()]
    url = f"http://127.0.0.1:{ports['-s3.port']}"
    environment = {
        "AWS_ENDPOINT_URL": url,
        "AWS_ACCESS_KEY_ID": _KEY,
        "AWS_SECRET_ACCESS_KEY": _KEY,
        "AWS_EC2_METADATA_DISABLED": "true",
    }
    config = botocore.config.Config(signature_version="s3v4")
    client = boto3.Session(_KEY, _KEY, region_name="us-east-1").client("s3", endpoint_url=url, config=config)
    with subprocess.Popen(
        command, cwd="store", stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL
    ) as server:
        try:
            _create_bucket_when_ready(client, name)
            yield client, environment
        finally:
            server.kill()


def _create_bucket_when_ready(client, name):
    for _ in range(120):
        with contextlib.suppress(botocore.exceptions.ClientError, botocore.exceptions.ConnectionError):
            if not client.list_buckets()["Buckets"]:
                client.create_bucket(Bucket=name)
            client.put_object(Bucket=name, Key="ready", Body=bytes(1 << 20))  # the volumes start last
            return
        time.sleep(0.5)
    raise RuntimeError("SeaweedFS did not start within a minute")
