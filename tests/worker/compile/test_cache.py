"""A build is made once, and again whenever anything that went into it has changed."""

import os
import time

import pytest

from runner.protocol import KernelSource
from runner.worker.compile import cache, cuda_source
from runner.worker.compile.builder import build_all, signature_of

pytest.importorskip("cuda.bindings.nvrtc")


class Project:
    """Its kernel's one parameter shows which `real` the compiler saw."""

    def __init__(self, folder, compiler):
        self.folder, self.compiler, self.builds = folder, compiler, 0
        self.write("src/k.cu", '#include "outer.cuh"\n__global__ void k(real) {}')
        self.write(
            "include/outer.cuh",
            '#if __has_include("extra.cuh")\n#include "extra.cuh"\n#else\n#include <inner.cuh>\n#endif',
        )
        self.write("include/inner.cuh", "using real = float;")

    def write(self, name, text):
        (self.folder / name).parent.mkdir(exist_ok=True)
        (self.folder / name).write_text(text)

    def source(self, *options):
        files, options = (str(self.folder / "src/k.cu"),), (f"-I{self.folder}/include", *options)
        return KernelSource(files=files, entry="k", compiler=self.compiler, options=options, capability=90)

    def real(self, *options):
        return signature_of(self.source(*options)).parameters[0].spelling


@pytest.fixture(params=["nvrtc", "nvcc"])
def project(request, tmp_path, monkeypatch):
    project, build_with = Project(tmp_path, request.param), cuda_source.build_with

    def counted(*arguments):
        project.builds += 1
        return build_with(*arguments)

    monkeypatch.setenv("KERNRIG_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(cuda_source, "build_with", counted)
    return project


def test_only_content_flags_and_the_compilers_settings_cause_a_build(project, monkeypatch):
    assert (project.real(), project.real(), project.builds) == ("float", "float", 1)
    project.write("include/inner.cuh", "using real = float;")
    project.write("src/notes.txt", "")
    assert (project.real(), project.builds) == ("float", 1)
    assert (project.real("-lineinfo"), project.builds) == ("float", 2)
    monkeypatch.setenv("NVCC_APPEND_FLAGS", "-w")
    assert (project.real(), project.builds) == ("float", 3)


def test_no_change_of_a_header_is_missed(project):
    assert project.real() == "float"
    inner = project.folder / "include/inner.cuh"
    before = inner.stat()
    inner.write_text("using real = short;")
    os.utime(inner, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert project.real() == "short"
    project.write("src/inner.cuh", "using real = char;")  # which is found first
    assert project.real() == "char"
    project.write("include/extra.cuh", "using real = long;")
    assert project.real() == "long"
    (project.folder / "include/extra.cuh").unlink()
    assert project.real() == "char"


def test_a_header_that_a_macro_names_is_followed(project):
    project.write("src/k.cu", '#define NAME "inner.cuh"\n#include NAME\n__global__ void k(real) {}')
    assert project.real() == "float"
    project.write("include/inner.cuh", "using real = int;")
    assert project.real() == "int"


def test_a_header_that_changes_during_the_build_is_not_taken_as_built(project, monkeypatch):
    build_with = cuda_source.build_with

    def edited_meanwhile(*arguments):
        built = build_with(*arguments)
        project.write("include/inner.cuh", "using real = int;")
        return built

    with monkeypatch.context() as patch:
        patch.setattr(cuda_source, "build_with", edited_meanwhile)
        assert project.real() == "float"
    assert project.real() == "int"


@pytest.mark.parametrize("project", ["nvrtc"], indirect=True)
@pytest.mark.parametrize(
    "damage", [lambda data: data[:-9], lambda data: b"", lambda data: b"[]\n", lambda data: b"\xff" + data]
)
def test_a_damaged_entry_is_built_again(project, damage):
    project.real()
    (entry,) = cache.cache_folder().iterdir()
    entry.write_bytes(damage(entry.read_bytes()))
    assert (project.real(), project.builds) == ("float", 2)


@pytest.mark.parametrize("project", ["nvrtc"], indirect=True)
def test_a_cache_that_cannot_be_written_stops_nothing_and_old_entries_go(project, monkeypatch):
    project.real()
    (entry,) = cache.cache_folder().iterdir()
    os.utime(entry, (0, time.time() - 40 * 24 * 3600))
    assert [number for number, _ in build_all([project.source("-lineinfo")], 2)] == [0]
    assert not entry.exists()
    monkeypatch.setenv("KERNRIG_CACHE", str(project.folder / "src/k.cu"))
    assert project.real() == "float"
