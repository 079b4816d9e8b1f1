import json
from fractions import Fraction
from pathlib import Path

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

import mentored
from mentored.cli import main
from mentored.cli.solution_plot import solution_figure
from mentored.files import problems

EXAMPLE = ["--draft", "1/2,3/10,3/20,1/20", "--target", "0.1,0.2,0.3,0.4"]
AT_THREE_FIFTHS = ["2/15", "4/15", "9/35", "12/35"]
ROWS = "the,0.5,0.1\ncafé,0.3,0.2\ntotal,0.15,0.3\n#,0.05,0.4\n"
TABLE = "token,draft,target\n" + ROWS
DECIMAL_COMMAS = TABLE.replace(",", ";").replace(".", ",")


@pytest.fixture
def solve(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)

    def solve(*arguments, content=None):
        if content is not None:
            data = content.encode() if isinstance(content, str) else content
            (tmp_path / arguments[0]).write_bytes(data)
        status = main(["solve", *arguments])
        out, err = capsys.readouterr()
        assert (status, bool(out)) in ((0, True), (2, False))
        return err if status else json.loads(out) if "--json" in arguments else out

    return solve


def test_the_worked_example(solve):
    exact, rounded = solve(*EXAMPLE, "--exact", "--json"), solve(*EXAMPLE, "--json")
    assert [exact[key] for key in ("a", "b", "acceptance", "exact")] == [
        "5/9",
        "2/9",
        "59/90",
        True,
    ]
    for key in ("distribution", "keep", "residual"):
        assert rounded[key] == pytest.approx([float(Fraction(x)) for x in exact[key]])
    assert "acceptance           59/90" in solve(*EXAMPLE, "--exact")


def test_an_irrational_answer_is_not_passed_off_as_a_fraction(solve):
    result = solve(*EXAMPLE, "--rule", "kl=0.05", "--exact", "--json")
    assert (result["acceptance"][:11], result["exact"]) == ("0.650277603", False)


@pytest.mark.parametrize(
    "draft",
    [
        "[0.5, 0.3, 0.15, 0.05]",
        "50% 30 % 15% 5%",
        "0,5;0,3;0,15;0,05",
        "0,5 0,3 0,15 0,05",
        "½,3 / 10,1.5e-1,.05,",
    ],
)
def test_lists_as_people_type_them(solve, draft):
    assert solve("--draft", draft, *EXAMPLE[2:], "--exact") == solve(*EXAMPLE, "--exact")


FILES = {
    "plain.csv": TABLE,
    "german.csv": ("sep=;\r\n" + DECIMAL_COMMAS).encode("cp1252"),
    "excel.txt": DECIMAL_COMMAS.replace(";", "\t").encode("utf-16"),
    "titled.csv": "\ufeffDraft, against the target\n\n"
    + TABLE
    + "# by hand, twice\nTotal,1,100%\n,,\n",
    "quoted.csv": 'Target,Draft\n"0,1","50 %"\n"0,2",30%\n"0,3",15%\n"0,4",5%',
    "percent.csv": "Draft\ndraft (%),target %\n50,10\n30,20%\n15,30\n5,40",
    "spaces.txt": "token   draft target\n" + ROWS.replace(",", "   "),
    "markdown.md": "|draft|target|\n|--:|--:|\n|.5|.1|\n|.3|.2|\n|.15|.3|\n|.05|.4|",
    "lists.json": '{"Draft": [0.5, "3/10", 0.15, 5e-2], "target": [0.1, 0.2, 0.3, 0.4]}',
    "rows": json.dumps(
        [{"draft": p / 20, "target": q / 10} for p, q in [(10, 1), (6, 2), (3, 3), (1, 4)]]
    ),
    "maps.json": '{"draft": {"a": 0.5, "b": 0.3, "c": 0.15, "d": 0.05},'
    ' "target": {"d": 0.4, "c": 0.3, "b": 0.2, "a": 0.1}}',
}


