"""What an English text asserts, denies or hedges about an image. Nothing here imports torch."""

from medvcd_sdk.claims.finding import Claim, find_claims
from medvcd_sdk.claims.sentences import sentences
from medvcd_sdk.claims.words import Stance

__all__ = ["Claim", "Stance", "find_claims", "sentences"]
