"""Med-VCD stated slowly and plainly, in float64: one sequence, one head and one key at a time.

It shares no code with the package. It borrows a LLaVA model's projections, norms and MLPs, and runs
the contrast as a second pass.
"""

import copy
import math
from fractions import Fraction

import torch
from transformers.models.llama.modeling_llama import apply_rotary_pos_emb


def dpc_knn(points, clusters, k=5):
    """Each point's centre."""
    n = len(points)
    distance = ((points[:, None] - points[None]).norm(dim=-1) / points.shape[1] ** 0.5).tolist()
    density = [math.exp(-sum(d * d for d in sorted(row)[:k]) / min(k, n)) for row in distance]
    widest = max(map(max, distance))
    separation = [
        min(
            (distance[i][j] for j in range(n) if (density[j], -j) > (density[i], -i)),
            default=widest,
        )
        for i in range(n)
    ]
    centres = sorted(range(n), key=lambda i: -density[i] * separation[i])[:clusters]
    return [min(centres, key=lambda centre: distance[i][centre]) for i in range(n)]


class Head:
    """One key/value head and its group of query heads."""

    def __init__(self, group):
        self.keys, self.values, self.to_image = [], [], []
        self.received = torch.zeros(group, 0, dtype=torch.float64)
        self.pruned, self.merged = [], []


