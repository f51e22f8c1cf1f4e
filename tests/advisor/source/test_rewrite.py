"""Whatever the layout, each rewrite parses, keeps every comment and string, and changes only what it means to."""

import ast

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from jupyter_gpumem.advisor.advise import advise
from jupyter_gpumem.advisor.analyses.evidence import Evidence
from jupyter_gpumem.advisor.source.parsing import parse
from jupyter_gpumem.advisor.source.rewrite import CannotRewrite, Rewrite
from jupyter_gpumem.model.evidence import Code, Snapshot
from jupyter_gpumem.model.holdings import GraphFacts, Holding, Part
from jupyter_gpumem.model.paths import Root
from jupyter_gpumem.model.report import Cell
from jupyter_gpumem.model.sizes import GIB, MIB
from jupyter_gpumem.recording.sources import Sources

# `>` is a level of indentation, `~` a place where a line may break, and NAME the holder.
FAULTS = {
    "missing-no-grad": ["NAME = []", "for x in (~data):", ">é = model(~x,~mask=None)", ">NAME.append(~é.mean(~0))"],
    "missing-detach": [
        *("NAME = 0", "for x in data:", ">loss = model(~x).sum()", ">loss.backward()"),
        ">NAME += (len('ü😀') *~loss)",
    ],
    "backward-outside-loop": [
        *("NAME = 0", "for x in data:", ">NAME += model(~x,~).sum(~)"),
        *("opt.zero_grad()", "(NAME / len(data)).backward()", "opt.step()"),
    ],
    "backward-outside-loop, no sum": [
        *("NAME = []", "for x in data:", ">NAME.append(model(~x['ß'],~mask=x[1],~))"),
        "torch.cat(NAME).max().backward()",
    ],
}
FILLERS = [
    "",
    "# just a comment",
    "%env A=1",
    "!echo hi",
    "note = '''one\n  two # no comment\n%three'''",
    "n = 7 \\\n  % 2",
]


@st.composite
def notebooks(draw):
    fault = draw(st.sampled_from(list(FAULTS)))
    name, unit = (
        draw(st.sampled_from(["kept", "résultats", "損失"])),
        draw(st.sampled_from(["\t", " ", "  ", "    ", "       "])),
    )
    lines, comments = list(draw(st.sampled_from([[], ["%%gpumem"], ["", "%%time"]]))), []
    depth = draw(st.integers(0, 1))
    lines += ["if ready:"] * depth

    def comment():
        comments.append(f"# remark {len(comments)} «é»")
        return comments[-1]

    for template in FAULTS[fault]:
        indent = unit * (depth + template.count(">"))
        if draw(st.booleans()):
            lines.append(indent + draw(st.sampled_from(FILLERS)))
        first, *rest = template.lstrip(">").replace("NAME", name).split("~")
        for piece in rest:
            first += draw(st.sampled_from(["", " ", "\n", f"\n{indent}{unit}"])) if draw(st.booleans()) else ""
            first += f"  {comment()}\n" * draw(st.sampled_from([0, 0, 0, 1])) if comments == [] else ""
            comments[:] = [it for it in comments if it in first or any(it in line for line in lines)]
            first += piece
        lines.append(indent + first + (f"  {comment()}" if draw(st.booleans()) else ""))
    return fault, name, draw(st.sampled_from(["\n", "\r\n"])).join("\n".join(lines).split("\n")), comments


def findings_for(source, name):
    sources = Sources()
    sources.add(Code("import torch", execution_count=1))
    sources.add(Code(source, execution_count=2))
    facts = GraphFacts(nodes=900, tensors=9, passes=9, repeated_share=1.0)
    holding = Holding(
        Root(name), (), "list", identity=1, length=9, owned={"ram": GIB}, owned_graph_bytes=GIB, graph=facts
    )
    snapshot = Snapshot(
        holdings=(holding,),
        parts=(Part(frozenset({0}), "ram", GIB, True),),
        nodes=900,
        saved_bytes=GIB,
        model_names=frozenset({"model"}),
    )

    def fail(what, error):
        raise error

    return advise(Evidence(snapshot, 32 * MIB, sources.program, Cell(2)), fail, lambda _: False).findings


def strings(source):
    return {it.value for it in ast.walk(parse(source).tree) if isinstance(it, ast.Constant) and type(it.value) is str}


@settings(max_examples=300, derandomize=True, deadline=None, database=None)
@given(notebooks())
def test_each_rewrite_parses_and_keeps_the_users_text(notebook):
    fault, name, source, comments = notebook
    (finding,) = findings_for(source, name)
    assert finding.rule == fault.partition(",")[0]
    assert finding.fixes[0].edits
    for edit in (edit for fix in finding.fixes for edit in fix.edits):
        assert parse(edit.source) is not None
        assert all(comment in edit.source for comment in comments)
        assert strings(source) <= strings(edit.source)
        assert all(edit.source.count(magic) == source.count(magic) for magic in ("%%gpumem", "%%time", "%env", "!echo"))
        assert ("\r\n" in edit.source) == ("\r\n" in source)


PASTED = f"[{', '.join(map(str, range(2000)))}]"


def test_pasted_data_is_never_written_out_from_the_syntax_tree():
    text = f"x = 1; y = f({PASTED},\n    2)  # z"
    rewrite, statement = Rewrite(Code(text)), parse(text).tree.body[1]
    with pytest.raises(CannotRewrite, match="pasted data"):
        rewrite.text(statement.value)
