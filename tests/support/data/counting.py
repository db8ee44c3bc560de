"""`counted://PATH` is a local file as an object store serves it. Each request adds its size to a log beside it."""

from pathlib import Path

import fsspec
from fsspec.spec import AbstractBufferedFile, AbstractFileSystem


class CountedFile(AbstractBufferedFile):
    def _fetch_range(self, start, end):
        with Path(self.path).open("rb") as file:
            file.seek(start)
            data = file.read(end - start)
        with log_of(self.path).open("a") as log:
            log.write(f"{len(data)}\n")
        return data


class Counted(AbstractFileSystem):
    """Like s3fs, it keeps its listings, and reads ahead unless told not to."""

    protocol = "counted"
    root_marker = "/"

    def ls(self, path, detail=True, **options):
        path = self._strip_protocol(path)
        if path not in self.dircache:
            self.dircache[path] = fsspec.filesystem("file").ls(path, detail=True)
        return self.dircache[path] if detail else [entry["name"] for entry in self.dircache[path]]

    def _open(self, path, mode="rb", block_size=None, autocommit=True, cache_options=None, **options):
        return CountedFile(self, path, mode, block_size or "default", cache_options=cache_options, **options)


def log_of(path):
    return Path(path).with_name(f".{Path(path).name}.fetched")


def fetched(path):
    return sum(map(int, log_of(path).read_text().split()))


fsspec.register_implementation("counted", Counted)
