import itertools
import json
import os
from contextlib import redirect_stdout
from html.parser import HTMLParser

import pytest
import torch

from mentored import Decoder
from mentored.cli import main
from mentored.gpu_impl import mentor
from tests.gpu_impl.paths import take
from tests.gpu_impl.toys import byte_tokenizer, saved, tiny
from tests.measure.machine import pretend_machine
from tests.training.markov import as_json, chain, refusal, saved_pair, write_rows

ROWS = [{"prompt": f"Prompt {n}:", "answer": f"The answer to {n * n}."} for n in range(12)]
ONE_SETUP = ["--dtype", "float32", "--only-draft", "--trial-prompts", "0"]


@pytest.fixture(autouse=True)
def quick(monkeypatch):
    pretend_machine(monkeypatch)


@pytest.fixture(scope="module")
def pair():
    return tiny(vocabulary=256, seed=1), tiny(vocabulary=256, seed=2)


@pytest.fixture(scope="module")
def models(pair, tmp_path_factory):
    return saved_pair(tmp_path_factory.mktemp("models"), *pair)


@pytest.fixture
def command(models, tmp_path):
    return ["tune", *models, *ONE_SETUP, "--input", write_rows(tmp_path / "rows.jsonl", ROWS)]


def by_rule(result):
    return {row["rule"]: row for row in result["rows"]}


@pytest.mark.parametrize("settings", [{"temperature": 0.8}, {"temperature": 1, "top_k": 100}])
def test_predictions_are_what_the_decoder_does(command, pair, capsys, settings):
    flags = [x for name, value in settings.items() for x in ("--" + name.replace("_", "-"), value)]
    rows = by_rule(as_json(capsys, *command, *flags, "--max-new-tokens", 30))
    for rule in ("lossless", "odds=8", "ensemble=0.3"):
        length = rows[rule]["draft_length"]
        decoder = Decoder(*pair, rule, draft_length=length, tokenizer=byte_tokenizer())
        prompts = [row["prompt"] for row in ROWS] * 8
        results = decoder.generate_batch(prompts, 30, seed=1, batch_size=96, **settings)
        origins = [token.origin for result in results for token in result.tokens]
        kept = origins.count("drafted") / (len(origins) - origins.count("bonus"))
        assert rows[rule]["acceptance"] == pytest.approx(kept, abs=0.03)
        seconds = sum(result.stats.rounds + result.stats.drafted / 10 for result in results)
        assert rows[rule]["tokens_per_second"] == pytest.approx(len(origins) / seconds, rel=0.05)


def test_greedy_acceptance_is_exact(models, pair, tmp_path, capsys):
    near = tiny(vocabulary=256, seed=1)
    near.lm_head.weight.data += 0.4 * pair[1].lm_head.weight.data
    flags = [*models, "--draft", saved(near, tmp_path / "near"), "--temperature", 0]
    flags += ["--max-new-tokens", 60]
    rows = write_rows(tmp_path / "one.jsonl", ["Hello"])
    result = as_json(capsys, "tune", *flags, *ONE_SETUP, "--input", rows)
    row = by_rule(result)["lossless"]
    flags += ["--rule", "lossless", "--draft-length", row["draft_length"]]
    stats = as_json(capsys, "generate", "Hello", *flags)["stats"]
    assert 0 < row["acceptance"] == pytest.approx(stats["acceptance"])
    assert result["recommended"]["rule"] == "lossless"  # one prompt gives no interval


