"""Which phrases a denial or a hedge reaches."""

from dataclasses import dataclass

from medvcd_sdk.claims.phrases import Phrase
from medvcd_sdk.claims.words import Stance, Word

_AHEAD = {"denied_ahead": Stance.DENIED, "hedged_ahead": Stance.HEDGED, "either": Stance.HEDGED}
_BEHIND = {"denied_behind": Stance.DENIED, "hedged_behind": Stance.HEDGED, "either": Stance.HEDGED}
_INSIDE_MENTION = ("preposition", "determiner", "adverb", "adjective", "presence", "verb_ed")
_BEFORE_PREDICATE = ("be", "have", "adverb", "denied_ahead", "hedged_ahead")
_NEW_CLAUSE = ("there", "which", "who", "it", "this", "they", "he", "she")
# After a denial and a bare comma, these open a new finding: "No pneumothorax, small effusion."
_NEW_FINDING = ("a", "an", "small", "mild", "moderate", "minimal", "stable", "normal", "unchanged")
# As in "Heart size normal."
_NEEDS_NO_VERB = ("normal", "stable", "unremarkable", "clear", "intact", "enlarged", "unchanged")
_SINGULAR = ("is", "was", "has")


@dataclass(slots=True)
class Mention:
    """A phrase with those that hang on it, as in "opacity in the left lung"."""

    phrases: list[Phrase]
    stance: Stance = Stance.ASSERTED
    predicate: int | None = None
    """Where "enlarged" is in "the heart is not enlarged"."""
    predicate_stance: Stance = Stance.ASSERTED

    @property
    def first(self) -> int:
        """Its first word."""
        return self.phrases[0].first

    @property
    def end(self) -> int:
        """The word after its last."""
        return self.phrases[-1].end


def find_mentions(words: list[Word], phrases: list[Phrase]) -> list[Mention]:
    """Group a sentence's phrases, and give each group its stance."""
    mentions: list[Mention] = []
    for phrase in phrases:
        if mentions and _hangs_on(words[mentions[-1].end : phrase.first]):
            mentions[-1].phrases.append(phrase)
        else:
            mentions.append(Mention([phrase]))
    for mention in mentions:
        _read_predicate(words, mention)
    _reach_ahead(words, mentions)
    _reach_behind(words, mentions)
    if words and words[-1].text == "?":
        for mention in mentions:
            mention.stance = Stance.HEDGED
    for mention in mentions:
        mention.predicate_stance = _combined(mention.stance, mention.predicate_stance)
    return mentions


def _hangs_on(between: list[Word]) -> bool:
    return (
        all(word.role in _INSIDE_MENTION or word.text == "to" for word in between)
        and any(word.role == "preposition" or word.text in ("to", "'s", "’s") for word in between)
        and not any(word.text in ("with", "including") for word in between)
    )


def _read_predicate(words: list[Word], mention: Mention) -> None:
    index, stance, linked = mention.end, Stance.ASSERTED, False
    while index < len(words) and words[index].role in _BEFORE_PREDICATE:
        word = words[index]
        linked |= word.role == "be" or word.text.endswith(("not", "n't", "n’t"))
        stance = _combined(stance, _AHEAD.get(word.role, Stance.ASSERTED))
        index += 1
    linked |= index < len(words) and words[index].text in _NEEDS_NO_VERB
    following = words[index + 1].role if index + 1 < len(words) else "other"
    if (
        linked
        and index < len(words)
        and words[index].role in ("adjective", "verb_ed")
        and following in ("other", "link", "turn", "adverb", "denied_ahead")
    ):
        mention.predicate, mention.predicate_stance = index, stance


def _combined(held: Stance, new: Stance) -> Stance:
    """A hedge on a denial is a hedge."""
    if Stance.HEDGED in (held, new):
        return Stance.HEDGED
    return held if new is Stance.ASSERTED else new


def _reach_ahead(words: list[Word], mentions: list[Mention]) -> None:
    last_or = max((i for i, word in enumerate(words) if word.text in ("or", "nor")), default=-1)
    stance, reached, position = Stance.ASSERTED, False, 0
    for mention in mentions:
        for index in range(position, mention.first):
            word = words[index]
            if word.role in _AHEAD:
                new = _AHEAD[word.role]
                # "No opacity to suggest pneumonia" denies the pneumonia too.
                if not (stance is Stance.DENIED and word.text.startswith("suggest")):
                    stance = new if reached else _combined(stance, new)
                reached = False
            elif (
                word.role in ("turn", "neutral", "denied_behind", "hedged_behind")
                or (word.text in _NEW_CLAUSE and (reached or words[index - 1].role == "link"))
                or (reached and word.text == "with")
                or (reached and word.role in ("be", "have", "verb_s"))
            ):
                stance = Stance.ASSERTED
        listed = stance is Stance.HEDGED or mention.first < last_or
        if _starts_afresh(words[position : mention.first + 1], mention, listed):
            stance = Stance.ASSERTED
        mention.stance = _combined(mention.stance, stance)
        reached = True
        position = mention.end if mention.predicate is None else mention.predicate + 1


def _starts_afresh(lead: list[Word], mention: Mention, listed: bool) -> bool:
    """Whether the words that `lead` into a mention open a new statement, and no list's item."""
    links = [index for index, word in enumerate(lead) if word.text in (",", "and")]
    if not links or any(word.role in _AHEAD for word in lead[links[-1] :]):
        return False
    opening = {word.text for word in lead[links[-1] :]}
    if mention.predicate is not None or "the" in opening:
        return True
    return not listed and not opening.isdisjoint(_NEW_FINDING)


def _reach_behind(words: list[Word], mentions: list[Mention]) -> None:
    ending_at = {mention.end: mention for mention in mentions}
    clause: list[Mention] = []
    for index, word in enumerate(words):
        if mention := ending_at.get(index):
            clause.append(mention)
        if word.role in _BEHIND and clause:
            for subject in _subjects(words, clause, index):
                subject.stance = _combined(subject.stance, _BEHIND[word.role])
            clause = []
        elif word.role == "turn" and word.text != ":" and mention is None and len(clause) > 1:
            clause = clause[-1:]


def _subjects(words: list[Word], clause: list[Mention], cue: int) -> list[Mention]:
    """The mentions that the cue at `cue` is said of: the last, or the list that it closes."""
    subjects = [clause[-1]]
    verb = words[clause[-1].end].text.split()[0]
    listed = False
    for mention in reversed(clause[:-1]):
        between = [w for w in words[mention.end : subjects[-1].first] if w.role != "determiner"]
        links = {word.text for word in between}
        if links == {"with"} or (not listed and "which" in links):
            subjects = [mention]  # "The effusion with its drain is gone."
            continue
        if not between or any(word.role != "link" and word.text != "nor" for word in between):
            break
        listed |= bool(links & {"or", "nor", "/"}) or ("and" in links and verb not in _SINGULAR)
        if not listed:
            break
        subjects.append(mention)
    return subjects
