"""What a command leaves behind, and prints, as it exits."""

import gzip
import zipfile
from pathlib import Path

import pytest
from support import command

pytestmark = pytest.mark.slow

UNTIDY = """
import atexit, gzip, os, zipfile
import toy

class Untidy(toy.Toy):
    def model(self, *arguments):
        global plain, packed
        if not hasattr(Untidy, "archive"):
            plain, packed = open(f"{os.getpid()}.txt", "w"), gzip.open(f"{os.getpid()}.gz", "wt")
            Untidy.archive = zipfile.ZipFile(f"{os.getpid()}.zip", "w")
            Untidy.archive.writestr("entry", "archived")
            plain.write("never flushed")
            packed.write("never closed")
            atexit.register(plain.write, ", and at exit")
        return super().model(*arguments)
"""


@pytest.mark.parametrize("flags", [["--local"], []], ids=["local", "ray"])
def test_open_files_and_exit_handlers_are_seen_to_and_nothing_stray_is_printed(toy, flags):
    (toy.parent / "untidy.py").write_text(UNTIDY)
    done = command("run", toy, "trainable=project/untidy.py:Untidy", "trainer.epochs=1", *flags)
    assert done.stderr == ""
    assert {path.read_text() for path in Path().glob("*.txt")} == {"never flushed, and at exit"}
    assert {gzip.decompress(path.read_bytes()) for path in Path().glob("*.gz")} == {b"never closed"}
    assert {zipfile.ZipFile(path).read("entry") for path in Path().glob("*.zip")} == {b"archived"}
