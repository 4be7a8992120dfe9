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


def attending(model, weigh):
    """A copy whose attention weights are `weigh(layer, logits, mask)`."""

    def attention(module, query, key, value, mask, scaling, **_):
        key, value = (x.repeat_interleave(module.num_key_value_groups, 1) for x in (key, value))
        weights = weigh(module.layer_idx, query @ key.mT * scaling, mask)
        return (weights @ value).transpose(1, 2), None

    AttentionInterface.register("naive", attention)
    AttentionMaskInterface.register("naive", eager_mask)
    copied = deepcopy(model)
    copied.set_attn_implementation({"text_config": "naive"})
    return copied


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

    def weigh(layer, logits, mask):
        if layer >= 2:
            # Each of these rows was once the newest, and its boost lives on in the cache.
            logits[:, :, first:, image] += 0.2 * logits[:, :, first:, image].abs()
        return (logits + mask).softmax(-1)

    z = last_logits(attending(model, weigh), **inputs).log_softmax(-1)
    u = without_image(model, inputs).log_softmax(-1)
    return cut(u + 1.1 * (z - u), z)


def icd(model, prompt, answer):
    inputs = extended(prompt, answer)
    ids, end = inputs["input_ids"], 2 + tiny.VISUAL_TOKENS + 1  # Token 7 closes the image.
    disturbed = torch.cat([ids[:, :end], torch.tensor([[50, 51]]), ids[:, end:]], 1)
    z = last_logits(model, **inputs)
    return cut(2 * z - last_logits(model, **inputs | {"input_ids": disturbed}), z)


def sid(model, prompt, answer):
    inputs, hidden = extended(prompt, answer), []
    image = (inputs["input_ids"][0] == tiny.IMAGE).nonzero().flatten()

    def weigh(layer, logits, mask):
        logits[:, :, -1, hidden] = -math.inf
        weights = (logits + mask).softmax(-1)
        if layer == 1:  # 100 of 576 are 3 of 16.
            hidden.extend(image[weights[0, :, -1, image].mean(0).argsort()[3:]].tolist())
        return weights

    z = last_logits(model, **inputs)
    return cut(1.5 * z - 0.5 * last_logits(attending(model, weigh), **inputs), z)


def deco(model, prompt, answer):
    output = model(**extended(prompt, answer), output_hidden_states=True)
    z, candidates = output.logits[0, -1], []
    for token in z.argsort(descending=True)[:20].tolist():
        if z.softmax(-1)[candidates].sum() < 0.9:
            candidates.append(token)
    norm = model.model.language_model.norm
    early = [model.lm_head(norm(output.hidden_states[j][0, -1])) for j in (1, 2)]
    anchor = max(early, key=lambda u: u.softmax(-1)[candidates].max())
    scores = z + 0.6 * anchor.softmax(-1)[candidates].max() * anchor
    return torch.stack([s if t in candidates else s - 1000 for t, s in enumerate(scores)])


def vaf(model, prompt, answer):
    start, end = 2, 2 + tiny.VISUAL_TOKENS

    def weigh(layer, logits, mask):
        if layer == 2:  # Of six, as 9 to 14 are of 32.
            logits[:, :, end:, start:end] *= 1.15
            logits[:, :, end:, :start] *= 0.95
        return (logits + mask).softmax(-1)

    return last_logits(attending(model, weigh), **extended(prompt, answer))


def vista(model, prompt, answer):
    model, read, ids = deepcopy(model), [], prompt["input_ids"]
    decoder = model.model.language_model
    for layer in decoder.layers:
        layer.register_forward_hook(lambda _, __, out: read.append(out[0, -1]))
    model(**prompt)
    model(ids[ids != tiny.IMAGE][None])

    def steer(x, v):
        gain = 1 + torch.cosine_similarity(x, -v, dim=-1).clamp(min=0).unsqueeze(-1)
        size = x.norm(dim=-1, keepdim=True)
        y = x / size + 0.17 * gain * v / v.norm()
        return y / y.norm(dim=-1, keepdim=True) * size

    for layer, seeing, blind in zip(decoder.layers, read[:6], read[6:], strict=True):
        layer.mlp.register_forward_hook(lambda _, __, x, v=seeing - blind: steer(x, v))
    z = last_logits(model, **extended(prompt, answer))
    return 0.7 * z + 0.3 * model.lm_head(decoder.norm(torch.stack(read[-6:-4]))).mean(0)


def only(model, prompt, answer):
    inputs, decoder = extended(prompt, answer), model.model.language_model
    output = model(**inputs, output_hidden_states=True, output_attentions=True)
    image = inputs["input_ids"][0] == tiny.IMAGE
    text = ~image & (torch.arange(len(image)) > 0)
    weights, ratios = output.attentions[0][0, :, -1].clone(), []
    for head in weights:
        entropies = []
        for part in (text, image):
            head[part & (head > head[part].mean() + head[part].std())] = 0
            entropies.append(torch.distributions.Categorical(head[part]).entropy())
        ratios.append(entropies[0] / entropies[1])
    weights[torch.stack(ratios) < sum(ratios) / len(ratios)] = 0
    first, last = decoder.layers[0], decoder.layers[-1]
    values = first.self_attn.v_proj(first.input_layernorm(output.hidden_states[0][0]))
    values = values.unflatten(1, (2, -1)).repeat_interleave(2, 1)
    state = first.self_attn.o_proj(torch.einsum("hk,khw->hw", weights, values).flatten())
    state = last.input_layernorm(state) + 0.2 * output.hidden_states[-2][0, -1]
    state = state + last.mlp(last.post_attention_layernorm(state))
    z = output.logits[0, -1]
    u = model.lm_head(decoder.norm(state) + 0.5 * output.hidden_states[-1][0, -1])
    return cut(z + 3 * u if (z.softmax(-1) - u.softmax(-1)).abs().sum() < 1 else 2 * z - u, z)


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