@pytest.mark.parametrize("name", FILES)
def test_files_as_people_save_them(solve, name):
    result = solve(name, "--rule", "acceptance=3/5", "--exact", "--json", content=FILES[name])
    assert result["distribution"] == AT_THREE_FIFTHS
    assert result["tokens"] in (None, ["the", "café", "total", "#"], list("abcd"))
    assert solve(name, "--json")["acceptance"] == pytest.approx(59 / 90)


def test_its_own_json_is_an_input_with_the_rule_in_it(solve):
    result = solve("a.csv", "--rule", "tv=0.1", "--exact", "--json", content=TABLE)
    assert solve("a.json", "--exact", "--json", content=json.dumps(result)) == result
    assert solve("a.json", "--rule", "lossless", "--json")["acceptance"] == pytest.approx(0.5)


@pytest.mark.parametrize(("name", "flags"), [("exact", ["--exact"]), ("float", [])])
def test_a_solution_of_version_1_opens_whole(solve, name, flags):
    path = Path(__file__).parent / "released" / f"solution_{name}.json"
    stored, found = json.loads(path.read_text()), solve(str(path), *flags, "--json")
    assert found == {key: pytest.approx(value) for key, value in stored.items()}


def test_extreme_exact_problems_get_an_answer_or_a_stated_limit(solve):
    shares = [Fraction(10**28, 10**30 + i) / 3 for i in range(300)]
    rows = "".join(f"{share},1/300\n" for share in shares)
    assert "the limit for an exact solve" in solve(
        "a.csv", "--exact", content="draft,target\n" + rows
    )
    tiny = ["--draft", "0.5,0.5", "--target", "1e-400,1", "--exact", "--json"]
    spent = solve(*tiny, "--rule", "amari(100)=0.1", "--plot", "a.svg")["divergences"]["amari(100)"]
    assert float(spent) == pytest.approx(0.1)
    assert "at least 1e-30" in solve(*EXAMPLE, "--rule", "lenience=1e-400")


def test_rounding_is_normalised(solve):
    result = solve("--draft", "0.333,0.333,0.333", "--target", "0,0,1", "--exact", "--json")
    assert (result["draft"], result["acceptance"]) == (["1/3"] * 3, "1/3")


def test_fractions_of_any_length_are_printed(solve):
    def law(first):
        small = [Fraction(1, 10**450 + first + i) for i in range(12)]
        return ",".join([*map(str, small), "1"])

    result = solve(
        "--draft", law(1), "--target", law(101), "--rule=ensemble=.5", "--exact", "--json"
    )
    assert len(result["acceptance"]) > 2 * 4300


@pytest.mark.parametrize("exact", [[], ["--exact"]])
@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("a.csv", TABLE.replace("0.3,0.2", "-0.3,0.2"), "a.csv: line 3: draft is negative"),
        ("a.csv", TABLE.replace("0.4", "NaN"), "line 5: target must be a decimal"),
        ("a.csv", TABLE.replace(",0.4", ""), "line 5: target is empty"),
        ("a.csv", TABLE.replace("0.4", "1e999999999"), "line 5: target has an exponent"),
        ("a.csv", TABLE.replace("0.4", "1e-999999999"), "line 5: target has an exponent"),
        ("a.csv", TABLE.replace("0.4", "0,4"), "line 5: 4 cells under 3"),
        ("a.csv", TABLE.replace("0.4", "0.3"), "target sum to 0.9"),
        ("a.csv", "draft,target\n50,10\n50,90", "Mark percentages"),
        ("a.csv", "draft,target,draft\n1,1,1", "one column draft"),
        ("a.csv", "0.5,0.1\n0.5,0.9", "one column draft"),
        ("a.csv", "draft,target\n", "no probabilities"),
        ("a.json", '{"draft": [1], "target": [0.5, 0.5]}', "draft has 1 tokens but target has 2"),
        ("a.json", '{"draft": [1, null], "target": [1, 0]}', "row 2: draft must be a number"),
        ("a.json", '{"draft": [1], "draft": [1]}', "appears twice"),
        ("a.json", '\n\n{"draft": [1],}', "line 3"),
        ("a.json", "[[1], [1]]", "expected JSON such as"),
    ],
)
def test_a_bad_file_is_named_with_its_row(solve, name, content, cause, exact):
    assert cause in solve(name, *exact, content=content)


