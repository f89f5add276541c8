"""This Hypothesis strategy makes loops that mix temporaries, carried state, aliases and jumps."""

from hypothesis import strategies as st

SETUP = """
table, log, shared, top = {0: 1}, [], [5, 6], 0
alias, arr = out, np.zeros(4, int)
boxes = [Box(n) for n in range(9)]
def peek():
    return total
def sneak(v):
    log.append(v)
    return v
def grow(r):
    r.append(7)
def bump(b):
    b.n += 1
stack = []
class Scope:
    def __enter__(self):
        stack.append(1)
    def __exit__(self, kind, *_):
        stack.pop()
        return kind is KeyError
"""

SOURCES = [
    "enumerate(boxes)",
    "zip(xs, boxes)",
    "((b.n, b) for b in boxes)",
    "enumerate(boxes[:4] * 2)",
]
PURE = ["x", "x", "a", "b", "box.n", "len(row)", "row[-1]", "shared[x % 2]", "3"]
CARRIED = [
    "total",
    "top",
    "len(out)",
    "len(alias)",
    "table.get(x % 3, 0)",
    "int(arr[x % 4])",
    "peek()",
    "c",
]
CALLS = ["f({}) % 11", "f({}) % 11", "loud({})", "({} + x) % 5", "picky({})", "(b := f({}) % 7)"]
STATEMENTS = [
    *["a = {}", "b = {}", "c = {}", "a += {}", "row = [{}]", "row.append({})", "print({})"],
    *["out.append({})", "out.append({})", "total += {}", "total += {}", "top = max(top, {})"],
    *["table[{} % 3] = x", "arr[x % 4] = {}", "out.append((row, {}))", "out.extend(row + [{}])"],
    *["box.n = {}", "out.append([box, shared, {}])", "table.setdefault({} % 4, a)"],
]
RARE = ["sneak({})", "grow(row)", "del b", "total += table[{} % 3]", "row = shared", "twin = row"]
RARE += ["bump(box)", "out.extend(stack)", "arr[x] = {}"]


def lean(common, rare, odds):
    return st.integers(0, odds).flatmap(lambda n: rare if n == odds else common)


atoms = lean(st.sampled_from(PURE), st.sampled_from(CARRIED), 9)
values = atoms | st.builds(str.format, st.sampled_from(CALLS), atoms)
forms = lean(st.sampled_from(STATEMENTS), st.sampled_from(RARE), 14)
simple = st.builds(lambda form, value: [form.format(value)], forms, values)


def under(head, lines):
    return [head, *(f"    {line}" for line in lines)]


@st.composite
def statements(draw, depth):
    kind = draw(st.integers(0, 15)) if depth else 0
    if kind < 9:
        return draw(simple)
    test, body = f"({draw(values)}) % 4 == {draw(st.integers(0, 3))}", draw(blocks(depth - 1))
    if kind < 11:
        other = under("else:", draw(blocks(depth - 1))) if draw(st.booleans()) else []
        return under(f"if {test}:", body) + other
    if kind < 13:
        return under(
            f"if {test}:",
            [*body[: draw(st.integers(0, 1)) * 99], draw(st.sampled_from(["continue", "break"]))],
        )
    if kind == 13:
        return under("for j in range(x % 3):", body)
    if kind == 14:
        return under(draw(st.sampled_from(["with np.errstate():", "with Scope():"])), body)
    last = under("finally:", draw(simple)) if draw(st.booleans()) else []
    return under("try:", body) + under("except ValueError:", draw(blocks(depth - 1))) + last


def blocks(depth, most=2):
    parts = st.lists(statements(depth), min_size=1, max_size=most)
    return parts.map(lambda found: [line for part in found for line in part])


@st.composite
def cells(draw):
    body = ["a, b, row = f(x) % 5, x, [x]", *draw(blocks(2, 6))]
    loop = under(f"for x, box in {draw(st.sampled_from(SOURCES))}:", body)
    return SETUP, "\n".join(["c = 0", *loop, "else:", "    print('end')"])


STATE = """
n, config, scratch, done, seen, kept = 7, {"k": 0}, np.zeros(2), {1: 0}, set(), {}
same_config = config
arms = [[k] for k in range(12)]
class Model:
    weight = count = 0
    def fit(self, v):
        self.weight = [v]
    def learn(self, v):
        self.count += v
model = Model()
model.fit(0)
def use():
    return config["k"] + int(scratch[0])
def fill(v):
    scratch[:] = v
def pull(arm, v):
    arm.append(v)
"""
QUICK = ["x", "x", "n", "x % 3", "config['k']", "len(seen)", "a"]
WORK = [*(f"f({value}) % 11" for value in QUICK), "use()", "f(model.weight[0]) % 5", "picky(n)"]
CHANGES = [
    *["n = (n + {quick}) % 9", "n //= 2", "config['k'] = {quick}", "scratch[0] = {quick}"],
    *["a = {quick}", "a = {work}", "model.fit({quick})", "fill({quick})", "pull(arms[x], {quick})"],
    *["out.append({work})", "out.append({work})", "total += {work}", "print({work})"],
    *["kept[x] = [{work}]\nkept[x].append(f(kept[x][0]))", "out.append([config, model.weight])"],
    "if x % 5 in done:\n    continue\ndone[x % 5] = {work}",
    "if x // 2 not in seen:\n    seen.add(x // 2)\n    out.append({work})",
    "if {quick} == 2:\n    n += 1",
    "for j in range(x % 3):\n    n += j\n    out.append({work})",
]
RISKY = [
    *["n += {work}", "config['k'] = {work}", "model.learn({quick})", "same_config['k'] += 1"],
    *["if {work} == 2:\n    continue", "if total > 30:\n    break", "total += scratch[0]"],
    *["config['k'] = total", "pull(arms[x % 2], 1)", "out.append(arms[0][-1])"],
]
AROUND = ["{}", "{}", "{}", "if xs:\n{}", "with np.errstate():\n{}"]


@st.composite
def cells_with_state(draw):
    """Make a loop with state that the workers may be able to copy, alone or in another statement."""
    lines = ["a = x + 1"]
    for form in draw(
        st.lists(lean(st.sampled_from(CHANGES), st.sampled_from(RISKY), 9), max_size=4)
    ):
        quick, work = draw(st.sampled_from(QUICK)), draw(st.sampled_from(WORK))
        lines += form.format(quick=quick, work=work).splitlines()
    lines.append(f"out.append({draw(st.sampled_from(WORK))})")
    source = draw(st.sampled_from(["xs", "xs", "(k for k in xs)"]))
    loop, around = under(f"for x in {source}:", lines), draw(st.sampled_from(AROUND))
    indent = "    " * (around != "{}")
    return STATE, around.format("\n".join(indent + line for line in loop))
