"""Which phrases a denial, a hedge or a cue of another time reaches."""

from dataclasses import dataclass, field, replace
from itertools import pairwise

from medvcd_sdk.claims import terms
from medvcd_sdk.claims.claim import Stance
from medvcd_sdk.claims.cues import SHOWING
from medvcd_sdk.claims.phrases import Phrase
from medvcd_sdk.claims.words import NOUNS, Word

AHEAD = {
    "denied_ahead": Stance.DENIED,
    **dict.fromkeys(("hedged_ahead", "implies", "either"), Stance.HEDGED),
}
BEHIND = {"denied_behind": Stance.DENIED, "hedged_behind": Stance.HEDGED, "either": Stance.HEDGED}
_INSIDE_MENTION = ("preposition", "determiner", "adverb", "adjective", "presence", "verb_ed")
_BEFORE_PREDICATE = ("be", "have", "adverb", "denied_ahead", "hedged_ahead")
_AFTER_A_VERB = ("preposition", "before_verb", "determiner")
_NEW_CLAUSE = ("there", "which", "who", "it", "this", "they")
_NOW = ("now", "today", "currently", "current")
_VERBS = ("be", "have", "verb_s")
_SINGULAR = ("is", "was", "has")
# After a denial and a comma, these open a new statement: "No pneumothorax, stable effusion."
_OPENS = {"stable", "unchanged", "persistent", "normal", "mild", "mildly", "minimal"}
# These do so unless an "or" makes a list of it: "No pneumothorax, large effusion or edema."
_MAY_OPEN = {"a", "an", "new", "low", "increased", "patchy", *terms.SIDES, *terms.SIZES}
_NEEDS_NO_VERB = {"stable", "unchanged", *terms.NORMAL, *terms.ABNORMAL}  # "Heart size normal."
_MOST_PREDICATES = 8


@dataclass(slots=True)
class PhraseGroup:
    """A phrase with those that hang on it, as in "opacity in the left lung"."""

    phrases: list[Phrase]
    stance: Stance = Stance.ASSERTED
    aside: bool = False
    """Whether it is of the history, an earlier study or a recommendation."""
    predicates: dict[int, Stance] = field(default_factory=dict)
    """Where "enlarged" is in "the heart is not enlarged", and its stance."""

    @property
    def first(self) -> int:
        """Its first word."""
        return self.phrases[0].first

    @property
    def end(self) -> int:
        """The word after its last phrase."""
        return self.phrases[-1].end


def find_mentions(words: list[Word], phrases: list[Phrase]) -> list[PhraseGroup]:
    """Group a sentence's phrases, and give each group its stance."""
    mentions: list[PhraseGroup] = []
    for phrase in phrases:
        if mentions and _hangs_on(words, mentions[-1].end, phrase):
            mentions[-1].phrases.append(phrase)
        else:
            mentions.append(PhraseGroup([phrase]))
    limits = [*(each.first for each in mentions[1:]), len(words)]
    for mention, limit in zip(mentions, limits, strict=False):
        _read_predicates(words, mention, limit)
    _reach_ahead(words, mentions)
    _reach_behind(words, mentions)
    _hedge_alternatives(words, mentions)
    for mention in mentions:
        if words[-1].text == "?" or (mention.first and words[mention.first - 1].text == "?"):
            mention.stance = Stance.HEDGED
        mention.predicates = {
            at: combined(mention.stance, stance) for at, stance in mention.predicates.items()
        }
    return mentions


def combined(held: Stance, new: Stance) -> Stance:
    """A hedge on a denial is a hedge."""
    if Stance.HEDGED in (held, new):
        return Stance.HEDGED
    return held if new is Stance.ASSERTED else new


def _hangs_on(words: list[Word], end: int, phrase: Phrase) -> bool:
    between = words[end : phrase.first]
    if all(word.role == "adjective" for word in between):  # "Small effusion left base."
        return terms.is_finding(words[end - 1].text) and not _names_a_finding(words, phrase)
    if [word.role for word in between if word.role != "adverb"][:2] == ["be", "presence"]:
        between = between[1:]  # "A nodule is seen in the left lung."
    return (
        all(word.role in _INSIDE_MENTION or word.text == "to" for word in between)
        and any(word.role == "preposition" or word.text in ("to", "'s", "’s") for word in between)
        and not any(word.text in ("with", "including") for word in between)
    )


def _names_a_finding(words: list[Word], phrase: Phrase) -> bool:
    return any(terms.is_finding(word.text) for word in words[phrase.first : phrase.end])


