"""What each phrase of a sentence names: a finding, a device, anatomy or another thing."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from itertools import groupby, pairwise

from medvcd_sdk.claims import terms
from medvcd_sdk.claims.abstract import is_abstract
from medvcd_sdk.claims.claim import Kind, Stance
from medvcd_sdk.claims.phrases import MOST_WORDS, find_phrases, name_start
from medvcd_sdk.claims.scope import PhraseGroup, find_mentions, is_taken_for_granted
from medvcd_sdk.claims.synonyms import Synonyms, meaning
from medvcd_sdk.claims.words import NOUNS, Word

_NEARBY = 12  # How many words away a side or a measurement may stand.
_PICTURES = ("radiograph", "radiographs", "x-ray", "film", "ct", "mri", "scan", "image", "view")
_EXCEPTING = ("otherwise", "except", "apart", "aside", "other than", "remaining", "remainder")


@dataclass(slots=True)
class Thing:
    """What one phrase names, with all that its sentence says of it."""

    words: list[Word]
    said: list[Word]
    """Those that its claim spans. In "left and right effusions" the first spans only "left"."""
    key: Word
    """The word that says what it is."""
    stance: Stance
    definite: bool
    kind: Kind | None = None
    """None if it names nothing to look for. Anatomy may yet be called normal or abnormal."""
    place: list[Word] = field(default_factory=list)
    """The phrase that says where in the body it is."""
    nearby: list[Word] = field(default_factory=list)
    """Other words that may give its side and size."""
    predicates: list[tuple[list[Word], Stance]] = field(default_factory=list)
    """Each adjective that is said of it, with the words that lead to that."""
    excepted: bool = False
    """Whether its sentence makes an exception, as "the lungs are otherwise clear" does."""

    @property
    def adjectives(self) -> list[Word]:
        """Those of its own that call it normal or abnormal."""
        return [w for w in self.words[:-1] if self.is_abnormal(w) or w.text in terms.NORMAL]

    def is_abnormal(self, adjective: Word) -> bool:
        """Whether that word makes a finding of it, as "wide" does not of a "base"."""
        clinical = organs(self.words, clinical=True) or not organs(self.words)
        everyday = adjective.text in terms.EVERYDAY_ADJECTIVES and not clinical
        return adjective.text in terms.ABNORMAL and not everyday

    @property
    def organ(self) -> str | None:
        """The part of the body that it is in: the last of its own words, or else of its place."""
        named = (
            organs(self.words, clinical=True)
            or organs(self.place, clinical=True)
            or organs(self.words)
            or organs(self.place)
            or [word.text for word in self.words if _is_unknown_kind(word)]
        )
        return named[-1] if named else None

    def listed_as(self, key: Word, synonyms: Synonyms, *, normal: bool = False) -> str | None:
        """The name that the synonyms give to what `key` says of it."""
        meanings = [meaning(word.text) for word in [key, *self.words]]
        if not organs(self.words, clinical=True):
            known = [terms.term(word.text) for word in self.place]
            meanings += [meaning(w) for w in known if w in terms.ANATOMY or w in terms.ASPECTS]
        organ = None if meanings[0].endswith(terms.SELF_LOCATING) else self.organ
        return synonyms.name(meanings[0], meanings, organ, normal=normal)


def find_things(words: list[Word], synonyms: Synonyms, asides: bool) -> list[Thing]:
    """Those of one sentence. With `asides`, also those that are not about this image."""
    things: list[Thing] = []
    topic: list[Word] = []  # The part of the body that the sentence has turned to.
    listed: list[Thing] = []  # Parts of the body that a later predicate is said of too.
    end, excepted = 0, any(word.text in _EXCEPTING for word in words)
    for mention in find_mentions(words, find_phrases(words)):
        between, end = words[end : mention.first], mention.end
        if any(word.role not in ("link", "determiner", "presence") for word in between):
            listed = []
        if any(word.text in terms.NORMAL for word in between):
            # "The left lung is clear, and there is a nodule" does not put that on the left.
            topic = [word for word in topic if word.text not in terms.SIDES]
        found = _things_of(words, mention, topic, synonyms)
        listed = _give_predicates(words, mention, found, listed)
        if found and found[0].kind is Kind.ANATOMY and organs(found[0].words):
            topic = [] if found[0].adjectives else found[0].words
        elif found and found[0].kind is not Kind.ANATOMY and found[0].stance is Stance.ASSERTED:
            topic = []
        for thing in found:
            thing.excepted = excepted
        if asides or not mention.aside:
            things += found
    return things


def organs(words: Sequence[Word], *, clinical: bool = False) -> list[str]:
    """Those that the words name. With `clinical`, not by an everyday word such as "neck"."""
    known = [terms.term(word.text) for word in words]
    everyday = terms.EVERYDAY_ANATOMY if clinical else ()
    return [terms.ANATOMY[each] for each in known if each in terms.ANATOMY and each not in everyday]


def _things_of(
    words: list[Word], mention: PhraseGroup, topic: list[Word], synonyms: Synonyms
) -> list[Thing]:
    """A phrase that only says where a finding is, or what a denial is of, makes no thing."""
    phrases = [words[each.first : each.end] for each in mention.phrases]
    found: list[Thing] = []
    for at, (phrase, own) in enumerate(zip(mention.phrases, phrases, strict=True)):
        stance = Stance.ASSERTED if is_taken_for_granted(words, mention, at) else mention.stance
        sites = [each for each in phrases[at + 1 : at + 4] if organs(each)]
        site = next((each for each in sites if organs(each, clinical=True)), [*sites, []][0])
        before = [w for w in words[max(0, phrase.first - 1) : phrase.first] if w.role == "adverb"]
        nearby = [*before, *_trailing(words, phrase.end), *topic]
        holder = found[-1] if found else None
        following = [word.text for word in words[phrase.end : phrase.end + 1]]
        if own[-1].text in ("sign", "signs") and following in (["of"], ["or"]):
            continue
        for said, whole in _conjuncts(own):
            thing = Thing(whole, said, whole[-1], stance, phrase.definite)
            thing.place, thing.nearby = site or topic, nearby
            thing.kind, thing.key = _classify(thing, site, synonyms)
            if holder and _only_places(holder, thing):
                if holder.stance is not Stance.ASSERTED and len(holder.said) < MOST_WORDS:
                    holder.said = holder.said + words[mention.phrases[at - 1].end : phrase.end]
                break
            if thing.kind:
                found.append(thing)
    return found


def _only_places(holder: Thing, thing: Thing) -> bool:
    if thing.kind in (Kind.FINDING, Kind.DEVICE) or (
        thing.kind is Kind.ANATOMY and thing.adjectives
    ):
        return False
    if holder.stance is not Stance.ASSERTED:
        return thing.kind is not None
    return holder.kind is not Kind.OTHER and thing.kind is Kind.ANATOMY


def _trailing(words: list[Word], end: int) -> Iterator[Word]:
    """The words after a phrase, up to the next statement, less the size of any other thing."""
    for word, following in pairwise([*words[end : end + _NEARBY], Word("", 0, 0, "edge")]):
        if (
            terms.is_finding(word.text)
            or word.text in ("and", ",", "with", "or")
            or word.role.endswith(("ahead", "turn", "implies", "either", "cause"))
        ):
            return
        if word.text not in terms.SIZES or following.role not in ("adjective", *NOUNS):
            yield word


def _conjuncts(words: list[Word]) -> list[tuple[list[Word], list[Word]]]:
    """The own and the whole words of each thing in "pleural or pericardial effusion"."""
    groups = [list(group) for link, group in groupby(words, lambda w: w.role == "link") if not link]
    for table in (terms.SIDES, terms.ANATOMY) if len(groups) > 1 else ():
        marks = [next((w for w in group if terms.term(w.text) in table), None) for group in groups]
        told_apart = {table[terms.term(word.text)] for word in marks if word}
        if (last := marks[-1]) and len(told_apart) == len(groups) and last is not groups[-1][-1]:
            shared = groups[-1][groups[-1].index(last) + 1 :]
            return [*((each, each + shared) for each in groups[:-1]), (groups[-1], groups[-1])]
    return [(words, words)]


def _classify(thing: Thing, site: list[Word], synonyms: Synonyms) -> tuple[Kind | None, Word]:
    """Its kind and its key. `site` is its place, if its own mention names one."""
    words, last = thing.words, terms.term(thing.words[-1].text)
    sited = bool(organs([*words, *thing.place]))
    naming = [
        word
        for word in words
        if terms.term(word.text) in terms.ANATOMY
        or (word.role in NOUNS and not is_abstract(word.text))
        if not (sited and terms.term(word.text) in terms.ASPECTS)
    ]
    head = naming[-1] if naming else words[-1]
    known = terms.term(head.text) if naming else ""
    findings = [word for word in words if terms.is_finding(word.text)]
    clinical = bool(findings or organs([*words, *site], clinical=True))
    medical = clinical or sited or any(w.text in terms.OF_DEVICES | terms.DEVICES for w in words)
    if known in terms.DEVICES or (known in terms.EVERYDAY_DEVICES and medical):
        return Kind.DEVICE, head
    if specific := [w for w in findings if terms.term(w.text) not in terms.GENERAL_FINDINGS]:
        return Kind.FINDING, specific[-1]
    if last in terms.GENERAL_FINDINGS and _is_general_finding(words):
        return Kind.FINDING, [words[-1], *(w for w in words if w.text in terms.ABNORMAL)][-1]
    if known in terms.ANATOMY:
        return None if last in _PICTURES and not thing.adjectives else Kind.ANATOMY, head
    if (naming and clinical) or thing.listed_as(head, synonyms):
        return Kind.FINDING, head
    if not naming and any(sited or w.text in terms.NORMAL_STUDY for w in thing.adjectives):
        return Kind.ANATOMY, head  # "Low volumes" under "Lungs:", or "normal study".
    return None if name_start(words) is None else Kind.OTHER, words[-1]


def _is_general_finding(words: list[Word]) -> bool:
    """Whether it is one, as "airspace disease" and "no acute findings" are, and "findings" not."""
    telling = ("acute", "active", "chronic", "significant")
    if any(word.text in terms.NORMAL for word in words):
        return False
    return (
        terms.is_finding(words[-1].text)
        or bool(organs(words))
        or any(w.text in terms.ABNORMAL or w.text in telling or _is_unknown_kind(w) for w in words)
    )


def _is_unknown_kind(word: Word) -> bool:
    """Whether it is an adjective such as "zygomatic", which may be of any part of the body."""
    tables = terms.NEUTRAL, terms.ABNORMAL, terms.NORMAL, terms.ANATOMY, terms.SIDES
    return (
        word.role == "adjective"
        and word.text.endswith(("al", "ic", "ar", "ary", "ous"))
        and not is_abstract(word.text)
        and not any(word.text in table for table in tables)
    )


def _give_predicates(
    words: list[Word], mention: PhraseGroup, found: list[Thing], listed: list[Thing]
) -> list[Thing]:
    """Hand a mention's predicates to its subjects, and return those that still wait for one."""
    own = words[mention.first : mention.phrases[0].end]
    subjects = [each for each in found if each.said[0].start < own[-1].end] or found[:1]
    bare = all(each.kind is Kind.ANATOMY and not each.adjectives for each in subjects)
    if not mention.predicates:
        return [*listed[-MOST_WORDS:], *subjects] if bare else []
    if not subjects:  # "The study is normal."
        found.append(Thing(own, own, own[-1], mention.stance, True))
    *earlier, subject = [*listed * bare, *(subjects or found)]
    start = mention.end
    for at, stance in mention.predicates.items():
        subject.predicates.append((words[start : at + 1], stance))
        start = at + 1 + (at + 1 < len(words) and words[at + 1].role == "link")
    for each in earlier:  # Only the last subject's claim spans the predicate.
        lead, stance = subject.predicates[0]
        each.predicates = [([replace(lead[-1], end=each.said[-1].end)], stance)]
    return []
