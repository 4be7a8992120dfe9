"""What drafting costs at worst: the time when every guess is confident and wrong, over the time
with drafting off. `python missed_drafts.py [--compile] [--rehearse]`"""

import sys

import medvcd_sdk
from medvcd_sdk.bench import table, workloads
from medvcd_sdk.bench.measuring import TimedArm, compare
from medvcd_sdk.samples import DEMO_MODEL, demo_image
from medvcd_sdk.speed.ngrams import DraftSources, DraftTable, Guess


class AlwaysWrong(DraftTable):
    def guess(self, tokens):
        super().guess(tokens)  # The look-up is part of the cost.
        return Guess(0.99, rare_token)


one_tile = {"do_image_splitting": False}
vlm = medvcd_sdk.load(DEMO_MODEL, compile="--compile" in sys.argv, processor_kwargs=one_tile)
rare_token = len(vlm.prompter.tokenizer) * 4 // 5
tokens, repeats = (4, 1) if "--rehearse" in sys.argv else (160, 5)


def arm(name, drafts, inputs):
    wrapped = vlm.replier().wrapped
    wrapped.drafts = drafts
    return TimedArm(name, lambda: workloads.timed_generate(wrapped, inputs, max_new_tokens=tokens))


for rows in (1, 8):
    inputs = workloads.report_prompt(vlm, demo_image(), 0, rows)
    arms = [
        arm("generate, drafting off", None, inputs),
        arm("every draft misses", DraftSources(answers=AlwaysWrong()), inputs),
    ]
    results = compare(f"{rows} × {tokens} tokens", arms, vlm.model, repeats=repeats, memory=False)
    print(table.render(table.machine(vlm.model), results))
