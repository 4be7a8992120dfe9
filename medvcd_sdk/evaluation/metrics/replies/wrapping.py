"""Sets aside what surrounds an answer: thoughts, tags, boxes and the turns of a chat."""

import re

_THOUGHT = r"(?:think(?:ing)?|thoughts?|reason(?:ing)?)"
_THOUGHT_START = re.compile(
    rf"(?i)<{_THOUGHT}>|\[think\]|◁think▷|<unused94>|<\|begin_of_thought\|>"
)
_THOUGHT_END = re.compile(rf"(?i)</{_THOUGHT}>|\[/think\]|◁/think▷|<unused95>|<\|end_of_thought\|>")
_ANSWER_TAGS = (
    (re.compile(r"(?i)<(?:answer|conclusion)>"), re.compile(r"(?i)</(?:answer|conclusion)>")),
    (re.compile(r"<\|begin_of_box\|>"), re.compile(r"<\|end_of_box\|>")),
)
_SPECIAL_TOKEN = re.compile(r"(?i)</?(?:s|answer)>|<\|\w+\|>|<(?:eos|pad|end_of_\w+)>")
_LATEX_STYLE = re.compile(r"\\(?:text|math)[a-z]{0,2}\{([^{}]*)\}")
_STATES_ANSWER = re.compile(r"(?i)\banswer(?::| is\b)")
_SPEAKER = re.compile(r"(?i)(?:#+ ?)?(?:(user|human)|assistant|response) ?:\s*")
_ASSISTANT_TURN = re.compile(r"(?i)\bassistant ?:\s*")
_NEXT_TURN = re.compile(r"(?i)(?:\n|### ?)(?:user|human) ?:")


def final_answer(reply: str) -> str:
    """The reply without thoughts, even unfinished ones, or only the part that it tags or boxes."""
    if "<" in reply or "[" in reply or "◁" in reply:
        reply = _without_thoughts(reply)
        for start, end in _ANSWER_TAGS:
            reply = end.split(start.split(reply)[-1])[0]
        reply = _SPECIAL_TOKEN.sub("", reply)
    if "\\boxed{" in reply:
        reply = _last_box(_LATEX_STYLE.sub(r"\1", reply))
    return _own_turn(reply.strip()) if ":" in reply else reply.strip()


def _without_thoughts(reply: str) -> str:
    *closed, rest = _THOUGHT_END.split(reply)
    # A thought with no opening tag began in the chat template.
    before = [parts[0] for each in closed if len(parts := _THOUGHT_START.split(each)) > 1]
    return _THOUGHT_START.split(rest)[0].strip() or " ".join(before)


def _last_box(reply: str) -> str:
    """What the last box holds, unless the reply goes on to state its answer."""
    inside, depth = reply.rpartition("\\boxed{")[2], 1
    for brace in re.finditer(r"[{}]", inside):
        depth += 1 if brace[0] == "{" else -1
        if not depth:
            after = inside[brace.end() :]
            return after if _STATES_ANSWER.search(after) else inside[: brace.start()]
    return inside


def _own_turn(reply: str) -> str:
    """Some files keep the prompt before the reply, and some models invent the next turn."""
    if speaker := _SPEAKER.match(reply):
        reply = reply[speaker.end() :]
        if speaker[1]:
            reply = _ASSISTANT_TURN.split(reply, maxsplit=1)[-1]
    return _NEXT_TURN.split(reply, maxsplit=1)[0].strip()
