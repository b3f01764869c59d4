"""A PTX module as C++: its variables, and the functions that one kernel needs."""

import ctypes
import math
import re

from mock_instructions import Translator, identifier, literal

NAME = r"[A-Za-z_$%][\w$]*"
FUNCTION = re.compile(
    rf"^(?:\.\w+[ \t]+)*\.(?:entry|func)\s+(?:\(([^)]*)\)\s*)?({NAME})\s*(?:\(([^)]*)\))?([^{{;]*)\{{", re.M
)
DECLARATION = re.compile(
    rf"\.(?P<space>const|global|shared|local|param)\b[^=;]*?\.[busf](?P<bits>\d+)\b[^=;]*?\s(?P<name>{NAME})(?:\[(?P<count>\d*)\])?\s*(?:=(?P<values>[^;]*))?(?:;|$)"
)
STATEMENT = re.compile(rf"\s*([{{}}]|{NAME}:(?!:)|[^;]*;)")


def size_of(declaration):
    return int(declaration["bits"]) // 8 * (1 if declaration["count"] is None else int(declaration["count"] or 0))


def body_end(text, start):
    depth = 1
    for brace in re.compile("[{}]").finditer(text, start):
        depth += 1 if brace[0] == "{" else -1
        if not depth:
            return brace.start()
    raise ValueError("a function does not end")


class Module:
    def __init__(self, text):
        text = re.sub(r"//.*|^\s*\.(loc|file)\s.*", "", text, flags=re.M)
        self.functions, outside, position = {}, "", 0
        while head := FUNCTION.search(text, position):
            outside, position = outside + text[position : head.start()], body_end(text, head.end())
            listed = ",".join(filter(None, (head[1], head[3])))  # what it returns is its first parameter
            parameters = [DECLARATION.search(each.strip())["name"] for each in listed.split(",") if each.strip()]
            self.functions[head[2]] = (parameters, head[4], text[head.end() : position])
        lines = (outside + text[position:]).splitlines()
        lines = [line for line in lines if not re.match(r"\.extern\s+\.(const|global)", line)]  # another unit has it
        declared = [found for line in lines if (found := DECLARATION.search(line)) and found["space"] != "param"]
        self._shared = [each for each in declared if each["space"] == "shared"]
        self.variables = {each["name"]: self._allocate(each) for each in declared if each["space"] != "shared"}
        self.addresses = (ctypes.c_void_p * len(self.variables))(*map(ctypes.addressof, self.variables.values()))

    @staticmethod
    def _allocate(declaration):
        width, memory = int(declaration["bits"]) // 8, (ctypes.c_char * size_of(declaration))()
        for index, value in enumerate((declaration["values"] or "").strip(" {}").split(",")):
            number = literal(value.strip()) or 0  # an address is left null
            memory[index * width : (index + 1) * width] = (number % 256**width).to_bytes(width, "little")
        return memory

    def _directive(self, kernel, name):
        found = re.search(rf"\.{name}\s+([\d, ]+)", self.functions[kernel][1])
        return [int(size) for size in found[1].split(",")] if found else []

    def max_threads(self, kernel):
        return math.prod(self._directive(kernel, "maxntid") or [1024])

    def _reached(self, kernel):
        names = [kernel]
        for name in names:
            names += sorted(set(re.findall(NAME, self.functions[name][2])) & self.functions.keys() - set(names))
        return names

    def _places(self, bodies):
        """The C++ for the address of each variable, and the bytes of static shared memory."""
        places = {name: f"u64(variables[{index}])" for index, name in enumerate(self.variables)}
        inner = (DECLARATION.search(line) for line in re.findall(r"^\s*\.shared\s.*", bodies, re.M))
        used, offset = set(re.findall(NAME, bodies)), 0
        for each in sorted([*self._shared, *inner], key=lambda each: not size_of(each)):  # the dynamic ones come last
            if each["name"] in used:
                offset += -offset % int((re.search(r"\.align (\d+)", each[0]) or [0, 1])[1])
                places[each["name"]] = f"(self->block->shared + {offset})"
                offset += -(-size_of(each) // 128) * 128
        return places, offset

    def _function(self, name, places):
        parameters, _, body = self.functions[name]
        translator = Translator({**places, **{each: f"u64(given[{index}])" for index, each in enumerate(parameters)}})
        lines = []
        for statement in STATEMENT.findall(body):
            if statement in "{}":
                lines.append(statement)
            elif statement.endswith(":"):
                lines.append(f"{identifier(statement[:-1])}:;")
            elif statement.startswith(".reg"):
                for register, count in re.findall(rf"(?<![\w.])({NAME})(?:<(\d+)>)?", statement):
                    names = [f"{register}{index}" for index in range(int(count))] if count else [register]
                    lines.append(f"u64 {', '.join(map(identifier, names))};")
            elif statement.startswith((".local", ".param")):
                declared = DECLARATION.search(statement)
                lines.append(f"alignas(64) char {identifier(declared['name'])}[{size_of(declared)}];")
            elif not statement.startswith("."):
                lines.append(translator.translate(statement[:-1]))
        return f"static void {identifier(name)}(void** given) {{\n" + "\n".join(lines) + "\n}"

    def translate(self, kernel):
        names = self._reached(kernel)
        places, shared_bytes = self._places("".join(self.functions[name][2] for name in names))
        code = "\n".join(self._function(name, places) for name in names)
        waits = "true" if re.search(r"\b(sync_\w+|across_warp|let_others_run|has_left)\(", code) else "false"
        cluster = ", ".join(map(str, self._directive(kernel, "reqnctapercluster")))
        return "\n".join(
            [
                *(f"static void {identifier(name)}(void**);" for name in names),
                code,
                f"RUN({identifier(kernel)}, {shared_bytes}, {waits}, {cluster})",
            ]
        )