def test_input_past_the_limits_is_refused(solve, monkeypatch):
    monkeypatch.setattr(problems, "MAX_EXACT_TOKENS", 3)
    assert "limit is 3 tokens with --exact" in solve("a.csv", "--exact", content=TABLE)
    monkeypatch.setattr(problems, "MAX_BYTES", 10)
    assert "larger than the limit" in solve("a.csv")


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ([], "either a FILE"),
        (["a.csv", *EXAMPLE], "either a FILE"),
        (["a.csv"], "cannot read a.csv"),
        ([*EXAMPLE, "--plot", "a.gif"], "must end in"),
        ([*EXAMPLE, "--plot", "no/a.png"], "no folder"),
        (["--draft", ".5,.5", "--target", "1,0", "--rule", "acceptance=0.9"], "out of reach"),
    ],
)
def test_bad_flags_are_named(solve, arguments, cause):
    assert cause in solve(*arguments)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    ("name", "start", "rows"),
    [
        ("a.png", b"\x89PNG", "$\\frac$,.5,.1\n日本,.5,.9"),
        ("a.SVG", b"<?xml", "a,1,0\nb,0,1"),
        ("a.pdf", b"%PDF", "a,.04,.02\nb,0,.02\n" * 25),
    ],
    ids=["odd labels", "no overlap", "many tokens"],
)
def test_a_plot_is_written(solve, tmp_path, name, start, rows):
    solve("a.csv", "--plot", name, "--exact", content="token,draft,target\n" + rows)
    assert (tmp_path / name).read_bytes().startswith(start)


def test_the_plot_shows_the_band_and_the_breakpoints():
    solution = mentored.solve(*(x.split(",") for x in EXAMPLE[1::2]), "acceptance=3/5")
    laws, curve = solution_figure(solution, "acceptance=3/5", None).axes
    (band,) = (bars for bars in laws.containers if bars.get_label() == "band")
    for bar, q in zip(band, (0.1, 0.2, 0.3, 0.4), strict=True):
        ends = bar.get_y(), bar.get_y() + bar.get_height()
        assert ends == pytest.approx((6 / 7 * q, 4 / 3 * q))
    (bends,) = (line for line in curve.lines if line.get_label() == "breakpoints")
    assert list(bends.get_ydata()) == pytest.approx([0.5, 0.65, 0.85, 1])


# Each cell that is a probability, with one that completes it to 1.
RESTS = {"0": "1", "1": "0", ".5": "1/2", "50%": "0.5", "1e-320": "1", "1e-999": "1"}
CELLS = st.sampled_from([*RESTS, *RESTS, "nan", "-1", "1/0", "²", '"'])


@settings(
    derandomize=True,
    deadline=None,
    max_examples=100,
    suppress_health_check=[HealthCheck.function_scoped_fixture],
)
@given(
    st.tuples(CELLS, CELLS),
    st.sampled_from(["odds=2", "reverse_kl=1", "ensemble=0.5", "boosted=0.1"]),
    st.sampled_from([[], ["--exact"]]),
)
def test_sound_cells_give_a_distribution_and_others_a_message(solve, cells, rule, exact):
    rests = [RESTS.get(cell, "1") for cell in cells]
    content = f"draft,target\n{','.join(rests)}\n{','.join(cells)}\n"
    result = solve("a.csv", "--rule", rule, "--json", *exact, content=content)
    if set(cells) <= set(RESTS):
        assert sum(map(Fraction, result["distribution"])) == pytest.approx(1)
    else:
        assert "line 3" in result
