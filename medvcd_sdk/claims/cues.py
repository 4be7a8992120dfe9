"""The wordings that deny or hedge, after NegEx and ConText (Chapman et al. 2001, 2007)."""

import re

_SEEN = (
    "seen|visible|present|identified|evident|noted|shown|visuali[sz]ed|demonstrated|detected|"
    "appreciated|apparent|observed|found|depicted|discernible|there|included|pictured"
)
_ADVERB = r"(?:(?:\w{2,20}ly|well|yet|now|since) )?"
_BE = rf"{_ADVERB}(?:(?:to )?be |been )?{_ADVERB}"
_NOT = r"(?:not|cannot|never|\w{2,6}n't)"
_EXCLUDE = "(?:excluded?|ruled? out)"
_GONE = "(?:resolved|removed|cleared|disappeared|gone)"
_ALONE = r"(?= ?(?:[.,;)\n]|$))"

# Of those that match at one place, the first wins.
_CUES = {
    # These look like denials, but what they speak of is there.
    "neutral": (
        r"(?:no|without) (?:(?:significant|appreciable|substantial|interval) ){0,2}"
        r"(?:change|increase|decrease|improvement|worsening|progression)s?(?: in| of)?"
        rf"|{_NOT} {_BE}(?:only|just|changed|{_GONE})|no doubt"
        r"|(?:(?:is|are|was|were|has|have) (?:been )?)?"
        r"(?:partial|partly|partially|incomplete|incompletely|near|nearly|almost|mostly|largely)"
        rf"(?: complete| completely)? (?:{_GONE}|resolution of|removal of)"
    ),
    "hedged_behind": (
        rf"(?:{_NOT}|(?:difficult|hard|impossible) to) {_BE}"
        rf"(?:excluded|ruled out|(?:exclude|rule out){_ALONE})"
        rf"|(?:may|might|could) (?:not |also )?{_BE}(?:{_SEEN})|(?:should|must|to) be {_EXCLUDE}"
        rf"|(?:may|might) have {_GONE}|(?:possibly|probably|likely) (?:{_SEEN}|{_GONE}|absent)"
        r"|(?:is|are|was|were|remains?|seems?) (?:(?:also|less|more|most|very) )?"
        r"(?:possible|probable|suspected|questioned|questionable|unlikely|uncertain|equivocal"
        r"|suggested|favou?red|considered|a (?:possibility|consideration)|in the differential)"
        rf"|(?:possible|probable|suspected|likely|unlikely|questionable){_ALONE}"
    ),
    "hedged_ahead": (
        rf"(?:{_NOT}|(?:difficult|hard|impossible|unable) to) {_ADVERB}(?:exclude|rule out)"
        r"|rule out|r/o|(?:evaluat(?:e|ion)|assess|correlate)(?: clinically)? for|if|whether"
        r"|may|might|could|possibl[ey]|probabl[ey]|(?:un)?likely|perhaps|maybe|presum(?:ed|ably)"
        r"|questionable|equivocal|suspected|(?:suspicious|suspicion|concerning|concern|worrisome)"
        r" (?:for|of)|(?:suggestive|suggestion|question|possibility) of|suggest(?:s|ing)?"
        r"|(?:consistent|compatible) with|(?:appear|seem)(?:s|ing)? to|looks? like"
        r"|differential(?: diagnosis)?"
    ),
    "either": r"versus|vs\.?",
    "denied_behind": (
        rf"(?:{_NOT}|no longer) (?:appear |seem )?{_BE}(?:{_SEEN})"
        rf"|(?:is|are|was|were|has|have) {_BE}(?:{_GONE}|absent|excluded|ruled out)"
        rf"|(?:{_GONE}|absent|excluded|ruled out){_ALONE}|: ?(?:none|no|negative){_ALONE}"
        r"|: ?none"
    ),
    "denied_ahead": (
        rf"no|{_NOT}|without|w/o|neither|nor|none of|(?:free|clear|devoid) of|negative for"
        r"|(?:absence|lack|resolution|removal) of|absent|resolved|lack(?:s|ing)?|nothing"
        r"|rule[sd] out|excludes|denies|rather than|instead of"
    ),
}
_EDGES = r"(?:(?<![\w-])|(?=:))(?:{})(?![\w-])"
CUE = _EDGES.format("|".join(f"(?P<{name}>{cue})" for name, cue in _CUES.items()))
CUE = CUE.replace(" ?", r"\s?").replace(" ", r"\s{1,16}").replace("'", "['’]")
"""Matches any cue, in a group that is named after its effect."""

PRESENCE = re.compile(_SEEN)
"""Words that say only that a thing is in view."""