def _read_predicates(words: list[Word], mention: PhraseGroup, limit: int) -> None:
    """The adjectives that follow, up to the next phrase: "is tortuous and calcified"."""
    stance, linked = Stance.ASSERTED, False
    for index in range(mention.end, limit):
        word = words[index]
        if word.role in ("adjective", "verb_ed"):
            known = word.text in _NEEDS_NO_VERB
            leads_on = index + 1 < len(words) and words[index + 1].role in _AFTER_A_VERB
            passive = word.role == "verb_ed" and leads_on and stance is Stance.ASSERTED
            if not (linked or known) or passive or len(mention.predicates) == _MOST_PREDICATES:
                return
            mention.predicates[index] = stance
        elif word.role == "link" and mention.predicates:
            stance = stance if word.text == "or" else Stance.ASSERTED
        elif word.role in _BEFORE_PREDICATE and word.text not in ("no", "without"):
            linked |= word.role == "be" or word.text.endswith(("not", "n't", "n’t"))
            stance = combined(stance, AHEAD.get(word.role, Stance.ASSERTED))
        elif word.text != "but" or not mention.predicates:
            return


@dataclass(slots=True)
class _Scope:
    """What governs the next mention."""

    stance: Stance = Stance.ASSERTED
    aside: str | None = None
    """The role of the cue that set it aside."""
    cue: str = ""
    reached: int = 0
    """How many mentions the latest cue has governed."""
    outside: "_Scope | None" = None
    """What governed the words before an open bracket."""

    def end(self) -> None:
        """Advice lasts through its sentence, since its reasons are not findings either."""
        self.stance = Stance.ASSERTED
        self.aside = self.aside if self.aside == "advice_ahead" else None

    def read(self, word: Word, before: Word) -> None:
        """Take in a word that lies between mentions."""
        if word.text == "(":
            self.outside = replace(self, outside=None)
        elif word.text == ")" and (outside := self.outside):
            self.stance, self.aside, self.outside = outside.stance, outside.aside, None
        elif word.role in AHEAD:
            if not (word.role == "implies" and self._denies_what_is_implied(word, before)):
                new = AHEAD[word.role]
                self.stance = new if self.reached else combined(self.stance, new)
                self.cue = word.text
            self.reached = 0
        elif word.role in ("earlier_ahead", "advice_ahead", "advice_behind"):
            self.stance = Stance.ASSERTED if self.reached else self.stance
            self.aside, self.reached = word.role.replace("behind", "ahead"), 0
        elif word.text in _NOW or (word.role == "turn" and word.text != ":"):
            self.stance = self.stance if word.text in _NOW else Stance.ASSERTED
            self.aside = None
        elif word.role in ("neutral", "denied_behind", "hedged_behind", "earlier_behind"):
            self.end()
        elif word.text in _NEW_CLAUSE and (self.reached or before.role == "link"):
            self.end()
            self.aside = None if word.text == "there" else self.aside
        elif self.reached and (
            word.role in (*_VERBS, "cause")
            or word.text in ("with", ":")
            or (word.text == "," and before.role == "presence")
        ):
            self.end()

    def _denies_what_is_implied(self, word: Word, before: Word) -> bool:
        """Not in "hyperinflation without infiltrate, consistent with emphysema"."""
        if self.stance is not Stance.DENIED:
            return False
        if not self.reached or word.text.startswith(("to ", "that ", "would ")):
            return True
        finite = word.text in ("suggest", "suggests") and self.reached > 1
        return self.cue != "without" and before.text != "," and not finite


def _reach_ahead(words: list[Word], mentions: list[PhraseGroup]) -> None:
    scope, position, listed = _Scope(), 0, _in_a_list(words)
    for mention in mentions:
        for index in range(position, mention.first):
            scope.read(words[index], words[max(index - 1, 0)])
        lead = words[position : mention.first]
        if words[mention.first].text in ("he", "she"):
            scope.end()
        if scope.reached and _starts_afresh(words, lead, mention, scope, listed[mention.first]):
            scope.end()
        elif mention.phrases[0].definite and _only_its_verb_is_denied(lead, scope):
            scope.stance = Stance.ASSERTED
        mention.stance, mention.aside = scope.stance, scope.aside is not None
        scope.reached += 1
        position = max(mention.predicates, default=mention.end - 1) + 1


def _in_a_list(words: list[Word]) -> list[bool]:
    """For each word, whether an "or" follows it in its clause."""
    listed, ahead = [], False
    for word in reversed(words):
        if word.text in ("or", "nor"):
            ahead = True
        elif word.role in ("denied_ahead", "hedged_ahead", "turn", "be") or word.text == "with":
            ahead = False
        listed.append(ahead)
    return listed[::-1]


