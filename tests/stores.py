"""A real S3 server."""

import contextlib
import subprocess
import sys
from pathlib import Path

from pyarrow import fs
from support import free_port, wait_until

from orchestration.data import files

SECRET = "hunter2"


class Store:
    def __init__(self, host, port):
        self.options = f"?scheme=http&endpoint_override={host}:{port}&region=us-east-1"
        self.files = fs.FileSystem.from_uri(self.uri("") + "&allow_bucket_creation=true")[0]

    def uri(self, path):
        return f"s3://someone:{SECRET}@bucket/{path}{self.options}"

    def is_up(self):
        try:
            return self.files.create_dir("bucket") is None
        except OSError:
            return False

    def download(self, path, destination, only=""):
        for entry in self.files.get_file_info(fs.FileSelector(f"bucket/{path}", recursive=True, allow_not_found=True)):
            if entry.is_file and only in entry.path:
                (copy := Path(destination, entry.path.removeprefix(f"bucket/{path}/"))).parent.mkdir(
                    parents=True, exist_ok=True
                )
                copy.write_bytes(files.read(self.uri(entry.path.removeprefix("bucket/"))))


@contextlib.contextmanager
def s3_server(host="127.0.0.1"):
    port, quiet = free_port(), {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
    with subprocess.Popen([sys.executable, "-m", "moto.server", "-H", host, "-p", str(port)], **quiet) as server:
        try:
            wait_until((store := Store(host, port)).is_up)
            yield store
        finally:
            server.kill()