class Reference:
    def __init__(self, model, method, inputs):
        self.model, self.method, self.step = model, method, 0
        self.decoder = model.model.language_model
        ids = inputs["input_ids"][0]
        self.visual = (ids == model.config.image_token_id).nonzero().flatten().tolist()
        order = torch.randperm(
            len(self.visual), generator=torch.Generator().manual_seed(method.seed)
        )
        count = math.ceil(Fraction(str(method.mask_ratio)) * len(self.visual))
        self.hidden = {i for i, rank in zip(self.visual, order, strict=True) if rank < count}
        embeddings = self.decoder.embed_tokens(ids)
        features = model.model.get_image_features(inputs["pixel_values"]).pooler_output
        embeddings[self.visual] = torch.cat(list(features))
        config = self.decoder.config
        self.group = config.num_attention_heads // config.num_key_value_heads
        self.heads = [
            [Head(self.group) for _ in range(config.num_key_value_heads)]
            for _ in self.decoder.layers
        ]
        self.embeddings = []
        for embedding in embeddings[:-1]:
            self.embeddings.append(embedding)
            self.through(embedding, self.read_prompt)
        self.logits, self.scores = self.advance(embeddings[-1])

    def then(self, token):
        """A new state, one token on."""
        other = copy.copy(self)
        other.heads, other.embeddings = copy.deepcopy(self.heads), list(self.embeddings)
        other.step += 1
        other.logits, other.scores = other.advance(self.decoder.embed_tokens(torch.tensor(token)))
        return other

    def advance(self, embedding):
        method = self.method
        self.embeddings.append(embedding)
        if method.stop_layer == 0:
            seen = [e for i, e in enumerate(self.embeddings) if i not in self.hidden]
            state = torch.stack(seen).mean(0)
        else:
            state = self.through(embedding, self.read_contrast, method.stop_layer)
        contrast = self.model.lm_head(self.decoder.norm(state))
        logits = self.model.lm_head(self.decoder.norm(self.through(embedding, self.read_steered)))
        return logits, (1 + method.alpha) * logits - method.alpha * contrast

    def through(self, state, read, depth=None):
        position = torch.tensor([[len(self.embeddings) - 1]])
        rotation = self.decoder.rotary_emb(state[None, None], position)
        for layer, heads in zip(self.decoder.layers[:depth], self.heads, strict=False):
            attention, normed = layer.self_attn, layer.input_layernorm(state)
            q, k, v = (
                project(normed).view(1, -1, 1, attention.head_dim)
                for project in (attention.q_proj, attention.k_proj, attention.v_proj)
            )
            q, k = apply_rotary_pos_emb(q, k, *rotation)
            q = q.view(len(heads), self.group, -1) / attention.head_dim**0.5
            outputs = [read(head, q[h], k[0, h, 0], v[0, h, 0]) for h, head in enumerate(heads)]
            state = state + attention.o_proj(torch.cat(outputs).flatten())
            state = state + layer.mlp(layer.post_attention_layernorm(state))
        return state

    def store(self, head, queries, key, value):
        head.keys.append(key)
        head.values.append(value)
        logits = queries @ torch.stack(head.keys).T
        weights = logits.softmax(-1)
        head.received = torch.nn.functional.pad(head.received, (0, 1)) + weights
        visual = [i for i in self.visual if i < len(head.keys)]
        head.to_image.append(float(weights[:, visual].sum(-1).mean()))
        return logits, weights

    def read_prompt(self, head, queries, key, value):
        return self.store(head, queries, key, value)[1] @ torch.stack(head.values)

    def read_contrast(self, head, queries, key, value):
        seen = [i for i in range(len(head.keys) + 1) if i not in self.hidden]
        keys, values = torch.stack([*head.keys, key]), torch.stack([*head.values, value])
        return (queries @ keys[seen].T).softmax(-1) @ values[seen]

    def read_steered(self, head, queries, key, value):
        method = self.method
        logits, weights = self.store(head, queries, key, value)
        selects, ranked = (
            self.step % method.refresh_every == 0,
            {"weights": weights, "logits": logits},
        )
        at_once = not self.step or method.refresh_every == 1 or method.calibrate_on == "logits"
        if method.calibrate_on == "logits":
            head.sinks = head.received.softmax(-1)
        if selects and at_once:
            self.select(head, ranked[method.rank_by])
        output = self.read_selected(head, queries)
        if selects and not at_once:
            self.select(head, ranked[method.rank_by])
        return output

    def read_selected(self, head, queries):
        method = self.method
        kept = [i for i in range(len(head.keys)) if i not in head.pruned]
        keys = torch.stack([head.keys[i] for i in kept] + [k for k, _, _ in head.merged])
        values = torch.stack([head.values[i] for i in kept] + [v for _, v, _ in head.merged])
        sizes = torch.tensor([1] * len(kept) + [size for _, _, size in head.merged])
        sinks = torch.nn.functional.pad(head.sinks, (0, len(head.keys) - head.sinks.shape[1]))
        sinks = torch.nn.functional.pad(sinks[:, kept], (0, len(head.merged)))
        factor = 1 + method.beta - method.beta * sinks  # Eq. 7
        logits = queries @ keys.T
        mass = (logits * factor).exp() if method.calibrate_on == "logits" else logits.exp() * factor
        mass = mass * sizes
        return (mass / mass.sum(-1, keepdim=True)) @ values

    def select(self, head, attention):
        method, n = self.method, len(head.keys)
        head.sinks = head.received.softmax(-1)
        saliency = torch.tensor(head.to_image, dtype=torch.float64).softmax(0)  # Eq. 5
        scores = (attention**2).mean(0) + method.saliency_weight * saliency  # Eq. 4
        keep = math.ceil(Fraction(str(method.keep_ratio)) * n)
        head.pruned = sorted(range(n - 1), key=lambda i: scores[i])[: n - keep]
        head.merged = []
        if head.pruned and method.clusters:
            centres = dpc_knn(torch.stack([head.keys[i] for i in head.pruned]), method.clusters)
            for centre in set(centres):
                members = [i for i, c in zip(head.pruned, centres, strict=True) if c == centre]
                total = sum(scores[i] for i in members)
                key = sum(scores[i] * head.keys[i] for i in members) / total
                value = sum(scores[i] * head.values[i] for i in members) / total
                head.merged.append((key, value, len(members)))


def merged_read(method, query, keys, values, scores, sinks, pruned):
    """What a dual encoder's query reads in one head, from the kept keys and the merged ones."""
    slots = [(keys[i], values[i], 1, sinks[i]) for i in range(len(keys)) if i not in pruned]
    centres = dpc_knn(keys[pruned], method.clusters) if pruned and method.clusters else []
    for centre in set(centres):
        members = [i for i, c in zip(pruned, centres, strict=True) if c == centre]
        shares = scores[members] / scores[members].sum()
        slots.append((shares @ keys[members], shares @ values[members], len(members), 0))
    read = total = 0
    for key, value, size, sink in slots:
        logit, factor = query @ key, 1 + method.beta - method.beta * sink  # Eq. 7
        mass = (logit * factor).exp() if method.calibrate_on == "logits" else logit.exp() * factor
        read, total = read + size * mass * value, total + size * mass
    return read / total