def test_log_loss_of_the_answers_against_transformers(command, pair, capsys):
    result = as_json(capsys, *command, "--rule", "kl=0.05", "--max-new-tokens", 20)
    tokenizer, laws, tokens = byte_tokenizer(), [], []
    for row in ROWS:
        ids = tokenizer(f"{row['prompt']} {row['answer']}", return_tensors="pt").input_ids
        start = len(row["prompt"])
        laws.append(torch.cat([m(ids).logits[:, start - 1 : -1].softmax(-1) for m in pair]))
        tokens += ids[0, start:].tolist()
    q, p = torch.cat(laws, 1).detach()

    def loss(law):
        return -float(law[range(len(tokens)), tokens].log().mean())

    assert result["reference"] == {"text": "answers", "prompts": 12, "tokens": len(tokens)}
    assert result["draft"]["nll"] == pytest.approx(loss(p), abs=1e-4)
    for rule, row in by_rule(result).items():
        assert row["nll"] == pytest.approx(loss(mentor(p, q, rule)), abs=1e-3), rule
        assert row["nll_change"] == pytest.approx(row["nll"] / loss(q) - 1, abs=1e-4)
    # Two overconfident random models temper each other.
    assert by_rule(result)["odds=2"]["beats_target"]


def test_the_recommendation_is_the_fastest_within_the_limit(models, tmp_path, capsys, monkeypatch):
    rows = write_rows(tmp_path / "prompts.jsonl", [row["prompt"] for row in ROWS])
    command = "tune", *models, *ONE_SETUP, "--input", rows
    command += "--max-new-tokens", 12, "--temperature", 1
    for limit, rule in (
        ("0", "lossless"),
        ("0.2%", "odds=1.1"),
        ("3%", "odds=2"),
        ("99%", "odds=8"),
    ):
        assert as_json(capsys, *command, "--limit", limit)["recommended"]["rule"] == rule
    pretend_machine(monkeypatch, draft=100)
    best = as_json(capsys, *command)["recommended"]
    assert (best["rule"], best["draft_length"]) == ("lossless", 0)


def test_a_profile_sets_what_the_flags_do_not(command, models, tmp_path, capsys):
    path, sampling = tmp_path / "profile.json", ["--temperature", 1.5]
    best = as_json(capsys, *command, *sampling, "--max-new-tokens", 9, "--output", path)[
        "recommended"
    ]
    generate = "generate", "Hi", "--seed", 0, "--max-new-tokens", 40

    def tokens(*flags):
        return as_json(capsys, *generate, *flags)["token_ids"]

    sampling += ["--dtype", "float32"]
    spelled = *models, *sampling, "--draft-length", best["draft_length"], "--rule", best["rule"]
    assert tokens("--profile", path) == tokens(*spelled)
    for own in (["--rule", "ensemble=0.9"], ["--temperature", 0], ["--draft-length", "auto"]):
        assert tokens("--profile", path, *own) == tokens(*spelled, *own) != tokens(*spelled)
    plain = "--method", "plain"
    assert tokens("--profile", path, *plain) == tokens(*models, *sampling, *plain)
    for other in (["--target", models[3]], ["--draft", models[1]], ["--draft", "lookup"]):
        assert "was made for" in refusal(capsys, *generate, "--profile", path, *other)
    profile = json.loads(path.read_text())
    for change in (
        {"version": 2},
        {"rule": "odds=0"},
        {"settings": {"top_p": "x"}},
        {"format": 1},
        {"draft_length": "x"},
        {"other_drafts": [1]},
    ):
        path.write_text(json.dumps(profile | change))
        assert str(path) in refusal(capsys, *generate, "--profile", path)


@pytest.mark.parametrize(
    "path", ["static", "general", pytest.param("cuda", marks=pytest.mark.cuda)]
)
def test_every_path_agrees(command, capsys, monkeypatch, path):
    command += ["--max-prompts", "3", "--max-new-tokens", "6", "--device"]
    expected = as_json(capsys, *command, "cpu")["rows"]
    rows = as_json(capsys, *command, take(path, monkeypatch))["rows"]
    for name in ("acceptance", "kl", "nll"):
        assert [r[name] for r in rows] == pytest.approx([r[name] for r in expected], abs=1e-3)


