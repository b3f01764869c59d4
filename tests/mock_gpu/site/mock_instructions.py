"""PTX instructions as C++ statements. Every register is 64 bits, read by `get<type>` and written by `put<type>`."""

import re

TYPE = re.compile(r"[busf]\d+|pred|bf16|(f16|bf16)x2")
ARITHMETIC = {
    "add": "a + b", "sub": "a - b", "mul": "a * b", "mad": "a * b + c", "fma": "std::fma(a, b, c)",
    "div": "divide(a, b)", "rem": "b ? a % b : a", "neg": "-a", "abs": "a < 0 ? -a : a",
    "min": "b < a || a != a ? b : a", "max": "b > a || a != a ? b : a",
    "and": "a & b", "or": "a | b", "xor": "a ^ b", "not": "~a",
    "sqrt": "std::sqrt(a)", "rsqrt": "1 / std::sqrt(a)", "rcp": "1 / a", "ex2": "std::exp2(a)", "lg2": "std::log2(a)",
    "sin": "std::sin(a)", "cos": "std::cos(a)", "tanh": "std::tanh(a)", "copysign": "std::copysign(b, a)",
    "popc": "std::popcount(a)", "clz": "std::countl_zero(a)", "brev": "reversed(a)", "cvta": "a",
    "exch": "b", "inc": "a >= b ? 0 : a + 1", "dec": "a == 0 || a > b ? b : a - 1", "cas": "a == b ? c : a",
}  # fmt: skip
COMPARISONS = {
    "eq": "a == b", "ne": "a < b || a > b", "lt": "a < b", "le": "a <= b", "gt": "a > b", "ge": "a >= b",
    "lo": "a < b", "ls": "a <= b", "hi": "a > b", "hs": "a >= b", "equ": "!(a < b || a > b)", "neu": "a != b",
    "ltu": "!(a >= b)", "leu": "!(a > b)", "gtu": "!(a <= b)", "geu": "!(a < b)",
    "num": "a == a && b == b", "nan": "a != a || b != b",
}  # fmt: skip
ROUNDINGS = {"rzi": "std::trunc", "rni": "std::nearbyint", "rmi": "std::floor", "rpi": "std::ceil"}
SPECIAL = {
    "%tid": "self->index", "%ntid": "shape.block", "%ctaid": "self->block->index", "%nctaid": "shape.grid",
    "%cluster_nctaid": "shape.cluster",
}  # fmt: skip
SCALARS = {
    "%laneid": "(self->number % 32)", "%warpid": "(self->number / 32)", "WARP_SZ": "32",
    "%globaltimer": "(clock_ns += 100)", "%dynamic_smem_size": "shape.shared",
    "%envreg1": "(grid_workspace() >> 32)", "%envreg2": "grid_workspace()",
    "%cluster_nctarank": "product(shape.cluster)", "%cluster_ctarank": "rank_in_cluster()",
}  # fmt: skip
WITHOUT_EFFECT = {"membar", "fence", "prefetch", "griddepcontrol"}


def identifier(name):
    return "p_" + re.sub(r"\W", lambda found: f"_{ord(found[0])}", name)


def literal(text):
    if re.fullmatch(r"0[fFdD][0-9a-fA-F]{8,}", text):
        return int(text[2:], 16)
    return int(text.rstrip("U"), 0) % 2**64 if re.fullmatch(r"-?\d\w*", text) else None


def items(operand):
    return [each.strip() for each in operand.strip("{}()").split(",") if each.strip()]


