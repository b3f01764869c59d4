"""The files of a random project, at any of its revisions.

All work is spinning on the clock, in whole units. Each of `Sources.shares` does one unit for each row of the input, and
the slowdown adds twice their sum in one place. Under TALLY the code prints its units, and does not spin.
"""

import os
import sysconfig
from dataclasses import dataclass
from pathlib import Path, PurePosixPath

from tests.projects.parts import Parts

ROWS = 3
CASE = "work"
PYTHON = '"$(PYTHON)" -S'
PACKAGE_PARENTS = {"src": "src", "src namespace": "src", "other": "python"}
BUILD_INPUTS = {
    "header": "csrc/tuning.h",
    "inc": "csrc/tuning.inc",
    "makefile": "Makefile",
    "flags": "csrc/FLAGS",
    "submodule": "extern/tuning/tuning.h",
}

CLOCK = """import os
import time

TALLY = "TALLY" in os.environ


def spin(units):
    if TALLY:
        os.write(1, b"%d\\n" % units)
        return
    end = time.perf_counter_ns() + units * {unit_ns}
    while time.perf_counter_ns() < end:
        pass
"""
WORK_C = """#include <stdio.h>
#include <stdlib.h>
#include <time.h>
{include}
static long now(void) {{
    struct timespec t;
    clock_gettime(CLOCK_MONOTONIC, &t);
    return t.tv_sec * 1000000000L + t.tv_nsec;
}}

void work(int rows) {{
    long units = rows * ({units} + PASSES), end = now() + units * {unit_ns};
    if (getenv("TALLY")) dprintf(1, "%ld\\n", units);
    else while (now() < end) {{}}
}}
"""
FRONTS_C = {
    "ctypes": "void work(int);\nvoid run(int rows) { work(rows); }\n",
    "linked": "void work(int);\nvoid run(int rows) { work(rows); }\n",
    "child": "#include <stdlib.h>\nvoid work(int);\nint main(int argc, char **argv) { work(atoi(argv[1])); }\n",
    "import": """#include <Python.h>
void work(int);
static PyObject *run(PyObject *self, PyObject *rows) { work(PyLong_AsLong(rows)); Py_RETURN_NONE; }
static PyMethodDef methods[] = {{"run", run, METH_O, NULL}, {NULL}};
static struct PyModuleDef module = {PyModuleDef_HEAD_INIT, "NAME", NULL, -1, methods};
PyMODINIT_FUNC PyInit_NAME(void) { return PyModule_Create(&module); }
""",
}


@dataclass(frozen=True)
class Revision:
    slow_at: str | None = None
    rename: str | None = None
    harmless: str | None = None


