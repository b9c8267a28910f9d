"""Compiling the text of .proto files to descriptors, with Google's compiler from the package grpcio-tools.

It runs in a process of its own, because it reports mistakes only on standard error.
"""

import importlib.util
import re
import subprocess
import sys
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path, PurePosixPath
from typing import NamedTuple

from google.protobuf.descriptor_pb2 import FileDescriptorProto, FileDescriptorSet

from rollhouse.errors import Problem, SchemaError, WarehouseError

_MESSAGE = re.compile(r"^(.+?):(?:(\d+):\d+:)? (?!warning:)(.+)$", re.MULTILINE)
_COMMON = ("google/type", "google/api", "google/rpc")
"""The folders of the package googleapis-common-protos that may be imported."""
_CONFLUENT = {
    "confluent/type/decimal.proto": """syntax = "proto3"; package confluent.type;
        message Decimal { bytes value = 1; uint32 precision = 2; int32 scale = 3; }""",
    "confluent/meta.proto": """syntax = "proto3"; package confluent; import "google/protobuf/descriptor.proto";
        message Rule { string name = 1; string doc = 2; string expr = 3; string sql = 4; }
        message Meta {
            string doc = 1; map<string, string> params = 2; repeated string tags = 3; repeated Rule rules = 4;
        }
        extend google.protobuf.FileOptions { Meta file_meta = 1088; }
        extend google.protobuf.MessageOptions { Meta message_meta = 1088; }
        extend google.protobuf.FieldOptions { Meta field_meta = 1088; }
        extend google.protobuf.EnumOptions { Meta enum_meta = 1088; }
        extend google.protobuf.EnumValueOptions { Meta enum_value_meta = 1088; }""",
}
"""What a schema in Confluent's registry may import without a reference."""


class Compiled(NamedTuple):
    files: Sequence[FileDescriptorProto]
    """Each file comes after those that it imports, so the one that was asked for is the last."""
    paths: Sequence[Path]
    """Those of the files that are in the given folders."""


def compile_file(name: str, folders: Sequence[Path]) -> Compiled:
    """Compile the file `name` of the first of `folders`. Its imports may be in any. Raise SchemaError for mistakes."""
    with tempfile.TemporaryDirectory() as temporary:
        work = Path(temporary)
        # The compiler would cut a folder's own name at `:` and `=`.
        links = {f"folder{n}": folder for n, folder in enumerate(folders)}
        for link, folder in links.items():
            (work / link).symlink_to(folder.absolute())
        _write(work / "included", _CONFLUENT)
        for each in _COMMON:
            (work / "included" / each).parent.mkdir(exist_ok=True)
            (work / "included" / each).symlink_to(_package_folder(each))
        options = [*(f"-I{each}" for each in [*links, "included"]), "--include_imports", "-ocompiled"]
        command = [sys.executable, "-P", "-m", "grpc_tools.protoc", *options, f"folder0/{name}"]
        done = subprocess.run(command, cwd=work, stdin=subprocess.DEVNULL, capture_output=True)
        if done.returncode:
            raise _failure(done.stderr.decode(errors="replace"), name, links)
        files = FileDescriptorSet.FromString((work / "compiled").read_bytes()).file
    return Compiled(files, [path for each in files if (path := find(each.name, folders))])


def compile_texts(name: str, texts: Mapping[str, str]) -> Sequence[FileDescriptorProto]:
    """Compile the file `name`, which is among `texts` with its imports. Raise SchemaError for mistakes."""
    for each in map(PurePosixPath, texts):
        if each.is_absolute() or ".." in each.parts or not each.name or "\0" in str(each):
            raise SchemaError([Problem(name, 1, f"{str(each)!r} is not the name of an import")])
    with tempfile.TemporaryDirectory() as temporary:
        _write(Path(temporary), texts)
        try:
            return compile_file(name, [Path(temporary)]).files
        except SchemaError as error:
            own = [Problem(each.file.removeprefix(f"{temporary}/"), each.line, each.message) for each in error.problems]
            raise SchemaError(own) from None


def find(name: str, folders: Sequence[Path]) -> Path | None:
    return next((folder / name for folder in folders if (folder / name).is_file()), None)


def _write(folder: Path, texts: Mapping[str, str]) -> None:
    for name, text in texts.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(text.encode(errors="replace"))


def _package_folder(path: str) -> str:
    found = importlib.util.find_spec(path.replace("/", "."))
    if not (found and found.submodule_search_locations):
        raise WarehouseError("the package googleapis-common-protos is not installed")
    return next(iter(found.submodule_search_locations))


def _failure(output: str, name: str, links: Mapping[str, Path]) -> Exception:
    """Return the mistakes in the compiler's output. A missing import is also reported at the line that asks for it."""
    problems = []
    for file, line, message in _MESSAGE.findall(output):
        link, _, rest = file.partition("/")
        if path := links[link] / rest if link in links else find(file, list(links.values())):
            problems.append(Problem(str(path), int(line or 1), message.removesuffix(".")))
    if problems:
        return SchemaError(problems)
    return WarehouseError(f"cannot compile {name}: {output.strip()[-300:] or 'the compiler was stopped'}")