def test_nothing_drifts_with_one_token_allowed(models, tmp_path, capsys):
    flags = "--input", write_rows(tmp_path / "two.jsonl", ["a", "b"]), "--max-new-tokens", 3
    result = as_json(capsys, "tune", *models, *flags, "--top-k", 1, "--report", tmp_path)
    assert {(row["kl"], row["nll"], row["nll_change"]) for row in result["rows"]} == {(0, 0, 0)}
    assert result["draft"]["nll"] is None
    assert [entry["dtype"] for entry in result["left_out"]] == ["int8", "int4"]


def test_the_files_are_saved_though_stdout_is_closed(command, tmp_path):
    reader, writer = os.pipe()
    os.close(reader)
    flags = ["--max-prompts", "2", "--max-new-tokens", "2", "--output", str(tmp_path / "p.json")]
    with open(writer, "w") as closed, redirect_stdout(closed):
        assert main([*command, *flags]) == 141
    assert json.loads((tmp_path / "p.json").read_text())["rule"]


def test_a_head_is_evaluated_like_any_rule(command, capsys, tmp_path):
    flags = "--max-new-tokens", 4, "--steps", 1, "--learning-rate", 1e-9, "--reward", "exact"
    as_json(capsys, "train", *command[1:5], *command[-2:], *flags, "--output", tmp_path / "head")
    rules = f"diversed={tmp_path / 'head'}", "ensemble=0.5"  # where a head starts
    result = as_json(capsys, *command, *flags[:2], "--rule", rules[0], "--rule", rules[1])
    head, static = (by_rule(result)[rule] for rule in rules)
    for name in ("acceptance", "kl", "nll"):
        assert head[name] == pytest.approx(static[name], abs=1e-4)


class Page(HTMLParser):
    def __init__(self, text):
        super().__init__()
        self.tags, self.text = [], ""
        self.feed(text)

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, dict(attributes).get("title")))

    def handle_data(self, data):
        self.text += data


def test_markup_stays_text_in_the_report(tmp_path, capsys):
    markup = "?<script>"
    model = chain({a: {b: 1} for a, b in itertools.pairwise(markup)})
    (tmp_path / "<b>").mkdir()
    models = saved_pair(tmp_path / "<b>", model, model)
    rows = write_rows(tmp_path / "rows.jsonl", [{"prompt": "<img src=x>?", "answer": "<i>"}] * 2)
    flags = "--input", rows, "--max-new-tokens", "12", "--report", str(tmp_path / "report")
    assert main(["tune", *models, *flags, "--dtype", "float32", "--only-draft"]) == 0
    assert "--draft-length" in capsys.readouterr().out
    page = Page((tmp_path / "report/report.html").read_text())
    assert not {"script", "img", "b", "i"} & {tag for tag, _ in page.tags}
    assert "<script>?<sc" in page.text
    assert "<img src=x>" in page.text
    assert {("span", "drafted"), ("span", "bonus"), ("svg", None)} <= set(page.tags)


def test_bad_rows_are_skipped_and_counted(models, tmp_path, capsys):
    rows = ["fine", {"answer": "no prompt"}, "x" * 128, "x" * 127]
    command = "tune", *models, *ONE_SETUP, "--max-new-tokens", 3, "--input"
    result = as_json(capsys, *command, write_rows(tmp_path / "some.jsonl", rows))
    assert (result["prompts"], result["skipped"], result["tokens"]) == (2, 2, 4)
    assert "none of" in refusal(capsys, *command, write_rows(tmp_path / "no.jsonl", rows[1:3]))


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("--limit 0.01", "percent sign"),
        ("--limit=-1%", "--limit"),
        ("--rule odds", "needs a value"),
        ("--max-prompts 0", "--max-prompts"),
        ("--max-new-tokens 0", "--max-new-tokens"),
        ("--temperature nan", "--temperature"),
        ("--trial-prompts -1", "--trial-prompts"),
        ("--dtype int4 --draft self", "cannot speed up"),
        ("--output {}", "is the input"),
        ("--report {}", "not a folder"),
        ("--input {}x", "cannot read"),
    ],
)
def test_bad_flags(command, capsys, flags, cause):
    assert cause in refusal(capsys, *command, *(f.format(command[-1]) for f in flags.split()))
