"""Run lm-eval on a running server and on its own transformers backend, and compare the two.

    pip install "lm-eval[api]"
    mentored serve --target HuggingFaceTB/SmolLM2-135M-Instruct --dtype float32
    python tools/check_lm_eval.py HuggingFaceTB/SmolLM2-135M-Instruct

It fails unless likelihoods agree within 1e-3 a token, and the generated texts are the same.
"""

import argparse
import json
import sys
import tempfile
from pathlib import Path
from typing import Any

import lm_eval
from lm_eval.models.huggingface import HFLM
from lm_eval.models.openai_completions import LocalCompletionsAPI
from lm_eval.tasks import TaskManager

TOLERANCE = 1e-3
QUESTIONS = {  # the first choice is the right one
    "What is the capital of France?": ["Paris", "Lyon, on the Rhône"],
    "What is 7 times 8?": ["56", "one hundred and twelve"],
    "Which gas do plants take in?": ["Carbon dioxide", "Helium"],
    "What is the Japanese for cat?": ["猫 (neko)", "犬 (inu)"],
    "Who wrote Hamlet?": ["William Shakespeare", "A committee of naïve café owners"],
    "What do bees make?": ["Honey", "Milk and cheese"],
}


def tasks(folder: Path) -> list[dict[str, Any]]:
    data = folder / "questions.jsonl"
    rows = [{"question": q, "choices": c, "answer": c[0]} for q, c in QUESTIONS.items()]
    data.write_text("\n".join(map(json.dumps, rows)))
    shared = {
        "dataset_path": "json",
        "dataset_kwargs": {"data_files": {"test": str(data)}, "cache_dir": str(folder)},
        "test_split": "test",
        "doc_to_text": "Question: {{question}}\nAnswer:",
    }
    likelihood = {"output_type": "multiple_choice", "doc_to_choice": "choices", "doc_to_target": 0}
    generation = {"output_type": "generate_until", "doc_to_target": "answer"}
    generation["generation_kwargs"] = {"until": ["\n", "."], "max_gen_toks": 12, "do_sample": False}
    return [
        {"task": "likelihood", "metric_list": [{"metric": "acc"}], **shared, **likelihood},
        {"task": "generation", "metric_list": [{"metric": "exact_match"}], **shared, **generation},
    ]


def responses(model: Any, folder: Path) -> dict[str, list[Any]]:
    manager = TaskManager(include_defaults=False)
    run = lm_eval.simple_evaluate(model, tasks=tasks(folder), task_manager=manager)
    return {
        task: [response for sample in samples for response in sample["filtered_resps"]]
        for task, samples in run["samples"].items()
    }


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", help="the server's target")
    parser.add_argument("--url", default="http://127.0.0.1:8000/v1")
    args = parser.parse_args()

    served = LocalCompletionsAPI(
        f"{args.url}/completions", "remote", model=args.model, batch_size=4, timeout=3600
    )
    direct = HFLM(args.model, dtype="float32", device="cpu")
    with tempfile.TemporaryDirectory() as folder:
        ours, theirs = (responses(model, Path(folder)) for model in (served, direct))
    lengths = [len(direct.tok_encode(f" {c}")) for choices in QUESTIONS.values() for c in choices]
    pairs = list(zip(ours["likelihood"], theirs["likelihood"], lengths, strict=True))
    report = {
        "likelihoods": len(pairs),
        "largest_gap_per_token": max(abs(a[0] - b[0]) / length for a, b, length in pairs),
        "same_is_greedy": all(a[1] == b[1] for a, b, _ in pairs),
        "same_texts": ours["generation"] == theirs["generation"],
        "texts": ours["generation"],
    }
    print(json.dumps(report))
    agree = report["same_is_greedy"] and report["same_texts"]
    return 0 if agree and report["largest_gap_per_token"] <= TOLERANCE else 1


if __name__ == "__main__":
    sys.exit(main())