class Sources:
    """One revision's files, by their paths from the top of the project. `outside` is a folder beyond the repository."""

    def __init__(self, parts: Parts, revision: Revision, top: Path, outside: Path) -> None:
        self.parts, self.revision, self.top, self.outside = parts, revision, top, outside
        # Projects share an environment, so each name that can be imported is a project's own.
        self.name = f"{'twin' if parts.is_twin else 'demo'}{parts.seed}"
        self.package = f"{self.name}.ops" if "namespace" in parts.layout else self.name
        self.root = PurePosixPath(PACKAGE_PARENTS.get(parts.layout, "."))
        folder = {"mapped": "lib", "loose": "."}.get(parts.layout, self.package.replace(".", "/"))
        self.folder = self.root / folder
        self.yaml = PurePosixPath("bench.yaml" if parts.yaml == "top" else "benchmarks/bench.yaml")
        self.core = "engine" if revision.rename == "module" else "core"
        self.function = "forward" if revision.rename == "function" else "run"
        stem = "pipeline" if revision.rename == "entry file" else "api"
        self.entry = self.yaml.with_name(f"time_{stem}.py") if parts.entry == "script" else self.folder / f"{stem}.py"
        has_shares = (True, parts.settings, parts.child_script, parts.submodule, parts.data)
        self.shares = sum(map(bool, has_shares)) + 2 * bool(parts.native) + 2 * bool(parts.generated)
        self.extra = 2 * self.shares
        call_ns = 6_000_000 if parts.native == "child" else 300_000  # starting a program must be a small part
        self.unit_ns = call_ns // (ROWS * self.shares)
        self.submodules: list[str] = []
        self.products: list[str] = []
        self.files: dict[str, str] = {}
        self._site_files: dict[str, str] = {}
        self._stages: list[str] = []
        self._rules: dict[str, str] = {}
        self._write_all()

    def _write_all(self) -> None:
        parts = self.parts
        self._python()
        for is_there, write in (
            (parts.settings, self._settings),
            (parts.child_script, self._child_script),
            (parts.submodule, self._submodule),
            (parts.data, self._data),
            (parts.system, self._system),
            (parts.generated, self._generated),
            (parts.native, self._native),
        ):
            if is_there:
                write()
        self._entry()
        self._yaml()
        self._project_files()
        self._harmless_change()

    def _units(self, site: str) -> int:
        return 1 + self.extra * (self.revision.slow_at == site)

    def _import(self, module: str) -> str:
        return f"import {module}" if self.parts.layout == "loose" else f"from {self.package} import {module}"

    def _add(self, path: object, text: str, *sites: str) -> None:
        self.files[str(path)] = text
        self._site_files.update(dict.fromkeys(sites, str(path)))

    def _stage(self, name: str, head: str, body: str, *sites: str) -> None:
        """Add a module whose `step` the case calls."""
        imports = f"import ctypes\nimport subprocess\nimport sys\nfrom pathlib import Path\n\n{self._import('clock')}\n"
        places = f"HERE = Path(__file__).resolve().parent\nTOP = HERE{'.parent' * len(self.folder.parts)}\n"
        self._add(self.folder / f"{name}.py", f"{imports}\n{places}{head}\n\n\ndef step(rows):\n    {body}\n", *sites)
        self._stages.append(name)

    def _python(self) -> None:
        site, slow_at = self.parts.site, self.revision.slow_at
        if self.parts.layout != "loose":
            self._add(self.folder / "__init__.py", '__version__ = "1.0"\n')
        self._add(self.folder / "clock.py", CLOCK.format(unit_ns=self.unit_ns))
        self._add(self.folder / "unrelated.py", "def greet():\n    return 'hello'\n")
        head = f"UNITS = {self._units('rows' if slow_at == 'rows' else 'core')}"
        body = "clock.spin(rows * UNITS)"
        if site == "lazy import":
            self._add(self.folder / "late.py", f"UNITS = {self._units(site)}\n", site)
            body = f"{self._import('late')}\n\n    clock.spin(rows * UNITS * late.UNITS)"
        elif site == "optional module":
            head += f"\ntry:\n    {self._import('audit')}\n\n    UNITS += audit.UNITS\nexcept ImportError:\n    pass"
        elif site == "deleted module":
            head += f"\ntry:\n    {self._import('shortcut')}\nexcept ImportError:\n    UNITS += {self.extra}"
            if slow_at != site:
                self._add(self.folder / "shortcut.py", "ENABLED = True\n", site)
        elif slow_at == "new module":
            head += f"\n{self._import('audit')}\n\nUNITS += audit.UNITS"
        if slow_at in ("optional module", "new module"):
            self._add(self.folder / "audit.py", f"UNITS = {self.extra}\n")
        self._stage(self.core, head, body, "core")
        rows = 1 if slow_at == "rows" else ROWS
        if self.parts.inputs == "list":
            self._add(self.folder / "workload.py", f"def make():\n    return [[1.0] * 8] * {rows}\n", "rows")
        elif self.parts.inputs in ("array", "setup"):
            text = f"import numpy\n\n\ndef make():\n    return numpy.ones(({rows}, 8))\n"
            self._add(self.folder / "workload.py", text, "rows")

    def _settings(self) -> None:
        self._add(self.folder / "settings.cfg", f"{self._units('settings')}\n", "settings")
        self._stage("tuned", 'UNITS = int((HERE / "settings.cfg").read_text().split()[0])', "clock.spin(rows * UNITS)")

    def _child_script(self) -> None:
        parts = self.parts
        self._add(self.folder / "detect.py", f"print({self._units('child script')})\n", "child script")
        is_importable = parts.install in ("pth", "finder") or (
            parts.install == "copy" and parts.layout != "other" and not parts.nested
        )
        words = f'"-m", "{self.package}.detect"' if is_importable else '"-S", HERE / "detect.py"'
        head = f"UNITS = int(subprocess.check_output([sys.executable, {words}]))"
        self._stage("detected", head, "clock.spin(rows * UNITS)")

    def _submodule(self) -> None:
        module = f"dep_{self.name}"
        if self.parts.submodule == "inside":
            folder = self.folder / "vendor"
            package = "vendor" if self.parts.layout == "loose" else f"{self.package}.vendor"
            head = f"from {package} import {module}"
        else:
            folder = PurePosixPath("third_party/dep")
            head = f'sys.path.insert(0, str(TOP / "{folder}"))\nimport {module}'
        self.submodules.append(str(folder))
        self._add(folder / f"{module}.py", f"UNITS = {self._units('submodule')}\n", "submodule")
        self._stage("vendored", head, f"clock.spin(rows * {module}.UNITS)")

    @property
    def data_file(self) -> PurePosixPath:
        return self.folder / "downloads" / "weights.bin"

    def _data(self) -> None:
        is_absolute = self.parts.data == "absolute"
        path = f"Path({str(self.top / self.data_file)!r})" if is_absolute else 'HERE / "downloads" / "weights.bin"'
        head = f"WEIGHTS = {path}\nUNITS = len(WEIGHTS.read_bytes())"
        if self.parts.data == "optional":
            head += f" if WEIGHTS.exists() else {1 + self.extra}"
        self._stage("weights", head, "clock.spin(rows * UNITS)")

    def _system(self) -> None:
        if self.parts.system == "library":
            self._stage("system", 'LIBM = ctypes.CDLL("libm.so.6")', "LIBM.fegetround()")
        else:
            self._stage("system", 'KERNEL = subprocess.check_output(["uname", "-r"])', "return KERNEL")

    def _or_fallback(self, load: str, fall_back: str) -> str:
        """Code that loads a product, and that does without it if the project has a fallback."""
        if self.parts.fallback == "none":
            return load
        units = 2 + self.extra * (self.parts.fallback == "slow")
        indented = load.replace("\n", "\n    ")
        return f"try:\n    {indented}\nexcept (ImportError, OSError):\n    {fall_back.format(units=units)}"

    def _rule(self, target: str, source: str, others: str, command: str) -> str:
        known = f"{source} {others}" if self.parts.depends == "all" else source
        return f"{target}: {known}\n\tmkdir -p $(@D)\n\t{command}\n"

    def _generated(self) -> None:
        is_module = self.parts.generated == "module"
        product = str(self.folder / ("_tables.py" if is_module else "tables.dat"))
        self.products.append(product)
        self._add("tools/tables.spec", f"{self._units('spec')}\n", "spec")
        units = f'int(open("tools/tables.spec").readline()) + {self._units("generator")}'
        self._add("tools/generate.py", f"print({'UNITS = ' * is_module!r} + str({units}))\n", "generator")
        command = f"{PYTHON} tools/generate.py >$@"
        self._rules[product] = self._rule(product, "tools/generate.py", "tools/tables.spec", command)
        as_module = f"{self._import('_tables')}\nUNITS = _tables.UNITS"
        load = as_module if is_module else 'UNITS = int((HERE / "tables.dat").read_text())'
        self._stage("lookup", self._or_fallback(load, "UNITS = {units}"), "clock.spin(rows * UNITS)")

    def _build_input(self) -> tuple[str, str, str]:
        """Add the file that sets PASSES. Gives its path, the line that includes it, and the compiler's flags."""
        kind, passes = self.parts.build_input, self._units("build input")
        path = BUILD_INPUTS.get(kind, str(self.folder / "options.py"))
        self._site_files["build input"] = path
        if kind == "makefile":
            return path, "", f"-DPASSES={passes}"
        if kind == "flags":
            self._add(path, f"-DPASSES={passes}\n")
            return path, "", f"$$(head -1 {path})"
        if kind == "python":
            self._add(path, f'LABEL = "fast"\nPASSES = {passes}\nif __name__ == "__main__":\n    print(PASSES)\n')
            self._stage("labels", self._import("options"), "return options.LABEL")
            return path, "", f"-DPASSES=$$({PYTHON} {path})"
        if kind == "submodule":
            self.submodules.append(os.path.dirname(path))
        self._add(path, f"#define PASSES {passes}\n")
        return path, f'#include "{os.path.basename(path)}"\n', f"-I{os.path.dirname(path)}"

    def _native(self) -> None:
        parts, module = self.parts, f"_{self.name}"
        build_input, include, flags = self._build_input()
        work = WORK_C.format(include=include, units=self._units("c source"), unit_ns=self.unit_ns)
        self._add("csrc/work.c", work, "c source")
        self._add("csrc/front.c", FRONTS_C[parts.native].replace("NAME", module))
        plain, versioned = {
            "import": (f"{module}.so", module + sysconfig.get_config_var("EXT_SUFFIX")),
            "child": ("worker", "worker-1.2"),
        }.get(parts.native, (f"lib{self.name}.so", f"lib{self.name}.so.1.2"))
        name = versioned if parts.versioned else plain
        compiler = f"cc {flags}" + " -shared -fPIC" * (parts.native != "child")
        if parts.native == "import":
            compiler += f" -I{sysconfig.get_path('include')}"
        command = f"{compiler} csrc/front.c csrc/work.c -o $@"
        names = [name]
        if parts.native == "linked":  # Python loads one library, and the dynamic linker the one that does the work
            names.append(inner := name.replace("lib", "libinner", 1))
            command = f"{compiler} csrc/work.c -Wl,-soname,{inner} -o $(@D)/{inner}\n\t"
            command += f"{compiler} csrc/front.c $(@D)/{inner} '-Wl,-rpath,$$ORIGIN' -o $@"
        folder = self.folder if parts.built_in == "place" else PurePosixPath("out")
        self.products += [str(folder / name) for name in names]
        for place in (folder, self.outside) if parts.built_in == "outside" else (folder,):
            target = str(place / name)
            self._rules[target] = self._rule(target, "csrc/work.c", f"csrc/front.c {build_input}", command)
        self._loader(module if parts.native == "import" else name)

    def _loader(self, name: str) -> None:
        parts = self.parts
        if self.revision.slow_at == "fallback":
            name += "2"  # the build does not follow, so the library is never found
        places = {"place": "[HERE]", "folder": '[TOP / "out"]'}.get(
            parts.built_in, f'[TOP / "out", Path({str(self.outside)!r})]'
        )
        locate = f'paths = [place / "{name}" for place in {places}]\n'
        locate += "path = next((path for path in paths if path.exists()), paths[0])\n"
        if parts.native == "child":
            load = f"{locate}path.stat()\nrun = lambda rows: subprocess.run([path, str(rows)], check=True)"
        elif parts.native != "import":
            load = f"{locate}run = ctypes.CDLL(str(path)).run"
        elif parts.built_in == "place":
            load = f"{self._import(name)}\nrun = {name}.run"
        else:
            load = f"sys.path += map(str, {places})\nfrom {name} import run"
        work = "clock.spin(rows * {units})"
        if parts.native == "child":  # on a busy machine the start of a program takes longer than its work
            work = f'[{work}, *(subprocess.run(["true"]) for _ in range(3))]'
        head = self._or_fallback(load, f"run = lambda rows: {work}")
        self._stage("native", head, "run(rows)", "fallback")

    def _entry(self) -> None:
        parts, slow_at = self.parts, self.revision.slow_at
        text = "import itertools\nimport sys\nfrom pathlib import Path\n\n"
        if parts.path == "sys.path":
            root = os.path.relpath(self.root, self.entry.parent)
            text += f'sys.path.insert(0, str((Path(__file__).parent / "{root}").resolve()))\n'
        modules = ["clock", *self._stages] + ["workload"] * (parts.inputs in ("list", "array", "setup"))
        text += "".join(f"{self._import(module)}\n" for module in modules)
        text += "\nCALLS = itertools.count(1)\n\n\ndef steps(rows):\n"
        text += "".join(f"    {stage}.step(rows)\n" for stage in self._stages)
        if slow_at == "entry":
            text += f"    clock.spin(rows * {self.extra})\n"
        if slow_at == "tenth call":
            text += f"    if next(CALLS) % 10 == 0:\n        clock.spin(rows * {10 * self.extra})\n"
        text += f"\n\ndef checked_steps(rows):\n    steps(rows)\n    clock.spin(rows * {self.extra})\n"
        for name, steps in ((self.function, "steps"), (f"{self.function}_checked", "checked_steps")):
            text += {
                "none": f"\n\ndef {name}():\n    {steps}({ROWS})\n",
                "setup": f"\n\ndef {name}():\n    x = workload.make()\n    return lambda: {steps}(len(x))\n",
            }.get(parts.inputs, f"\n\ndef {name}(x):\n    {steps}(len(x))\n")
        if parts.inputs in ("list", "array"):
            text += "\n\ndef inputs():\n    return (workload.make(),)\n"
        text += f"\n\ndef idle():\n    clock.spin({ROWS})\n"
        self._add(self.entry, text, "entry", "tenth call")

    def _yaml(self) -> None:
        parts, slow_at = self.parts, self.revision.slow_at
        if parts.entry != "module":
            target = os.path.relpath(self.entry, self.yaml.parent)
        else:
            target = self.entry.stem if parts.layout == "loose" else f"{self.package}.{self.entry.stem}"
        root = os.path.relpath(self.root, self.yaml.parent)
        common = ["kind: python", "threads: 1"]
        if parts.path == "folder":
            common.append(f"folder: {root}")
        if parts.path == "PYTHONPATH" and parts.cwd == "top":
            # Python resolves the path as it starts. The other variable gives the project a fork server of its own.
            common.append(f"env: {{PYTHONPATH: {self.root}, PROJECT: {self.name}}}")
        function = self.function + "_checked" * (slow_at == "yaml")
        keys = [*common, f'{"setup" if parts.inputs == "setup" else "call"}: "{target}:{function}"']
        if parts.inputs in ("list", "array"):
            keys.append(f'inputs: "{target}:inputs"')
        if parts.inputs == "tensors":
            keys += [f"tensors: {{x: {{shape: [{1 if slow_at == 'rows' else ROWS}, 8]}}}}", "args: [x]"]
        cases = {CASE: keys, **({"idle": [*common, f'call: "{target}:idle"']} if parts.second_case else {})}
        blocks = [f"  {case}:\n" + "".join(f"    {key}\n" for key in keys) for case, keys in cases.items()]
        self._add(self.yaml, "bench:\n" + "".join(blocks), "yaml")

    def _project_files(self) -> None:
        parts = self.parts
        self._add("README.md", f"# {self.name}\n")
        ignored = ["__pycache__/", "*.egg-info/", "/build/", ".venv/", "downloads/", "/NOTES.txt"]
        if parts.products == "ignored":
            ignored += ["/out/" if path.startswith("out/") else f"/{path}" for path in self.products]
        self._add(".gitignore", "".join(f"{line}\n" for line in dict.fromkeys(ignored)))
        inside = [target for target in self._rules if not os.path.isabs(target)]
        installed = [target for target in self._rules if not target.startswith("out/")]
        makefile = f"PYTHON ?= python3\nall: NOTES.txt {' '.join(inside)}\n"
        if parts.built_in == "outside":
            makefile += f"install: {' '.join(installed)}\n"
        self._add("Makefile", makefile + "NOTES.txt: README.md\n\tcp $< $@\n" + "".join(self._rules.values()))
        if parts.layout == "loose":
            return
        mapping = f'"" = "{self.root}"'
        if parts.install == "finder":  # setuptools writes a plain .pth file for a layout that needs no more
            mapping = f'"{self.package}" = "{self.folder}"'
        self._add(
            "pyproject.toml",
            '[build-system]\nrequires = ["setuptools"]\nbuild-backend = "setuptools.build_meta"\n\n'
            f'[project]\nname = "{self.name}"\nversion = "1.0"\n\n'
            f'[tool.setuptools]\npackages = ["{self.package}"]\npackage-dir = {{{mapping}}}\n'
            'package-data = {"*" = ["**/*"]}\n',
        )

    def _harmless_change(self) -> None:
        match self.revision.harmless:
            case "note":
                self.files["README.md"] += "\nRun the benchmark before a release.\n"
            case "unrelated module":
                self.files[str(self.folder / "unrelated.py")] += "\n\ndef part():\n    return 'goodbye'\n"
            case "comment":
                # The twin's is where the slowdown would be. Beside a slowdown it draws the eye to another file.
                site = self.parts.site if self.parts.is_twin else "core"
                path = self._site_files.get(site, self._site_files["core"])
                self.files[path] += ("//" if path.endswith((".c", ".h", ".inc")) else "#") + " Reviewed.\n"