class Translator:
    def __init__(self, places):
        self._places = places

    def value(self, operand):
        operand = operand.strip("{ }")
        name, _, axis = operand.partition(".")
        if (number := literal(operand)) is not None:
            return f"{number}ull"
        if operand.startswith("!"):
            return f"!{self.value(operand[1:])}"
        if operand.startswith("[") or "+" in operand:
            return f"({' + '.join(map(self.value, operand.strip('[]').split('+')))})"
        if name in SPECIAL:
            return f"{SPECIAL[name]}[{'xyz'.index(axis)}]"
        return SCALARS.get(operand) or self._places.get(operand) or f"u64({identifier(operand)})"

    def target(self, operand):
        return "unused" if operand == "_" else identifier(operand.strip("{ }"))

    def translate(self, statement):
        guard, opcode, rest = re.fullmatch(r"(?:@(\S+)\s+)?([\w.:]+)(.*)", statement, re.S).groups()
        name, *self.words = opcode.split(".")
        self.types = [word for word in self.words if TYPE.fullmatch(word)]
        operands = [each.strip() for each in re.findall(r"\s*(\{[^}]*\}|\([^)]*\)|\[[^\]]*\]|[^,]+),?", rest.strip())]
        if "cc" in self.words or "e4m3x2" in self.words or "e5m2x2" in self.words:
            raise NotImplementedError(f"the mock GPU has no {opcode}")
        if name in WITHOUT_EFFECT:
            code = ""
        elif handler := getattr(self, f"do_{name}", None):
            code = handler(*operands)
        elif name in ARITHMETIC:
            code = self.arithmetic(name, *operands)
        else:
            raise NotImplementedError(f"the mock GPU has no {opcode}")
        return f"if ({self.value(guard)}) {{ {code} }}" if guard else f"{{ {code} }}"

    def read(self, ctype, operands, shift=0):
        pairs = zip("abc", operands, strict=False)
        return " ".join(f"auto {name} = get<{ctype}>({self.value(each)} >> {shift});" for name, each in pairs)

    def arithmetic(self, name, result, *operands):
        ctype, formula, to = self.types[0], ARITHMETIC[name], self.target(result)
        if ctype.endswith("x2"):
            low, high = (
                f"[&] {{ {self.read(ctype[:-2], operands, shift)} return put<{ctype[:-2]}>({formula}); }}()"
                for shift in (0, 16)
            )
            return f"{to} = {low} | {high} << 16;"
        if "wide" in self.words or "hi" in self.words:
            bits = int(ctype[1:])
            product = f"u128(i128(a)) * u128(i128(b)) >> {bits if 'hi' in self.words else 0}"
            added = f" + {self.value(operands[2])}" if name == "mad" else ""
            wide = f"u{bits if 'hi' in self.words else 2 * bits}"
            return f"{self.read(ctype, operands[:2])} {to} = put<{wide}>(u64({product}){added});"
        if "sat" in self.words:
            formula = f"saturated({formula})"
        if name == "fma" and (modes := {"rm", "rz", "rp"} & set(self.words)):  # as in expf, to split its argument
            formula = f"fma_rounded(a, b, c, '{modes.pop()[1]}')"
        if (name, ctype) == ("not", "pred"):
            formula = "!a"
        return f"{self.read(ctype, operands)} {to} = put<{ctype}>({formula});"

    def do_mov(self, result, source):
        bits = int(self.types[0][1:]) if self.types[0][1:].isdigit() else 64
        if len(parts := items(source)) > 1:
            width = bits // len(parts)
            packed = (f"u64(u{width}({self.value(each)})) << {index * width}" for index, each in enumerate(parts))
            return f"{self.target(result)} = {' | '.join(packed)};"
        parts = items(result)
        width = bits // len(parts)
        stores = (f"{self.target(each)} = u{width}(whole >> {index * width});" for index, each in enumerate(parts))
        return f"u64 whole = {self.value(source)}; {' '.join(stores)}"

    def address(self, operand):
        in_shared = any(word.startswith("shared") for word in self.words)
        at = f"{'u32' if in_shared else 'u64'}({self.value(operand)})"
        lanes = next((word[1:] for word in self.words if re.fullmatch(r"v\d", word)), None)
        return (
            f"u64 at = vector_at({at}, {lanes} * sizeof({self.types[0]}));"
            if lanes and "global" in self.words
            else f"u64 at = {at};"
        )

    def do_ld(self, result, address, *_):
        ctype = self.types[0]
        loads = (f"{self.target(each)} = load<{ctype}>(at, {index});" for index, each in enumerate(items(result)))
        waits = (
            "let_others_run();"
            if {"volatile", "acquire", "relaxed"} & set(self.words) and "shared" not in self.words
            else ""
        )
        return f"{waits} {self.address(address)} {' '.join(loads)}"

    def do_st(self, address, source, *_):
        stores = (
            f"store<{self.types[0]}>(at, {index}, {self.value(each)});" for index, each in enumerate(items(source))
        )
        return f"{self.address(address)} {' '.join(stores)}"

    def do_atom(self, result, address, *operands):
        name = next(word for word in self.words if word in ARITHMETIC)
        change = self.arithmetic(name, "changed", "old", *operands)
        old, changed, ctype = identifier("old"), identifier("changed"), self.types[0]
        loaded = f"{self.address(address)} u64 {old} = load<{ctype}>(at, 0), {changed};"
        return f"{loaded} {{ {change} }} store<{ctype}>(at, 0, {changed}); {self.target(result)} = {old};"

    def do_red(self, *operands):
        return self.do_atom("_", *operands)

    def do_setp(self, result, *operands):
        formula = COMPARISONS[self.words[0]]
        first, _, second = result.partition("|")
        joined = f" {ARITHMETIC[self.words[1]][2]} bool({self.value(operands[2])})" if len(operands) > 2 else ""
        compared = f"{self.read(self.types[0], operands[:2])} bool holds = {formula};"
        return f"{compared} {self.target(second or '_')} = !holds{joined}; {self.target(first)} = holds{joined};"

    def do_selp(self, result, left, right, choice):
        return f"{self.target(result)} = {self.value(choice)} ? {self.value(left)} : {self.value(right)};"

    def do_cvt(self, result, *sources):
        to, source = self.types
        value = "{}(a)".format(next((ROUNDINGS[word] for word in self.words if word in ROUNDINGS), ""))
        value = f"saturated({value})" if "sat" in self.words and "f" in to else value
        if to.endswith("x2"):
            return f"{self.read(source, sources)} {self.target(result)} = put<{to[:-2]}>(a) << 16 | put<{to[:-2]}>(b);"
        return f"{self.read(source, sources)} {self.target(result)} = put<{to}>({value});"

    def helper(self, name, result, operands):
        ctype, values = self.types[0], ", ".join(map(self.value, operands))
        return f"{self.target(result)} = put<{ctype}>({name}<{ctype}>({values}));"

    def do_shl(self, result, *operands):
        return self.helper("shift_left", result, operands)

    def do_shr(self, result, *operands):
        return self.helper("shift_right", result, operands)

    def do_bfe(self, result, *operands):
        return self.helper("extract_bits", result, operands)

    def do_bfi(self, result, *operands):
        return self.helper("insert_bits", result, operands)

    def do_dp4a(self, result, *operands):
        if len(set(self.types)) > 1:
            raise NotImplementedError("the mock GPU has no dp4a of signed with unsigned bytes")
        return self.helper("dot_of_bytes", result, operands)

    def do_prmt(self, result, *operands):
        return self.helper("permute_bytes", result, operands)

    def do_shf(self, result, *operands):
        return self.helper(f"funnel_{self.words[0]}", result, operands)

    def do_shfl(self, result, value, lane, clamp, mask):
        first, _, second = result.partition("|")
        source = f"source_lane('{self.words[1][0]}', {self.value(lane)}, {self.value(clamp)})"
        taken = f"{self.target(first)} = across_warp({self.value(mask)}, {self.value(value)}).of(lane);"
        return f"int lane = {source}; {self.target(second or '_')} = lane >= 0; {taken}"

    def do_vote(self, result, value, mask):
        return f"{self.target(result)} = across_warp({self.value(mask)}, {self.value(value)}).{self.words[1]}();"

    def do_bar(self, *operands):
        if "cluster" in self.words:
            return "sync_cluster();" if "wait" in self.words else ""
        if "warp" in self.words:
            return f"across_warp({self.value(operands[0])}, 0);"
        if "sync" not in self.words or len(operands) > 1:
            raise NotImplementedError("the mock GPU has only whole blocks' barriers")
        return "sync_block();"

    do_barrier = do_bar

    def do_mbarrier(self, *operands):
        action, values = self.words[0], [self.value(each) for each in operands if each != "_"]
        if action == "init":
            return f"barrier_at({values[0]}) = {{u16({values[1]}), u16({values[1]})}};"
        if action == "inval":
            return ""
        if action == "expect_tx":
            return f"barrier_at({values[0]}).bytes += s32({values[1]});"
        result, barrier, *given = self.target(operands[0]), *map(self.value, operands[1:])
        if action == "arrive":
            counts = f"1, {given[0]}" if "expect_tx" in self.words else f"{given[0] if given else 1}, 0"
            return f"{result} = barrier_at({barrier}).arrive({counts});"
        if action in ("try_wait", "test_wait"):
            return f"{result} = barrier_at({barrier}).has_left({given[0]});"
        raise NotImplementedError(f"the mock GPU has no mbarrier.{action}")

    def do_cp(self, *operands):
        if self.words[:2] == ["async", "bulk"] and self.words[2] in ("commit_group", "wait_group"):
            return ""
        if self.words[:3] != ["async", "bulk", "tensor"] or {"im2col", "multicast::cluster"} & set(self.words):
            raise NotImplementedError("the mock GPU copies asynchronously only through a tiled tensor map")
        loads = self.words[4].startswith("shared")
        shared, boxed = operands[:2] if loads else operands[1::-1]
        tensor_map, _, corner = boxed.strip("[]").partition(",")
        at = ", ".join(f"s32({self.value(each)})" for each in items(corner.strip()))
        copy = f"copy_box({self.value(tensor_map)}, {{{at}}}, {self.value(shared)}, {int(loads)})"
        return f"barrier_at({self.value(operands[2])}).arrive(0, -{copy});" if loads else f"{copy};"

    def do_elect(self, result, mask):
        lane, _, is_chosen = result.partition("|")
        first = f"std::countr_zero(u32({self.value(mask)}))"
        return f"{self.target(lane)} = {first}; {self.target(is_chosen)} = self->number % 32 == {first};"

    def do_bra(self, label):
        return f"goto {identifier(label)};"

    def do_call(self, *operands):
        function = next(each for each in operands if not each.startswith("("))
        passed = [identifier(name) for each in operands if each.startswith("(") for name in items(each)]
        if function == "__assertfail":
            return self.do_trap()
        return (
            ""
            if function == "vprintf"
            else f"void* passed[] = {{{', '.join([*passed, 'nullptr'])}}}; {identifier(function)}(passed);"
        )

    def do_ret(self):
        return "return;"

    do_exit = do_ret

    def do_trap(self):
        return "__builtin_trap();"

    def do_nanosleep(self, _):
        return "let_others_run();"
