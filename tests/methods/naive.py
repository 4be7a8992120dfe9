"""The baselines written the slow and obvious way: whole passes of a bare model, with no cache."""

import math
from collections import Counter, defaultdict
from copy import deepcopy

import tiny
import torch
from transformers import AttentionInterface, AttentionMaskInterface
from transformers.masking_utils import eager_mask


def extended(prompt, answer):
    ids = torch.cat([prompt["input_ids"], torch.tensor([answer], dtype=torch.long)], 1)
    return {"input_ids": ids, "pixel_values": prompt["pixel_values"]}


def last_logits(model, **inputs):
    return model(**inputs, use_cache=False).logits[0, -1]


def without_image(model, inputs):
    ids = inputs["input_ids"]
    return last_logits(model, input_ids=ids[ids != tiny.IMAGE][None])


def keeping_only(model, inputs, kept):
    """The logits with the embeddings of all other visual tokens zeroed."""
    ids = inputs["input_ids"]
    features = model.get_image_features(inputs["pixel_values"]).pooler_output[0]
    embeddings = model.get_input_embeddings()(ids)
    embeddings[ids == tiny.IMAGE] = torch.stack(
        [feature * (index in kept) for index, feature in enumerate(features)]
    )
    return last_logits(model, inputs_embeds=embeddings)


def cut(scores, logits):
    return scores.masked_fill(logits.softmax(-1) < 0.1 * logits.softmax(-1).max(), -math.inf)


def vcd(model, prompt, answer):
    inputs = extended(prompt, answer)
    betas = [1e-5 + (0.005 - 1e-5) / (1 + math.exp(6 - 12 * s / 999)) for s in range(501)]
    signal = math.prod(1 - beta for beta in betas)
    noise = torch.randn(3, 32, 32, generator=torch.Generator().manual_seed(0))
    noised = signal**0.5 * inputs["pixel_values"] + (1 - signal) ** 0.5 * noise
    z = last_logits(model, **inputs)
    return cut(2 * z - last_logits(model, **inputs | {"pixel_values": noised}), z)


def dola(model, prompt, answer):
    inputs = extended(prompt, answer)
    output = model(**inputs, output_hidden_states=True)
    z = output.logits[0, -1]
    p = z.softmax(-1)

    def distance(q):
        m = (p + q) / 2
        return ((m * (m / p).log()).sum() + (m * (m / q).log()).sum()) / 2

    early = [model.lm_head(output.hidden_states[j][0, -1]).softmax(-1) for j in (0, 2)]
    scores = cut(p.log() - max(early, key=distance).log(), z)
    for token in set(inputs["input_ids"][0].tolist()):
        scores[token] *= 1.2 if scores[token] < 0 else 1 / 1.2
    return scores


def avisc(model, prompt, answer):
    image = prompt["input_ids"][0] == tiny.IMAGE
    layers = [
        a[0, :, -1].mean(0)[image] for a in model(**prompt, output_attentions=True).attentions
    ]
    total, kept = sum(layer.sum() for layer in layers), []
    for layer in sorted(layers, key=lambda layer: -layer.sum()):
        if sum(taken.sum() for taken in kept) < total / 2:
            kept.append(layer)
    drawn = sum(kept) / len(kept)
    blind = [index for index, value in enumerate(drawn) if value >= drawn.mean() + drawn.std()]
    inputs = extended(prompt, answer)
    z = last_logits(model, **inputs)
    return cut(2 * z - keeping_only(model, inputs, blind), z)


def damro(model, prompt, answer):
    tower = model.model.vision_tower(prompt["pixel_values"], output_attentions=True)
    outliers = tower.attentions[-1][0].mean(0)[0, 1:].topk(10).indices.tolist()
    inputs = extended(prompt, answer)
    z = last_logits(model, **inputs)
    return cut(1.5 * z - 0.5 * keeping_only(model, inputs, outliers), z)


def m3id(model, prompt, answer):
    inputs = extended(prompt, answer)
    z, u = (
        last_logits(model, **inputs).log_softmax(-1),
        without_image(model, inputs).log_softmax(-1),
    )
    g = math.exp(-0.02 * (len(answer) + 1))
    return cut(z + (1 - g) / g * (z - u), z)