def _starts_afresh(
    words: list[Word], lead: list[Word], mention: PhraseGroup, scope: _Scope, listed: bool
) -> bool:
    """Whether the words that `lead` into a mention open a new statement, and no list's item."""
    links = [index for index, word in enumerate(lead) if word.role == "link"]
    if lead and (not links or lead[links[-1]].text not in (",", "and")):
        return False
    own = words[mention.first : mention.phrases[0].end]
    opening = {word.text for word in [*lead[links[-1] if links else 0 :], *own[:-1]]}
    if mention.predicates or "the" in opening:
        return True
    if scope.stance is Stance.HEDGED:
        return False
    if listed or opening & _OPENS:
        return bool(opening & _OPENS)
    # As the last of several, "large effusion" is a usual item of a list that lacks its "or".
    second = scope.reached == 1
    has_verb = mention.end < len(words) and words[mention.end].text in _SINGULAR
    return bool(opening & _MAY_OPEN - (set() if second else {"large"})) or (second and has_verb)


def _only_its_verb_is_denied(lead: list[Word], scope: _Scope) -> bool:
    """As in "does not reach the carina", but not "does not show the carina"."""
    if scope.stance is not Stance.DENIED or not scope.cue.endswith(("not", "n't", "n’t")):
        return False
    cues = [index for index, word in enumerate(lead) if word.role == "denied_ahead"]
    return bool(cues) and not any(SHOWING.match(word.text) for word in lead[cues[-1] :])


def _reach_behind(words: list[Word], mentions: list[PhraseGroup]) -> None:
    ending_at = {mention.end: mention for mention in mentions}
    clause: list[PhraseGroup] = []
    for index, word in enumerate(words):
        if mention := ending_at.get(index):
            clause.append(mention)
        if not clause:
            continue
        if word.role in (*BEHIND, "earlier_behind", "advice_behind"):
            for subject in _subjects(words, clause):
                subject.stance = combined(subject.stance, BEHIND.get(word.role, Stance.ASSERTED))
                subject.aside |= word.role not in BEHIND
            clause = []
        elif word.role == "turn" and mention is None:
            clause = clause[-1:]
        elif word.text == "which" and _is_present_tense(words[index + 1 : index + 2]):
            clause[-1].aside = False  # "The prior study showed a nodule, which is unchanged."


def _is_present_tense(words: list[Word]) -> bool:
    verbs = ("is", "are", "has", "have", "persists", "persist", "remains", "remain")
    return any(word.text.split()[0] in verbs for word in words)


def _subjects(words: list[Word], clause: list[PhraseGroup]) -> list[PhraseGroup]:
    """The mentions that a cue behind them is said of: the last, or the list that it closes."""
    subjects = [clause[-1]]
    verb = words[clause[-1].end].text.split()[0]
    listed = False
    for mention in reversed(clause[:-1]):
        between = [w for w in words[mention.end : subjects[-1].first] if w.role != "determiner"]
        links = {word.text for word in between}
        if (links == {"with"} and verb in ("is", "are", "has", "have")) or (
            not listed and links & {"which", "seen", "noted"} and not links & {"and", "for"}
        ):
            subjects = [mention]  # "The effusion with its drain is gone."
            continue
        if not between or any(word.role != "link" and word.text != "nor" for word in between):
            break
        listed |= bool(links & {"or", "nor", "/"}) or ("and" in links and verb not in _SINGULAR)
        if not listed:
            break
        subjects.append(mention)
    return subjects


def _hedge_alternatives(words: list[Word], mentions: list[PhraseGroup]) -> None:
    """Of "atelectasis or pneumonia", neither is asserted."""
    for pair in pairwise(mentions):
        between = {w.text for w in words[pair[0].end : pair[1].first] if w.role != "determiner"}
        if (
            between & {"or", "/"}
            and between <= {"or", "/", "and", ","}
            and all(each.stance is not Stance.DENIED for each in pair)
            and all(any(_names_a_finding(words, p) for p in each.phrases) for each in pair)
        ):
            pair[0].stance = pair[1].stance = Stance.HEDGED


def is_taken_for_granted(words: list[Word], mention: PhraseGroup, place: int) -> bool:
    """Whether a denial stops short of the mention's phrase at `place`: "no cause for the mass"."""
    if not place or mention.stance is not Stance.DENIED or not mention.phrases[place].definite:
        return False
    head = words[mention.phrases[place - 1].end - 1]
    return head.role in NOUNS and not SHOWING.fullmatch(head.text)
