"""Real Llamas with chosen laws, and a task on them whose best policy is known."""

import json
import math

import torch

from mentored.cli import main
from tests.gpu_impl.toys import byte_tokenizer, saved, tiny

# After "?" comes a filler, which does not matter, and then the answer, which does. So the best
# head trusts the draft with the filler (w = 1) and not with the answer (w = 0).
TARGET = {"?": {"a": 0.1, "b": 0.9}, "a": {"1": 0.9, "2": 0.1}, "b": {"1": 0.9, "2": 0.1}}
DRAFT = {"?": {"a": 0.9, "b": 0.1}, "a": {"1": 0.1, "2": 0.9}, "b": {"1": 0.1, "2": 0.9}}


def chain(laws, seed=0):
    """Follows each character in `laws` by its law, and any other by "?"."""
    code = byte_tokenizer().convert_tokens_to_ids
    model = tiny(vocabulary=256, spread=0, rms_norm_eps=1e-12, num_hidden_layers=1)
    embedding, head = model.model.embed_tokens.weight, model.lm_head.weight
    random = torch.Generator().manual_seed(seed)
    with torch.no_grad():
        embedding[:, 0] = 1
        for state, (last, law) in enumerate([(None, {"?": 1}), *laws.items()]):
            if last is not None:
                embedding[code(last)] = torch.eye(32)[state]
            head[:, state] = -30 / math.sqrt(32)
            for following, chance in law.items():
                head[code(following), state] = math.log(chance) / math.sqrt(32)
        # A real model's states are dense, so these are rotated.
        rotation = torch.linalg.qr(torch.randn(32, 32, generator=random)).Q
        for matrix in (embedding, head):
            matrix.copy_(matrix @ rotation)
        # Queries change nothing here, and give the model a fingerprint of its own.
        model.model.layers[0].self_attn.q_proj.weight.normal_(generator=random)
    return model


def saved_pair(folder, target, draft):
    """The flags that name two models, saved in `folder`."""
    names = {"--target": target, "--draft": draft}
    tokenizer = byte_tokenizer()
    return [x for f, m in names.items() for x in (f, saved(m, folder / f[2:], tokenizer))]


def write_rows(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return str(path)


def as_json(capsys, *arguments):
    assert main([*map(str, arguments), "--json"]) == 0, capsys.readouterr().err
    return json.loads(capsys.readouterr().out)


def refusal(capsys, *arguments):
    assert main(list(map(str, arguments))) == 2
    return capsys.readouterr().err
