"""What an English text asserts, denies or hedges about an image. Nothing here imports torch."""

from medvcd_sdk.claims.claim import Claim, Kind, Stance
from medvcd_sdk.claims.reading import find_claims
from medvcd_sdk.claims.revising import Change
from medvcd_sdk.claims.sentences import sentences
from medvcd_sdk.claims.synonyms import Synonyms, read_synonyms
from medvcd_sdk.claims.verification import Verification

__all__ = [
    "Change",
    "Claim",
    "Kind",
    "Stance",
    "Synonyms",
    "Verification",
    "find_claims",
    "read_synonyms",
    "sentences",
]