def pai(model, prompt, answer):
    inputs = extended(prompt, answer)
    image, first = inputs["input_ids"][0] == tiny.IMAGE, prompt["input_ids"].shape[1] - 1

    def attention(module, query, key, value, mask, scaling, **_):
        key, value = (x.repeat_interleave(module.num_key_value_groups, 1) for x in (key, value))
        logits = query @ key.mT * scaling
        if module.layer_idx >= 2:
            # Each of these rows was once the newest, and its boost lives on in the cache.
            logits[:, :, first:, image] += 0.2 * logits[:, :, first:, image].abs()
        return ((logits + mask).softmax(-1) @ value).transpose(1, 2), None

    AttentionInterface.register("naive_pai", attention)
    AttentionMaskInterface.register("naive_pai", eager_mask)
    boosted = deepcopy(model)
    boosted.set_attn_implementation({"text_config": "naive_pai"})
    z = last_logits(boosted, **inputs).log_softmax(-1)
    u = without_image(model, inputs).log_softmax(-1)
    return cut(u + 1.1 * (z - u), z)


def _mode(values):
    counts = Counter(values)
    return min(counts, key=lambda value: (-counts[value], value))


def opera(model, prompt, settings, length, beams, planted):
    """The best answer, its score and the positions rolled back to, for a model with no end token.

    Attention on the answer's position `planted` is raised by 1.
    """
    candidates, scale = settings.candidates, settings.scale
    start, image = prompt["input_ids"].shape[1], prompt["input_ids"][0] == tiny.IMAGE
    seen = {}

    def read(answer):
        if answer not in seen:
            output = model(**extended(prompt, answer), output_attentions=True)
            rows = output.attentions[-1][0].amax(0).double()
            rows[start + planted :, start + planted : start + planted + 1] += 1
            rows = (rows / rows.sum(-1, keepdim=True))[start:]
            columns = [1e-7 * (scale * rows[j:, start + j]).prod() for j in range(len(answer))]
            seen[answer] = output.logits[0, -1].double(), columns, rows[-1:, :start][:, image].sum()
        return seen[answer]

    states = [([(0.0, ())] + [(-1e9, ())] * (beams - 1), [])]
    chosen, bans, used, rollbacks = {}, defaultdict(set), Counter(), []
    while (now := len(states) - 1) < length:
        running, history = states[now]
        options, anchors = [], []
        for slot, (score, answer) in enumerate(running):
            logits = read(answer)[0]
            penalised, leant_on = torch.full_like(logits, -math.inf), []
            for token in logits.topk(candidates).indices.tolist():
                _, columns, on_image = read((*answer, token))
                leant_on.append(columns.index(max(columns)))
                penalised[token] = logits[token] - settings.penalty_weight * (
                    -on_image if now < 10 else max(columns)
                )
            anchors.append(_mode(leant_on))
            if bans[now]:
                penalised = logits.clone()
                penalised[[token for at, token in bans[now] if at == slot]] = -math.inf
            logs = penalised.log_softmax(-1).tolist()
            options += [(score + log, slot, token) for token, log in enumerate(logs)]
        history, anchor = [*history, anchors], _mode(anchors)
        stuck = all(slot.count(anchor) > settings.threshold for slot in zip(*history, strict=True))
        targets = [at for at in (anchor + 1, anchor) if used[at] < candidates]
        if anchor >= 10 and stuck and targets:
            rollbacks.append(target := targets[0])
            used[target] += 1
            bans[target] |= chosen[target]
            for later in range(target + 1, length):
                bans[later] = set()
            del states[target + 1 :]
            continue
        best = sorted(options, key=lambda option: -option[0])[:beams]
        chosen[now] = {(slot, token) for _, slot, token in best}
        states.append(([(s, (*running[slot][1], token)) for s, slot, token in best], history))
    score, answer = states[-1][0][0]
    return list(answer), score / length, rollbacks
